"""`kpool run --pdb`, on a real terminal and on a pipe."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from support import PATIENCE, descendants, kpool, notebook, running, saved, tool_python, wait_for

SECRET = "Zq8xWv3Lk9-chirp-Tn5Rb2Yc7"
CELLS = ["import os, time\nrows = [3, 5]", "def f(n):\n    return 1 / n", "f(0)", "print('never')"]
PROMPT = "(Pdb) "
# As a shell would: with the terminal as its own, so that the Ctrl-C key signals it.
START = """import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0); signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.executable, [sys.executable, '-m', 'kernel_pool', *sys.argv[1:]])"""


class Screen:
    def __init__(self, terminal, command):
        self.terminal, self.command, self._unread = terminal, command, b""

    def until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.terminal], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self.terminal, 65536)
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode().replace("\r\n", "\n")

    def type(self, keys, until=PROMPT):
        os.write(self.terminal, keys.encode())
        return self.until(until)


@contextlib.contextmanager
def debugging(folder, *flags):
    notebook(folder / "a.ipynb", *CELLS)
    ours, theirs = pty.openpty()
    words = [sys.executable, "-c", START, "run", "a.ipynb", "--pdb", "-o", "out", *map(str, flags)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = {**os.environ, "GIVEN": SECRET}
    with subprocess.Popen(words, cwd=folder, env=env, start_new_session=True, **streams) as command:
        try:
            screen = Screen(ours, command)
            assert "> cell 2, line 2, in f\n-> return 1 / n" in screen.until(PROMPT)
            yield screen
        finally:
            command.kill()
            os.close(ours)
            os.close(theirs)


def assert_saved_as_failed(folder):
    *_, failed, last = saved(folder / "out/a.ipynb").cells
    assert [each.ename for each in failed.outputs] == ["ZeroDivisionError"]
    assert (failed.metadata.kpool.status, last.metadata.kpool.status) == ("failed", "not_run")


@pytest.mark.parametrize("leave", ["q\n", "c\n", "\x04"])
def test_the_run_still_fails_and_is_saved(tmp_path, leave):
    with debugging(tmp_path) as screen:
        assert screen.type("p n, rows\n") == "p n, rows\n(0, [3, 5])\n"
        assert "> cell 3, line 1\n-> f(0)" in screen.type("up\n")
        assert "note:" not in screen.type(leave, until="0 passed, 1 failed")
        assert screen.command.wait(PATIENCE) == 1
    assert_saved_as_failed(tmp_path)


@pytest.mark.parametrize("python", [None, "conda", "newest", "stock"])
def test_ctrl_c_drops_a_line_or_stops_a_command(tmp_path, python):
    flags = ["-k", "ipykernel"] if python == "stock" else []
    flags += ["--python", tool_python(python)] if python in ("conda", "newest") else []
    with debugging(tmp_path, *flags) as screen:
        screen.type("half a line", until="half a line")
        assert "KeyboardInterrupt" in screen.type("\x03")
        screen.type("print(6 * 7, flush=True); time.sleep(1000)\n", until="42")
        assert "KeyboardInterrupt" in screen.type("\x03")
        assert screen.type("p rows\n").endswith("[3, 5]\n")
        assert "note:" not in screen.type("q\n", until="1 failed")
        assert screen.command.wait(PATIENCE) == 1


def test_the_third_ctrl_c_kills_a_command_that_will_not_stop(tmp_path):
    stubborn = "while True:\n try: print(6 * 7, flush=True); time.sleep(1000)\n except: pass"
    with debugging(tmp_path) as screen:
        for keys in (f"exec({stubborn!r})\n", "\x03", "\x03"):
            screen.type(keys, until="42")
        assert "it lost its debugger" in screen.type("\x03", until="1 failed")
        assert screen.command.wait(PATIENCE) == 1
    assert_saved_as_failed(tmp_path)


def test_output_is_masked_and_inert_and_commands_are_in_the_sandbox(tmp_path, canary):
    with debugging(tmp_path / "project", "--secret", "GIVEN") as screen:
        assert screen.type("p os.environ['GIVEN']\n").endswith("'***'\n")
        slowly = "for c in os.environ['GIVEN']: print(c, end='', flush=True)\n"
        assert screen.type(slowly) == f"{slowly}***"
        assert screen.type("p 'gh' + 'p_' + 'aB3dE5' * 6\n").endswith("'***'\n")
        shown = screen.type("print('\\x1b]0;title\\x07\\x1b[8m')\n")
        assert "\x1b" not in shown and shown.endswith("\\x1b]0;title\\x07\n")
        assert screen.type(f"p os.path.exists({str(canary)!r})\n").endswith("False\n")


def test_sigterm_at_the_prompt_ends_the_run_and_saves_it(tmp_path):
    with debugging(tmp_path) as screen:
        family = descendants(screen.command.pid)
        screen.command.send_signal(signal.SIGTERM)
        screen.until("kpool: terminated")
        assert screen.command.wait(PATIENCE) == 143
        wait_for(lambda: not running(family))
    assert_saved_as_failed(tmp_path)


def test_piped_commands_go_to_each_failed_notebook_in_turn(tmp_path):
    notebook(tmp_path / "a.ipynb", *CELLS)
    notebook(tmp_path / "b.ipynb", "1")
    notebook(tmp_path / "c.ipynb", "import io, sys; sys.stdout, x = io.StringIO(), 'é'", "def (")
    commands = "p n\np input('name? ')\nAda\nq\np x + 'è'"
    done = kpool("run", ".", "--pdb", "--show-locals", cwd=tmp_path, input=commands)
    assert done.returncode == 1 and done.stdout.count("Debugging") == 2
    assert done.stdout.index("      n = 0\n") < done.stdout.index("(Pdb) p n\n0\n")
    assert "name? Ada\n'Ada'\n(Pdb) q\n[1/3] FAILED" in done.stdout
    assert "> the notebook\n(Pdb) p x + 'è'\n'éè'\n(Pdb) \n[3/3] FAILED" in done.stdout


def test_no_time_limit_holds_in_the_debugger(tmp_path):
    save = "import atexit, time; atexit.register(lambda: time.sleep(1.5) or open('ended', 'w'))"
    notebook(tmp_path / "a.ipynb", f"{save}\n1 / 0")
    flags = ["--pdb", "--timeout", 5, "--notebook-timeout", 6]
    done = kpool("run", ".", *flags, cwd=tmp_path, input="p time.sleep(6.5) or 6 * 7\n")
    assert "\n42\n" in done.stdout and (tmp_path / "ended").exists()


@pytest.mark.parametrize(
    ("kernel", "code", "commands", "note"),
    [
        ("python3", "import os; os._exit(1)", "", "cannot be debugged, as its kernel had ended"),
        ("python3", "import os; 1 / 0", "os._exit(1)\n", "lost its debugger"),
        ("bash", "false", "", "cannot be debugged, as --pdb is only for Python; use --show-locals"),
    ],
)
def test_what_cannot_be_debugged_gets_a_note(tmp_path, kernel, code, commands, note):
    notebook(tmp_path / "a.ipynb", code, kernel=kernel)
    done = kpool("run", ".", "--pdb", cwd=tmp_path, input=commands)
    assert done.returncode == 1 and f"note: it {note}" in done.stdout


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["-j", "2"], "leave out -j"),
        (["--json"], "leave out --json"),
        (["--junit", "/dev/stdout"], "save it in a file"),
        (["--scheduler", "unused"], "leave out --scheduler"),
    ],
)
def test_flags_that_cannot_work_with_it_are_refused(tmp_path, flags, remedy):
    notebook(tmp_path / "a.ipynb", "open('ran', 'w')")
    done = kpool("run", ".", "--pdb", *flags, cwd=tmp_path)
    assert done.returncode == 2 and remedy in done.stderr and not (tmp_path / "ran").exists()
