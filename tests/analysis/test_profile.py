"""`kpool profile`, its Python API and the `profile` hook. No test bounds a time from above."""

import json
import math
import random

import pytest

import kernel_pool as kp
from kernel_pool.cli.main import main
from kernel_pool.sdk import mask
from kernel_pool_analysis.dynamic.growth import _applied, fit, profile_growth
from kernel_pool_analysis.dynamic.profiling import profile
from kernel_pool_analysis.dynamic.suite import profile_tests
from support import PATIENCE, cell, kpool, notebook, succeeds, tool_python

POLICY = kp.Policy(timeout=PATIENCE)
SIBLING = """\
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
def unused():
    return 0
"""
SCRIPT = """\
import sys, time
import sibling
def hold():
    kept = bytearray(20 << 20)
    size = len(bytes(10 << 20))
    return size
def wait():
    time.sleep(0.05)
if __name__ == "__main__":
    print(sys.argv[1:], input(), "IPython" in sys.modules)
    hold()
    later = bytearray(5 << 20)
    wait()
    sibling.fib(10)
"""
TOKEN = "ghp_" + "a1B2c3D4e5" * 4


@pytest.fixture
def project(tmp_path):
    (tmp_path / "sibling.py").write_text(SIBLING)
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path


def by_place(rows):
    return {(row.file or row.cell, row.line): row for row in rows}


@pytest.mark.parametrize("where", ["bubblewrap", "process", "python3.9"])
@pytest.mark.quick
def test_a_script_has_every_measure(project, where):
    flags = ["--python", tool_python("conda")] if where == "python3.9" else ["--sandbox", where]
    words = ["script.py", "a", "--json", "--stdin", "in", *flags, "--", "-x"]
    done = kpool("profile", *words, cwd=project)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["stdout"], found["runs"], found["notes"]) == ("['a', '-x'] in False\n", 2, [])
    functions = {(row["file"], row["name"]): row for row in found["functions"]}
    whole, fib = functions["script.py", "<module>"], functions["sibling.py", "fib"]
    assert whole["total_ms"] >= functions["script.py", "wait"]["own_ms"] >= 49
    assert fib["calls"] == 177 and fib["total_ms"] == pytest.approx(fib["own_ms"], abs=0.01)
    lines = {(row["file"], row["line"]): row for row in found["lines"]}
    assert lines["script.py", 8]["own_ms"] >= 49 and lines["sibling.py", 2]["hits"] == 177
    assert lines["script.py", 8]["source"] == "time.sleep(0.05)"
    # Both were freed before the end, and the second within its own line.
    assert round(found["memory"]["peak_mb"]) == 30
    sizes = {row["line"]: round(row["size_mb"]) for row in found["memory"]["lines"]}
    assert {line: size for line, size in sizes.items() if size} == {4: 20, 5: 10}
    gaps = [(f["missing_lines"], f["missing_branches"]) for f in found["coverage"]["files"]]
    assert gaps == [([], [[9, -1]]), ([4], [])]
    assert sorted(path.name for path in project.iterdir()) == ["script.py", "sibling.py"]


def test_a_script_that_writes_runs_once_and_its_failure_is_told_inertly(tmp_path):
    source = f"open('log', 'a').write('x')  # {TOKEN} \x1b]0;title\x07\nif 1 / 0:\n    pass\n"
    (tmp_path / "bad.py").write_text(source)
    done = kpool("profile", "bad.py", cwd=tmp_path)
    assert done.returncode == 1 and (tmp_path / "log").read_text() == "x"
    assert "kpool: error at line 2: ZeroDivisionError" in done.stderr
    assert "bad.py" in done.stderr and "<kpool>" not in done.stderr
    assert "Time by line" in done.stdout and "missing 3" in done.stdout
    assert "as it changed log" in done.stdout and "\x1b]" not in done.stdout + done.stderr
    assert "# ***" in done.stdout and "ghp_" not in done.stdout


