"""The forked Python kernel: a fork must behave like a new process."""

import sys

import pytest

import kernel_pool as kp
from support import PATIENCE, SANDBOXES, succeeds, tool_python

STACK = ["numpy.random", "pandas", "matplotlib.pyplot", "multiprocessing", "joblib"]
# In one worker each, so that the stack is loaded once.
IN_EACH = [pytest.param(name, marks=pytest.mark.xdist_group(f"{name}-stack")) for name in SANDBOXES]


@pytest.fixture(scope="module", params=IN_EACH)
def preloaded(request):
    with kp.Pool(kp.Policy(sandbox=request.param, timeout=PATIENCE), preload=STACK) as pool:
        yield pool


def test_preload_means_already_imported_and_binds_no_name(preloaded):
    with preloaded.session() as session:
        code = f"import sys; [name in sys.modules for name in {STACK}], 'pandas' in globals()"
        assert succeeds(session, code).value == [[True] * len(STACK), False]


def test_a_warm_kernel_shows_no_sign_of_having_been_prepared(preloaded):
    preloaded.wait_ready()
    with preloaded.session() as session:
        result = succeeds(session, "len(In), len(Out), _")
        assert result.value == [2, 0, ""] and result.outputs[0]["execution_count"] == 1


def test_each_fork_has_its_own_random_state(preloaded):
    draw = (
        "import multiprocessing, numpy, random, tempfile, uuid, os\n"
        "[numpy.random.rand(), random.random(), os.path.basename(tempfile.mktemp()),"
        " str(uuid.uuid4()), multiprocessing.current_process().authkey.hex()]"
    )
    with preloaded.session() as one, preloaded.session() as two:
        draws = [succeeds(one, draw).value, succeeds(two, draw).value]
        one.restart()
        draws.append(succeeds(one, draw).value)
    assert all(len(set(values)) == 3 for values in zip(*draws, strict=True))


def test_each_fork_has_its_own_folders_variables_and_settings(preloaded):
    setup = (
        "import os, tempfile, pandas\nfolders = ['.', tempfile.gettempdir(), os.environ['HOME']]\n"
    )
    with preloaded.session() as one, preloaded.session() as two:
        succeeds(
            one,
            setup + "for folder in folders: open(f'{folder}/mine', 'w').close()\n"
            "os.environ['MINE'] = '1'; pandas.options.display.max_rows = 3; v = 1\n%store v",
        )
        look = (
            "[os.path.exists(f'{folder}/mine') for folder in folders] + ['MINE' in os.environ,"
            " pandas.options.display.max_rows == 3, 'autorestore/v' in get_ipython().db]"
        )
        assert succeeds(one, look).value == [True] * 6
        assert succeeds(two, setup + look).value == [False] * 6
        assert succeeds(two, "str(_dh[0]) == os.getcwd() == os.environ['PWD']").value is True


def test_preloaded_libraries_know_that_they_are_in_a_notebook(preloaded):
    with preloaded.session() as session:
        plot = succeeds(session, "import matplotlib.pyplot as plt; plt.plot([1, 2]);")
        assert [list(output["data"]) for output in plot.outputs] == [["text/plain", "image/png"]]
        assert succeeds(session, "import pandas; pandas.options.display.max_columns").value == 20


def test_threads_and_processes_work_in_a_fork(preloaded):
    with preloaded.session() as session:
        code = (
            "import multiprocessing, numpy\nfrom concurrent.futures import ThreadPoolExecutor\n"
            "def trace(n): return int((numpy.eye(n) @ numpy.eye(n)).trace())\n"
            "with multiprocessing.get_context('fork').Pool(2) as p, ThreadPoolExecutor() as t:\n"
            "    found = p.map(trace, [300, 400]), list(t.map(trace, [500]))\nfound"
        )
        assert succeeds(session, code).value == [[300, 400], [500]]


def test_joblib_runs_jobs_in_other_processes(preloaded):
    with preloaded.session() as session:
        code = (
            "import os; from joblib import Parallel, delayed\n"
            "os.getpid() in Parallel(2)([delayed(os.getpid)()] * 2)"
        )
        assert succeeds(session, code).value is False


def test_a_local_module_can_be_preloaded_from_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text("print('noise'); answer = 42")
    with kp.Pool(kp.Policy(workdir=tmp_path), preload=["mine"]) as pool, pool.session() as session:
        result = succeeds(session, "import sys; sys.modules['mine'].answer")
    assert (result.value, result.stdout) == (42, "")


def test_a_preload_that_is_missing_is_named():
    with kp.Pool(preload=["no_such_module"]) as pool:
        for call in (pool.wait_ready, pool.session):
            with pytest.raises(kp.InvalidRequest, match=r"cannot preload no_such_module.*install"):
                call()


def test_an_untested_ipykernel_runs_unmodified_with_a_notice(sandbox, caplog, monkeypatch):
    monkeypatch.setattr("kernel_pool.kernels.launcher._said", set())
    policy = kp.Policy(sandbox=sandbox, python=tool_python("uv"))
    with kp.Pool(policy, preload=["wave"], warm=0) as pool, pool.session() as session:
        code = "import sys; type(get_ipython().kernel).__name__, 'wave' in sys.modules"
        assert succeeds(session, code).value == ["IPythonKernel", True]
    assert caplog.text.count("not tested on ipykernel 6.28.0") == 1


def test_output_keeps_its_true_order(python):
    code = "import os\nprint('a'); os.system('echo b'); print('c'); display(1); os.write(1, b'd');"
    shown = [o.get("text") or o["data"]["text/plain"] for o in succeeds(python, code).outputs]
    assert shown == ["a\nb\nc\n", "1", "d"]


