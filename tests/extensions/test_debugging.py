import json

import nbformat
import pytest

import kernel_pool as kp
from endpoint import Endpoint, Say, Status, code
from kernel_pool_extensions import Debugger, debug, diagnose
from kernel_pool_extensions.debugging import programs
from kernel_pool_extensions.debugging.failures import Failure
from kernel_pool_extensions.debugging.line_changes import Changes
from kernel_pool_extensions.debugging.proposals import names, syntax_errors
from support import PATIENCE, kpool, notebook, succeeds

STATE = """
class Table:
    columns = ["price", "Shop Name"]
    def __getitem__(self, name):
        if name not in self.columns:
            raise KeyError(name)
table, colours, items, log = Table(), {"grey": 1}, [], []
def mean(numbers):
    '''The average.'''
    return sum(numbers) / len(numbers)  # by hand
def factorial(n):
    return 1 if n < 2 else n + factorial(n - 1)
"""
AREA = "def area(width, height):\n    # of a rectangle\n    return width + height  # in m2\n"
AREA_TESTS = "from program import area\ndef test_area():\n    assert area(2, 3) == 6\n    assert area(5, 1) == 5\n"
WORDS = "def count(text):\n    # split it\n    return len(text)  # so many\n\n\ncount(None)\n"
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"


@pytest.fixture(scope="module")
def live(pool):
    with pool.session() as session:
        succeeds(session, STATE)
        yield session


@pytest.mark.parametrize(
    ("cell", "fixed", "cause"),
    [
        ("colors.gte('a')  # colors", "colours.get('a')  # colors", "nearest name is `colours`"),
        ("colours['gray']", "colours['grey']", "nearest key is `grey`"),
        ("table['shop_name']", "table['Shop Name']", "nearest key is `Shop Name`"),
        ("totl = 1\ntotal += 2\ntotal", "total = 1\ntotal += 2\ntotal", "misspelt"),
        ("import os\nsqrt(4)", "import os\nfrom math import sqrt\nsqrt(4)", "import is missing"),
        ("max(items) + 1", "(max(items) if items else 0) + 1", "`items` is empty"),
        ("if items\n  print 'a'", "if items:\n  print('a')", "a colon is added"),
        ("table['qty']", None, "no key `qty`, only price, Shop Name"),
        ("x = 1; y", None, "no name `y`"),
    ],
)
@pytest.mark.quick
def test_a_cell_is_mended_from_the_live_state(live, cell, fixed, cause):
    repair = debug(cell, session=live)
    assert (repair.fixed, repair.code) == (fixed is not None, fixed or cell)
    assert cause in repair.diagnosis.cause and not repair.verdict.verified


def test_a_fault_in_an_earlier_cell_is_mended_there(live):
    repair = debug("mean(items)", session=live)
    assert (repair.diagnosis.line, repair.diagnosis.values["numbers"]) == (1, "[]")
    assert "'''\n    if not numbers:\n        return 0\n    return sum(" in repair.code
    repair = debug("assert factorial(4) == 24\nassert factorial(5) == 120", session=live)
    assert repair.verdict.verified and "+    return 1 if n < 2 else n * factorial" in repair.diff
    assert live.run("factorial(4)").value == 10


def test_fix_changes_nothing_until_it_is_told_to(python):
    assert "no cell has failed" in python.run("%fix").message
    succeeds(python, "log = []; open('kept', 'w').write('a')")
    assert not python.run("log.append(1); open('kept', 'a').write('b'); lne(log)").ok
    assert (
        "+log.append(1); open('kept', 'a').write('b'); len(log)" in succeeds(python, "%fix").stdout
    )
    assert python.run("[log, open('kept').read()]").value == [[1], "ab"]
    assert python.run("%fix --now").status == "rejected"
    assert succeeds(python, "%fix --yes").value == 2


