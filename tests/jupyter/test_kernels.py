"""The installed kernels, under Jupyter's own clients."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from front_ends import PLOT, Front, install
from kernel_pool import provisioner
from kernel_pool.project import settings
from support import PATIENCE, descendants, notebook, printed, running, saved, wait_for

pytestmark = [pytest.mark.xdist_group("kernelspecs"), pytest.mark.usefixtures("kernelspecs")]

ENDLESS = {
    "python": "print('go', flush=True)\nimport time; time.sleep(100)",
    "deno": "console.log('go'); while (true) {}",
    "bash": "echo go; sleep 100",
}


@pytest.fixture
def python(project):
    with Front("kpool-python", project) as front:
        yield front


@pytest.fixture
def hooked(project):
    with Front("kpool-hooked-python", project) as front:
        yield front


@pytest.fixture
def user_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    settings.user_file().parent.mkdir()
    return settings.user_file()


def widget_named(ran, model):
    return next(c for c in ran.of("comm_open") if c["data"]["state"]["_model_name"] == model)


@pytest.mark.quick
def test_it_works_in_the_notebooks_folder_and_sees_only_its_project(project, canary):
    (folder := project / "deep").mkdir()
    with Front("kpool-python", folder) as front:
        assert front.run("open('../made', 'w').write('x')").text == "1"
        assert front.run(f"open({str(canary)!r})").reply["ename"] == "FileNotFoundError"
        assert "Read-only" in front.run("open('../.git/config', 'w')").reply["evalue"]
    assert (project / "made").read_text() == "x"


def test_a_cell_fails_where_a_stock_kernel_would_have_gone_otherwise(project, canary, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    (project / "data").symlink_to(canary.parent)
    with Front("kpool-python", project) as front:
        for _ in range(2):
            ran = front.run("import os; os.environ.get('STAGE', 'dev')")
            assert ran.reply["ename"] == "Withheld" and 'env = ["STAGE"]' in ran.stream("stderr")
            ran = front.run("!ls data/ 2> /dev/null | wc -l")
            assert f'read = ["{canary.parent}"]' in ran.stream("stderr")
            front.manager.restart_kernel()
        ran = front.run("import pathlib; x = (pathlib.Path.home() / 'a.csv').write_text('kept')")
        with open(re.search(r"copy is (\S+)\. ", ran.reply["evalue"])[1]) as copy:
            assert (ran.reply["ename"], copy.read()) == ("SavedOutside", "kept")
        ran = front.run("open('/tmp/b.csv', 'w').close(); x")
        assert ran.text == "4" and "/tmp/b.csv was saved only in the sandbox" in ran.stream(
            "stderr"
        )
        late = "import atexit; atexit.register(pathlib.Path('/tmp/b.csv').write_text, 'late');"
        assert front.run(late).stream("stderr") == ""
    copy = Path(re.search(r"copied to (\S+)", ran.stream("stderr"))[1])
    wait_for(lambda: copy.read_text() == "late")
    (project / "data").unlink()


def test_a_restart_is_warm_and_forgets_the_state_after_flushing_files(python, project):
    python.run("x = 1; file = open('unflushed', 'w'); file.write('kept')")
    pool = provisioner._kernel_thread(os.getpid()).pools._kept[-1].pool
    wait_for(lambda: all(pool._stocks.values()))
    hits = pool.stats().warm_hits
    python.manager.restart_kernel()
    ran = python.run("'x' in dir(), open('unflushed').read()")
    assert (ran.text, ran.reply["execution_count"]) == ("(False, 'kept')", 1)
    assert pool.stats().warm_hits == hits + 1


@pytest.mark.parametrize("options", [{}, {"now": True}, {"newports": True}])
def test_a_busy_kernel_restarts(project, options):
    with Front("kpool-bash", project) as front:
        front.begin("x=1; trap '' INT; echo go; while :; do sleep 1; done")
        front.manager.restart_kernel(**options)
        front.client.stop_channels()
        front.others.clear()
        front.client = front.manager.client()
        front.client.start_channels(hb=False)
        front.client.get_iopub_msg(PATIENCE)
        assert front.run("echo ${x:-gone}").stream() == "gone\n"


@pytest.mark.parametrize("language", ENDLESS)
def test_an_interrupt_stops_the_cell_and_aborts_those_behind_it(project, language):
    with Front(f"kpool-{language}", project) as front:
        first, second = front.begin(ENDLESS[language]), front.client.execute("1")
        front.manager.interrupt_kernel()
        assert front.collect(first).reply["ename"] == "KeyboardInterrupt"
        assert front.collect(second).reply["status"] == "aborted"
        assert front.run(":" if language == "bash" else "1").reply["status"] == "ok"


def test_cells_behind_a_failure_run_if_the_client_says_so(python):
    sent = [python.client.execute(code, stop_on_error=False) for code in ("1/0", "x = 7")]
    completing = python.client.complete("x.bit_l")
    assert [python.collect(each).reply["status"] for each in sent] == ["error", "ok"]
    assert python.collect(completing).reply["matches"] == ["bit_length"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("python", "input('Who? ')"),
        ("deno", "prompt('Who? ')"),
        ("python", "%%js\nprompt('Who? ')"),
    ],
)
def test_a_prompt_is_answered_by_the_front_end(project, name, code):
    with Front(f"kpool-{name}", project) as front:
        asked = front.client.execute(code, allow_stdin=True)
        assert front.client.get_stdin_msg(PATIENCE)["content"]["prompt"].startswith("Who?")
        front.client.input("Ada")
        ran = front.collect(asked)
        assert "Ada" in ran.text
        assert [each["code"] for each in ran.of("execute_input")] == [code]


def test_plots_expressions_and_silent_requests(python):
    assert "image/png" in python.run(PLOT).of("display_data")[0]["data"]
    ran = python.run("y = 2; y", silent=True, user_expressions={"twice": "2 * y"})
    assert ran.reply["user_expressions"]["twice"]["data"]["text/plain"] == "4"
    assert (ran.reply["execution_count"], ran.of("execute_result")) == (1, [])
    assert python.run("input()", allow_stdin=False).reply["ename"] == "StdinNotImplementedError"


def test_widgets_carry_binary_buffers_both_ways_and_their_callbacks_print(python):
    code = "import ipywidgets as w; i = w.Image(value=b'\\xff\\x00')\n"
    ran = python.run(code + "i.observe(lambda c: print(bytes(c.new)), 'value'); i")
    opened = next(m for m in ran.messages if m["buffers"])
    assert [*map(bytes, opened["buffers"])] == [b"\xff\x00"]
    data = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
    sent = python.send(
        "comm_msg", {"comm_id": opened["content"]["comm_id"], "data": data}, [b"\xfe"]
    )
    assert python.collect(sent, None).stream() == "b'\\xfe'\n"
    assert opened["content"]["comm_id"] in python.ask("comm_info")["comms"]


def test_an_output_widget_is_told_the_front_ends_own_request(python):
    asked = python.client.execute("import ipywidgets as w\nwith w.Output(): print('inside')")
    updates = [each["data"]["state"] for each in python.collect(asked).of("comm_msg")]
    assert updates == [{"msg_id": asked}, {"msg_id": ""}]


def test_a_callback_that_never_ends_can_be_interrupted_and_its_death_frees_the_widget(python):
    code = "import ipywidgets as w, os, time; s = w.IntSlider()\n"
    code += "s.observe(lambda c: os._exit(1) if c.new == 2 else (print('go', flush=True), time.sleep(100)), 'value')"
    comm = widget_named(python.run(code), "IntSliderModel")["comm_id"]

    def move(value):
        data = {"method": "update", "state": {"value": value}}
        return python.send("comm_msg", {"comm_id": comm, "data": data})

    moved = move(1)
    python.hear(lambda message: message["msg_type"] == "stream")
    python.manager.interrupt_kernel()
    assert python.collect(moved, None).is_idle
    assert python.run("s.value").text == "1"
    assert python.collect(move(2), None).is_idle
    assert python.ask("complete", code="zi", cursor_pos=2)["matches"] == ["zip"]
    assert "had died before this cell: it exited with code 1" in python.run("1").stream("stderr")


def test_a_death_is_explained_under_the_cell_and_can_be_undone(python):
    python.run("x = 1\n%checkpoint")
    ran = python.run("import os; x = 2; print('last words', flush=True); os.kill(os.getpid(), 11)")
    assert ran.stream() == "last words\n"
    assert ran.reply["ename"] == ran.of("error")[0]["ename"] == "KernelDied"
    assert "SIGSEGV" in ran.reply["evalue"] and "state is lost" in ran.reply["evalue"]
    assert python.manager.is_alive()
    assert python.run("%undo\nx").text == "1"


def test_findings_and_rejections_appear_under_the_cell(hooked):
    [shown] = hooked.run("smell = 1").of("display_data")
    assert shown["data"]["text/plain"] == "warning: line 1: <b>it smells</b> [nose]"
    assert "&lt;b&gt;it smells" in shown["data"]["text/html"]
    ran = hooked.run("forbidden = 1")
    assert (ran.reply["ename"], ran.reply["evalue"]) == ("Rejected", "that word is forbidden")
    assert (
        hooked.run("1", silent=True, user_expressions={"a": "6"}).reply["user_expressions"]["a"][
            "ename"
        ]
        == "Rejected"
    )


def test_hooks_see_whatever_a_front_end_would_show(hooked):
    code = "s = 'hunter' + '2'; import threading; go = threading.Event()\n"
    hooked.run(
        code + "threading.Thread(target=lambda: (go.wait(), print('late', s, flush=True))).start()"
    )
    seen = [
        hooked.run(each)
        for each in ("go.set(); s", "s?", "raise KeyError(s)", "get_ipython().set_next_input(s)")
    ]
    seen += [hooked.ask("inspect", code="s", cursor_pos=1, detail_level=0)]
    asked = hooked.client.execute("input(s)", allow_stdin=True)
    seen += [hooked.client.get_stdin_msg(PATIENCE)["content"]]
    hooked.client.input("")
    hooked.collect(asked)
    assert all("*******" in str(each) for each in seen)
    if "late" not in str(seen[0]):
        seen += [hooked.hear(lambda message: "late *******" in str(message))]
    assert "hunter2" not in str([seen, hooked.others])


def test_the_output_limit_is_a_rate_so_a_long_cell_goes_on_showing(hooked, project):
    code = "import os, time; print('x' * 200_000); print('after', flush=True)\n"
    asked = hooked.client.execute(code + "while not os.path.exists('seen'): time.sleep(0.02)")
    hooked.hear(lambda message: message["content"].get("text", "").endswith("after\n"))
    (project / "seen").touch()
    shown = hooked.collect(asked).stream()
    assert "bytes of output cut here" in shown and len(shown) < 110_000


def test_a_denial_names_the_line_that_a_restart_obeys(project, canary, user_settings):
    user_settings.write_text(f"read = [{json.dumps(str(user_settings.parent))}]\n")
    with Front("kpool-python", project) as front:
        said = front.run(code := f"open({str(canary)!r}).read()").stream("stderr")
        assert f"{user_settings}, in place of" in said
        line = said.splitlines()[-1]
        assert tomllib.loads(line) == {"read": [str(user_settings.parent), str(canary)]}

        user_settings.write_text("read = [oops")
        front.manager.restart_kernel()
        assert f"cannot read {user_settings}" in front.run("1").reply["evalue"]
        user_settings.write_text(f"{line}\nmemory_mb = 200")
        assert front.run(code).text == "'tweet'"
        ran = front.run("hoard = b'.' * 10**9")
        assert ran.reply["ename"] in ("OutOfMemory", "MemoryError")
        assert ran.stream("stderr").endswith("    memory_mb = 400\n")


def test_a_restart_sees_a_project_that_was_made_anew_and_jupyters_variables(tmp_path):
    install("-l", "bash", "--name", "given", "--env", "GIVEN")
    (folder := tmp_path / "project").mkdir()
    with Front("kpool-given-bash", folder, env={"GIVEN": "a", "OTHER": "b"}) as front:
        assert front.run("echo $GIVEN ${OTHER:-closed}").stream() == "a closed\n"
        shutil.rmtree(folder)
        folder.mkdir()
        (folder / "new").touch()
        front.manager.restart_kernel()
        assert front.run("ls").stream() == "new\n"


def test_a_notebook_in_the_home_folder_gets_a_private_one_and_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "diary").touch()
    with Front("kpool-bash", tmp_path) as front:
        ran = front.run("ls")
        assert (ran.stream(), "home folder itself" in ran.stream("stderr")) == ("", True)
        assert not front.run(":").of("stream")


def test_bad_messages_are_refused_and_the_kernel_goes_on(python):
    forged = python.client.session.clone()
    forged.key = b"wrong"
    forged.send(python.client.shell_channel.socket, "execute_request", {"code": "forged = 1"})
    python.client.shell_channel.socket.send_multipart([b"noise"])
    assert python.ask("execute", code=5)["evalue"] == "code must be text, not int"
    assert python.ask("complete")["status"] == "error"
    assert python.ask("kpool_keep")["ename"] == "NotImplementedError"
    assert python.ask("debug", "control", command="initialize")["success"] is False
    message = python.client.session.msg("execute_request", {"code": "'forged' in dir()"})
    message["metadata"] = {"kpool_value_file": "/nowhere", "kpool_snapshot": 9}
    python.client.shell_channel.send(message)
    assert python.collect(message["msg_id"]).text == "False"


def test_the_debugger_is_refused_where_it_would_hang(project):
    install("-l", "ipykernel", "--name", "bare", "--sandbox", "process")
    with Front("kpool-bare-ipykernel", project) as front:
        assert front.ask("kernel_info")["supported_features"] == []
        assert "use bubblewrap" in front.ask("debug", "control", command="initialize")["message"]


@pytest.mark.parametrize(
    ("language", "code", "word", "shown"),
    [
        ("deno", "const pet = { age: 7 }; function feed(what) {}", "feed(pet.age", "7"),
        ("bash", "pet=7", "echo $pet", 'pet="7"'),
        ("sql", "CREATE TABLE pet (age INTEGER)", "FROM Pet", "pet.age INTEGER"),
    ],
)
def test_inspection_knows_the_session(project, language, code, word, shown):
    with Front(f"kpool-{language}", project) as front:
        front.run(code)
        assert shown in front.ask("inspect", code=word, cursor_pos=len(word))["data"]["text/plain"]
        for unknown in ("", "absent", "'; é; '"):
            assert not front.ask("inspect", code=unknown, cursor_pos=1)["found"]
        assert front.run(code.replace("pet", "cat")).reply["execution_count"] == 2
        assert not front.others


def test_a_client_that_launches_argv_itself_gets_the_same_kernel(project):
    (project / "json.py").write_text("raise SystemExit('a module of the project ran on the host')")
    try:
        with Front("kpool-alone-python", project, extra_arguments=["--Some.option=1"]) as front:
            family = {psutil.Process(pid := front.manager.provisioner.pid)}
            front.run("x = 41")
            endless = front.begin(ENDLESS["python"])
            front.manager.interrupt_kernel()
            assert front.collect(endless).reply["ename"] == "KeyboardInterrupt"
            assert front.run("x + 1").text == "42"
            family |= descendants(pid)
    finally:
        (project / "json.py").unlink()
    assert front.manager._shutdown_status.name == "ShutdownRequest"
    assert len(family) > 2 and not running(family)


def test_nbclient_runs_notebooks_and_stops_at_a_failure(project):
    path = notebook(project / "n.ipynb", "SELECT 6 * 7 AS a", kernel="kpool-sql", language="sql")
    done = NotebookClient(nbformat.read(path, 4)).execute(cwd=project)
    assert "42" in done.cells[0].outputs[0].data["text/plain"]
    assert done.metadata.language_info.name == "sql"
    path = notebook(project / "n.ipynb", "import os; os._exit(3)", kernel="kpool-python")
    with pytest.raises(CellExecutionError, match="it exited with code 3"):
        NotebookClient(nbformat.read(path, 4)).execute(cwd=project)


def test_papermill_injects_parameters_and_ends_early_at_an_exit(project):
    cells = ["print(n * 2)", "import sys; sys.exit(0)", "print('never')"]
    notebook(project / "p.ipynb", *cells, kernel="kpool-python")
    command = [sys.executable, "-m", "papermill", "p.ipynb", "out.ipynb", "-p", "n", "21"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert printed(project / "out.ipynb") == "42\n"
    assert saved(project / "out.ipynb").metadata.kernelspec.name == "kpool-python"


def test_jupyter_console(project):
    import pexpect

    command = ["-m", "jupyter_console", "--kernel", "kpool-python", "--simple-prompt"]
    console = pexpect.spawn(
        sys.executable, command, cwd=project, timeout=PATIENCE, encoding="utf-8"
    )
    try:
        console.expect("in the bubblewrap sandbox")
        for number, line, answer in ((1, "input('Who? ') * 2", r"Who\? $"), (0, "ab", "'abab'")):
            if number:
                console.expect(re.escape(f"In [{number}]: "))
            console.sendline(line)
            console.expect(answer)
        console.expect(re.escape("In [2]: "))
        family = descendants(console.pid)
        console.sendline("exit")
        console.expect(pexpect.EOF)
    finally:
        console.close(force=True)
    wait_for(lambda: not running(family))


def test_undo_tells_the_front_end_the_widgets_earlier_state(python):
    python.run("import ipywidgets; s = ipywidgets.IntSlider(3)\n%checkpoint")
    python.run("s.value = 7")
    python.run("%undo")
    told = python.hear(
        lambda message: "value" in message["content"].get("data", {}).get("state", ())
    )
    assert told["content"]["data"]["state"]["value"] == 3


def test_a_flood_of_widget_messages_costs_a_busy_kernel_nothing(python):
    endless = python.begin(f"x = 1; {ENDLESS['python']}")
    for _ in range(3):
        last = python.send("comm_msg", {"comm_id": "none", "data": {}}, [bytes(30 << 20)])
    assert "was dropped" in python.collect(last, None).stream("stderr")
    python.manager.interrupt_kernel()
    python.collect(endless)
    assert python.run("x").text == "1"