@pytest.mark.parametrize(
    ("ending", "status", "exit_code", "measured"),
    [
        ("import sys; sys.exit(4)", "error", 4, True),
        ("import os; os.abort()", "crashed", 134, False),
    ],
)
def test_a_script_that_ends_early(tmp_path, ending, status, exit_code, measured):
    (tmp_path / "a.py").write_text(f"{ending}\nprint()")
    found = profile(tmp_path / "a.py", measure="coverage", policy=POLICY)
    assert (found.status, found.exit_code) == (status, exit_code)
    assert found.coverage.files[0].missing_lines == [2] if measured else found.notes
    assert found.lines == [] and found.memory is None


def test_old_encodings_and_undecodable_text_cost_no_measurements(tmp_path):
    (tmp_path / "old.py").write_bytes(b"#!python\r\n# coding: latin-1\r\ncaf\xe9 = 1\r\n")
    (tmp_path / "a.py").write_text("import old, os, sys\nsys.exit(os.fsdecode(b'no a\\xff'))")
    found = profile(tmp_path / "a.py", once=True, policy=POLICY)
    assert found.memory.peak_mb < 1.5  # reading a module's source is no allocation of the user's
    assert (found.message, found.error.line, found.exit_code) == ("SystemExit: no a?", 2, 1)
    assert by_place(found.lines)["old.py", 3].source == "caf\xe9 = 1"
    assert [each.file for each in found.coverage.files] == ["a.py", "old.py"]


def test_a_script_that_times_out_shows_where_it_was(tmp_path):
    (tmp_path / "a.py").write_text("def spin():\n    while True:\n        n = 1\nspin()")
    for limit in (0.5, 10):  # a busy machine may not have begun it by the first
        found = profile(tmp_path / "a.py", policy=kp.Policy(timeout=limit))
        if len(found.functions) == 2:
            break
    assert found.status == "timeout" and found.runs == 1
    assert {each.name: each.calls for each in found.functions} == {"spin": 1, "<module>": 1}


def test_a_notebook_is_measured_by_cell(project):
    path = notebook(
        project / "a.ipynb",
        "\n\nimport asyncio, sibling\ndef pick(n):\n    if n:\n        return 1\n    return 2",
        cell("1 / 0", "raises-exception"),
        "if pick(1):\n    await asyncio.sleep(0)\nbig = bytearray(8 << 20)",
        "%%time\nmore = bytearray(4 << 20)\nsibling.fib(3)",
        "del big, more\nraise KeyError(1)",
    )
    found = profile(path, once=True, policy=POLICY)
    assert found.message == "cell 5: KeyError: 1" and "inflates" in found.notes[0]
    assert by_place(found.functions)[1, 4].name == "pick"
    assert by_place(found.lines)[4, 3].source == "sibling.fib(3)"
    assert [(a.cell, a.line, round(a.size_mb)) for a in found.memory.lines[:2]] == [
        (3, 3, 8),
        (4, 2, 4),
    ]
    files = {each.file or each.cell: each for each in found.coverage.files}
    assert files[1].missing_lines == [7] and files["sibling.py"].missing_lines == [4]
    assert (files[3].missing_lines, files[3].missing_branches) == ([], [(1, 3)])


def test_memory_from_deep_in_a_library_goes_to_the_line_that_called_it():
    code = """\
import copy
nested = [[[[[[[[[[bytearray(4 << 20)]]]]]]]]]]
earlier_peak = len(bytearray(12 << 20))
copied = copy.deepcopy(nested)
last = bytearray(16 << 20)"""
    lines = profile(code, measure="memory", policy=POLICY).memory.lines
    assert {row.line: round(row.size_mb) for row in lines[:3]} == {2: 4, 4: 4, 5: 16}


def test_other_languages_have_their_usage_and_say_so():
    found = profile("sleep 0.05; echo done", "bash", policy=POLICY)
    assert found.ok and found.stdout == "done\n" and found.usage.wall_ms >= 50
    assert found.coverage is None and "only wall time" in found.notes[0]