@pytest.mark.parametrize(
    ("language", "setup", "cell", "values", "shown"),
    [
        ("deno", "const user = {name: 'Al'}", "user.nme.length", 'user = { name: "Al" }', "2"),
        ("bash", "n=0", "total=4; ecoh $((total / 2)) $n", "n = '0'", "2 0\n"),
        (
            "sql",
            "CREATE TABLE t(price INT)",
            "INSERT INTO t VALUES (7);\nSELECT sum(prise) FROM t",
            "t = price INTEGER",
            " 7\n",  # the row is not inserted again
        ),
    ],
)
def test_the_hook_in_the_other_languages(language, setup, cell, values, shown):
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE)
    hook = Debugger(budget=PATIENCE, approve=lambda text: "becomes" in text)
    with kp.Pool(policy, warm=0, hooks=[hook]) as pool, pool.session(language) as session:
        succeeds(session, setup)
        result = session.run(cell)
        [finding] = result.findings
        assert result.status == "error" and values in result.stdout
        assert "is misspelt" in finding.message and finding.line == cell.count("\n") + 1
        result = succeeds(session, "%fix")
        assert shown in (result.text or result.stdout)


@pytest.mark.parametrize(
    ("language", "broken", "mended"),
    [
        ("python", "def f(x)  # a: b\n    retrun x", "def f(x):  # a: b\n    return x"),
        ("python", "if a = 1 && b:\n    a++", "if a == 1 and b:\n    a += 1"),
        ("python", "print((1 + 2)\nx = [1 2]", "print((1 + 2))\nx = [1, 2]"),
        ("python", "print(\u201chi\u201d)", 'print("hi")'),
        ("python", "print('hi)", "print('hi')"),
        ("python", "for a in b:\n    c\n     d", "for a in b:\n    c\n    d"),
        ("python", "f(a[0)", "f(a[0])"),
        ("deno", "function f() {\n  return 1\nf()", "function f() {\n  return 1\n}\nf()"),
        ("bash", "for i in 1; do\n  echo $i", "for i in 1; do\n  echo $i\ndone"),
        ("bash", "if true\n  echo a\nfi", "if true; then\n  echo a\nfi"),
        ("sql", "SELECT a FORM t", "SELECT a FROM t"),
    ],
)
def test_slips_of_syntax(language, broken, mended):
    assert next(syntax_errors.propose(broken, Failure(language, "SyntaxError", ""))).code == mended


def test_what_is_near_enough_to_be_a_slip():
    assert names.nearest("x", ["y", "X"]) == ["X"]
    assert names.nearest("sales_2023", ["sales_2024", "sale_2023"]) == ["sale_2023"]
    assert names.nearest("fro", ["from", "for"]) == ["for", "from"]


