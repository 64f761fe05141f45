"""`kpool papermill` beside papermill itself, and `kpool run` beside nbclient."""

import asyncio
import base64
import io
import json
import os
import re
import signal
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_markdown_cell, new_raw_cell

import kernel_pool as kp
from support import (
    by_a_peer,
    by_nbclient,
    cell,
    kpool,
    notebook,
    printed,
    saved,
    wait_for,
    with_streams_joined,
)

RICH = [
    new_markdown_cell("# Title"),
    cell("a = 1  # the first\nb: str = 'x'", "parameters"),
    "import os, sys; print(os.path.basename(os.getcwd()), flush=True); print(a, file=sys.stderr)",
    "",
    cell("1 / 0", "skip-execution"),
    "handle = display({'text/html': '<b>1</b>'}, raw=True, display_id=True); [a, b]",
    new_raw_cell("raw"),
    "handle.update('two')\nfrom IPython.display import clear_output\nprint('gone'); clear_output()",
    "import ipywidgets\nout = ipywidgets.Output()\nwith out: print('inside')\nout",
    new_markdown_cell("End"),
]
EVERY_SOURCE = [
    *("-b", base64.b64encode(b"a: 0\nc: 1\nd: 1\nday: 2020-01-02").decode(), "-f", "p.yaml"),
    *("-y", "d: [1.5, null, {k: 'é\"'}]\ne: 1", "-p", "e", "01", "-p", "f", "x", "-r", "f", "True"),
    *("-p", "b", "-x", "-p", "g", "None", "-p", "h", "nan", "--inject-output-path"),
]
CASES = {
    "parameters": (RICH, EVERY_SOURCE, 0),
    "report": (["print(a)", cell("a = 0", "injected-parameters")][::-1], ["-p", "a", "2", "--report-mode", "--cwd", "docs"], 0),
    "prepared": (RICH, ["-p", "a", "2", "--prepare-only"], 0),
    "raises": ([new_markdown_cell(""), "print(a)", "1 / 0", new_markdown_cell(""), "2"], ["-p", "a", "1"], 1),
    "leaves": (["import warnings; warnings.simplefilter('ignore')\nraise SystemExit(0)", "1 / 0"], [], 0),
}  # fmt: skip


def comparable(path):
    """Without what differs between two runs of papermill, and the wording of its notices."""
    found = json.loads(json.dumps(saved(path)))
    found["metadata"].get("papermill", {}).pop("version", None)
    widgets = found["metadata"].pop("widgets", {})
    for each in found["cells"]:
        del each["id"]
        each["outputs"] = with_streams_joined(each.get("outputs", ()))
        if "papermill-error-cell-tag" in each["metadata"].get("tags", ()):
            each["source"] = ""
    states = [state for kind in widgets.values() for state in kind["state"].values()]
    text = json.dumps(
        [found, sorted(states, key=lambda s: s["model_name"])], indent=1, sort_keys=True
    )
    text = re.sub(r'"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)"|(?<="duration": )[\d.e-]+', "T", text)
    return re.sub(r"[0-9a-f]{32}", "ID", text)


@pytest.mark.parametrize("name", CASES)
def test_it_saves_what_papermill_saves(tmp_path, name):
    cells, flags, code = CASES[name]
    notebook(tmp_path / "docs/in.ipynb", *cells)
    (tmp_path / "p.yaml").write_text("a: 010\nc: no\n")
    out = "out-{a}.ipynb" if flags else "out.ipynb"
    results = []
    for run in (by_a_peer, kpool):
        done = run("papermill", "docs/in.ipynb", *flags, out, cwd=tmp_path)
        assert done.returncode == code, done.stderr
        (path,) = tmp_path.glob("out*")
        results.append([path.name, *comparable(path).splitlines()])
        path.unlink()
    assert results[1] == results[0]


def test_run_saves_what_nbclient_saves(tmp_path):
    path = notebook(tmp_path / "in.ipynb", *RICH, cell("1 / 0", "raises-exception"))
    nbformat.write(by_nbclient(path), tmp_path / "theirs.ipynb")
    assert kpool("run", path, "--inplace").returncode == 0
    assert comparable(path) == comparable(tmp_path / "theirs.ipynb")