def test_forged_data_is_refused():
    forged = (
        "import sys\n"
        "[ours] = [m for n, m in sys.modules.items() if n[:6] == '_kpool' and n[-6:] == '.cells']\n"
        "ours.report = lambda: {'units': [{'arcs': 'x'}]}"
    )
    found = profile(forged, policy=POLICY)
    assert found.ok and found.lines == [] and "malformed" in found.notes[0]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name a script"),
        (["absent.py"], "absent.py does not exist"),
        (["1", "--measure", "tiem"], "did you mean 'time'"),
        (["print(1)", "extra"], "only a Python script takes arguments"),
        (["--call", "len"], "--sizes"),
        (["--call", "len", "--sizes", "1,2"], "from 3 to 100"),
        (["--call", "len", "--sizes", "1,2,x"], "cannot hold 'x'"),
        (["--call", "len(", "--sizes", "1,2,3"], "give a Python expression"),
        (["--tests", "--once"], "--once does not apply"),
    ],
)
def test_a_bad_call_names_its_cause(words, said, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["profile", *words]) == 2
    assert said in capsys.readouterr().err


SIZES = [1000, 4000, 16_000, 64_000, 256_000]


@pytest.mark.parametrize(
    ("name", "curve", "sizes"),
    [
        ("O(1)", lambda n: 1, SIZES),
        ("O(log n)", math.log, [10, 1000, 10**5, 10**7]),
        ("O(n)", lambda n: n, SIZES),
        ("O(n)", lambda n: 5000 + n, SIZES),
        ("O(n log n)", lambda n: n * math.log(n), SIZES),
        ("O(n^2)", lambda n: n**2, SIZES),
        ("O(n^3)", lambda n: n**3, [10, 20, 40, 80]),
        ("exponential", lambda n: 1.6**n, [16, 18, 20, 22, 24]),
    ],
)
def test_each_class_is_found_through_noise(name, curve, sizes):
    noise = random.Random(1)
    for _ in range(20):
        assert fit(sizes, [curve(n) * noise.uniform(0.96, 1.04) for n in sizes]).complexity == name


@pytest.mark.parametrize(
    ("sizes", "times"),
    [
        ([10, 100], [1, 10]),
        ([100, 101, 102], [1, 1.01, 1.02]),
        ([10, 100, 1000, 10_000], [5, 1, 9, 2]),
        (SIZES, [n**1.5 for n in SIZES]),
    ],
)
def test_times_that_cannot_tell_name_no_class(sizes, times):
    found = fit(sizes, times)
    assert found.complexity is None and found.doubt and found.exponent is not None


def test_sizes_that_floats_cannot_tell_apart_name_no_class():
    assert "wider range" in fit([10**18 + n for n in range(3)], [1, 2, 3]).doubt


@pytest.mark.parametrize(
    ("call", "value"),
    [("sum", 3), ("lambda data: sum(data)", 3), ("by['name']", 3), ("n + 1", 4), ("len('a')", 1)],
)
def test_a_function_is_called_however_it_is_written(call, value):
    timed, notes = _applied(call)
    names = {"n": 3, "data": [1, 2], "by": {"name": sum}}
    assert eval(timed, names) == value  # kpool: ignore[S307]
    assert bool(notes) == (value == 1)


def test_growth_times_the_call_alone_and_keeps_the_sizes_below_a_failure(tmp_path):
    (tmp_path / "pairs.py").write_text(
        "def pairs(items):\n"
        "    assert 0 < len(items) < 1000\n"
        "    kept = items.copy()\n"
        "    items.clear()\n"
        "    return map(lambda _: sum(1 for b in kept), kept)\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit(1)\n"
    )
    costly = "[sum(range(100_000))] * n"
    sizes = [30, 120, 480, 2000]
    found = profile_growth(tmp_path / "pairs.py", "pairs", sizes, input=costly, policy=POLICY)
    assert found.status == "error" and found.message.startswith("at n = 2000: AssertionError")
    assert [point.size for point in found.points] == sizes[:3] and found.error.line is None
    assert found.clock == "cpu" and 1.4 < found.exponent < 2.6


