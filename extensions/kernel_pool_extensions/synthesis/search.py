"""Searches for programs that fit the examples, and for inputs on which they disagree.

It makes rounds of growing effort, then takes the results apart, then tries branches.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from ..verifier import same
from . import conditions
from .bank import Bank, Pieces
from .joining import cost_of_constant, explains_results, join
from .problem import OutOfTime, Problem
from .terms import (
    CHOICE,
    CLOSE,
    DICT,
    FILTER,
    LIST,
    MAP,
    OPERATOR_ERRORS,
    TUPLE,
    Operator,
    Row,
    Term,
    combine,
    cost_of,
    has_type,
    literal,
)

_ROUNDS = ((60, 3.0), (450, 9.0), (2500, 0.0))
"""How many terms each round builds on, and the cost at or under which no more rounds are run."""
_FIRST_EXAMPLES = 6
_ANSWERS = ({"true", "false"}, {"yes", "no"}, {"y", "n"}, {"1", "0"}, {"valid", "invalid"})
_EITHER = Operator("{1} if {0} else {2}", lambda test, yes, no: yes if test else no, "answer")
_AS_INT = Operator("int({0})", int)


def search(problem: Problem) -> tuple[list[Term], bool]:
    """Return the programs that fit every example, the simplest first, and whether time ran out.

    It starts with a few examples, and keeps adding one that the best program gets wrong.
    """
    chosen = list(range(problem.count if problem.count <= 2 * _FIRST_EXAMPLES else _FIRST_EXAMPLES))
    while True:
        found: list[Term] = []
        late = False
        try:
            for program in _programs(problem.subset(chosen), len(_ROUNDS), 3):
                found.append(program)
        except OutOfTime:
            late = True
        found = sorted(dict.fromkeys(found), key=cost_of)[:12]
        wrong = [first_wrong(program, problem) for program in found]
        if late or not found or wrong[0] is None or wrong[0] in chosen:
            return [p for p, index in zip(found, wrong, strict=True) if index is None], late
        chosen.append(wrong[0])


def first_wrong(program: Term, problem: Problem) -> int | None:
    for index, (row, result) in enumerate(zip(problem.rows, problem.results, strict=True)):
        with contextlib.suppress(*OPERATOR_ERRORS):
            if same(result, program.evaluate(row)):
                continue
        return index
    return None


def _best(problem: Problem, rounds: int, nesting: int) -> Term | None:
    return min(_programs(problem, rounds, nesting), key=cost_of, default=None)


def _programs(problem: Problem, rounds: int, nesting: int) -> Iterator[Term]:
    bank = Bank(problem)
    cheapest = float("inf")
    for depth, (steps, enough) in enumerate(_ROUNDS[:rounds]):
        bank.grow(steps)
        pieces = Pieces(bank, depth)
        for program in _without_branches(pieces):
            if explains_results(program, problem):
                cheapest = min(cheapest, program.cost)
                yield program
        if nesting and depth < 2 and cheapest > _ROUNDS[0][1]:
            for program in _composed(pieces, nesting - 1, cheapest):
                cheapest = min(cheapest, program.cost)
                yield program
        if cheapest <= enough:
            return


def _without_branches(pieces: Pieces) -> Iterator[Term]:
    problem = pieces.problem
    first = problem.results[0]
    if all(same(first, result) for result in problem.results):
        cost = cost_of_constant(problem.outputs[0], problem)
        yield literal(first, 1.0 + cost, problem.count)
    if problem.textual:
        yield from join(pieces.texts(), problem)
    elif not all(isinstance(result, bool) for result in problem.results):
        yield from pieces.whole_results()


def _composed(pieces: Pieces, nesting: int, limit: float) -> Iterator[Term]:
    """Yield programs whose parts each need a search: mapped lists, records and branches."""
    problem, rounds = pieces.problem, pieces.depth + 1
    results = problem.results
    found: list[Term | None] = []
    if all(isinstance(result, list) for result in results):
        found += _per_item(pieces, nesting)
    if len(kinds := set(map(type, results))) == 1:
        if kinds <= {list, tuple, dict}:
            found.append(_record(problem, rounds, nesting))
        elif kinds == {int} and min(results) > 99:
            digits = _best(Problem(problem.rows, problem.outputs, problem.deadline), rounds, 0)
            found.append(digits and digits.then(_AS_INT, 0.8))
    yield from filter(None, found)
    limit = min([limit, *(program.cost for program in found if program)])
    tests = conditions.cheapest_tests(pieces)
    if _is_yes_or_no(results):
        yield from _answers(tests, problem)
    elif pieces.depth == 0 or limit == float("inf"):
        yield from _branches(tests, pieces, nesting, limit)


def _per_item(pieces: Pieces, nesting: int) -> Iterator[Term | None]:
    """Yield programs that make a list by changing or filtering the items of another."""
    problem = pieces.problem
    sources = [term for term in pieces.terms if has_type(term, list)]
    sizes = list(map(len, problem.results))
    for source in [term for term in sources if list(map(len, term.values)) == sizes][:3]:
        wanted = [item for result in problem.results for item in result]
        if body := _for_items(source, wanted, pieces, nesting):
            yield Term(MAP, 0.3 + body.cost, (source,), (body,), problem.results)
    for source in sources[:3]:
        pairs = list(zip(source.values, problem.results, strict=True))
        if all([item for item in items if item in result] == result for items, result in pairs):
            kept = [item in result for items, result in pairs for item in items]
            if len(set(kept)) == 2 and (test := _for_items(source, kept, pieces, 1)):
                yield Term(FILTER, 0.3 + test.cost, (source,), (test,), problem.results)


def _for_items(source: Term, wanted: list[Any], pieces: Pieces, nesting: int) -> Term | None:
    rows = [(item,) for items in source.values for item in items]
    distinct = {repr(pair): pair for pair in zip(rows, wanted, strict=True)}
    if len({repr(row) for row in rows}) < len(distinct) or not rows:
        return None
    rows, results = zip(*list(distinct.values())[:24], strict=True)
    return _best(Problem(rows, results, pieces.problem.deadline), pieces.depth + 1, nesting)


def _record(problem: Problem, rounds: int, nesting: int) -> Term | None:
    """Find a program for results of one fixed shape, by searching for each field."""
    first = problem.results[0]
    shapes = [list(r) if isinstance(r, dict) else list(range(len(r))) for r in problem.results]
    if not 0 < len(first) <= 12 or any(shape != shapes[0] for shape in shapes):
        return None
    parts = []
    for key in shapes[0]:
        column = [result[key] for result in problem.results]
        if not (field := _best(Problem(problem.rows, column, problem.deadline), rounds, nesting)):
            return None
        parts += [literal(key, 0.0, problem.count), field] if isinstance(first, dict) else [field]
    return combine({list: LIST, tuple: TUPLE, dict: DICT}[type(first)], 0.5 * len(first), parts)


def _is_yes_or_no(results: Sequence[Any]) -> bool:
    distinct = set(map(repr, results))
    return len(distinct) == 2 and {str(result).lower() for result in results} in _ANSWERS


def _answers(tests: list[Term], problem: Problem) -> Iterator[Term]:
    for test in tests:
        pairs = dict(zip(test.values, problem.results, strict=True))
        if (
            test.cost <= _max_test_cost(problem)
            and tuple(map(pairs.get, test.values)) == problem.results
        ):
            if isinstance(pairs[True], bool):
                answer = test if pairs[True] else test.then(conditions.NOT, 0.1)
            else:
                answer = test.then(_EITHER, 0.3, pairs[True], pairs[False])
            yield from filter(None, [answer])


def _max_test_cost(problem: Problem) -> float:
    """The most that a condition may cost. Each example gives only one bit of evidence for it."""
    return 0.7 + 0.25 * problem.count


def _branches(tests: list[Term], pieces: Pieces, nesting: int, limit: float) -> Iterator[Term]:
    problem = pieces.problem
    solved: dict[tuple[int, ...], Term | None] = {}

    def solve(indexes: tuple[int, ...], test: Term, deeper: int) -> Term | None:
        part = problem.subset(indexes)
        if len(indexes) == 1 and _is_default(part.results[0], test, indexes[0]):
            return literal(part.results[0], 0.5, 1)
        if indexes not in solved:
            solved[indexes] = _best(part, pieces.depth + 1, deeper if len(indexes) > 3 else 0)
        branch = solved[indexes]
        return branch if branch and (len(indexes) > 1 or _is_short_enough(branch)) else None

    plain = [test for test in tests if test.cost <= _max_test_cost(problem) + 0.3]
    for test in plain[: 4 if pieces.depth else 16]:
        if test.cost + 1.5 >= limit:
            return
        sides = {
            answer: tuple(i for i, value in enumerate(test.values) if value is answer)
            for answer in (True, False)
        }
        small, large = sorted(sides, key=lambda answer: len(sides[answer]))
        if len(sides[large]) < 2 or not (first := solve(sides[small], test, 0)):
            continue
        if second := solve(sides[large], test, nesting):
            parts = (test, first, second) if small else (test, second, first)
            program = Term(CHOICE, 1.5, parts, (), problem.results)
            limit = min(limit, program.cost + 0.4)
            yield program


def _is_default(result: Any, test: Term, index: int) -> bool:
    return (
        result is None
        or result == ""
        or (test.operator in conditions.ABSENCES and test.values[index])
    )


def _is_short_enough(branch: Term) -> bool:
    """Whether a branch is simple enough to believe although only one example takes it."""
    constants = [c for node in branch.nodes if not node.parts for c in node.constants]
    letters = sum(char.isalnum() for c in constants if isinstance(c, str) for char in c)
    return branch.cost <= (2.2 if letters else 4.0) and letters <= len(str(branch.values[0])) / 3


_MAX_RIVALS = 3


@dataclass(frozen=True)
class Disagreement:
    program: Term
    row: Row
    theirs: Any
    ours: Any


def disagreements(programs: list[Term], problem: Problem) -> Iterator[Disagreement]:
    """Yield up to three programs that differ from the best, and each other, on some input."""
    best = programs[0]
    probes = list(itertools.islice(_probes(problem.rows[:6]), 150))
    ours = [_outcome(best, row) for row in probes]
    seen = []
    for rival in _rivals(programs):
        problem.deadline.check()
        theirs = [_outcome(rival, row) for row in probes]
        # An input on which either has no answer is not like the examples.
        differing = [
            Disagreement(rival, row, their, our)
            for row, their, our in zip(probes, theirs, ours, strict=True)
            if their not in (None, "") and our not in (None, "") and not same(our, their)
        ]
        if differing and theirs not in seen and first_wrong(rival, problem) is None:
            seen.append(theirs)
            yield differing[0]
            if len(seen) == _MAX_RIVALS:
                return


def _rivals(programs: list[Term]) -> list[Term]:
    best = programs[0]
    found = [(other.cost - best.cost, other) for other in programs[1:]]
    for node in dict.fromkeys(best.walk()):
        found += [(rival.cost - node.cost, best.replacing(node, rival)) for rival in node.rivals]
    return [rival for gap, rival in sorted(found, key=lambda pair: pair[0]) if gap <= CLOSE][:30]


def _outcome(program: Term, row: Row) -> Any:
    try:
        return program.evaluate(row)
    except OPERATOR_ERRORS:
        return None


def _probes(rows: tuple[Row, ...]) -> Iterator[Row]:
    """Yield the examples' arguments, each time with one small change."""
    changed = [
        [(*row[:at], value, *row[at + 1 :]) for value in itertools.islice(_variants(row[at]), 40)]
        for row in rows
        for at in range(len(row))
    ]
    for group in itertools.zip_longest(*changed):
        yield from filter(None, group)


