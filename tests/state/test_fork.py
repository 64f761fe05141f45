import asyncio
import threading

import pytest

import kernel_pool as kp
from support import PATIENCE, descendants, running, succeeds, tool_python, wait_for

STATE = """
import logging, sqlite3, threading
numbers = (n * n for n in range(100))
next(numbers)
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
step, lock, data = counter(), threading.Lock(), [1]
database = sqlite3.connect(':memory:')
database.execute('CREATE TABLE t AS SELECT 7 AS n')
logging.basicConfig(level='INFO', format='%(message)s')
"""
USE = "data.append(step()); next(numbers), data, database.execute('SELECT n FROM t').fetchone()[0]"


@pytest.mark.quick
def test_a_branch_has_the_state_and_goes_its_own_way(python):
    succeeds(python, STATE)
    branch = python.fork()
    assert branch.left_behind == ()
    assert [succeeds(branch, USE).text for _ in range(2)] == ["(1, [1, 1], 7)", "(4, [1, 1, 2], 7)"]
    assert succeeds(python, USE).text == "(1, [1, 1], 7)"
    assert [cell.source for cell in branch.to_notebook().cells] == [STATE, USE, USE]
    assert [cell.source for cell in python.to_notebook().cells] == [STATE, USE]


@pytest.mark.quick
def test_forks_can_fork_and_outlive_their_parents(python):
    line = [python]
    for depth in range(20):
        succeeds(line[-1], f"depth = {depth}")
        line.append(line[-1].fork(read_only=depth > 1))
    assert line[1].parent is python and python.children == [line[1]]
    for each in line[1:-1]:
        each.close()
    assert line[-1].parent is python
    python.close()
    assert line[-1].parent is None and line[-1].get("depth") == 19


def test_the_sandbox_ends_with_its_last_branch(pool, open_session):
    open_session().close()  # the template stays
    before = descendants()
    session = open_session()
    branch = session.fork()
    branch.checkpoint()
    made = descendants() - before
    supervisors = {each for each in made if each.parent() not in made}
    session.close()
    assert running(made - supervisors)
    branch.close()
    assert not running(made - supervisors)
    wait_for(lambda: not running(supervisors))  # its link closes while it is still exiting


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("how", ["restart", "crash"])
def test_the_end_of_one_kernel_takes_its_children_and_spares_the_other(python, victim, how):
    succeeds(python, "import os, subprocess")
    pair = [python, python.fork()]
    start = "child = subprocess.Popen(['sleep', '600'], start_new_session=True); child.pid"
    pids = [succeeds(each, start).value for each in pair]
    if how == "restart":
        pair[victim].restart()
    else:
        assert pair[victim].run("os.kill(os.getpid(), 9)").status == "crashed"
    alive = succeeds(pair[1 - victim], f"[os.path.exists(f'/proc/{{n}}') for n in {pids}]").value
    assert alive == [bool(victim), not victim]
    assert pair[victim].run("child").error.name == "NameError"


def test_branches_run_at_once_and_are_interrupted_apart(python):
    branch, results = python.fork(files="shared"), []
    waiting = "import os, time\nprint('began')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    began = threading.Event()
    thread = threading.Thread(
        target=lambda: results.append(branch.run(waiting, on_output=lambda _: began.set()))
    )
    thread.start()
    assert began.wait(PATIENCE)
    assert python.run("while True: pass", timeout=0.1).status == "timeout"
    assert succeeds(python, "print('mine'); open('go', 'w').close()").stdout == "mine\n"
    thread.join()
    assert (results[0].status, results[0].stdout) == ("ok", "began\n")


def test_every_kind_of_output_and_input_reaches_the_right_session(python):
    succeeds(python, STATE + "import asyncio, os, sys; out = sys.stdout")
    branch = python.fork()
    code = "logging.info('logged'); print('kept', file=out); os.system('echo raw')\n!echo shell\n"
    code += "await asyncio.sleep(0.01)\n%who list\ninput()"
    for each, word in ((branch, "a"), (python, "b")):
        result = succeeds(each, code, stdin=word)
        assert (result.stdout.split(), result.stderr) == (
            ["kept", "raw", "shell", "data"],
            "logged\n",
        )
        assert result.value == word
    assert branch.run("await asyncio.sleep(600)", timeout=0.1).state_lost is False


@pytest.mark.parametrize(
    "before", ["%%bash\ntrue", "%%bash --bg\nsleep 600", "await asyncio.to_thread(int)"]
)
def test_the_kernel_s_own_threads_work_in_a_branch(python, before):
    succeeds(python, "import asyncio")
    succeeds(python, before)
    branch = python.fork()
    assert bool(branch.left_behind) == ("--bg" in before)
    for each in (branch, python):
        assert succeeds(each, "%%bash\necho hi").stdout == "hi\n"
        assert succeeds(each, "await asyncio.to_thread(int, '1')").value == 1


