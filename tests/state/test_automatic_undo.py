"""`Pool(undo=N)`: going back over cells with no checkpoint."""

import asyncio
import re
import threading
import time

import pytest

import kernel_pool as kp
from support import PATIENCE, descendants, running, succeeds, wait_for

POLICY = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE)
COUNTERS = {
    "python": ("n = 0", "n += 1"),
    "bash": ("declare -i n=0", "n+=1"),
    "sql": ("SET VARIABLE n = 0", "SET VARIABLE n = getvariable('n') + 1"),
}


@pytest.fixture(scope="module")
def undoing():
    with kp.Pool(POLICY, warm=0, undo=3) as pool:
        yield pool


@pytest.fixture
def session(undoing):
    with undoing.session() as opened:
        yield opened


def history(session):
    return session._session._context.undo


def pause(session):
    """As a person would, until the state has been copied. Returns the copy."""
    return wait_for(lambda: (saved := history(session)._present) and saved.is_kept and saved)


def lose(session, count):
    """End the state before the `count` last cells, as the supervisor does to free memory."""
    kernel = history(session).steps[-count].before.state.main.kernel
    session._portal._loop.call_soon_threadsafe(kernel.kill)
    wait_for(lambda: kernel.exited)


@pytest.mark.parametrize("language", COUNTERS)
@pytest.mark.quick
def test_it_goes_back_cell_by_cell_whether_or_not_they_waited(undoing, language):
    start, step = COUNTERS[language]
    with undoing.session(language) as session:
        for code in (start, step, step):
            succeeds(session, code)
        copy = pause(session)
        succeeds(session, step)
        assert history(session).last.before is copy
        assert session.undo().cells == [step] and session.get("n") == 2
        assert session.undo(2).cells == [step, step] and session.get("n") == 0
        assert [cell.source for cell in session.to_notebook().cells] == [start]
        succeeds(session, step)
        assert succeeds(session, "%undo").stdout.startswith(f"Undid [2] {step}\n")
        assert session.get("n") == 0


def test_the_async_form_and_a_call_that_is_cancelled():
    async def main():
        async with kp.AsyncPool(POLICY, warm=0, undo=2) as pool, pool.session() as session:
            await session.run("x = 1")
            started = asyncio.Event()
            code = "x = 2; print(flush=True)\nimport time; time.sleep(100)"
            task = asyncio.create_task(session.run(code, on_output=lambda _: started.set()))
            await started.wait()
            task.cancel()
            return (await session.undo()).cells == [code], await session.get("x")

    assert asyncio.run(main()) == (True, 1)


def test_it_never_goes_further_back_than_it_was_asked(session):
    for number in range(5):
        succeeds(session, f"x = {number}")
    with pytest.raises(kp.InvalidRequest, match=r"before \[2\] x = 1 is gone: only .* last 3"):
        session.undo(4)
    with pytest.raises(kp.InvalidRequest, match="cannot undo 6 cells, as the session has run 5"):
        session.undo(6)
    lose(session, 1)
    assert re.search("free memory.* work are 2, 3", session.run("%undo\nx = 9").message)
    assert session.get("x") == 4
    session.undo(2)
    assert session.get("x") == 2


def test_asking_for_its_help_is_no_cell_to_undo(session):
    for code in ("rows = [1]", "rows.clear()", "%undo?"):
        succeeds(session, code)
    assert succeeds(session, "%undo\nrows").value == [1]


def test_it_tells_cells_of_one_magic_apart_and_explains_a_mistyped_count(session):
    succeeds(session, "%%capture\n\nx = 1\ny = 2")
    assert "'two' is not a number of cells" in session.run("%undo two").message
    assert session.undo().message == "Undid [1] %%capture / x = 1 ..."


def test_undoing_a_cell_after_a_crash_says_that_the_state_is_further_back(session):
    for code in ("x = 1", "import os; os._exit(1)", "x"):
        session.run(code)
    assert session.undo().message.endswith("os._exit(1); %undo again goes back to before that")
    assert "again" not in session.undo().message and session.get("x") == 1


def test_bad_requests_name_the_remedy(session, python):
    for wrong in (0, -1, True, "2", None):
        with pytest.raises(kp.InvalidRequest, match="whole number of 1 or more"):
            session.undo(wrong)
    for wrong in (-1, 51, 1.5):
        with pytest.raises(kp.InvalidRequest, match=f"undo is {wrong}; give"):
            kp.AsyncPool(undo=wrong)
    assert "no cell to undo" in session.run("%undo").message
    assert "from 1 up" in session.run("%undo 0").message
    assert "--keep N, from 0 to 50" in session.run("%checkpoints --keep 51").message
    succeeds(python, "x = 1")
    with pytest.raises(kp.InvalidRequest, match=r"Pool\(undo=10\)"):
        python.undo()


