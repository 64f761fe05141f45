"""Each way that a notebook can fail and still look green."""

import json
import os
import signal
import subprocess
import sys

import nbformat
import pytest
from junitparser import JUnitXml

from kernel_pool.errors import InvalidRequest
from kernel_pool.formats import notebook_file
from support import cell, kpool, notebook, printed, run_json, saved, statuses, wait_for

STALE = cell("print('later')", outputs="stale")
THREAD = "import threading, time\ndef work():\n    time.sleep({})\n    1 / 0\n"
HIDDEN = {
    "widget": (["import ipywidgets\nwith ipywidgets.Output():\n    1 / 0"], 1, 3),
    "interact": (["import ipywidgets\nipywidgets.interact(lambda n: 1 / 0, n=1)"], 1, 2),
    "thread": ([THREAD.format(0) + "t = threading.Thread(target=work); t.start(); t.join()"], 1, 4),
    "late thread": ([THREAD.format(0.3), "threading.Thread(target=work).start()"], 1, 4),
    "pool": (["from concurrent.futures import *\nwith ThreadPoolExecutor() as pool:\n    pool.submit(lambda: 1 / 0)", "1"], 1, 3),
    "timer": (["import threading\n\nthreading.Timer(0.1, lambda: 1 / 0).start()"], 1, 3),
    "bare thread": (["import _thread, time; began = []\n_thread.start_new_thread(lambda: began.append(1) or 1 / 0, ())\nwhile not began or _thread._count(): time.sleep(0.01)"], 1, 2),
    "task": (["import asyncio\nasync def f(): 1 / 0\nkept = asyncio.create_task(f())", "1"], 1, 2),
    "captured": (["%%capture\nx = 1\n1 / 0"], 1, 3),
    "repr": (["class A:\n    def _repr_html_(self): 1 / 0\nA()"], 1, 2),
    "not excused": ([THREAD.format(0.2) + "t = threading.Thread(target=work); t.start()", cell("t.join(); nothing", "raises-exception")], 1, 4),
    "script": (["open('bad.py', 'w').write('1 / 0')", "%run bad.py"], 2, None),
}  # fmt: skip


@pytest.mark.parametrize("kernel", ["python", "ipykernel"])
@pytest.mark.quick
def test_an_exception_that_leaves_the_kernel_content_fails(tmp_path, kernel):
    cases = HIDDEN if kernel == "python" else {n: HIDDEN[n] for n in ("widget", "late thread")}
    for name, (cells, _, _) in cases.items():
        notebook(tmp_path / f"{name}.ipynb", *cells)
    code, reports = run_json(".", "--inplace", "-k", kernel, cwd=tmp_path)
    assert (code, statuses(reports)) == (1, dict.fromkeys(cases, "failed"))
    for name, (_, number, line) in cases.items():
        (failure,) = reports[name]["failures"]
        assert (name, failure["cell"], failure["line"]) == (name, number, line)
        assert failure["message"].startswith("ZeroDivisionError")
        failed = saved(tmp_path / f"{name}.ipynb").cells[number - 1]
        assert failed.metadata.kpool.status == "failed"
        assert "ZeroDivisionError" in str([each.get("traceback") for each in failed.outputs])


TEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert {}"
EXAMPLE = "import doctest\ndef f():\n    '>>> 1 == 1\\n{}'"
TEST_RUNS = {
    "unittest": [TEST, "\nunittest.main(argv=[''], exit=False)"],
    "runner": [TEST, "\nunittest.TextTestRunner().run(T('test'))"],
    "doctest": [EXAMPLE, "\ndoctest.testmod()"],
    "examples": [EXAMPLE, "\ndoctest.run_docstring_examples(f, {{}})"],
    "pytest": ["%%writefile test_{0}.py\ndef test(): assert {0}", "import pytest\npytest.main(['test_{0}.py', '--disable-plugin-autoload'])"],
}  # fmt: skip


def test_failing_tests_and_a_missing_folder_fail_by_default(tmp_path):
    for name, cells in TEST_RUNS.items():
        for passes in (True, False):
            notebook(tmp_path / f"{name} {passes}.ipynb", *(each.format(passes) for each in cells))
    for name in ("cd", "pushd"):
        notebook(tmp_path / f"{name} True.ipynb", f"%{name} {tmp_path}")
        notebook(tmp_path / f"{name} False.ipynb", "1", f"%{name} missing\nopen('astray', 'w')")
    _, reports = run_json(".", cwd=tmp_path)
    assert statuses(reports) == {n: "passed" if "True" in n else "failed" for n in reports}
    for name in TEST_RUNS:
        (failure,) = reports[f"{name} False"]["failures"]
        assert (failure["cell"], failure["line"]) == (2, 2) and "TestsFailed" in failure["message"]
    assert "'missing'" in reports["cd False"]["failures"][0]["message"]
    assert not (tmp_path / "astray").exists()