def test_a_fault_of_logic_in_a_file_as_windows_saves_it(tmp_path):
    saved = b"\xef\xbb\xbf" + AREA.replace("\n", "\r\n").encode()
    (program := tmp_path / "program.py").write_bytes(saved)
    (tmp_path / "test_program.py").write_text(AREA_TESTS)
    words = ["debug", "program.py", "--test", "test_program.py", "--budget", "170"]
    done = kpool(*words, "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (done.returncode, found["fixed"], found["verdict"]["verified"]) == (0, True, True)
    assert (found["diagnosis"]["kind"], found["diagnosis"]["line"]) == ("AssertionError", 3)
    assert "+    return width * height  # in m2\r\n" in found["diff"]
    assert program.read_bytes() == saved and len([*tmp_path.iterdir()]) == 2


def test_write_saves_a_script_and_its_run_leaves_no_file(tmp_path):
    for number in range(2100):  # more than a branch copies
        (tmp_path / f"{number}.txt").touch()
    (folder := tmp_path / "tools").mkdir()
    (folder / "units.py").write_text("def metres(feet): return feet * 0.3\n")
    text = "# coding: latin-1\n'''\xe9'''\nif __name__ == '__main__':\n\topen('tools/out', 'w').write(str(metres(1)))"
    (script := folder / "main.py").write_bytes(text.encode("latin-1"))
    done = kpool("debug", "tools/main.py", "--write", cwd=tmp_path)
    assert done.returncode == 0 and "NameError at tools/main.py, line 4" in done.stdout
    mended = text.replace("if __", "from units import metres\nif __")
    assert script.read_bytes() == mended.encode("latin-1") and not (folder / "out").exists()


def test_a_misspelt_key_under_tests_and_an_operator_in_bash(pool):
    program = "def cost(order):\n    return order['prise'] * 2"
    repair = debug(program, tests="assert cost({'price': 2}) == 4", budget=170, pool=pool)
    assert repair.message == "Fixed: line 2: `prise` becomes `price`" and repair.verdict.verified
    program, tests = 'adult() { [ "$1" -gt 18 ]; }', "adult 18\nif adult 17; then false; fi"
    assert "-ge 18" in debug(program, "bash", tests=tests, budget=170, pool=pool).code


@pytest.mark.parametrize(
    ("name", "program", "tests"),
    [
        ("adult.sh", '#!/bin/bash\n[ "$1" -gt 18 ]\n', "set -e\n./adult.sh 18\n./adult.sh 19"),
        (
            "adult.ts",
            "export const adult = (age) => age > 18;\n",
            'import { adult } from "./adult.ts";\nif (!adult(18) || adult(17)) throw new Error();',
        ),
    ],
)
def test_tests_that_load_the_file_get_each_candidate(pool, tmp_path, name, program, tests):
    (tmp_path / "pyproject.toml").touch()
    path, test_path = tmp_path / name, tmp_path / f"test_{name}"
    path.write_text(program)
    path.chmod(0o755)
    test_path.write_text(tests)
    repair = debug(path, tests=test_path, budget=170, pool=pool)
    assert repair.code == program.replace("-gt", "-ge").replace("> 18", ">= 18")
    assert path.read_text() == program


def test_a_notebook_is_mended_cell_after_cell(pool, tmp_path, monkeypatch):
    cells = ["def half(n):\n    return nn / 2\n\nstart = 4", "half(start)", "print(strat)"]
    path = notebook(
        tmp_path / "n.ipynb",
        *(each.replace("nn", "numbr").replace("(n)", "(number)") for each in cells),
    )
    repair = debug(path, write=True, budget=170, pool=pool)
    assert repair.fixed and repair.diagnosis.cell == 2
    assert [each.source for each in nbformat.read(path, 4).cells] == [
        "def half(number):\n    return number / 2\n\nstart = 4",
        "half(start)",
        "print(start)",
    ]
    monkeypatch.setattr(programs, "_MAX_REPAIRED_CELLS", 0)
    repair = debug(notebook(path, "pritn(1)"), budget=170, pool=pool)
    assert not repair.fixed and "over 0 cells fail" in repair.message
    assert "+print(1)" in repair.suggestion


def test_a_model_sees_each_failure_and_its_answer_is_cut_to_size(pool):
    program = f"token = '{SECRET}'\n{WORDS}"
    hiding = WORDS.replace("count(None)", "try:\n    count(None)\nexcept TypeError:\n    pass")
    crashing = WORDS.replace("len(text)", "len(text or __import__('os').abort())")
    right = (
        'token = "***"\ndef count(text):\n    return len(text or "")\nprint("done")\ncount( None )'
    )
    wrong = [code(f"token = '***'\n{each}") for each in (hiding, crashing)]
    script = Status(429, retry_after=0), *wrong, code(right)
    with Endpoint(*script) as endpoint:
        repair = debug(program, model=endpoint.model(), budget=170, pool=pool)
    assert repair.code == program.replace("len(text)", 'len(text or "")')
    assert "catches or silences" in endpoint.requests[2].prompt
    assert "crashed" in endpoint.requests[3].prompt
    assert not any(SECRET in each.text for each in endpoint.requests)


@pytest.mark.parametrize(
    ("rewritten", "count"),
    [
        ("a = 1\nb = 3\nc = 4", 1),
        ("x = 0\ny = 0\na = 1\nb = 2\nc = 4", 2),
        ("a = 1\nif a:\n    pass\nelse:\n    pass\nb = 2 + a\nprint(b)\nc = 4", 3),
        ("a = 1\nc = 4", 1),
    ],
)
def test_a_models_changes_are_taken_apart_and_add_up_to_its_code(rewritten, count):
    original = "a = 1\nb = 2\nc = 4"
    changes = Changes(original, rewritten, "python")
    assert (len(changes.all), changes.applied(changes.all)) == (count, rewritten)


def test_wrong_code_from_a_model_is_no_fix(live):
    cell = "total = colours['grey'] + 'a'"
    script = "I cannot.", Say("```python\ntotal =", finish="length"), code("total = 1 + 'b'")
    with Endpoint(*script) as endpoint:
        repair = debug(cell, session=live, model=endpoint.model())
    assert (repair.fixed, repair.code, repair.diff) == (False, cell, "")
    assert repair.diagnosis.values["colours"] == "{'grey': 1}"
    assert "{'grey': 1}" not in endpoint.requests[0].text


def test_a_secret_among_the_values_is_masked(live):
    repair = debug(f"key = '{SECRET[:9]}' + '{SECRET[9:]}'\nint(key)", session=live)
    assert SECRET not in repair.diagnosis.model_dump_json() and "key" in repair.diagnosis.values


def test_a_long_secret_in_a_test_is_masked_before_it_is_cut(pool):
    tests = "def test_key():\n    long = 'sk-proj-' + 'a1B2' * 30\n    raise ValueError"
    repair = debug("one = 1", tests=tests, budget=4, pool=pool)
    assert repair.diagnosis.values == {"long": "'***'"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '  Traceback (most recent call last):\r\n    File "app.py", line 7, in f\r\n      json.loads(text)\r\n'
            '    File "/usr/lib/python3.11/json/decoder.py", line 355, in raw_decode\r\n      raise X\r\n'
            "  json.decoder.JSONDecodeError: Expecting value\r\n",
            ("python", "JSONDecodeError", 7, "json.loads(text)", "not JSON"),
        ),
        (
            "\x1b[31mNameError\x1b[0m   Traceback (most recent call last)\nCell In[3], line 2\n      1 a = 1\n"
            "----> 2 pritn(a)\n\nNameError: name 'pritn' is not defined",
            ("python", "NameError", 2, "pritn(a)", "`print`"),
        ),
        (
            "xs = []\n\n    def mean(xs):\n>       return sum(xs) / len(xs)\nE       ZeroDivisionError: division by zero\n\nm.py:2: ZeroDivisionError",
            ("python", "ZeroDivisionError", 2, "return sum(xs) / len(xs)", "`xs` is empty"),
        ),
        (
            "error: Uncaught (in promise) TypeError: Cannot read properties of undefined (reading 'id')\n"
            "show(user.id)\n          ^\n    at main (file:///app/main.ts:4:11)",
            ("deno", "TypeError", 4, "show(user.id)", "before `.id` is undefined"),
        ),
        (
            "./go.sh: line 3: jqq: command not found",
            ("bash", "ShellError", 3, "", "no command `jqq`"),
        ),
        (
            'Binder Error: Referenced column "prise" not found in FROM clause!\nCandidate bindings: "price"\n\nLINE 2: SELECT prise',
            ("sql", "BinderException", 2, "SELECT prise", "`price`"),
        ),
        (
            "InvalidInputException: Invalid Input Error: Could not convert 'x'",
            ("sql", "InvalidInputException", None, "", "clean it first"),
        ),
    ],
)
def test_a_pasted_traceback(text, expected):
    found = diagnose(text)
    assert (found.language, found.kind, found.line, found.source) == expected[:4]
    assert expected[4] in found.cause


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["-"], 0, "Likely cause: the divisor is 0"),
        (["fine.sql"], 0, "Nothing fails"),
        (["loud.sh"], 1, "\\x1b]0;x\\x07"),
        (["absent.py"], 2, "cannot read absent.py"),
        (["notes.txt"], 2, "no error was found"),
        (["fine.sql", "--budget", "0"], 2, "seconds above 0"),
    ],
)
def test_the_commands_exit_codes(tmp_path, words, status, said):
    (tmp_path / "fine.sql").write_text("SELECT 1")
    (tmp_path / "notes.txt").write_text("milk")
    (tmp_path / "loud.sh").write_text("printf '\\e]0;x\\a' >&2; exit 3")
    done = kpool("debug", *words, cwd=tmp_path, input="ZeroDivisionError: division by zero")
    assert done.returncode == status and said in done.stdout + done.stderr


def test_two_empty_inputs_are_guarded_in_turn(pool):
    program = "def mean(xs):\n    return sum(xs) / len(xs)\ndef top(xs):\n    return max(xs)\nprint(mean([]), top([]))\n"
    assert (
        debug(program, pool=pool).message
        == "Fixed: an empty `xs` gives `0`; an empty `xs` gives `None`"
    )


def test_what_a_run_does_not_show_is_said(pool, tmp_path):
    assert "No such file" in str(debug("cat nothing.txt\necho end", "bash", pool=pool))
    (tmp_path / "program.py").write_text("1 / 0\n")
    (tmp_path / "test_other.py").write_text("def test_it():\n    assert 1 + 1 == 2\n")
    with pytest.raises(kp.InvalidRequest, match="the tests pass without"):
        debug(tmp_path / "program.py", tests=tmp_path / "test_other.py", pool=pool)