def test_background_tasks_go_on_in_both(python):
    succeeds(
        python,
        "import asyncio\nqueue = asyncio.Queue()\nasync def work(): return await queue.get() * 2\n"
        "task = asyncio.ensure_future(work())",
    )
    branch = python.fork()
    code = "await asyncio.to_thread(asyncio.get_running_loop().call_soon_threadsafe, queue.put_nowait, {})\nawait task"
    assert [succeeds(each, code.format(n)).value for n, each in enumerate((branch, python))] == [
        0,
        2,
    ]


def test_it_works_after_real_use_of_the_scientific_stack(open_session):
    session = open_session(env={"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"})
    work = """
frame = pandas.DataFrame(points @ numpy.eye(8))
inertia = KMeans(3, n_init=1, random_state=0).fit(frame).inertia_
squares = joblib.Parallel(2)(joblib.delayed(pow)(n, 2) for n in range(4))
frame[0].plot(); plt.show()
slider.value += 1
display(slider)
round(inertia), squares, slider.value, len(pandas.read_parquet(io.BytesIO(frame.to_parquet())))
"""
    set_up = """
import io, ipywidgets, joblib, numpy, pandas, matplotlib.pyplot as plt
from sklearn.cluster import KMeans
points, slider = numpy.random.default_rng(0).random((3000, 8)), ipywidgets.IntSlider()
"""
    first = succeeds(session, set_up + work)
    branch = session.fork()
    assert branch.left_behind == ()
    theirs = succeeds(branch, work)
    assert theirs.text == first.text.replace("9], 1,", "9], 2,") != first.text
    succeeds(session, "KMeans(3, n_init=1).fit(frame); joblib.Parallel(2)([joblib.delayed(int)()])")
    kinds = {kind for output in theirs.outputs for kind in output.get("data", ())}
    assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= kinds
    assert "IntSliderModel" in str(branch.to_notebook().metadata.widgets)


def test_random_state_is_copied_unless_it_is_reseeded(python):
    succeeds(
        python, "import random, numpy; mine = random.Random(1); rng = numpy.random.default_rng(1)"
    )
    draw = "[random.random(), numpy.random.rand(), mine.random(), rng.random()]"
    same, other, another = python.fork(), python.fork(reseed=True), python.fork(reseed=True)
    drawn = [succeeds(each, draw).value for each in (python, same, other, another)]
    assert drawn[0] == drawn[1]
    assert len({number for numbers in drawn[1:] for number in numbers}) == 12


def test_open_files_and_shared_memory_are_each_branch_s_own(python):
    succeeds(
        python,
        """
import mmap, multiprocessing
open('lines', 'w').write('abc')
lines = open('lines', 'rb', 0); lines.read(1)
log = open('log', 'w'); log.write('once')
memory, number = mmap.mmap(-1, 4096), multiprocessing.Value('i', 1)
""",
    )
    code = "memory[0] += 1; number.value += 1; log.write('.'); log.flush(); lines.read(1), memory[0], number.value"
    assert [succeeds(each, code).text for each in (python.fork(), python)] == ["(b'b', 1, 2)"] * 2
    assert python.download("log") == b"once."


def test_a_log_in_shared_files_gets_the_lines_of_both(python):
    succeeds(python, "log = open('log', 'w'); log.write('once')")
    for each in (python.fork(files="shared"), python):
        succeeds(each, "log.write('.'); log.flush()")
    assert python.download("log") == b"once.."


def test_exit_handlers_wait_for_the_last_kernel(python):
    succeeds(python, "import os, tempfile; folder = tempfile.TemporaryDirectory()")
    branch = python.fork(files="shared")
    succeeds(branch, "1")
    branch.close()
    assert succeeds(python, "os.path.isdir(folder.name)").value


def test_sql_forks_its_tables(open_session):
    session = open_session("sql")
    succeeds(session, "CREATE TABLE t AS FROM range(1000000); CREATE TEMP MACRO two() AS 2")
    branch, count = session.fork(), "SELECT count(*) // two() FROM t"
    succeeds(branch, "DELETE FROM t WHERE range >= 10")
    assert [succeeds(each, count).text.split()[-3] for each in (branch, session)] == ["5", "500000"]
    succeeds(session, "ATTACH 'kept.duckdb' AS kept")
    with pytest.raises(kp.CannotFork, match=r"both write to .*kept.duckdb; DETACH it"):
        session.fork()
    succeeds(session, "DETACH kept")
    assert "500000" in succeeds(session.fork(), count).text