def test_what_changed_between_cells_is_kept_before_a_cell_and_named_after_it(session):
    succeeds(session, "seen = []; add = seen.append")
    other = session.fork()
    other.set("merged", 3)
    for change in (
        lambda: session.set("given", 1),
        lambda: session.upload(b"2", "sent.txt"),
        lambda: session.call("add", 4),
        lambda: session.merge(other, ["merged"]),
    ):
        succeeds(session, "pass")
        pause(session)
        change()
        succeeds(session, "import os; os.system('rm -f *'); given = merged = seen = None")
        assert "between cells" not in session.undo().message
    assert succeeds(session, "[given, open('sent.txt').read(), merged, seen]").value == [
        1,
        "2",
        3,
        [4],
    ]
    session.set("given", 5)
    session.upload(b"", "more.txt")
    assert "went back too, made by: set, upload." in session.undo().message
    assert session.get("given") == 1
    other.close()


WORK = """
import asyncio, os, subprocess, threading, time
def poll():
    if not os.path.exists('{0}/go'):
        return True
    os.rename('{0}/go', '{0}/taken'), open('/tmp/done', 'w').close(), open('{0}/done', 'w').close()
def work():
    while poll(): time.sleep(0.01)
async def task():
    while poll(): await asyncio.sleep(0.01)
def timer():
    poll() and asyncio.get_running_loop().call_later(0.01, timer)
script = 'until mv {0}/go {0}/taken 2> /dev/null; do sleep 0.01; done; touch /tmp/done {0}/done'
"""


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=work, daemon=True).start()",
        "kept = asyncio.ensure_future(task())",
        "timer()",
        "child = subprocess.Popen(script, shell=True)",
    ],
)
def test_what_ran_in_the_background_before_a_cell_is_not_undone_with_it(undoing, tmp_path, start):
    with undoing.session(policy=POLICY.model_copy(update={"write": (tmp_path,)})) as session:
        succeeds(session, WORK.format(tmp_path) + start)
        # The session's own timer is earlier, so a copy that it orders has been made after this.
        later = threading.Event()
        loop = session._portal._loop
        loop.call_soon_threadsafe(loop.call_later, 0.1, later.set)
        wait_for(lambda: later.is_set() and history(session)._copying.done())
        (tmp_path / "go").touch()
        wait_for((tmp_path / "done").exists)
        succeeds(session, "os.remove('/tmp/done')")
        session.undo()
        assert succeeds(session, "os.path.exists('/tmp/done')").value is True


@pytest.mark.parametrize("code", ["import os; os._exit(1)", "import ctypes; ctypes.string_at(0)"])
def test_a_crash_offers_it(session, code):
    succeeds(session, "x = 1")
    assert session.run(f"x = 2; {code}").message.endswith("%undo goes back to before this cell")
    assert session.undo().cells == [f"x = 2; {code}"]
    after = succeeds(session, "x")
    assert (after.value, after.state_lost) == (1, False)


@pytest.mark.parametrize("later", [0, 2])
def test_a_crash_offers_only_a_state_that_its_files_allow(undoing, tmp_path, later):
    with undoing.session(policy=POLICY.model_copy(update={"workdir": tmp_path})) as session:
        succeeds(session, "import duckdb, os; x = 1")
        succeeds(session, "db = duckdb.connect('x.db'); db.execute('CREATE TABLE t (a INT)')")
        for _ in range(later):
            succeeds(session, "x += 1")
        said = session.run("db.execute('INSERT INTO t VALUES (1)'); os._exit(1)").message
        assert "x.db has changed since" in said and "before this cell" not in said
        if later:
            assert "%undo would be refused" in said
        else:
            assert "%undo 2 goes back to before [2] db =" in said
            assert succeeds(session, "%undo 2\nx").value == 1


@pytest.mark.parametrize("hoard", ["bytearray(1 << 50)", "while True: x.append(b'.' * (8 << 20))"])
def test_exhausted_memory_offers_it(undoing, hoard):
    with undoing.session(policy=POLICY.model_copy(update={"memory_mb": 300})) as session:
        succeeds(session, "x = 1")
        result = session.run(f"x = []\n{hoard}")
        assert result.status == "out_of_memory"
        assert result.message.endswith("%undo goes back to before this cell")
        assert succeeds(session, "%undo\nx").value == 1