def test_what_only_looks_like_a_failure_passes(tmp_path):
    cells = {
        "caught": ["from concurrent.futures import ThreadPoolExecutor as P\nkept = P(); kept.submit(lambda: 1 / 0).exception()"],
        "mapped": ["from concurrent.futures import *\nwith ThreadPoolExecutor() as pool:\n    try: list(pool.map(lambda n: n / 0, range(9)))\n    except ZeroDivisionError: pass"],
        "handed on": ["import asyncio\ntry: await asyncio.to_thread(lambda: 1 / 0)\nexcept ZeroDivisionError: pass"],
        "awaited": ["import asyncio\nasync def f(): 1 / 0\ntry: await asyncio.create_task(f())\nexcept Exception: pass"],
        "printed": ["import sys; print('Exception in thread 1:\\nTraceback', file=sys.stderr)"],
        "leaves": ["import sys, threading; threading.Thread(target=sys.exit).start()"],
        "expected": [THREAD.format(0), cell("threading.Thread(target=work).start()", "raises-exception"), "time.sleep(0.1)"],
        "shown again": [cell("1 / 0", "raises-exception"), "%tb"],
        "handled": ["!false || true", "%%bash\nif false; then :; fi\nfalse || true", "%%sh\nif false; then :; fi\nfalse || true"],
        "locals": ["def f(word):\n    !echo {word}\nf('mine')", "assert not any('kpool' in n for n in dir())", "assert len(In) == 4"],
    }  # fmt: skip
    for name, sources in cells.items():
        notebook(tmp_path / f"{name}.ipynb", *sources)
    notebook(
        tmp_path / "tests.ipynb", "! false; while false; do :; done; false && :; :", kernel="bash"
    )
    code, reports = run_json(".", "--strict", "--inplace", cwd=tmp_path)
    assert code == 0 and not any(each["warnings"] for each in reports.values()), reports
    assert printed(tmp_path / "locals.ipynb") == "mine\r\n"


def test_a_failing_command_is_a_warning_and_under_strict_a_failure(tmp_path, sandbox):
    notebook(tmp_path / "bang.ipynb", "x = 1\n!exit 3", STALE)
    notebook(tmp_path / "capture.ipynb", "x = 1\nfound = !exit 3", STALE)
    notebook(tmp_path / "magic.ipynb", "%%bash\n( (exit 3); : )\necho on", STALE)
    notebook(tmp_path / "sh.ipynb", "%%sh\ntrue && sh -c 'exit 3'\necho on", STALE)
    notebook(tmp_path / "script.ipynb", "%%script sh\nsh -c 'exit 3'\necho on", STALE)
    notebook(tmp_path / "system.ipynb", "import os\nos.system('exit 3')", STALE)
    notebook(
        tmp_path / "shell.ipynb",
        "f() { (exit 3); :; }\necho | while read; do f; done\necho on",
        cell("echo later"),
        kernel="bash",
    )
    done = kpool("run", ".", "--sandbox", sandbox, cwd=tmp_path)
    assert done.returncode == 0 and "7 passed, 0 failed, 7 warnings" in done.stdout
    assert done.stdout.count("warning: cell 1, line 2: a command ended with status 3") == 7
    code, reports = run_json(".", "--strict", "--inplace", "--sandbox", sandbox, cwd=tmp_path)
    assert code == 1 and len(reports) == 7
    for name, report in reports.items():
        assert [(each["cell"], each["line"]) for each in report["failures"]] == [(1, 2)]
        assert saved(tmp_path / f"{name}.ipynb").cells[1].outputs == []


