"""A command finishes its work when what it prints can go nowhere."""

import contextlib
import os
import subprocess
import sys

import pytest

from support import PATIENCE, notebook, printed


def run(*words, cwd, out, err=subprocess.PIPE, shut=""):
    """`out` and `err` may be "unread" or "full". `shut` has the shell's words to close some."""
    with contextlib.ExitStack() as stack:
        reading, writing = os.pipe()
        os.close(reading)
        stack.callback(os.close, writing)
        places = {"unread": writing, "full": stack.enter_context(open("/dev/full", "w"))}
        command = ["sh", "-c", f'exec "$@" {shut}', "sh", sys.executable, "-P", "-m", "kernel_pool"]
        streams = {"stdout": places.get(out, out), "stderr": places.get(err, err)}
        return subprocess.run(
            [*command, *words], cwd=cwd, input="", text=True, timeout=2 * PATIENCE, **streams
        )


@pytest.mark.parametrize(
    ("streams", "last", "code"),
    [
        ({"out": "unread"}, "true", 141),
        ({"out": "unread", "err": "unread"}, "false", 1),
        ({"out": "full"}, "true", 3),
        ({"out": None, "shut": ">&- 2>&-"}, "true", 0),
    ],
)
def test_a_run_writes_its_notebooks_and_reports(streams, last, code, tmp_path):
    for name in "ab":
        notebook(tmp_path / f"{name}.ipynb", f"echo {name}; {last}", kernel="bash", language="bash")
    words = ["run", ".", "-j", "1", "--inplace", "--junit", "j.xml", "--report", "r.html"]
    done = run(*words, cwd=tmp_path, **streams)
    assert done.returncode == code and (tmp_path / "r.html").exists()
    assert [printed(tmp_path / f"{name}.ipynb") for name in "ab"] == ["a\n", "b\n"]
    assert (tmp_path / "j.xml").read_text().count("<testcase ") == 2
    assert ("cannot print: No space" in (done.stderr or "")) == (code == 3)


def test_papermill_saves_its_notebook(tmp_path):
    notebook(tmp_path / "a.ipynb", "echo one", "echo two", kernel="bash", language="bash")
    words = ["papermill", "a.ipynb", "b.ipynb", "--stdout-file", "-", "--progress-bar"]
    assert run(*words, cwd=tmp_path, out="unread", err="full").returncode == 141
    assert printed(tmp_path / "b.ipynb") == "one\ntwo\n"


def test_exec_stops_as_a_program_would(tmp_path):
    words = ["exec", "-l", "bash", "echo one; sleep 600", "--timeout", "none", "--audit", "log"]
    assert run(*words, cwd=tmp_path, out="unread").returncode == 141
    assert "interrupted" in (tmp_path / "log").read_text()
