import base64
import json
import os
import re
import shutil
import subprocess

import pytest
from junitparser import Error, Failure, JUnitXml

from support import cell, kpool, missing, notebook

SCRIPT = "document.title = 'ran'"
NASTY = f'</pre><script>{SCRIPT}</script><img src=x onerror="{SCRIPT}">\x00\x1b]0;t\x07]]>%0A'
SVG = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>top.{SCRIPT}</script></svg>'
NAME = "docs/<b>é, 1:.ipynb"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    shown = {"text/html": NASTY, "image/png": f'"onload="{SCRIPT}'}, {"image/svg+xml": SVG}
    notebook(
        folder / NAME,
        f"for each in {shown}: display(each, raw=True)",
        f"x = 1\nraise OSError({NASTY!r})",
    )
    notebook(folder / "hungry.ipynb", "1", "hoard = b'x' * 200_000_000\n!exit 1")
    notebook(
        folder / "commands.ipynb",
        "echo '::error::a' >&2; echo ' ##[error]b' >&2; false",
        kernel="bash",
    )
    notebook(
        folder / "differs.ipynb",
        cell("# NBVAL_CHECK_OUTPUT\nprint('::stop-commands::x')", outputs="::stop-commands::x\n\n"),
    )
    (folder / "empty.ipynb").touch()
    flags = ["--json", "--junit", "out/j.xml", "--report", "out/r.html"]
    done = kpool("run", ".", *flags, cwd=folder, env={"GITHUB_ACTIONS": "true"})
    assert done.returncode == 2
    return folder, done


pytestmark = pytest.mark.xdist_group("reports")


@pytest.mark.quick
def test_json(run):
    report = json.loads(run[1].stdout)
    assert (report["format"], report["ok"], report["exit_code"]) == (1, False, 2)
    assert report["counts"] == {
        "passed": 1,
        "cached": 0,
        "failed": 3,
        "error": 1,
        "interrupted": 0,
        "not_run": 0,
    }
    _, _, nasty, empty, hungry = report["notebooks"]
    assert nasty["failures"][0]["message"] == f"OSError: {NASTY}" and "empty" in empty["error"]
    assert [each["peak_memory_mb"] > 190 for each in hungry["cells"]] == [False, True]


@pytest.mark.quick
def test_junit(run):
    (suite,) = JUnitXml.fromfile(str(run[0] / "out/j.xml"))
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (5, 3, 1, 0)
    cases = {case.name: case for case in suite}
    (failure,), (error,) = cases[NAME].result, cases["empty.ipynb"].result
    assert (type(failure), type(error)) == (Failure, Error) and cases["hungry.ipynb"].is_passed
    assert failure.text.startswith("cell 2, line 2: raise OSError(") and "]]>" in failure.message


def test_annotations_point_into_the_file_and_a_cell_cannot_give_commands(run):
    folder, done = run
    commands = [line.strip() for line in done.stderr.splitlines() if line.strip().startswith("::")]
    found = [
        re.fullmatch(r"::(\w+) file=([^,]*)(?:,line=(\d+))?,title=[^:]*::(.*)", c) for c in commands
    ]
    assert all(found) and len(found) == 5 and "##[" not in done.stderr + done.stdout
    by_file = {each[2]: each for each in found}
    for name, spelled, level, code in (
        (NAME, "docs/<b>é%2C 1%3A.ipynb", "error", "raise OSError"),
        ("hungry.ipynb", "hungry.ipynb", "warning", "!exit 1"),
    ):
        assert by_file[spelled][1] == level
        assert code in (folder / name).read_text().split("\n")[int(by_file[spelled][3]) - 1]
    assert by_file["docs/<b>é%2C 1%3A.ipynb"][4].endswith("]]>%250A")


def in_chromium(page, profile):
    """The document after its scripts have had their turn."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    command = [program, *flags.split(), f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_page_stands_alone_and_runs_no_script(run, tmp_path):
    page = run[0] / "out/r.html"
    text = page.read_text()
    for words in ("Failures", "Timeline", "Slowest cells", "Peak memory", "Plots", "&lt;b&gt;é"):
        assert words in text
    assert base64.b64encode(SVG.encode()).decode() in text
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', text))
    assert "<script" not in text and "<title>Failed" in in_chromium(page, tmp_path / "profile")
    # The control: with neither the escaping nor the page's policy, the same text does run.
    (control := tmp_path / "control.html").write_text(re.sub("<meta http.*", "", text) + NASTY)
    assert "<title>ran" in in_chromium(control, tmp_path / "profile")


def test_a_report_never_replaces_a_notebook_or_a_device(tmp_path):
    before = notebook(path := tmp_path / "a.ipynb", "1").read_bytes()
    os.mkfifo(tmp_path / "pipe")
    for name in ("a.ipynb", "other.ipynb", "pipe"):
        assert kpool("run", ".", "--junit", name, cwd=tmp_path).returncode == 2
    assert path.read_bytes() == before and (tmp_path / "pipe").is_fifo()


def test_a_failing_platform_leaves_no_green_report(tmp_path, broken_bubblewrap):
    notebook(tmp_path / "a.ipynb", "1")
    flags = ["--sandbox", "bubblewrap", "--junit", "j.xml", "--json"]
    done = kpool("run", ".", *flags, cwd=tmp_path, env=broken_bubblewrap)
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (3, False)
    assert JUnitXml.fromfile(str(tmp_path / "j.xml")).errors == 1
