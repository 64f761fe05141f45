import asyncio
import gc
import inspect
import json
import subprocess
import sys
import weakref

import nbformat
import pytest

import kernel_pool as kp
from support import PATIENCE, descendants, kill, saved, succeeds, wait_for


@pytest.mark.quick
def test_output_arrives_while_the_cell_still_runs(open_session, tmp_path):
    code = (
        "import os, time\nprint('unflushed', end='')\n"
        "while not os.path.exists('seen'): time.sleep(0.01)\ndisplay(1)"
    )
    seen = []

    def on_output(output):
        seen.append(output)
        (tmp_path / "seen").touch()

    assert succeeds(open_session(workdir=tmp_path), code, on_output=on_output).outputs == seen
    assert [output["output_type"] for output in seen] == ["stream", "display_data"]


@pytest.mark.quick
def test_calls_on_one_session_run_in_order():
    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            await session.run("import time; seen = []")
            cells = (f"time.sleep({(5 - n) / 200}); seen.append({n}); seen" for n in range(5))
            return (await asyncio.gather(*map(session.run, cells)))[-1].value

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]


def test_a_slow_reader_does_not_make_a_finished_cell_late():
    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            return await session.run("print(1)", timeout=2, on_output=lambda _: asyncio.sleep(2.5))

    assert asyncio.run(main()).ok


def test_restart_stops_a_running_cell(python):
    assert python.run("print(1)\nwhile 1: 0", on_output=lambda _: python.restart()).status == (
        "interrupted"
    )
    assert succeeds(python, "len(In)").value == 2


def test_a_death_between_cells_is_told_with_the_next(pool):
    pool.session().close()
    before = descendants()
    with pool.session() as session:
        succeeds(session, "x = 1")
        kill([process for process in descendants() - before if not process.children()])
        wait_for(lambda: session._session._state.main.kernel.exited)
        result = succeeds(session, "'x' in globals()")
        assert (result.value, result.state_lost) == (False, True) and "SIGKILL" in result.message
        assert not succeeds(session, "1").state_lost


GIGABYTE = """
import json, resource, sys, kernel_pool as kp
with kp.Pool(kp.Policy(timeout=170, memory_mb=8000), warm=0) as pool, pool.session(sys.argv[1]) as session:
    session.run("")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = session.run(sys.argv[2])
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    text = result.stdout or result.text
    print(json.dumps([result.status, result.truncated, text[:9], text[-9:], len(text),
                      text.count("cut here"), grown >> 10]))
"""


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "print('head' + 'x' * 3 * 10**8 + 'tail')"),
        ("python", "print('head')\nfor _ in range(200_000): print('x' * 1499)\nprint('tail')"),
        ("python", "class A: __repr__ = lambda _: 'head' + 'x' * 3 * 10**8 + 'tail'\nA()"),
        ("bash", "echo head; yes $(printf %099d) | head -c 1000000000; echo tail"),
        (
            "deno",
            "console.log('head'); const line = 'x'.repeat(99_999);"
            "for (let n = 0; n < 3e3; n++) console.log(line); console.log('tail')",
        ),
    ],
    ids=["one line", "many lines", "a result", "bash", "deno"],
)
def test_up_to_a_gigabyte_of_output_does_not_grow_the_host(language, code):
    report = subprocess.check_output([sys.executable, "-c", GIGABYTE, language, code])
    status, truncated, head, tail, size, cuts, grown_mb = json.loads(report)
    assert (status, truncated, cuts) == ("ok", True, 1) and "head" in head and "tail" in tail
    assert size < 17 << 20 and grown_mb < 128


def test_rich_output_and_errors_past_the_limit_are_cut(open_session):
    session = open_session(output_mb=0.1)
    many = succeeds(session, "for n in range(2000): display(n)")
    shown = [output["data"]["text/plain"] for output in many.outputs if "data" in output]
    assert many.truncated and (shown[0], shown[-1]) == ("0", "1999") and len(shown) < 400
    image = succeeds(session, "display({'image/png': 'A' * 10**6}, raw=True)")
    assert image.truncated and "cut here" in image.outputs[0]["data"]["text/plain"]
    error = session.run("raise ValueError('x' * 10**7)")
    assert (error.error.name, error.truncated) == ("ValueError", True)
    assert len(error.model_dump_json()) < 500_000


