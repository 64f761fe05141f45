"""`kpool run --coverage`, read back by the real coverage.py."""

import json
import subprocess
import sys

import coverage
import pytest

from kernel_pool.cli.main import main
from support import cell, notebook, run_json, statuses, tool_python

SHAPES = """\
import asyncio
import contextlib
import threading


def sign(n):
    if n > 0:
        return 1
    if n < 0:
        return -1
    return 0


def evens(limit):
    for n in range(limit):
        if n % 2:
            continue
        yield n


def careful(text):
    with contextlib.suppress(KeyError):
        try:
            return int(text)
        except ValueError:
            pass
        finally:
            text = None
    while text is None:
        text = [c for c in "ab" if c]
    return text


async def later(flag):
    await asyncio.sleep(0)
    if flag:
        await asyncio.sleep(0)


class Box:
    def open(self):
        asyncio.run(later(False))


def exercise():
    sign(1), list(evens(3)), next(evens(1)), careful("x")
    thread = threading.Thread(target=Box().open)
    thread.start()
    thread.join()
"""


def read(folder, *words):
    command = [sys.executable, "-m", "coverage", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def report(folder, data=".coverage"):
    reader = coverage.Coverage(data_file=folder / data, config_file=False)
    reader.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        reader.json_report(outfile=str(folder / "out.json"))
    reader.get_data().close(force=True)
    files = json.loads((folder / "out.json").read_text())["files"]
    return {name.rpartition("/")[2]: found for name, found in files.items()}


def test_the_data_is_what_coverage_itself_records(tmp_path, sandbox):
    (tmp_path / "shapes.py").write_text(SHAPES)
    (tmp_path / "main.py").write_text("import shapes\nshapes.exercise()")
    read(tmp_path, "run", "--branch", "--data-file=theirs", "main.py")
    notebook(tmp_path / "a.ipynb", "import shapes", "shapes.exercise()")
    code, _ = run_json(".", "--coverage", "--read-only", "--sandbox", sandbox, cwd=tmp_path)
    ours, theirs = report(tmp_path), report(tmp_path, "theirs")["shapes.py"]
    assert code == 0 and list(ours) == ["shapes.py"]
    assert theirs["missing_branches"] and ours["shapes.py"] == theirs


def test_sweeps_failures_and_settings_join_in_one_file(tmp_path):
    package = tmp_path / "pkg"
    package.mkdir()
    for name, text in [
        ("__init__", ""),
        ("shapes", SHAPES),
        ("unused", "a = 1"),
        ("hidden", "b = 1"),
    ]:
        (package / f"{name}.py").write_text(text)
    (tmp_path / "beside.py").write_text("c = 1")
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    (tmp_path / ".coveragerc").write_text(
        "[run]\nsource = pkg\nomit = pkg/hidden.py\nplugins = trap"
    )
    imports = "from pkg import shapes, hidden; import beside"
    notebook(tmp_path / "sweep.ipynb", imports, cell("n = 0", "parameters"), "shapes.sign(n)")
    notebook(tmp_path / "fails.ipynb", imports, "shapes.careful('1'); 1 / 0")
    notebook(tmp_path / "dies.ipynb", "import os; os._exit(3)")
    passing = (
        "open('pkg/gone.py', 'w').write('d = 1'); import pkg.gone, os; os.remove('pkg/gone.py')"
    )
    notebook(tmp_path / "passing.ipynb", passing)
    notebook(tmp_path / "shell.ipynb", "echo", kernel="bash", language="bash")
    flags = ["--coverage", "--matrix", "n=1,-1,0", "-j2"]
    code, reports = run_json(".", *flags, cwd=tmp_path, env={"COVERAGE_FILE": "out/data"})

    assert code == 1 and statuses(reports)["sweep[n=-1]"] == "passed"
    assert "adds nothing to the coverage" in " ".join(reports["dies"]["notes"])
    assert not reports["sweep[n=1]"]["notes"] and not (tmp_path / "sprung").exists()
    files = report(tmp_path, "out/data")
    assert set(files) == {"__init__.py", "shapes.py", "unused.py"}
    assert files["unused.py"]["missing_lines"] == [1]
    assert {8, 10, 11, 24} <= set(files["shapes.py"]["executed_lines"])
    assert 16 in files["shapes.py"]["missing_lines"]
    (tmp_path / ".coveragerc").unlink()
    read(tmp_path, "xml", "--data-file=out/data")
    assert 'filename="pkg/shapes.py"' in (tmp_path / "coverage.xml").read_text()


def test_neither_the_cache_nor_the_profile_hook_costs_any_data(tmp_path):
    (tmp_path / "shapes.py").write_text(SHAPES)
    notebook(tmp_path / "a.ipynb", "import shapes", "%%capture\nshapes.sign(-1)")
    flags = ["--cache", "--hook", "profile"]
    assert run_json(".", *flags, cwd=tmp_path)[0] == 0
    _, reports = run_json(".", *flags, "--coverage", cwd=tmp_path)
    assert statuses(reports) == {"a": "passed"}
    lines = report(tmp_path)["shapes.py"]["executed_lines"]
    assert 10 in lines and 8 not in lines


def test_the_oldest_python_needs_no_coverage_installed(tmp_path):
    (tmp_path / "shapes.py").write_text(SHAPES)
    absent = "import importlib.util; assert not importlib.util.find_spec('coverage')"
    notebook(tmp_path / "a.ipynb", absent, "import shapes; shapes.exercise()")
    assert run_json(".", "--coverage", "--python", tool_python("conda"), cwd=tmp_path)[0] == 0
    found = report(tmp_path)["shapes.py"]
    assert {9, 10, 11, 37} <= set(found["missing_lines"]) and 42 in found["executed_lines"]
    assert [36, -34] in found["executed_branches"]


@pytest.mark.parametrize("name", ["../elsewhere", "a.ipynb", ".git/config"])
def test_a_project_cannot_have_the_data_written_anywhere(tmp_path, name, capsys, monkeypatch):
    notebook(tmp_path / "a.ipynb", "1")
    (tmp_path / ".coveragerc").write_text(f"[run]\ndata_file = {name}")
    monkeypatch.chdir(tmp_path)
    assert main(["run", "a.ipynb", "--coverage"]) == 2
    assert "set COVERAGE_FILE" in capsys.readouterr().err
