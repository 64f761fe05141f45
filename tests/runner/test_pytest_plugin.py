import subprocess
import sys

from junitparser import JUnitXml

from support import cell, descendants, notebook

TESTS = """
import pytest

def test_one(kernel):
    kernel.run("x = 41")
    assert kernel.run("x + 1").value == 42

def test_each_is_new(kernel):
    assert kernel.run("x").error.name == "NameError"

@pytest.mark.kernel("bash", env={"A": "b"})
def test_another_language(kernel):
    assert kernel.run("echo $A").stdout == "b\\n" and kernel.policy.timeout == 77
"""


def pytest_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_notebooks_and_the_fixture_under_xdist(tmp_path):
    notebook(tmp_path / "a é.ipynb", cell("n = 1", "parameters"), "!exit 2\n1 / n")
    for name in ("b", ".ipynb_checkpoints/b", "ignored/b"):
        notebook(tmp_path / f"{name}.ipynb", "SELECT 1", kernel="sql")
    (tmp_path / ".gitignore").write_text("ignored")
    (tmp_path / "empty.ipynb").touch()
    (tmp_path / "test_it.py").write_text(TESTS)
    before = descendants()
    flags = "--kpool-args=--matrix n=0,1 --timeout 77"
    done = pytest_in(tmp_path, "--kpool", flags, "-n", "2", "--junitxml", "j.xml")
    (suite,) = JUnitXml.fromfile(str(tmp_path / "j.xml"))
    failed = {f"{case.classname} {case.name}" for case in suite if not case.is_passed}
    assert (suite.tests, failed) == (7, {"a é.ipynb notebook[n=0]", "empty.ipynb notebook"}), (
        done.stdout
    )
    assert "cell 2, line 2: 1 / n\nZeroDivisionError" in done.stdout and "status 2" in done.stdout
    assert "pytest_notebooks" not in done.stdout and descendants() <= before


def test_a_named_text_notebook_runs_in_the_sandbox_alone(tmp_path, canary):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/n.py").write_text(f"# %%\nopen('{canary}', 'w')\n")
    done = pytest_in(tmp_path / "project", "--kpool", "n.py")
    assert "1 failed" in done.stdout and canary.read_text() == "tweet"


def test_other_runs_load_nothing_of_ours_and_collect_no_notebook(tmp_path):
    notebook(tmp_path / "a.ipynb", "1 / 0")
    ours = "{name for name in sys.modules if name.startswith('kernel_pool.')}"
    needed = {"kernel_pool.lazy", "kernel_pool.pytest_plugin"}
    (tmp_path / "test_it.py").write_text(f"import sys\ndef test(): assert {ours} == {needed}")
    assert "1 passed in" in pytest_in(tmp_path).stdout
