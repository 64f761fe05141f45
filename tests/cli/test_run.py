import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys

import ipykernel
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from kernel_pool import machine
from support import (
    descendants,
    fresh_kpool,
    kpool,
    notebook,
    printed,
    running,
    saved,
    wait_for,
    web_server,
)


def test_without_a_destination_no_notebook_is_written(tmp_path):
    path = notebook(tmp_path / "a.ipynb", "print(1)")
    before = path.read_bytes()
    done = fresh_kpool("run", ".", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and "[1/1] ok      a.ipynb" in done.stdout
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["a.ipynb"]


@pytest.mark.quick
def test_output_keeps_paths_relative_to_the_current_folder(tmp_path):
    for name in ("docs/a/x", "docs/b/x", "docs/é 1", "docs/.ipynb_checkpoints/x", "docs/env/x"):
        notebook(tmp_path / f"{name}.ipynb", "import os; print(os.path.basename(os.getcwd()))")
    (tmp_path / "docs/env/pyvenv.cfg").touch()
    for _ in range(2):  # the second run does not take the first one's output for input
        assert "3 passed" in kpool("run", ".", "docs/a", "-o", "out", cwd=tmp_path).stdout
    names = ("a/x", "b/x", "é 1")
    assert [printed(tmp_path / f"out/docs/{n}.ipynb") for n in names] == ["a\n", "b\n", "docs\n"]


def test_a_notebook_outside_the_current_folder_is_saved_inside_the_output(tmp_path):
    notebook(tmp_path / "far/a.ipynb", "print(1)")
    (tmp_path / "here").mkdir()
    assert kpool("run", "../far", "-o", "out", cwd=tmp_path / "here").returncode == 0
    assert printed(tmp_path / "here/out/far/a.ipynb") == "1\n"


def test_inplace_keeps_the_mode_and_all_that_is_not_output(tmp_path):
    cell = new_code_cell("print(1)", metadata={"mine": 1})
    path = notebook(tmp_path / "a.ipynb", new_markdown_cell("# é"), cell, "")
    path.chmod(0o640)
    before = saved(path)
    assert kpool("run", path, "--inplace").returncode == 0
    after = saved(path)
    assert path.stat().st_mode & 0o777 == 0o640 and printed(path) == "1\n"
    assert [(c.id, c.source, c.metadata) for c in after.cells] == [
        (c.id, c.source, c.metadata) for c in before.cells
    ]


def test_one_job_runs_in_path_order(tmp_path):
    for name in ("c", "a", "b/z"):
        heavy = "import numpy\n" if name != "a" else ""
        notebook(tmp_path / f"{name}.ipynb", f"{heavy}open('{tmp_path}/log', 'a').write('{name} ')")
    assert kpool("run", ".", "-j", "1", cwd=tmp_path).returncode == 0
    assert (tmp_path / "log").read_text() == "a b/z c "


def test_jobs_run_at_once_and_divide_the_threads(tmp_path):
    for mine, other in ("ab", "ba"):
        meet = f"open('{mine}', 'w')\nwhile not os.path.exists('{other}'): time.sleep(0.01)"
        notebook(
            tmp_path / f"{mine}.ipynb",
            "import os, time",
            meet,
            "print(os.environ['OMP_NUM_THREADS'])",
        )
    assert (
        kpool("run", ".", "-j", "2", "--inplace", "--timeout", "60", cwd=tmp_path).returncode == 0
    )
    share = os.environ.get("OMP_NUM_THREADS") or max(1, machine.cores() // 2)
    assert printed(tmp_path / "a.ipynb") == f"{share}\n"


def test_it_keeps_going_and_says_where_each_failure_is(tmp_path):
    stale = new_code_cell("print(2)", outputs=[new_output("stream", text="old")], execution_count=9)
    notebook(tmp_path / "error.ipynb", new_markdown_cell(""), "print(1)\nx = 1 / 0", stale)
    notebook(tmp_path / "crash.ipynb", "import os; os._exit(3)")
    notebook(tmp_path / "slow.ipynb", "import time; time.sleep(100)")
    notebook(tmp_path / "asks.ipynb", "input()")
    notebook(tmp_path / "leaves.ipynb", "raise SystemExit(0)", "print('never')")
    notebook(tmp_path / "shell.ipynb", "ls nowhere", kernel="bash", language="bash")
    notebook(tmp_path / "works.ipynb", "1")
    done = kpool("run", ".", "--inplace", "--timeout", "3", cwd=tmp_path)
    assert done.returncode == 1 and "1 passed, 6 failed" in done.stdout
    assert "    cell 2, line 2: x = 1 / 0\n    ZeroDivisionError: division by zero\n" in done.stdout
    for words in ("exited with code 3", "limit of 3 s", "StdinNotImplementedError", "'nowhere'"):
        assert words in done.stdout
    assert "kernel_pool" not in done.stdout + done.stderr
    cells = saved(tmp_path / "error.ipynb").cells
    assert [output.output_type for output in cells[1].outputs] == ["stream", "error"]
    assert (cells[2].outputs, cells[2].execution_count) == ([], None)
    assert saved(tmp_path / "crash.ipynb").cells[0].outputs[0].ename == "crashed"


def test_the_tags_of_nbclient(tmp_path):
    skipped = new_code_cell("1 / 0", metadata={"tags": ["skip-execution"]})
    raising = new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]})
    path = notebook(tmp_path / "a.ipynb", skipped, raising, "print('on')")
    assert kpool("run", path, "--inplace").returncode == 0
    assert [cell.execution_count for cell in saved(path).cells] == [None, 1, 2]


