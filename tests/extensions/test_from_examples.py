import math
from datetime import UTC, date, datetime

import pytest

import kernel_pool as kp
from kernel_pool_extensions import from_examples
from kernel_pool_extensions.synthesis.api import checked, propose
from kernel_pool_extensions.synthesis.problem import Deadline

# The last row of each is not shown to the search.
ROWS = {
    "text": [("a-1.txt", "TXT"), ("notes.md", "MD"), ("x.y.json", "JSON"), ("ab.c.d.rs", "RS")],
    "joined": [
        (("Ada", "King"), "A. King"),
        (("Bo", "Li"), "B. Li"),
        (("Cyrus", "Vance"), "C. Vance"),
        (("Di", "O'Neil"), "D. O'Neil"),
    ],
    "arithmetic": [((2, 3), 7), ((5, 4), 21), ((10, 7), 71), ((12, 12), 145)],
    "format": [
        (1234.5, "1,234.50"),
        (7.129, "7.13"),
        (98765.0, "98,765.00"),
        (1e6, "1,000,000.00"),
    ],
    "date": [
        ("2024-03-09", "9 March"),
        ("2023-11-30", "30 November"),
        ("1999-01-02", "2 January"),
        ("2030-07-14", "14 July"),
    ],
    "days": [
        ((date(2024, 1, 1), date(2024, 3, 1)), 60),
        ((date(2023, 5, 5), date(2023, 5, 22)), 17),
        ((date(2020, 12, 25), date(2021, 12, 24)), 364),
        ((date(2000, 2, 1), date(2000, 3, 1)), 29),
    ],
    "list": [(([3, 11, 20],), 34), (([5],), 5), (([10, 70, 1, 6],), 87), (([2, 2],), 4)],
}


def proposed(examples):
    return propose(checked(examples), Deadline(math.inf))


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.quick
def test_three_rows_give_a_rule_that_holds_for_the_fourth(kind, shared_session):
    *shown, (arguments, result) = ROWS[kind]
    session = shared_session("bubblewrap")
    assert session.run(code := proposed(shown).code).ok
    assert session.call("f", *arguments if type(arguments) is tuple else [arguments]) == result, (
        code
    )


@pytest.mark.parametrize(
    "result", [(1,), [(1, 2)], {"a": {"b": date(2020, 1, 2)}}, datetime(2020, 1, 2, tzinfo=UTC)]
)
def test_a_constant_result_is_written_as_it_is(result, shared_session):
    code = proposed([(("ab",), result), (("cd",), result)]).code
    assert shared_session("bubblewrap").run(f"{code}print(repr(f('x')))").stdout == f"{result!r}\n"


def test_the_function_is_run_and_ambiguity_names_an_input(pool, shared_session):
    found = from_examples([("Ada King", "King"), ("Bo Lind", "Lind")], seconds=170, pool=pool)
    assert found.ok and "2 of 2 examples pass" in found.message and found.ambiguous
    other, session = found.alternatives[0], shared_session("bubblewrap")
    for code, result in ((found.code, other.instead_of), (other.code, other.result)):
        session.run(code)
        assert (session.call("f", "Bo Lind"), session.call("f", *other.arguments)) == (
            "Lind",
            result,
        )
    assert other.result != other.instead_of


def test_text_in_examples_stays_text(pool):
    tail = "\"'''{x}\\\n"
    found = from_examples([(w, w + tail) for w in ("alpha", "be", "gam")], seconds=170, pool=pool)
    assert found.ok


@pytest.mark.parametrize(
    ("examples", "why"),
    [
        ([("apple", "zq"), ("pear", "Mw"), ("fig", "vk")], "the search found no function"),
        ([(1, 2), (3, 4), (1, 5)], "examples 1 and 3 contradict"),
    ],
)
def test_nothing_fits_and_no_table_is_made(examples, why):
    found = proposed(examples)
    assert (found.ok, found.code) == (False, "") and why in found.message


@pytest.mark.parametrize(
    ("examples", "said"),
    [
        ([], "no examples"),
        ("ab", "cannot be a str"),
        ([((1,), 1), ((1, 2), 3)], "1 or 2 arguments"),
        ([("a" * 3000, "a")], "over 2,000"),
        ([(math.nan, 1)], "not finite"),
        ([(object(), 1)], "has a object"),
    ],
)
def test_bad_examples_are_named(examples, said):
    with pytest.raises(kp.InvalidRequest, match=said):
        from_examples(examples)
