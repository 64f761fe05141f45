import random

import pytest

from kernel_pool_extensions.edits import Space
from kernel_pool_extensions.edits.space import compiles

PROGRAM = """\
def crossings(levels, limit):  # für Pegel
    '''How often it rises past the limit.'''
    count, seen = 0, []
    for index in range(1, len(levels)):
        # both ends matter
        if levels[index - 1] <= limit and levels[index] > limit:
            count += 1  # once
        seen.append(max(limit, levels[index]))
    assert count >= 0
    return count, seen
"""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("<= limit", "< limit"),
        (" and ", " or "),
        ("range(1, ", "range(0, "),
        ("[index - 1]", "[index]"),
        ("len(levels))", "len(levels) - 1)"),
        ("max(", "min("),
        ("max(limit, levels[index])", "levels[index]"),
        ("count += 1", "count = 1"),
        ("return count, seen", "return seen, count"),
        ("] > limit", "] > count"),
    ],
)
@pytest.mark.quick
def test_a_slip_is_undone_by_one_edit(right, wrong):
    broken = PROGRAM.replace(right, wrong)
    line = PROGRAM[: PROGRAM.index(right)].count("\n") + 1
    assert PROGRAM in {edit.applied(broken) for edit in Space(broken).at([line], 7)}


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_edits_are_distinct_and_keep_comments_assertions_and_line_ends(ending):
    code = PROGRAM.replace("\n", ending)
    edits = Space(code).at(max_cost=5)
    assert len(edits) > 100 and [e.cost for e in edits] == sorted(e.cost for e in edits)
    for after in (edit.applied(code) for edit in edits):
        assert after != code and after.count("\n") == after.count(ending)
        for kept in ("# für Pegel", "# both ends matter", "# once", "assert count >= 0", "'''How"):
            assert kept in after


def test_a_random_edit_compiles_and_follows_its_seed():
    space = Space(PROGRAM)
    first, again = ([space.pick(random.Random(seed)) for seed in range(12)] for _ in range(2))
    assert first == again and len(set(first)) > 6
    assert all(compiles(edit.applied(PROGRAM)) for edit in first)
    assert Space("").pick(random.Random(0)) is None