def test_the_failed_cell_is_marked_and_the_later_ones_are_not_run(tmp_path):
    killer = "import os, threading; threading.Timer(0.05, os._exit, [1]).start()"
    endings = {
        "error": "1 / 0",
        "timeout": "while True: pass",
        "crashed": "import os; os.kill(os.getpid(), 9)",
        "asks": "input()",
        "exits": "if True: exit(1)",
    }
    for name, code in endings.items():
        limit = {"timeout": 1} if name == "timeout" else {}
        notebook(tmp_path / f"{name}.ipynb", cell(code, outputs="stale"), STALE, execution=limit)
    notebook(tmp_path / "afterwards.ipynb", killer)
    notebook(tmp_path / "prompt.ipynb", "prompt('who?')", kernel="deno")
    notebook(tmp_path / "deno.ipynb", "Deno.test('t', () => { throw 1 })", kernel="deno")
    code, reports = run_json(".", "--inplace", cwd=tmp_path)
    assert code == 1 and set(statuses(reports).values()) == {"failed"}
    assert "metadata.execution.timeout" in reports["timeout"]["failures"][0]["message"]
    for name in endings:
        failed, later = saved(tmp_path / f"{name}.ipynb").cells
        assert any("ename" in each for each in failed.outputs) and "stale" not in str(failed)
        assert (later.outputs, later.execution_count) == ([], None)
        assert [each.metadata.kpool.status for each in (failed, later)] == ["failed", "not_run"]

    mended = saved(path := tmp_path / "error.ipynb")
    mended.cells[0].source = "1"
    nbformat.write(mended, path)
    assert kpool("run", path, "--inplace").returncode == 0
    assert not any("kpool" in each.metadata for each in saved(path).cells)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_notebooks_and_reports_as_far_as_they_got(tmp_path, number):
    notebook(tmp_path / "a.ipynb", "print('done')")
    waits = "print('so far'); open('there', 'w')\nimport time; time.sleep(100)"
    notebook(tmp_path / "b.ipynb", "print('first')", waits, STALE)
    untouched = notebook(tmp_path / "c.ipynb", STALE).read_bytes()
    flags = ["-j1", "--inplace", "--json", "--junit", "j.xml", "--report", "r.html"]
    with subprocess.Popen(
        [sys.executable, "-m", "kernel_pool", "run", ".", *flags],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        wait_for((tmp_path / "there").exists)
        os.killpg(command.pid, number)
        report = json.load(command.stdout)
    assert (command.returncode, report["ok"]) == (128 + number, False)
    assert [each["status"] for each in report["notebooks"]] == ["passed", "interrupted", "not_run"]
    assert printed(tmp_path / "b.ipynb") == "first\nso far\n"
    assert (tmp_path / "c.ipynb").read_bytes() == untouched
    assert JUnitXml.fromfile(str(tmp_path / "j.xml")).errors == 2
    assert "<h1>Stopped" in (tmp_path / "r.html").read_text()


def test_a_save_that_fails_midway_leaves_the_input_whole(tmp_path):
    before = notebook(path := tmp_path / "a.ipynb", "print('x' * 3_000_000)").read_bytes()
    small_disk = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))"
    code = f"{small_disk}; runpy.run_module('kernel_pool', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, "run", path, "--inplace"], capture_output=True
    )
    assert done.returncode == 2 and b"File too large" in done.stdout
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["a.ipynb"]


def test_inplace_keeps_an_edit_that_was_saved_meanwhile(tmp_path):
    path = notebook(tmp_path / "a.ipynb", "open('a.ipynb', 'w').write('edited')")
    done = kpool("run", path, "--inplace")
    assert done.returncode == 2 and "edited while it ran" in done.stdout
    assert path.read_text() == "edited"


def test_every_format_gives_the_same_outputs(tmp_path):
    clean = json.loads(notebook(tmp_path / "5.ipynb", "%%bash\necho é", "x = 1\nx").read_text())
    for minor in range(5):
        cells = [{key: each[key] for key in each if key != "id"} for each in clean["cells"]]
        cells[0]["source"] = "%%bash\r\necho é" if minor else ["%%bash\n", "echo é"]
        metadata = clean["metadata"] if minor else {}
        old = {**clean, "nbformat_minor": minor, "cells": cells, "metadata": metadata}
        (tmp_path / f"{minor} é.ipynb").write_text(json.dumps(old))
    _, reports = run_json(".", "--inplace", cwd=tmp_path)
    assert reports["0 é"]["notes"] == ["it names no kernel, so it runs on python"]
    outputs = [[each.outputs for each in saved(path).cells] for path in tmp_path.iterdir()]
    assert outputs == [outputs[0]] * 6 and outputs[0][0][0].text == "é\n"


def test_a_file_at_the_limits_is_saved_and_one_past_them_is_refused(tmp_path):
    def document(depth=0, cells=1):
        nested = json.loads('{"a":' * depth + "1" + "}" * depth)
        text = {"cell_type": "markdown", "source": "", "metadata": {}}
        whole = {"nbformat": 4, "nbformat_minor": 4, "metadata": {"a": nested}}
        return json.dumps({**whole, "cells": [text] * cells}).encode()

    deepest = notebook_file.parse(document(notebook_file.MAX_DEPTH - 2))
    assert json.loads(notebook_file.serialize(deepest))["metadata"] == deepest["metadata"]
    with (large := tmp_path / "a.ipynb").open("wb") as file:
        file.truncate(notebook_file.MAX_SIZE + 1)
    for words, read in {
        "past 210 levels": lambda: notebook_file.parse(document(notebook_file.MAX_DEPTH - 1)),
        "over 20,000 cells": lambda: notebook_file.parse(document(cells=20_001)),
        "over 256 MB": lambda: notebook_file.read(large),
        "the type 'Code'": lambda: notebook_file.parse(document().replace(b"markdown", b"Code")),
    }.items():
        with pytest.raises(InvalidRequest, match=words):
            read()
