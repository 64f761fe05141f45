"""`--show-locals`. tests/cli/test_debugger.py has `--pdb`."""

import json

import pytest
from junitparser import JUnitXml

from kernel_pool.runner import post_mortem
from support import cell, kpool, notebook, run_json, saved, tool_python

SECRET = "Zq8xWv3Lk9-chirp-Tn5Rb2Yc7"
HELPER = """import json
def parse(text):
    try:
        return json.loads(text)
    except ValueError as error:
        raise KeyError('bad') from error
"""
CHAINED = ["import helper\nrows = [3, 5]", "def f(n):\n    helper.parse('{x')", "\n\nf(len(rows))"]


def report_of(folder, *cells, flags=(), env=None, **about):
    notebook(folder / "a.ipynb", *cells, **about)
    code, reports = run_json("a.ipynb", "--show-locals", *flags, cwd=folder, env=env)
    assert code == 1
    return reports["a"]


def frames_of(folder, *cells, **options):
    return report_of(folder, *cells, **options)["failures"][0]["frames"]


def variables_of(folder, *cells, **options):
    return frames_of(folder, *cells, **options)[0]["variables"]


@pytest.mark.parametrize("python", [None, "conda", "newest", "stock"])
def test_own_frames_come_first_and_then_those_of_libraries(tmp_path, python):
    flags = ["-k", "ipykernel"] if python == "stock" else []
    flags += ["--python", tool_python(python)] if python in ("conda", "newest") else []
    (tmp_path / "helper.py").write_text(HELPER)
    frames = frames_of(tmp_path, cell("1", "skip-execution"), *CHAINED, flags=flags)
    assert [(each["place"], each["variables"]) for each in frames[:3]] == [
        ("helper.py, line 6, in parse", {"text": "'{x'"}),
        ("cell 3, line 2, in f", {"n": "2"}),
        ("cell 4, line 3", {"rows": "[3, 5]"}),
    ]
    assert frames[3]["place"].endswith("in raw_decode (caused by JSONDecodeError)")
    assert frames[3]["variables"]["s"] == "'{x'" and len(frames) == 5


def test_every_report_has_them_and_none_can_be_given_a_command(tmp_path):
    nasty = "\x1b]0;title\x07<script>\n::error::x\r##[error]y"
    code = f"class A:\n    def __repr__(self): return {nasty!r}\nnasty, count = A(), 41"
    notebook(tmp_path / "a.ipynb", code, "1 / 0")
    flags = ["--junit", "j.xml", "--report", "r.html", "-o", "out"]
    done = kpool("run", "a.ipynb", "--show-locals", *flags, cwd=tmp_path)
    ((case,),) = JUnitXml.fromfile(str(tmp_path / "j.xml"))
    page = (tmp_path / "r.html").read_text()
    for text in (done.stdout, case.result[0].text, page):
        assert "Variables in cell 2, line 1: 1 / 0\n" in text and "  count = 41\n" in text
        assert "\\x1b]0;title" in text and "\x1b" not in text
        assert " ::error" not in text and "##[" not in text
    assert "<script>" not in page
    assert len(saved(tmp_path / "out/a.ipynb").cells[1].outputs) == 1
    assert "Variables" not in kpool("run", "a.ipynb", cwd=tmp_path).stdout


def test_values_are_bounded(tmp_path):
    code = """
import collections, numpy, time
class Raises:
    def __repr__(self): raise SystemExit
class Hangs:
    def __repr__(self): time.sleep(1000)
class Endless:
    def __repr__(self): return repr(self)
class Tall:
    def __repr__(self): return 'row\\n' * 10**6
text, number, numbers = 'x' * 10**7, 10**10**5, [0] * 10**7
cycle, deep, wide = [], [], [[[0] * 1000] * 1000] * 1000
cycle.append(cycle)
for _ in range(5000): deep = [deep]
raises, hangs, endless, tall = Raises(), [Hangs()] * 100, Endless(), Tall()
array, small = numpy.zeros((10, 100)), ({1: (2,)}, set(), collections.Counter('aa'), b'x', None)
"""
    found = variables_of(tmp_path, code, "1 / 0")
    assert max(map(len, found.values())) < 900
    assert found["text"] == f"'{'x' * 199}... (str of length 10,000,000)"
    assert found["number"] == "<int of 332,193 bits>" and found["cycle"] == "[...]"
    assert found["raises"] == "<Raises, whose repr raised SystemExit>"
    assert found["endless"] == "<Endless, whose repr raised RecursionError>"
    assert found["hangs"].startswith("[<Hangs, whose repr takes too long>, <Hangs>, ")
    assert found["tall"].count("row") == 14 and found["deep"].startswith("[[[[")
    assert found["array"].endswith("(ndarray of shape (10, 100))")
    assert found["small"] == "({1: (2,)}, set(), Counter({'a': 2}), b'x', None)"


def test_frames_and_globals_are_bounded(tmp_path):
    many = "first = 1\nglobals().update({f'v{n}': n for n in range(5000)})"
    frames = frames_of(tmp_path, many, "def f(n): f(n + 1)", "f(first)")
    assert len(frames) == 4 and frames[1]["more_frames"] > 500
    assert frames[2]["variables"] == {"n": "1"}
    assert [*frames[3]["variables"]][:2] == ["first", "v4999"]
    assert len(frames[3]["variables"]) + frames[3]["more_variables"] == 5001
    assert len(frames_of(tmp_path, "def f(): g()\ndef g(): f()", "f()")) == 10


