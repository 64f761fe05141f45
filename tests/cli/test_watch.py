"""`kpool run --watch`, as a person at an editor meets it."""

import contextlib
import signal
import subprocess
import sys

import pytest

from support import cell, descendants, kpool, notebook, printed, running, wait_for

IDLE = "Watching for changes"
DRAW = "import os; print(os.urandom(8).hex())"


class Watching:
    def __init__(self, process, log):
        self.process, self._log, self._read = process, log, 0

    def until(self, words=IDLE):
        """What it has printed since the last call, up to these words."""
        wait_for(lambda: words in self._log.read_text()[self._read :])
        news = self._log.read_text()[self._read :].partition(words)[0] + words
        self._read += len(news)
        return news


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "pyproject.toml").touch()
    return folder


@pytest.fixture
def watch(project, tmp_path):
    with contextlib.ExitStack() as ending:

        def start(*arguments):
            command = [sys.executable, "-P", "-m", "kernel_pool", "run", "--watch", *arguments]
            log = ending.enter_context((tmp_path / "log").open("w"))
            process = subprocess.Popen(
                command, cwd=project, stdout=log, stderr=log, preexec_fn=hear_ctrl_c
            )
            ending.callback(process.wait)
            ending.callback(process.terminate)
            return Watching(process, tmp_path / "log")

        yield start