def test_usage_counts_this_cell_only(python):
    burn = "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass"
    busy, idle = succeeds(python, burn).usage, succeeds(python, "time.sleep(0.2)").usage
    assert busy.cpu_ms >= 250 and idle.cpu_ms < 150 and idle.wall_ms >= 200


def test_usage_has_a_peak_that_came_and_went_between_samples(open_session):
    session = open_session()
    assert (
        succeeds(
            session, "len(b'x' * 60_000_000); import time; time.sleep(0.02)"
        ).usage.peak_memory_mb
        > 60
    )
    assert succeeds(session, "1").usage.peak_memory_mb < 60


def test_usage_counts_what_forks_share_once(open_session):
    code = (
        "import os, time; kept = b'x' * 100_000_000\nfor _ in range(5):\n"
        "    if not os.fork(): time.sleep(60); os._exit(0)\ntime.sleep(0.3)"
    )
    assert 100 < succeeds(open_session(), code).usage.peak_memory_mb < 300


def test_usage_adds_up_the_shared_mappings_of_several_processes(open_session):
    code = (
        "import mmap, os, time; done, say = os.pipe()\nfor _ in range(3):\n    if not os.fork():\n"
        "        area = mmap.mmap(-1, 50 << 20); area.write(bytes(50 << 20))\n"
        "        os.write(say, b'.'); time.sleep(60); os._exit(0)\n"
        "[os.read(done, 1) for _ in range(3)]; time.sleep(0.3)"
    )
    session = open_session()
    succeeds(session, code)
    assert succeeds(session, "time.sleep(0.1)").usage.peak_memory_mb > 150


def test_files_lists_what_the_cell_made_or_changed(open_session):
    session = open_session("bash")
    session.upload(b"a", "given.txt")
    assert succeeds(session, "mkdir d; echo > d/new; echo > /tmp/x || :").files == ["d/new"]
    assert succeeds(session, "cat given.txt").files == []
    assert succeeds(session, "echo b >> given.txt").files == ["given.txt"]