@pytest.mark.parametrize("repr_does", ["os._exit(1)", "signal.alarm(0); time.sleep(1000)"])
def test_a_repr_that_cannot_be_stopped_leaves_the_plain_values(tmp_path, monkeypatch, repr_does):
    monkeypatch.setattr(post_mortem, "SECONDS", 8)
    code = f"import os, signal, time\nclass A:\n    def __repr__(self): {repr_does}\na, b = A(), 2"
    report = report_of(tmp_path, code, "1 / 0")
    assert report["failures"][0]["frames"][0]["variables"] == {"b": "2", "a": "<A>"}
    assert "only plain values" in report["notes"][0] and len(report["failures"]) == 1


def test_no_cut_shows_the_start_of_a_secret(tmp_path):
    code = """
import os
given, granted, password = os.environ['GIVEN'], os.environ['MY_TOKEN'], 'tr0ub4dor'
shaped = '.' * 190 + ' gh' + 'p_' + 'aB3dE5' * 6
at_the_cut, nested = '.' * 196 + given, ['.' * 190, {1: given}]
repeated = (given + ' ') * 1000
"""
    env = {"GIVEN": SECRET, "MY_TOKEN": "plain words here"}
    flags = ["--secret", "GIVEN", "--env", "MY_TOKEN"]
    found = variables_of(tmp_path, code, "1 / 0", flags=flags, env=env)
    assert [found[name] for name in ("given", "granted", "password")] == ["'***'"] * 3
    assert all("***..." in found[name] for name in ("shaped", "at_the_cut", "repeated"))
    assert "Z" not in json.dumps(found) and "gh" not in found["shaped"]


WORK = "def work(n): raise OSError('no')"


@pytest.mark.parametrize(
    "code",
    [
        "import threading; t = threading.Thread(target=work, args=[7]); t.start(); t.join()",
        "import concurrent.futures as f; f.ThreadPoolExecutor().submit(work, 7);",
        "import asyncio\nasync def go(): work(7)\nt = asyncio.create_task(go()); await asyncio.wait([t]);",
        "try: work(7)\nexcept OSError as e: kept = [e]\nraise ExceptionGroup('all', kept)",
        "try: work(7)\nexcept OSError: 1 / 0",
    ],
    ids=["thread", "pool", "task", "group", "context"],
)
def test_an_exception_that_the_cell_did_not_raise_itself(tmp_path, code):
    frames = frames_of(tmp_path, WORK, cell("work(1)", "raises-exception"), code)
    assert [each["variables"] for each in frames if "in work" in each["place"]] == [{"n": "7"}]


@pytest.mark.parametrize(("code", "flags"), [("def (", []), ("!exit 1", ["--strict"])])
def test_a_failure_with_no_frames_shows_the_globals_and_no_earlier_error(tmp_path, code, flags):
    frames = frames_of(
        tmp_path, WORK, cell("x = 1; work(1)", "raises-exception"), code, flags=flags
    )
    assert [(each["place"], each["variables"]) for each in frames] == [("the notebook", {"x": "1"})]


def test_a_timeout_shows_where_the_cell_was(tmp_path):
    code = "import time\ndef wait(seconds): time.sleep(seconds)\nwait(1000)"
    assert variables_of(tmp_path, code, flags=["--timeout", 3]) == {"seconds": "1000"}


@pytest.mark.parametrize(
    ("kernel", "cells", "expected"),
    [
        ("bash", ["set -u; a=(x 'y z'); s=$MY_TOKEN", "false"], {"a": '([0]="x" [1]="y z")', "s": '"***"'}),
        ("deno", ["let {a} = {a: [1]}; const s = Deno.env.get('MY_TOKEN')", "throw 1"], {"a": "[ 1 ]", "s": '"***"'}),
        ("sql", ["SET VARIABLE a = [1, 2]", "SELECT error('no')"], {"a": "[1, 2]"}),
    ],
)  # fmt: skip
def test_other_languages_show_their_globals(tmp_path, kernel, cells, expected):
    about = {"kernel": kernel, "flags": ["--env", "MY_TOKEN"], "env": {"MY_TOKEN": SECRET}}
    (frame,) = frames_of(tmp_path, *cells, **about)
    assert f"{kernel} keeps no frames" in frame["place"]
    assert expected.items() <= frame["variables"].items()


@pytest.mark.parametrize(
    "last", ["import os; os._exit(1)", cell("# NBVAL_CHECK_OUTPUT\nprint(1)", outputs="2\n")]
)
def test_a_kernel_that_has_ended_gets_a_note(tmp_path, last):
    report = report_of(tmp_path, "x = 1", last)
    assert report["notes"] == ["it has no variables to show, as its kernel had ended"]
    assert report["failures"][0]["frames"] == []


def test_each_fork_of_a_matrix_shows_its_own(tmp_path):
    notebook(tmp_path / "a.ipynb", "x = 5", cell("n = 1", "parameters"), "assert n == 2")
    flags = ["--matrix", "n=1,2,3", "--share", "--show-locals"]
    one, two, three = run_json(".", *flags, cwd=tmp_path)[1].values()
    assert two["status"] == "passed" and not (one["notes"] or two["notes"] or three["notes"])
    assert one["failures"][0]["frames"][0]["variables"] == {"n": "1", "x": "5"}
    assert three["failures"][0]["frames"][0]["variables"] == {"n": "3", "x": "5"}


def test_a_pass_is_cached_all_the_same(tmp_path):
    folder = notebook(tmp_path / "project/a.ipynb", "x = 1").parent
    flags = ["a.ipynb", "--cache-dir", tmp_path / "cache"]
    assert run_json(*flags, "--show-locals", cwd=folder)[1]["a"]["status"] == "passed"
    assert run_json(*flags, cwd=folder)[1]["a"]["status"] == "cached"
