"""Checkpoints and atomic cells."""

import gc
import sys

import psutil
import pytest

import kernel_pool as kp
from support import descendants, running, succeeds, wait_for

COUNTERS = {
    "python": ("n = 0", "n += 1", "n += 1; 1 / 0"),
    "bash": ("declare -i n=0", "n+=1", "n+=1; false"),
    "sql": (
        "SET VARIABLE n = 0",
        "SET VARIABLE n = getvariable('n') + 1",
        "SET VARIABLE n = 99; CREATE TABLE t (a INT); FROM missing",
    ),
    "deno": ("let n = 0", "n += 1", "n += 1; missing()"),
}


@pytest.mark.parametrize("language", COUNTERS)
@pytest.mark.quick
def test_a_session_goes_back_and_forward_to_any_checkpoint(open_session, language):
    session, (start, step, _) = open_session(language), COUNTERS[language]
    saved = []
    for code in (start, step, step):
        succeeds(session, code)
        saved.append(session.checkpoint(replay=True))
    for number in (0, 2) if language == "deno" else (0, 2, 1, 1, 0):
        session.rollback(saved[number])
        assert session.get("n") == number and len(session.to_notebook().cells) == number + 1
        succeeds(session, step)


@pytest.mark.parametrize("language", COUNTERS)
@pytest.mark.quick
def test_an_atomic_cell_that_fails_changes_no_variable(open_session, language):
    session, (start, step, failing) = open_session(language), COUNTERS[language]
    succeeds(session, start)
    assert not succeeds(session, step, atomic=True, replay=True).rolled_back
    result = session.run(failing, atomic=True, replay=True)
    assert (result.status, result.rolled_back, result.state_lost) == ("error", True, False)
    assert "variables are as they were" in result.message and session.get("n") == 1
    if language == "sql":
        assert not session.run("FROM t").ok


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("while True: pass", "timeout"),
        ("import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass", "timeout"),
        ("import ctypes; ctypes.string_at(0)", "crashed"),
        ("import os; os._exit(3)", "crashed"),
        ("import os; os.killpg(0, 9)", "crashed"),
        ("raise SystemExit(2)", "error"),
    ],
)
def test_however_it_ends(python, ending, status):
    succeeds(python, "data = [1]; numbers = iter(range(9))")
    limit = 0.3 if status == "timeout" else None
    result = python.run(
        f"data.append(next(numbers)); new = 1\n{ending}", atomic=True, timeout=limit
    )
    assert (result.status, result.rolled_back, result.state_lost) == (status, True, False)
    after = succeeds(python, "[data, next(numbers), 'new' in dir()]")
    assert after.value == [[1], 0, False] and not after.state_lost


def test_the_original_runs_an_atomic_cell_and_keeps_its_threads(python):
    start = "import concurrent.futures as f, os, random; workers = f.ThreadPoolExecutor(1, 'w')\n"
    pid = succeeds(python, start + "random.seed(1); workers.submit(os.getpid).result()").value
    assert succeeds(python, "workers.submit(os.getpid).result()", atomic=True).value == pid
    result = python.run("random.random(); 1 / 0", atomic=True)
    assert "did not survive" not in result.message
    assert succeeds(python, "workers.submit(os.getpid).result()").value != pid
    assert succeeds(python, "random.random() == random.Random(1).random()").value


def test_a_cell_that_can_have_no_snapshot_does_not_run(open_session):
    session = open_session("sql")
    succeeds(session, "ATTACH 'kept.duckdb'")
    with pytest.raises(kp.CannotFork, match="DETACH"):
        session.run("CREATE TABLE t (a INT)", atomic=True)
    assert not succeeds(session, "CREATE TABLE t (a INT)").state_lost


def test_a_rollback_removes_and_ends_what_was_made_since(python):
    saved = python.checkpoint()
    code = "import subprocess; open('made', 'w').close(); subprocess.Popen(['sleep', '600']).pid"
    pid = succeeds(python, code).value
    python.rollback(saved)
    check = f"import os; [os.path.exists('made'), os.path.exists('/proc/{pid}')]"
    assert succeeds(python, check).value == [False, False]


def test_a_checkpoint_outlives_a_crash_and_a_restart(python):
    python.set("x", 1)
    saved = python.checkpoint()
    for lose in (lambda: python.run("import os; os._exit(1)"), python.restart):
        lose()
        python.rollback(saved)
        assert succeeds(python, "x").state_lost is False


def test_the_least_recently_used_checkpoints_go_first():
    with kp.Pool(warm=0, max_checkpoints=2) as pool, pool.session() as session:
        first, second = session.checkpoint(), session.checkpoint()
        session.rollback(first)
        third = session.checkpoint()
        with pytest.raises(kp.InvalidRequest, match=r"checkpoint 2 is gone.*raise max_checkpoints"):
            session.rollback(second)
        third.release()
        with pytest.raises(kp.InvalidRequest, match="was released"):
            session.rollback(third)
        for wrong in (session.fork().checkpoint(), 1, None):
            with pytest.raises(kp.InvalidRequest, match="not a checkpoint of this session"):
                session.rollback(wrong)
        session.rollback(first)


def test_two_hundred_rollbacks_leak_nothing(open_session):
    open_session().close()  # the template stays
    others = descendants()
    session = open_session()
    succeeds(session, "data = bytearray(1 << 20)")
    saved = session.checkpoint()

    def measure(rounds):
        for _ in range(rounds):
            succeeds(session, "data[::4096] = bytes(256)")
            session.rollback(saved)
        assert session.run("1 / 0", atomic=True).rolled_back
        succeeds(session, "1")
        gc.collect()
        ours = descendants() - others
        memory = sum(each.memory_full_info().uss for each in ours)
        descriptors = sum(each.num_fds() for each in (*ours, psutil.Process()))
        return len(ours), descriptors, memory, sys.getallocatedblocks()

    before, after = measure(10), measure(200)
    assert after[0] == before[0] and after[1] <= before[1]
    assert after[2] - before[2] < 2 << 20 and after[3] - before[3] < 1000


def test_atomic_cells_leave_no_snapshot(python):
    succeeds(python, "1")
    before = descendants()
    for _ in range(20):
        succeeds(python, "1", atomic=True)
    wait_for(lambda: not running(descendants() - before))
    assert len(descendants() - before) < 5


def test_a_rollback_by_replay_restores_a_database_that_is_written_through_a_mapping(open_session):
    session = open_session("ipykernel")
    opening = "import sqlite3; db = sqlite3.connect('db', isolation_level=None)"
    making = "db.execute('pragma journal_mode=wal'); db.execute('create table if not exists t(a)')"
    succeeds(session, f"{opening}; {making}; db.execute('insert into t values (1)')")
    saved = session.checkpoint(replay=True)
    succeeds(session, "db.execute('insert into t values (2)')")
    session.rollback(saved)
    succeeds(session, "db.execute('insert into t values (3)'); db.close()")
    rows = "print([a for a, in sqlite3.connect('db').execute('select * from t')])"
    assert succeeds(session, rows).stdout == "[1, 3]\n"


def test_a_very_long_list_of_new_files_is_cut_and_harms_nothing(open_session):
    session = open_session(output_mb=1)
    folder = "/".join(["d" * 250] * 11)
    code = f"import os; os.makedirs({folder!r})\nfor n in range(9000): open(f'{folder}/{{n}}', 'w')"
    assert 100 < len(succeeds(session, code).files) < 9000
    assert succeeds(session, "n").value == 8999