def test_the_kernel_comes_from_the_notebook_its_language_or_the_flag(tmp_path):
    path = notebook(tmp_path / "a.ipynb", "print(1)", kernel="conda-env-x-py")
    assert "names the kernel 'conda-env-x-py', so it runs on python" in kpool("run", path).stdout
    notebook(path, "echo $((6 * 7))", kernel="no-such-kernel", language="fortran")
    done = kpool("run", path)
    assert done.returncode == 2 and "'no-such-kernel' is not installed" in done.stdout
    assert kpool("run", path, "-k", "bash", "--inplace").returncode == 0 and printed(path) == "42\n"


def test_a_bad_file_is_one_line_and_the_rest_still_run(tmp_path):
    good = notebook(tmp_path / "good.ipynb", "1").read_text()
    problems = {
        "empty": "",
        "not valid JSON": good[:40],
        "merge conflict": f"<<<<<<< HEAD\n{good}",
        "LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
        "not a notebook": "[1]",
        "nested too deeply": "[" * 200_000,
    }
    for number, text in enumerate(problems.values()):
        (tmp_path / f"{number}.ipynb").write_text(text)
    os.mkfifo(tmp_path / "6.ipynb")
    done = kpool("run", ".", cwd=tmp_path)
    lines = done.stdout.splitlines()
    assert done.returncode == 2 and len(lines) == 9 and "1 passed, 0 failed, 7 not run" in lines[-1]
    for number, words in enumerate([*problems, "not a regular file"]):
        assert f"{number}.ipynb" in lines[number] and words in lines[number]


def test_other_spellings_of_a_notebook_give_the_same_result(tmp_path):
    clean = notebook(tmp_path / "clean.ipynb", "x = 'é'\nprint(x)", "print(2)").read_text()
    twins = json.loads(clean)
    twins["cells"][1]["id"] = twins["cells"][0]["id"]
    spellings = {
        "bom": clean.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide": clean.encode("utf-16"),
        "twins": json.dumps(twins).encode(),
        "v3": nbformat.writes(nbformat.reads(clean, 4), version=3).encode(),
    }
    for name, data in spellings.items():
        (tmp_path / f"{name}.ipynb").write_bytes(data)
    assert kpool("run", ".", "--inplace", cwd=tmp_path).returncode == 0
    assert {printed(path) for path in tmp_path.iterdir()} == {"é\n2\n"}


def test_the_project_is_writable_and_its_git_folder_and_parent_are_not(tmp_path):
    project = tmp_path / "project"
    (project / ".git").mkdir(parents=True)
    (tmp_path / "secret").touch()
    code = "exec 2> /dev/null; touch ../made; touch ../.git/hook || echo no; cat ../../secret || echo no"
    path = notebook(project / "docs/a.ipynb", code, kernel="bash")
    assert kpool("run", path, "--inplace", cwd=tmp_path).returncode == 0
    assert printed(path) == "no\nno\n" and (project / "made").exists()


def test_a_whole_home_is_never_the_project(tmp_path):
    (tmp_path / ".git").mkdir()
    path = notebook(
        tmp_path / "a.ipynb", f"import os; print(os.listdir(), os.path.exists('{tmp_path}/.git'))"
    )
    done = kpool("run", "a.ipynb", "--inplace", cwd=tmp_path, env={"HOME": str(tmp_path)})
    assert "private folder" in done.stdout and printed(path) == "[] False\n"


@pytest.mark.parametrize("link", ["out", "out/a.ipynb"])
def test_saving_follows_no_link_that_a_cell_left(tmp_path, link):
    victim = tmp_path / "victim"
    victim.mkdir()
    (victim / "a.ipynb").write_text("untouched")
    target = victim if link == "out" else victim / "a.ipynb"
    code = f"mkdir -p $(dirname {link}); ln -s {target} {link}"
    notebook(tmp_path / "project/a.ipynb", code, kernel="bash")
    done = kpool("run", "a.ipynb", "-o", "out", cwd=tmp_path / "project")
    assert (victim / "a.ipynb").read_text() == "untouched"
    assert done.returncode == (2 if link == "out" else 0)