def _variants(value: Any) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (
            value + 1,
            value - 1,
            value + 5,
            value // 10 * 10,
            value // 10 * 10 + 5,
            value * 10,
        )
    elif isinstance(value, float):
        yield from (value + 0.25, value // 1 + 0.5, value // 1, value * 1000)
    elif isinstance(value, date) and 1 < value.year < 9999:
        yield from (value.replace(day=3), value.replace(month=1, day=28), value + timedelta(200))
        if isinstance(value, datetime):
            yield from (value.replace(hour=hour) for hour in (0, 9, 15))
    elif isinstance(value, list) and value:
        yield from (value[::-1], [*value, value[0]], [*value[1:], value[0]], value[1:] or value)
    elif isinstance(value, str):
        yield from _texts(value)


def _texts(text: str) -> Iterator[str]:
    tokens = list(re.finditer(r"[^\W\d_]+|[0-9]+", text))[:12]
    for token in tokens:
        word = token[0]
        if word.isdigit():
            others = [word[:-1] + digit for digit in "059"] + [
                "1" + word[1:],
                "0" * (len(word) - 1) + "3",
            ]
            others += [word[1:]] if len(word) == 2 else [word + "7"] if len(word) == 1 else []
        else:
            others = [word + word[-1]] if len(word) > 3 else []
        yield from (text[: token.start()] + other + text[token.end() :] for other in others)
    # Insert one more word, like a middle name.
    if words := re.search(r"([^\W\d_]{2,}) (?=[^\W\d_]{2})", text):
        extra = "Lee" if words[1].istitle() else "LEE" if words[1].isupper() else "new"
        yield f"{text[: words.end()]}{extra} {text[words.end() :]}"