@pytest.mark.parametrize("accident", ["import os; os._exit(1)", "del data"])
def test_it_brings_back_data_that_fills_most_of_the_memory(undoing, accident):
    with undoing.session(policy=POLICY.model_copy(update={"memory_mb": 500})) as session:
        succeeds(session, "data = b'x' * (280 << 20)")
        session.run(accident)
        succeeds(session, "import time; time.sleep(1)")  # in which the states are measured
        session.undo(2)
        assert succeeds(session, "len(data) >> 20").value == 280


def test_after_a_death_between_cells_it_offers_the_last_state_that_is_whole(session):
    succeeds(session, "x = 1")
    succeeds(session, "import threading; threading.Thread(target=threading.Event().wait).start()")
    kernel = session._session._state.main.kernel
    session._portal._loop.call_soon_threadsafe(kernel.kill)
    wait_for(lambda: kernel.exited)
    assert "%undo 2 goes back to before [2] import threading" in session.run("x").message
    assert succeeds(session, "%undo 2\nx").value == 1


def test_it_names_the_project_files_that_those_cells_changed(undoing, tmp_path):
    for name in ("gone.csv", "edited.py", "same.txt"):
        (tmp_path / name).write_text("old")
    with undoing.session(policy=POLICY.model_copy(update={"workdir": tmp_path})) as session:
        succeeds(session, "import os; open('earlier.txt', 'w').close()")
        succeeds(session, "os.mkdir('out'); open('out/a\\x1b[2J\\n', 'w').close()")
        succeeds(session, "os.remove('gone.csv'); open('/tmp/private', 'w').close()")
        ended, edited = time.time_ns(), tmp_path / "edited.py"
        wait_for(lambda: edited.write_text("new") and edited.stat().st_ctime_ns > ended)
        undone = session.undo(2)
        assert undone.files == ["gone.csv", "out/a\x1b[2J\n"]
        assert undone.message.endswith(r"left as they are: out/a\x1b[2J, gone.csv (removed)")
        assert succeeds(session, "os.path.exists('/tmp/private')").value is False
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "earlier.txt",
        "edited.py",
        "out",
        "same.txt",
    ]


def test_it_says_when_a_project_is_too_large_to_tell(undoing, tmp_path, monkeypatch):
    monkeypatch.setattr("kernel_pool.state.project_files._MAX_ENTRIES", 50)
    for number in range(6):
        (tmp_path / str(number)).touch()
    with undoing.session(policy=POLICY.model_copy(update={"workdir": tmp_path})) as session:
        succeeds(session, "1")
        assert "too many to tell of every change" in session.undo().message


def test_a_session_that_cannot_be_copied_says_so_once(undoing):
    with undoing.session("sql") as session:
        cells = ["ATTACH 'kept.duckdb'", "SELECT 1", "SELECT 2", "DETACH kept", "SELECT 3"]
        said = [succeeds(session, code).message for code in cells]
        assert [bool(each) for each in said] == [False, True, False, False, False]
        assert "cannot be copied" in said[1] and "DETACH" in said[1]
        session.undo()
        with pytest.raises(kp.InvalidRequest, match=r"DETACH kept is gone.*both write"):
            session.undo()


def test_a_kernel_that_cannot_fork_goes_back_only_to_a_checkpoint(undoing):
    with undoing.session("deno") as session:
        assert "%checkpoint --replay" in succeeds(session, "let n = 0").message
        assert not succeeds(session, "%checkpoint --replay\nn += 1").message
        succeeds(session, "n += 1")
        assert "%undo @1 goes back to checkpoint 1" in session.run("%undo").message
        assert succeeds(session, "%undo 2\nn").value == 0


def test_a_number_counts_cells_and_going_to_a_checkpoint_can_be_undone(session):
    assert "%undo @1 goes back to it" in succeeds(session, "x = 0\n%checkpoint").stdout
    for code in ("x = 1", "x = 2", "%checkpoints", "%atomic off"):
        succeeds(session, code)
    back = succeeds(session, "%undo 1\nx")
    assert back.value == 1 and "To go to checkpoint 1 instead, run %undo @1" in back.stdout
    assert succeeds(session, "%undo @1\nx").value == 0
    assert succeeds(session, "%undo\nx").value == 1
    assert succeeds(session, "x = 7\n%undo").ok and session.get("x") == 1
    saved = session.checkpoint()
    succeeds(session, "x = 8")
    session.rollback(saved)
    assert session.undo().cells == ["rollback(<Checkpoint 2>)"] and session.get("x") == 8