TESTS = """\
import os, unittest
import sibling
class Tests(unittest.TestCase):
    def test_passes(self):
        self.assertEqual(sibling.fib(5), 5)
    def test_fails(self):
        self.assertEqual(sibling.fib(5), 6, os.environ["A_KEY"] + " " * 450 + os.environ["OTHER"])
    def test_is_skipped(self):
        self.skipTest("not now")
"""


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_a_suite_has_a_pass_rate_and_coverage(project, runner):
    (project / "test_fib.py").write_text(TESTS)
    (project / "test_broken.py").write_text("import absent")
    (project / "by_hand").mkdir()
    for name in ("by_hand/test_outside_testpaths.py", "generated.py", "a-tool.py"):
        (project / name).write_text("def test(): assert False")
    settings = "[coverage:run]\nsource = .\n[coverage:report]\nomit = generated.py"
    (project / "setup.cfg").write_text(settings)
    # Workers would not be traced.
    (project / "pytest.ini").write_text("[pytest]\naddopts = -n2\ntestpaths = test_*.py")
    only_xdist = [
        "--env",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
        "--env",
        "PYTEST_PLUGINS=xdist.plugin",
    ]
    python = ["--python", tool_python("conda")] if runner == "unittest" else only_xdist
    hidden = ["--hook", "redact", "--env", "A_KEY=plain words", "--env", f"OTHER={TOKEN}"]
    done = kpool("profile", ".", "--json", *python, *hidden, cwd=project)
    assert "plain words" not in done.stdout and "ghp_" not in done.stdout
    found = json.loads(done.stdout)
    assert done.returncode == 1 and found["runner"] == runner
    assert [found[name] for name in ("passed", "failed", "errors", "skipped")] == [1, 1, 1, 1]
    assert found["pass_rate"] == pytest.approx(1 / 3)
    why = {test["outcome"]: test["message"] for test in found["failures"]}
    assert "5 != 6" in why["failed"] and "No module named 'absent'" in why["error"]
    files = {each["file"]: each["percent"] for each in found["coverage"]["files"]}
    assert files == {"a-tool.py": 0, "script.py": 0, "sibling.py": 75}