def test_a_terminal_shows_the_running_cells_and_no_escape_of_theirs(tmp_path):
    notebook(tmp_path / "a.ipynb", "1", "raise OSError('\\x1b]0;title\\x07')")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as screen:
        subprocess.run([sys.executable, "-m", "kernel_pool", "run", tmp_path], stdout=screen)
        shown = b""
        while b"failed in" not in shown:
            shown += terminal.read(65536)
    assert b"a.ipynb 2/2" in shown and b"\\x1b]0;title" in shown and b"\x1b]" not in shown


def test_ctrl_c_ends_the_run_and_its_sandboxes(tmp_path):
    notebook(tmp_path / "a.ipynb", "open('there', 'w')\nwhile True: pass")
    with subprocess.Popen(
        [sys.executable, "-m", "kernel_pool", "run", tmp_path],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_for((tmp_path / "there").exists)
        family = descendants(command.pid)
        command.send_signal(signal.SIGINT)
        assert command.stderr.read() == b"kpool: interrupted\n"
    assert command.returncode == 130 and not running(family)


def test_an_environment_without_bytecode_gets_the_remedy(tmp_path):
    site = tmp_path / "site"
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(os.path.dirname(ipykernel.__file__), site / "ipykernel", ignore=skip)
    path = notebook(tmp_path / "work/a.ipynb", "1")
    done = kpool("run", path, "--read", site, "--env", f"PYTHONPATH={site}")
    assert f"python -m compileall -qj0 {site}" in done.stdout
    assert "compileall" not in kpool("run", path).stdout


def test_the_slow_grammar_that_jsonschema_imports_waits_until_it_is_used(tmp_path):
    grammar = "print('built')\ndef is_valid_syntax(term, value): return value == 'good'"
    (tmp_path / "rfc3987_syntax.py").write_text(grammar)
    code = (
        "from kernel_pool.cli.main import main; main(['languages'])\n"
        "import jsonschema; print('imported')\n"
        "print([jsonschema.FormatChecker().conforms(text, 'iri') for text in ('good', 'bad')])"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown.endswith("imported\nbuilt\n[True, False]\n")


def test_reading_the_project_by_name_makes_it_read_only(tmp_path):
    notebook(tmp_path / "docs/a.ipynb", "open('made', 'w')")
    assert kpool("run", "docs", "--read", ".", cwd=tmp_path).returncode == 1
    assert not (tmp_path / "docs/made").exists()


def test_cells_never_run_on_without_their_state(tmp_path):
    notebook(tmp_path / "early.ipynb", "x=1; exit 0", "echo $x", kernel="bash")
    notebook(tmp_path / "last.ipynb", "x=1", "exit 0", kernel="bash")
    done = kpool("run", ".", cwd=tmp_path)
    assert "FAILED  early" in done.stdout and "ok      last" in done.stdout


def test_a_malformed_cell_is_mended_or_named(tmp_path):
    document = json.loads(notebook(tmp_path / "a.ipynb", "", new_markdown_cell("")).read_text())
    del document["cells"][0]["outputs"]
    (tmp_path / "a.ipynb").write_text(json.dumps(document))
    document["cells"][1]["attachments"] = 5
    (tmp_path / "b.ipynb").write_text(json.dumps(document))
    done = kpool("run", ".", "-o", "out", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "") and "UNSAVED b.ipynb" in done.stdout
    assert saved(tmp_path / "out/a.ipynb").cells[0].outputs == []


def test_it_ends_with_the_command_that_grants_what_was_denied(tmp_path, canary, monkeypatch):
    monkeypatch.setenv("CANARY", "tweet")
    project, outbox = tmp_path / "my project", tmp_path / "out box"
    outbox.mkdir()
    with web_server({"/": b""}) as server:
        cells = {
            "read": f"open('{canary}')",
            "write": f"open('{outbox}/new', 'w')",
            "variable": "import os; os.environ['CANARY']",
            "host": f"import urllib.request; urllib.request.urlopen('{server.url}')",
        }
        for name, code in cells.items():
            notebook(project / f"{name}.ipynb", code)
        denied = kpool("run", project)
        program, *words = shlex.split(denied.stdout.splitlines()[-1])
        assert "0 passed, 4 failed" in denied.stdout and "--network" not in words
        assert (program, words[:2], len(words)) == ("kpool", ["run", str(project)], 10)
        granted = kpool(*words)
    assert granted.stdout.splitlines()[-1].startswith("4 passed")