def hear_ctrl_c():
    """A job that a shell has put in the background ignores it, and so do its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def save(path, *cells, **options):
    """By a rename from outside the project, so that a busy machine shows no half of a save."""
    notebook(path.parent.with_name("saving"), *cells, **options).replace(path)


def put(project, name, text):
    (saving := project.with_name("saving")).write_text(text)
    saving.replace(project / name)


def test_each_save_runs_the_affected_cells_and_updates_the_outputs(project, watch):
    (project / "data").mkdir()
    put(project, "data/a.txt", "one")
    put(project, "helper.py", "def show(x): print('old', x)")
    top = DRAW, "import helper", "text = open('data/a.txt').read()"
    save(project / "a.ipynb", *top, "helper.show(text)")
    watching, out = watch("a.ipynb", "-o", "out", "--report", "a.html"), project / "out/a.ipynb"
    assert "a.ipynb: running from the top (this is its first run)" in watching.until()
    drawn = printed(out).split()[0]

    save(project / "a.ipynb", *top, "helper.show(text.upper())")
    said = watching.until()
    assert "kept cells 1 to 3, saving " in said and "[4/4] cell 4: helper.show(text.upper" in said
    assert "\n        old ONE\n" in said and drawn not in said
    assert "[3/4]" not in said and printed(out) == f"{drawn}\nold ONE\n"

    put(project, "data/a.txt", "two")
    assert "(data/a.txt has changed since cell 3 used it)" in watching.until()
    assert printed(out) == f"{drawn}\nold TWO\n"

    put(project, "helper.py", "def show(x): 1 / 0")
    said = watching.until()
    assert "kept cell 1, " in said and "FAILED  a.ipynb" in said
    assert "ZeroDivisionError" in (project / "a.html").read_text()

    put(project, "helper.py", "def show(x): print('new', x)")
    assert "ok      a.ipynb" in watching.until() and printed(out) == f"{drawn}\nnew TWO\n"
    assert "ZeroDivisionError" not in (project / "a.html").read_text()

    family = descendants(watching.process.pid)
    watching.process.send_signal(signal.SIGINT)
    assert watching.process.wait() == 130
    wait_for(lambda: not running(family))


def test_a_half_written_file_gets_one_line_and_the_watch_goes_on(project, watch):
    save(path := project / "a.ipynb", "x = 1", "x")
    (watching := watch("a.ipynb")).until()
    (project / "half").write_text(path.read_text()[:50])
    (project / "half").replace(path)
    assert "a.ipynb: it is not valid JSON" in watching.until("Waiting for the next save")
    save(path, "x = 1", "x + 1")
    assert watching.until().split("\n")[1].startswith("a.ipynb: kept cell 1,")


def test_its_own_writes_and_unread_files_start_no_run(project, watch):
    own = "import os; os.listdir(); open('log', 'a+').write('x'); open('made', 'w').write('x')"
    (project / "other").mkdir()
    save(path := project / "a.ipynb", own, "print(1)")
    (watching := watch("a.ipynb", "--inplace", "--report", "a.html")).until()
    assert printed(path) == "1\n"
    put(project, "other/unread.txt", "new")
    save(path, own, "print(2)")
    watching.until()
    (project / "listed").touch()
    watching.until()
    assert (project / "log").read_text() == "xxx" and printed(path) == "2\n"


def test_a_file_that_is_removed_a_second_time_starts_a_run_again(project, watch):
    save(project / "a.ipynb", "import os\nif not os.path.exists('made'): open('made', 'w').close()")
    (watching := watch("a.ipynb")).until()
    for _ in range(2):
        (project / "made").unlink()
        watching.until()
        assert (project / "made").exists()


def test_a_save_interrupts_only_a_run_that_it_affects(project, watch):
    put(project, "data.txt", "one")
    put(project, "later.txt", "one")
    top = "text = open('data.txt').read()"
    # The cell makes the gate itself, so a write to it is no change of what the run has read.
    gate = (
        "import time; gate = open('gate', 'w+'); gate.write('-'); gate.flush()\n"
        "open('starts', 'a').write('x')\n"
        "while not gate.read(): time.sleep(0.01)"
    )

    def starts(count):
        wait_for(lambda: (project / "starts").exists() and read("starts") == "x" * count)

    def read(name):
        return (project / name).read_text()

    def let_through():
        with (project / "gate").open("a") as file:
            file.write("!")

    last = "print(text, open('later.txt').read())"
    save(path := project / "a.ipynb", top, gate, last)
    watching = watch("a.ipynb", "-o", "out")
    starts(1)
    put(project, "data.txt", "two")
    starts(2)
    save(path, top, f"{gate}  # edited", last)
    starts(3)
    put(project, "later.txt", "two")
    put(project, "unread.txt", "two")
    let_through()
    said = watching.until()
    assert read("starts") == "xxx" and printed(project / "out/a.ipynb") == "two two\n"
    assert said.count("[3/3]") == 1 and "STOPPED" not in said


def test_every_save_of_a_helper_stops_a_run(project, watch):
    put(project, "helper.py", "N = 1000")
    code = "import helper, time; open(f'began{helper.N}', 'w').close(); time.sleep(helper.N)"
    save(project / "a.ipynb", code)
    watching = watch("a.ipynb")
    for old, new in ((1000, 1001), (1001, 1002), (1002, 1003), (1003, 0)):
        wait_for((project / f"began{old}").exists)
        (project / "new").write_text(f"N = {new}")
        (project / "new").replace(project / "helper.py")
    assert "ok      a.ipynb" in watching.until()


def test_an_edit_below_lets_the_running_cell_finish_and_keeps_it(project, watch):
    slow = "import time; print(open('pipe', 'w').write('x')); time.sleep(5)"
    save(path := project / "a.ipynb", slow, "print('old')")
    watching = watch("a.ipynb", "-o", "out")
    wait_for((project / "pipe").exists)
    save(path, slow, "print('new')")
    said = watching.until("kept cell 1,") + watching.until()
    assert said.count("[1/2]") == 1 and printed(project / "out/a.ipynb") == "1\nnew\n"


def test_a_text_notebook_with_parameters_feeds_another_notebook(project, watch):
    text = "# %% tags=['parameters']\nn = 1\n# %%\nprint(n * {}, file=open('made', 'w'))\n"
    put(project, "a.py", text.replace("'parameters'", '"parameters"').format(2))
    save(project / "b.ipynb", "x = 1", "print(open('made').read())", cell("1 / 0", "slow"))
    watching = watch("a.py", "b.ipynb", "-p", "n", "5", "--skip-tag", "slow", "-o", "out")
    watching.until()
    assert printed(project / "out/b.ipynb") == "10\n\n"
    (project / "new").write_text(text.replace("'parameters'", '"parameters"').format(3))
    (project / "new").replace(project / "a.py")
    assert "b.ipynb: kept cell 1," in watching.until()
    assert printed(project / "out/b.ipynb") == "15\n\n"


def test_exit_handlers_and_threads_finish_as_in_any_run(project, watch):
    top = "import atexit; atexit.register(lambda: open('out', 'w').write(last))"
    save(path := project / "a.ipynb", top, "last = 'one'")
    (watching := watch("a.ipynb")).until()
    assert (project / "out").read_text() == "one"
    save(path, top, "last = 'two'")
    assert "kept cell 1," in watching.until() and (project / "out").read_text() == "two"
    for kept in ("kept cell 1,", "kept cells 1 to 2,"):
        save(path, top, "last = None")
        said = watching.until()
        assert kept in said and "An exit handler failed" in said


@pytest.mark.parametrize("flags", [["--cache"], ["--matrix", "n=1,2"], ["--json"], ["-j", "2"]])
def test_flags_that_do_not_go_with_it_are_refused(project, flags):
    save(project / "a.ipynb", "n")
    done = kpool("run", "--watch", "a.ipynb", *flags, cwd=project)
    assert done.returncode == 2 and f"leave out {flags[0]}, since --watch" in done.stderr