def test_text_left_in_a_c_buffer_stays_with_its_cell(python):
    code = "import ctypes, sys; ctypes.CDLL(None).printf(b'C '); sys.__stdout__.write('raw');"
    assert succeeds(python, code).stdout == "C raw"


def test_many_writers_at_once_lose_nothing(python):
    code = (
        "import multiprocessing, sys, threading\n"
        "def shout(letter):\n"
        "    for _ in range(200): sys.stdout.write(letter * 50); display(letter * 9000)\n"
        "workers = [multiprocessing.get_context('fork').Process(target=shout, args=c) for c in 'ab']\n"
        "workers += [threading.Thread(target=shout, args=c) for c in 'cd']\n"
        "for w in workers: w.start()\nfor w in workers: w.join()"
    )
    result = succeeds(python, code)
    assert [result.stdout.count(letter) for letter in "abcd"] == [10_000] * 4
    shown = [output["data"]["text/plain"] for output in result.outputs if "data" in output]
    assert sorted(shown) == [repr(letter * 9000) for letter in "abcd" for _ in range(200)]


def test_text_that_is_not_valid_unicode_is_replaced(python):
    result = succeeds(python, "import os; print('a\\ud800b'); os.write(1, b'\\xff'); '\\udc80'")
    assert result.stdout == "a?b\n\ufffd"
    assert result.model_dump_json()


@pytest.mark.parametrize("code", ["import asyncio; await asyncio.sleep(600)", "!sleep 600"])
def test_a_sleeping_cell_can_be_stopped_without_loss(open_session, code):
    result = open_session().run(code, timeout=1)
    assert (result.status, result.state_lost) == ("timeout", False)


def test_a_cell_stuck_in_c_code_is_killed(python):
    result = python.run("print('so far', end=''); sum(range(10**15))", timeout=1)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "so far", True)


def test_a_cell_that_catches_the_interrupt_is_still_late(python):
    code = "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: pass"
    assert python.run(code, timeout=1).status == "timeout"


@pytest.mark.parametrize("language", ["python", "ipykernel"])
def test_sys_exit_gives_the_exit_code(pool, language):
    wanted = {"0": ("ok", 0), "": ("ok", 0), "3": ("error", 3), "'why'": ("error", 1)}
    with pool.session(language) as session:
        for code, outcome in wanted.items():
            result = session.run(f"import sys; sys.exit({code})")
            assert (result.status, result.exit_code, result.state_lost) == (*outcome, False), code


def test_exit_replaces_the_kernel(python):
    assert succeeds(python, "x = 1; exit()").state_lost
    assert succeeds(python, "import time; time.sleep(0.3); 'x' in globals()").value is False


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.close(); sys.stderr.close(); sys.stdin.close()",
        "import asyncio\nfor task in asyncio.all_tasks(): task.cancel()",
        "import os\nif pid := os.fork(): os.waitpid(pid, 0)",
        "import os; os.set_blocking(1, False); print('x' * 1_000_000)",
        "%reset -f",
    ],
)
def test_the_kernel_survives_a_careless_cell(python, code):
    succeeds(python, code)
    result = succeeds(python, "print('fine')")
    assert (result.stdout, result.state_lost) == ("fine\n", False)


def test_input_and_sys_stdin_share_one_input(python):
    code = "import sys; [sys.stdin.readline(), input(), sys.stdin.readline()]"
    assert succeeds(python, code, stdin="a\nb\nc\nunread\n").value == ["a\n", "b", "c\n"]
    assert python.run("input()").error.name == "EOFError"


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("(1, True, None)", [1, True, None]),
        ("2**80", 2**80),
        ("import numpy; numpy.float32(0.5), numpy.int8(3)", [0.5, 3]),
        ("list(range(2000))", list(range(2000))),
        ("float('nan')", None),
        ("{1: 2}", None),
        ("{1}", None),
        ("'x' * 300_000", None),
        ("a = []; a.append(a); a", None),
        ("class A:\n    def __repr__(self): return '1'\nA()", None),
        ("5;", None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_value_is_given_only_for_small_plain_data(python, code, value):
    assert succeeds(python, code).value == value


def test_the_line_is_the_deepest_in_this_cell(python):
    succeeds(python, "\n" * 8 + "def earlier(): 1 / 0")
    assert python.run("\n\ndef here():\n    earlier()\nhere()").error.line == 4


def test_closing_finishes_files_and_exit_handlers(open_session, tmp_path):
    with open_session(workdir=tmp_path) as session:
        succeeds(
            session,
            "import atexit, pathlib, sys\nsys.kept = open('left-open', 'w'); sys.kept.write('saved')\n"
            "atexit.register(pathlib.Path('handler').touch)",
        )
    assert (tmp_path / "left-open").read_text() == "saved" and (tmp_path / "handler").exists()


def test_the_kernel_has_one_thread(python):
    assert succeeds(python, "import os; len(os.listdir('/proc/self/task'))").value == 1
    assert succeeds(python, "import sys; sys.executable").value == sys.executable


def test_help_is_an_output_and_an_error_in_showing_a_value_has_its_name(python):
    assert "Return the number of items" in succeeds(python, "len?").outputs[0]["data"]["text/plain"]
    assert python.run("10**5000").error.name == "ValueError"


def test_an_interrupt_waits_for_the_callbacks_that_would_swallow_it(python):
    swallowing = "lambda: os.kill(os.getpid(), 2) or time.sleep(0.01)"
    succeeds(python, f"import os, time; get_ipython().events.register('pre_execute', {swallowing})")
    result = python.run("print('ran')")
    assert (result.error.name, result.stdout) == ("KeyboardInterrupt", "")