HELD = {
    "pipe": ("p = subprocess.Popen('cat', stdin=subprocess.PIPE)", "p.stdin.close(); p.wait()"),
    "port": (
        "s = socket.create_server(('127.0.0.1', 0)); address = s.getsockname()",
        "s.close(); socket.create_server(address)",
    ),
    "lock": (
        "f = open('a', 'w'); fcntl.flock(f, fcntl.LOCK_EX)",
        "f.close(); fcntl.flock(open('a'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
    ),
}


@pytest.mark.parametrize("what", HELD)
def test_the_states_hold_nothing_that_a_cell_lets_go(undoing, tmp_path, what):
    with undoing.session(policy=POLICY.model_copy(update={"workdir": tmp_path})) as session:
        succeeds(session, f"import fcntl, socket, subprocess; {HELD[what][0]}")
        succeeds(session, HELD[what][1])
        assert history(session).last.before.is_kept


def test_it_works_with_atomic_cells_and_what_hooks_remember():
    with kp.Pool(POLICY, warm=0, undo=3, hooks=["lint"]) as pool, pool.session() as session:
        succeeds(session, "%atomic on\nx = 1")
        succeeds(session, "y = 2")
        assert session.run("x = 3; 1 / 0").rolled_back
        assert not succeeds(session, "%checkpoints").findings
        session.undo(2)
        assert ["`y`" in each.message for each in session.run("print(x, y)").findings] == [True]


def test_a_race_that_is_adopted_is_a_cell(session):
    succeeds(session, "x = 1")
    session.race({"only": "x = 2; open('won', 'w').close()"}, adopt=True)
    session.undo()
    assert succeeds(session, "import os; [x, os.listdir()]").value == [1, []]


def test_the_list_has_each_state_with_its_cell_age_and_size(session):
    assert "No state is kept yet" in succeeds(session, "%checkpoints").stdout
    succeeds(session, "data = bytearray(b'.') * (40 << 20)")
    succeeds(session, "data = None")
    succeeds(session, "%checkpoint small")
    head, *rows = (
        re.split(r"  +", line) for line in succeeds(session, "%checkpoints").stdout.splitlines()
    )
    assert head == ["Go back with", "State", "Age", "Size"]
    assert [row[:2] for row in rows] == [
        ["%undo", "before [3] data = None"],
        ["%undo 2", "before [2] data = bytearray(b'.') * (40 << 20)"],
        ["%undo small", "after [3] data = None"],
    ]
    assert all(re.fullmatch(r"\d+ (s|min)", row[2]) for row in rows)
    assert [float(row[3].removesuffix(" MB")) > 40 for row in rows] == [True, False, False]


def test_a_fork_and_a_restart_begin_anew_and_a_trial_keeps_no_state(session):
    succeeds(session, "x = 1")
    with session.fork() as branch:
        succeeds(branch, "x = 2")
        assert branch.undo().cells == ["x = 2"]
        with pytest.raises(kp.InvalidRequest, match="no cell to undo"):
            branch.undo()
    assert not session.race({"a": "x = 3\n%undo"}).results["a"].ok
    session.restart()
    with pytest.raises(kp.InvalidRequest, match="no cell to undo"):
        session.undo()


def test_only_so_many_states_are_held_and_they_end_with_the_session(undoing):
    undoing.session().close()  # the template stays
    others = descendants()
    with undoing.session() as session:
        succeeds(session, "1")
        pause(session)
        rest = len(running(descendants() - others)) - 2
        for _ in range(12):
            succeeds(session, "1")
        pause(session)
        wait_for(lambda: len(running(descendants() - others)) == rest + 4)
        assert succeeds(session, "%checkpoints --keep 0").stdout == "%undo is off.\n"
        wait_for(lambda: len(running(descendants() - others)) == rest)
        succeeds(session, "%checkpoints --keep 5\n1")
        succeeds(session, "2")
        assert session.undo().cells == ["2"]
    wait_for(lambda: not running(descendants() - others))


def test_the_last_state_gives_way_to_a_cell_that_replaces_what_it_holds(undoing):
    fill = "for each in blocks:\n    each[:] = b'{}' * len(each); time.sleep(0.1)"
    with undoing.session(policy=POLICY.model_copy(update={"memory_mb": 400})) as session:
        succeeds(session, "import time; blocks = [bytearray(8 << 20) for _ in range(28)]")
        succeeds(session, fill.format("a").replace("0.1", "0"))
        succeeds(session, fill.format("b"))
        with pytest.raises(kp.InvalidRequest, match="dropped to free memory"):
            session.undo()
        assert succeeds(session, "blocks[-1][-1]").value == ord("b")