def test_bash_forks_its_variables_functions_and_folder(open_session):
    session = open_session("bash")
    succeeds(
        session,
        """
text=$'it\\'s $(echo no)\\n'; list=(a 'b c'); declare -A map=([k]=v); export SEEN=1; readonly fixed=2
greet() { echo "hi $1"; }; shopt -s nullglob; set -o pipefail; umask 027; ulimit -n 1500; unset HOME
mkdir 'a b'; cd 'a b'; sleep 600 &
""",
    )
    show = "declare -p text list map SEEN fixed; greet you; shopt -p nullglob; set +o; umask; ulimit -n; echo ${HOME-none} $PWD; pwd -P"
    branch = session.fork()
    assert succeeds(branch, show).stdout == (before := succeeds(session, show).stdout)
    assert branch.left_behind == ("the child process 'sleep'",)
    succeeds(branch, "text=; unset -f greet; cd ..")
    assert succeeds(session, show).stdout == before


@pytest.mark.parametrize(
    ("language", "code"), [("deno", "let n = 1"), ("ipykernel", "n = 1")], ids=["deno", "ipykernel"]
)
def test_other_kernels_refuse_unless_asked_to_replay(open_session, language, code):
    session = open_session(language)
    succeeds(session, code)
    session.set("given", 10)
    assert not session.run("n += given; missing()").ok
    for attempt in (
        session.fork,
        session.checkpoint,
        lambda: session.run("n = 0", atomic=True),
        lambda: session.race({"a": "n = 0"}),
    ):
        with pytest.raises(
            kp.CannotFork, match=rf"{language} kernel cannot be forked.*replay=True"
        ):
            attempt()
    branch = session.fork(replay=True)
    assert succeeds(branch, "n += 1; n").value == 12 and session.get("n") == 11


@pytest.mark.parametrize("environment", ["venv", "conda"])
def test_older_interpreters_and_ipykernels_fork_too(open_session, environment):
    session = open_session(python=tool_python(environment))
    session.set("x", [b"\0", 2**70])
    assert session.run("x = 1 / 0", atomic=True).rolled_back
    assert session.race({"a": "y = x"}, adopt=True).winner == "a"
    assert session.fork(read_only=True).get("y") == [b"\0", 2**70]


def test_a_fork_that_fails_leaves_the_session_as_it_was(open_session, monkeypatch):
    session = open_session(processes=8)
    session.set("x", 1)
    with pytest.raises(kp.CannotFork, match="limit of processes"):
        for _ in range(9):
            session.fork()
    session.children[0].close()
    monkeypatch.setattr("kernel_pool.state.state.MAX_KERNELS", 2)
    with pytest.raises(kp.CannotFork, match="limit of 2 branches and checkpoints"):
        session.checkpoint()
    assert session.get("x") == 1


def test_named_branches_are_sessions_of_the_pool(pool, python):
    forks = pool.stats().forks
    branch = python.fork(name="idea")
    assert pool.session(name="idea") is branch
    with pytest.raises(kp.InvalidRequest, match="named 'idea' is open"):
        python.fork(name="idea")
    stats = pool.stats()
    assert stats.forks == forks + 1
    assert [each.parent for each in stats.live if each.name == "idea"] == [python.id]


def test_hooks_see_a_branch_s_cells_and_can_fork():
    class Trial:
        def after_cell(self, cell, result):
            seen.append(cell.code)
            if cell.code == "x = 1":
                with cell.session.fork(read_only=True) as branch:
                    seen.append(branch.run("x += 1; x").value)

    seen = []
    with kp.Pool(hooks=[Trial()], warm=0) as pool, pool.session() as session:
        session.run("x = 1")
        assert session.fork().run("x").value == 1
    assert seen[0] == "x = 1" and seen[-2:] == [2, "x"]


def test_cancelling_at_any_moment_leaves_no_process():
    async def main():
        async with kp.AsyncPool(warm=0) as pool, pool.session() as session:
            await session.run("x = 1")
            saved = await session.checkpoint()
            count = len(descendants())
            for call in (
                session.fork,
                session.checkpoint,
                lambda: session.rollback(saved),
                lambda: session.run("x = 2; import time; time.sleep(0.02); 1 / 0", atomic=True),
                lambda: session.race({"a": "x = 3", "b": "x = 4"}),
            ):
                for delay in (0, 0.0005, 0.002, 0.004, 0.008, 0.016, 0.032):
                    task = asyncio.ensure_future(call())
                    await asyncio.sleep(delay)
                    task.cancel()
                    [made] = await asyncio.gather(task, return_exceptions=True)
                    assert not isinstance(made, Exception)
                    if isinstance(made, kp.AsyncSession):
                        await made.close()
                    if isinstance(made, kp.Checkpoint):
                        made.release()
                    assert await session.get("x") == 1
            await asyncio.to_thread(wait_for, lambda: len(running(descendants())) <= count)
            assert pool.stats().sessions == 1

    asyncio.run(main())