def test_exit_codes(tmp_path):
    notebook(tmp_path / "dies.ipynb", "import os; os._exit(1)", "1")
    notebook(tmp_path / "slow.ipynb", "while True: pass")
    for words, code, said in (
        ("dies.ipynb out.ipynb", 138, "the kernel died"),
        ("slow.ipynb /dev/null --execution-timeout 1", 1, "limit of 1 s"),
        ("absent.ipynb x.ipynb", 1, "absent.ipynb: it cannot be read"),
        ("s3://bucket/a.ipynb x.ipynb", 1, "not a local file"),
        ("slow.ipynb {nope}.ipynb", 1, "'nope'"),
        ("slow.ipynb x.ipynb -b é", 1, "encode it again"),
        ("slow.ipynb x.ipynb --engine spark", 2, "--engine"),
        ("slow.ipynb x.ipynb --turbo", 2, "--turbo"),
    ):
        done = kpool("papermill", *words.split(), cwd=tmp_path)
        assert (done.returncode, said in done.stderr) == (code, True), done.stderr
    states = [
        each.metadata.get("papermill", {}).get("status")
        for each in saved(tmp_path / "out.ipynb").cells
    ]
    assert states == [None, None, "failed", "pending"] and not os.path.isfile("/dev/null")


def test_the_standard_streams_and_the_log(tmp_path):
    path = notebook(tmp_path / "in.ipynb", RICH[1], "print(a, '\\x1b]0;t')")
    done = kpool("papermill", "-p", "a", "5", cwd=tmp_path, input=path.read_text())
    assert done.stderr == "" and nbformat.reads(done.stdout, 4).cells[2].outputs[0].text[0] == "5"
    done = kpool(
        "papermill",
        path,
        path,
        "--log-output",
        "--stdout-file",
        "log",
        "-p",
        "z",
        "1",
        cwd=tmp_path,
    )
    assert "1 \\x1b]0;t\n" in done.stderr and "Passed unknown parameter: z" in done.stderr
    assert (tmp_path / "log").read_text() == "1 \x1b]0;t\n"
    listed = kpool("papermill", "--help-notebook", path).stdout
    assert re.search(r"a: integer \(default 1\) +the first\n  b: str \(default 'x'\)", listed)


def test_it_saves_as_it_goes_and_when_it_is_ended(tmp_path):
    notebook(tmp_path / "in.ipynb", "print('first')", "import time; time.sleep(100)")
    out = tmp_path / "out.ipynb"
    words = [sys.executable, "-m", "kernel_pool", "papermill", "in.ipynb", out]
    with subprocess.Popen(words, cwd=tmp_path) as command:
        wait_for(
            lambda: out.exists() and saved(out).cells[1].metadata.papermill.status == "running"
        )
        assert printed(out) == "first\n"
        command.send_signal(signal.SIGTERM)
    assert command.returncode == 143 and saved(out).metadata.papermill.exception


def test_execute_notebook(tmp_path, canary):
    path = notebook(
        tmp_path / "project/in.ipynb", cell("name = ''", "parameters"), "print(open(name).read())"
    )
    given = {"parameters": {"name": canary}, "cwd": path.parent}
    with pytest.raises(kp.PapermillExecutionError, match="--read") as raised:
        kp.execute_notebook(path, tmp_path / "out.ipynb", **given)
    error = raised.value
    assert (error.cell_index, error.exec_count, error.ename) == (2, 3, "FileNotFoundError")

    async def inside_a_loop():
        policy = kp.Policy(read=[canary])
        return kp.execute_notebook(
            saved(tmp_path / "out.ipynb"), None, policy=policy, stdout_file=text, **given
        )

    text = io.StringIO()
    result = asyncio.run(inside_a_loop())
    assert (
        text.getvalue() == result.cells[2].outputs[0].text == "tweet\n" and len(result.cells) == 3
    )
    with pytest.raises(kp.InvalidRequest, match="'km'"):
        kp.execute_notebook(path, None, km=1)