@pytest.mark.parametrize("size", [0, 5, 1 << 20, 3_000_000])
def test_files_go_in_and_out_whole(open_session, tmp_path, size):
    data = bytes(range(251)) * (size // 251) + bytes(size % 251)
    (tmp_path / "é 1.bin").write_bytes(data)
    session = open_session("bash")
    assert session.upload(tmp_path / "é 1.bin") == "é 1.bin"
    session.upload(data, "deep/er/copy")
    succeeds(session, "cmp 'é 1.bin' deep/er/copy")
    assert session.download("é 1.bin") == data
    assert session.download("deep/er/copy", tmp_path).read_bytes() == data


def test_transfers_refuse_what_is_not_a_file_in_the_folder(open_session, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("tweet")
    session = open_session("bash", write=[tmp_path], disk_mb=1)
    succeeds(session, f"ln -s {canary} link; mkfifo fifo; mkdir folder; truncate -s 9M sparse")
    problems = {
        "link": "outside the working folder",
        "fifo": "not a regular file",
        "/proc/self/environ": "not among the session's files",
        "missing": "No such file",
        "sparse": "over 1 MB",
        "../x": "not a relative path inside",
    }
    for name, words in problems.items():
        with pytest.raises(kp.InvalidRequest, match=words):
            session.download(name, tmp_path / "copy")
    for source, name in ((b"x", "link"), (b"x", "folder"), (b"x", None), (tmp_path / "no", None)):
        with pytest.raises(kp.InvalidRequest):
            session.upload(source, name)
    assert [path.name for path in tmp_path.iterdir()] == [
        "canary"
    ] and canary.read_text() == "tweet"
    assert succeeds(session, "ls -A").stdout.split() == ["fifo", "folder", "link", "sparse"]


def test_to_notebook_holds_what_a_front_end_would_show(python, tmp_path):
    cells = [
        "from IPython.display import clear_output\nh = display('first', display_id=True)",
        "print('gone'); clear_output(); print('kept'); h.update('second')",
        "import ipywidgets\nout = ipywidgets.Output()\nwith out: print('inside')",
        "out.outputs[0]['text']",
        "1 / 0",
    ]
    results = [python.run(cell) for cell in cells]
    assert results[1].stdout == "gone\nkept\n" and results[3].value == "inside\n"
    returned = python.to_notebook(tmp_path / "new" / "session.ipynb")
    notebook = saved(tmp_path / "new" / "session.ipynb")
    assert notebook == returned and [cell.source for cell in notebook.cells] == cells
    assert [cell.execution_count for cell in notebook.cells] == [1, 2, 3, 4, 5]
    assert notebook.cells[0].outputs[0].data["text/plain"] == "'second'"
    assert notebook.cells[1].outputs == [nbformat.v4.new_output("stream", text="kept\n")]
    assert notebook.cells[4].outputs[0].ename == "ZeroDivisionError"
    assert "inside" in json.dumps(notebook.metadata.widgets)
    assert notebook.metadata.language_info.name == "python"


def test_a_long_session_forgets_its_oldest_outputs(pool, monkeypatch):
    monkeypatch.setattr("kernel_pool.pool.pool._LOG_SIZE", 25_000)
    with pool.session() as session:
        for letter in "abcdef":
            succeeds(session, f"print('{letter}' * 10_000)")
        kept = [cell.outputs[0].text[0] for cell in session.to_notebook().cells]
    assert "".join(kept) == "[[[def"


def test_the_blocking_and_async_forms_have_the_same_methods():
    def methods(kind):
        return {
            name: list(inspect.signature(member).parameters) if callable(member) else None
            for name, member in vars(kind).items()
            if (name == "__init__" and "Pool" in kind.__name__) or not name.startswith("_")
        }

    assert methods(kp.Pool) == methods(kp.AsyncPool)
    assert methods(kp.Session) == methods(kp.AsyncSession)
    aliases = {"Output", "Status"}
    assert all(getattr(kp, name).__name__ == name for name in {*kp.__all__} - aliases)


def test_a_cell_may_remove_its_own_folders(open_session):
    session = open_session()
    succeeds(
        session, "import os, shutil; shutil.rmtree(os.getcwd()); shutil.rmtree(os.environ['HOME'])"
    )
    session.restart()
    assert succeeds(session, "open('again', 'w').close()").files == ["again"]


def test_a_hint_is_given_only_where_the_policy_is_the_cause(open_session, tmp_path):
    for name in ("project", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/x").touch()
    (tmp_path / "project/data").symlink_to(tmp_path / "outside")
    session = open_session(workdir=tmp_path / "project")
    assert f"--read {tmp_path}/project/data/x" in session.run("open('data/x')").message
    assert f"--read {tmp_path}/outside/x" in session.run("open('../outside/x')").message
    for code in ("open('typo/x')", "%nonsense"):
        assert "--" not in session.run(code).message


def test_a_closed_sessions_outputs_are_freed_without_the_collector():
    async def main():
        async with kp.AsyncPool(warm=0) as pool:
            async with pool.session() as session:
                await session.run("print(1)")
            kept = weakref.ref(session._state.log)
            del session
            await asyncio.sleep(0)
            return kept() is None

    gc.disable()
    try:
        assert asyncio.run(main())
    finally:
        gc.enable()


def test_exit_handlers_get_a_cells_time(tmp_path):
    code = (
        "import atexit, time\natexit.register(open, 'saved', 'w'); atexit.register(time.sleep, {});"
    )
    late = kp.execute(code.format(100), policy=kp.Policy(timeout=1), timeout=PATIENCE)
    assert late.status == "timeout" and "exit handlers" in late.message
    assert kp.execute(code.format(3), policy=kp.Policy(workdir=tmp_path)).ok
    assert (tmp_path / "saved").exists()