def test_no_tests_is_no_pass(tmp_path):
    policy = kp.Policy(timeout=PATIENCE, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    found = profile_tests(tmp_path, policy=policy)
    assert not found.ok and found.pass_rate is None and "found no tests" in found.message


def test_one_test_can_be_named_and_arguments_that_leave_none_are_blamed(project):
    (project / "test_fib.py").write_text(TESTS)
    policy = kp.Policy(timeout=PATIENCE, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    one = project / "test_fib.py::Tests::test_passes"
    found = profile_tests(one, arguments=["-k", "fails"], policy=policy)
    assert found.pass_rate is None and "ran no tests with -k fails" in found.message


def test_a_suite_that_is_cut_short_names_the_test_and_the_reason(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import sys\n"
        "def test_a(): pass\n"
        "def test_b(capfd):\n"
        "    with capfd.disabled(): sys.stderr.write('\\x1b[31mERROR: gone\\n\\x1b[0m')\n"
        "    raise KeyboardInterrupt"
    )
    policy = kp.Policy(timeout=PATIENCE, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    found = profile_tests(tmp_path, policy=policy)
    assert found.pass_rate == 0.5 and found.failures[0].name == "test_a.py::test_b"
    assert found.message == "the tests did not run to their end: ERROR: gone"


@pytest.fixture(scope="module")
def hooked():
    with kp.Pool(POLICY, warm=0, hooks=["profile"]) as pool:
        yield pool


def told(result):
    assert {finding.severity for finding in result.findings} <= {"info"}, result.findings
    found = {}
    for finding in result.findings:
        found.setdefault(finding.rule.removeprefix("profile-"), []).append(finding)
    return found


def test_the_hook_measures_each_cell_and_leaves_no_mark(hooked, python):
    cells = [
        "import time\ndef wait(flag):\n    if flag:\n        return\n    time.sleep(0.3)",
        "wait(False)\nsize = len(bytearray(16 << 20))\nsize",
        "import sys; [_, len(In), sorted(globals()), sys.argv]",
    ]
    with hooked.session() as session:
        results = [succeeds(session, code) for code in cells]
        assert session.call("len", "ab") == 2
    plain = [python.run(code) for code in cells]
    assert [(r.value, r.outputs) for r in results] == [(r.value, r.outputs) for r in plain]
    assert told(results[0])["coverage"][0].message.endswith("missing 3-5")
    second = told(results[1])
    assert any("1 call of wait at cell 1:2" in each.message for each in second["function"])
    assert any("at cell 1:5: time.sleep" in each.message for each in second["line"])
    assert second["memory"][0].line == 2 and second["memory"][0].message.startswith("16.0 MB")


def test_the_hook_neither_quotes_a_secret_nor_has_a_runner_quote_it(hooked):
    with hooked.session() as session:
        result = succeeds(session, f"import time\ntime.sleep(0.3); held = '{TOKEN}'")
    assert any("cell 1:2: time.sleep(0.3); held = '***'" in f.message for f in result.findings)
    assert 2 not in {finding.line for finding in result.findings}


def test_a_secret_of_several_lines_leaves_the_rest_in_place():
    key = "-----BEGIN " + "PRIVATE KEY-----\n" + "Ab3d" * 16 + "\n-----END PRIVATE KEY-----"
    assert mask(f"a\n{key}\nb", ()).split("\n") == ["a", "***", "***", "***", "b"]


def test_the_hook_survives_what_cells_do(hooked):
    with hooked.session() as session:
        failed = session.run("a = 1\na / 0\nb = 2")
        assert failed.error.line == 2 and "<kpool>" not in failed.error.traceback
        assert told(failed)["coverage"][0].message.endswith("missing 3")
        assert set(told(session.run("a b"))) == {"usage"}
        undone = session.run("a = 2; 1 / 0", atomic=True)
        assert undone.rolled_back and "rolled back" in told(undone)["note"][0].message
        for code in ("import asyncio\nawait asyncio.sleep(0)\nassert a == 1", "%time a", "!true"):
            assert "coverage 100%" in told(succeeds(session, code))["coverage"][0].message
        succeeds(session, "a = 3\n%checkpoint")
        assert "coverage" not in told(succeeds(session, "%undo"))
        lost = session.run("import os; os._exit(1)")
        assert lost.state_lost and set(told(lost)) == {"usage"}
        assert "coverage" in told(succeeds(session, "a = 1"))


@pytest.mark.parametrize(("language", "code"), [("bash", ":"), ("sql", "SELECT 1"), ("deno", "1")])
def test_the_hook_gives_other_languages_their_usage(hooked, language, code):
    with hooked.session(language) as session:
        assert set(told(succeeds(session, code))) == {"usage"}


def test_a_notebook_whose_kernel_ends_early_does_not_pass(tmp_path):
    notebook(tmp_path / "a.ipynb", "exit()", "assert False")
    found = profile(tmp_path / "a.ipynb", policy=POLICY)
    assert not found.ok and "cell 1: the kernel ended here" in found.message


def test_growth_does_not_time_a_full_cache():
    code = (
        "import functools\n@functools.cache\ndef square(n): return n * n\n"
        "def cold(n):\n    assert square.cache_info().currsize == 0\n    return square(n)"
    )
    assert profile_growth(code, "cold", [10, 100, 1000], input="n", policy=POLICY).ok
