"""Faults of logic, with tests in the forms that people write them."""

import ast

import pytest

from kernel_pool_extensions import debug
from kernel_pool_extensions.search.inside.screening import Metered

DIGITS = """\
def digit_sum(number):
    total = 0
    while number > 0:
        total += number % 10
        number //= 10  # drop a digit
    return total
"""
CASES = [(0, 0), (7, 7), (19, 10), (100, 1), (4096, 19)]
FORMS = {
    "parameters": f"""\
import pytest
from digits import digit_sum

@pytest.fixture
def function():
    return digit_sum

@pytest.mark.parametrize("number, total", {CASES})
def test_sum(function, number, total):
    assert function(number) == total
""",
    "unittest": f"""\
import unittest
import digits

class Sums(unittest.TestCase):
    def test_all(self):
        for number, total in {CASES}:
            self.assertEqual(digits.digit_sum(number), total)
""",
    "assertions": "from digits import *\n"
    + "".join(f"assert digit_sum({number}) == {total}\n" for number, total in CASES),
}


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("parameters", "number > 0", "number >= 0"),  # which never ends
        ("unittest", "total += number", "total = number"),
        ("assertions", "% 10", "// 10"),
    ],
)
def test_the_wrong_line_is_put_right(pool, tmp_path, form, right, wrong):
    program, tests = tmp_path / "digits.py", tmp_path / "test_digits.py"
    program.write_text(broken := DIGITS.replace(right, wrong))
    tests.write_text(FORMS[form])
    repair = debug(program, tests=tests, pool=pool)
    assert repair.code == DIGITS and repair.verdict.verified
    assert program.read_text() == broken and len([*tmp_path.iterdir()]) == 2


@pytest.mark.parametrize("rest", ["", "; return 1", "\n    return 1"])
@pytest.mark.quick
def test_the_meters_leave_doctests_in_place(rest):
    metered = Metered(f"def one():\n    '>>> one()'{rest}\n").edited(0, 0, "")
    assert ast.get_docstring(ast.parse(metered).body[0]) == ">>> one()"
    assert ("_kpool_step()" in metered) == bool(rest)


def test_tests_that_nothing_can_pass_give_no_fix(pool):
    code = "def double(n):\n    return 2 * n\n"
    repair = debug(code, tests="assert double(2) == 4\nassert double(2) == 5", budget=6, pool=pool)
    assert (repair.fixed, repair.code, repair.diff) == (False, code, "")
    assert not repair.verdict.verified and repair.diagnosis.kind == "AssertionError"
