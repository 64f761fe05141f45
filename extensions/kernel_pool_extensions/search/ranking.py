"""Ranks the statements that may be at fault, and then the edits that pass the tests.

A statement is suspicious if failing tests run it more than passing ones do. An edit ranks high if
it is likely, leaves the code tidy, and agrees with the other passing edits on new inputs.
"""

import ast
import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ..edits import Edit, Source, Types
from ..edits.source import Function, is_docstring, parse

_Line = Annotated[int, Field(ge=0, lt=1 << 31)]
_Word = Annotated[str, Field(max_length=1000)]
_OF_TESTS = ("test", "setup", "teardown", "check", "assert", "verify", "expect", "reference")
_MOST_STATEMENTS = 400

_RAISED, _HUNG = -1, -2

_Count = Annotated[int, Field(ge=0, lt=1 << 31)]


class _Run(BaseModel):
    status: Literal["passed", "failed", "hung", "skipped"]
    lines: list[_Line]
    line: _Line
    """The line at which the program raised, or 0."""


class Survey(BaseModel):
    """The lines that each test reaches in the faulty program, and the types that were seen."""

    tests: list[_Run]
    kinds: dict[_Word, Annotated[list[_Word], Field(max_length=12)]]

    def types(self) -> Types:
        spans, names, members = {}, {}, {}
        for place, kinds in self.kinds.items():
            first, *rest = place.split(" ")
            if len(rest) == 3 and all(map(str.isdecimal, (first, *rest))):
                spans[tuple(map(int, (first, *rest)))] = frozenset(kinds)
            elif len(rest) == 1 and first.isdecimal():
                names[int(first), rest[0]] = frozenset(kinds)
            elif len(rest) == 1 and rest[0].isidentifier():  # it may become part of an edit
                members.setdefault(first, {})[rest[0]] = frozenset(kinds)
        return Types(spans, names, members)


def ranked(source: Source, survey: Survey, has_tests: bool) -> list[tuple[ast.stmt, float]]:
    """The statements that may be edited, most suspicious first, each with a cost for its edits."""
    failing = _failing(survey)
    passing = [set(test.lines) for test in survey.tests if test.status == "passed"]
    raised = {test.line for test in survey.tests}
    total, found = sum(share for _, share in failing), []
    for statement in _editable(source, has_tests) if failing else ():
        lines = _evidence(source, statement)
        bad = sum(share for run, share in failing if not lines or run & lines)
        good = sum(1 for run in passing if not lines or run & lines)
        score = bad / math.sqrt(total * (bad + good)) if bad else 0  # Ochiai's
        # A single fault is met by every test that fails.
        cost = 1.6 * (1 - score) + 3 * (1 - bad / total) + 2 * (not bad)
        if not source.functions_around(statement):
            cost += 0.7
        elif statement.lineno in raised:
            cost -= 0.3
        found.append((statement, cost))
    found.sort(key=lambda each: each[1])
    return [(node, cost - found[0][1]) for node, cost in found[:_MOST_STATEMENTS]]


def _failing(survey: Survey) -> list[tuple[set[int], float]]:
    """For each test that failed or hung: the lines that it runs, and its weight."""
    # A test that was stopped may only be slow, so it counts for less where another has failed.
    weight = {"failed": 1.0, "hung": 0.3 if any(t.status == "failed" for t in survey.tests) else 1}
    failing = [(set(t.lines), weight[t.status]) for t in survey.tests if t.status in weight]
    return [each for each in failing if each[0]] or failing


def _evidence(source: Source, statement: ast.stmt) -> set[int]:
    """The lines that a test must run to count as using the statement. If none, all tests count."""
    if isinstance(statement, Function):
        return {each.lineno for each in statement.body}
    if isinstance(statement, ast.Assert):  # these are not watched
        return {getattr(source.parents[statement], "lineno", 0), statement.lineno}
    return {statement.lineno} if source.functions_around(statement) else set()


def _editable(source: Source, has_tests: bool) -> Iterator[ast.stmt]:
    for root in roots(source):
        if not (has_tests and _is_of_tests(source, root)):
            found = (node for node in ast.walk(root) if isinstance(node, ast.stmt))
            yield from (node for node in found if not is_docstring(node))


def _is_of_tests(source: Source, root: ast.stmt) -> bool:
    """Whether a statement may belong to the file's own tests, as any outside a function may."""
    if not isinstance(root, Function):
        return True
    names, home = [root.name], source.parents[root]
    if isinstance(home, ast.ClassDef):
        names += [home.name, *(ast.unparse(base).rpartition(".")[2] for base in home.bases)]
    is_fixture = any("fixture" in ast.unparse(each) for each in root.decorator_list)
    is_driver = root.name == "main" and any(isinstance(n, ast.Assert) for n in ast.walk(root))
    is_named = any(name.lower().lstrip("_").startswith(_OF_TESTS) for name in names)
    return is_fixture or is_driver or (is_named and _may_be_a_test(root, names))


def _may_be_a_test(root: Function, names: list[str]) -> bool:
    """Whether a function with a test-like name is a test. `checksum` must assert to be one."""
    if not root.name.startswith(("check", "verify")) or len(names) > 1:
        return True
    return any(isinstance(node, ast.Assert | ast.Raise) for node in ast.walk(root))


def roots(source: Source) -> list[ast.stmt]:
    """The outermost functions and methods, and the assignments beside them."""
    found = []
    for statement in source.statements:
        parent = source.parents[statement]
        if source.functions_around(statement) or source.before(statement).strip():
            continue
        is_data = isinstance(statement, ast.Assign | ast.AnnAssign)
        is_top = parent is source.tree or (
            isinstance(parent, ast.ClassDef) and source.parents[parent] is source.tree
        )
        if isinstance(statement, Function) or (is_data and is_top):
            found.append(statement)
    return found


def units(source: Source, shift: int) -> list[dict[str, Any]]:
    """Locate each of the `roots` for `inside/subject.py`, with offsets lowered by `shift`."""
    found = []
    for root in roots(source):
        start, end = source.line_span(root.lineno, root.end_lineno or 0)
        parent, head = source.parents[root], end + 1
        if isinstance(root, Function):
            head = source.line_span(1, root.body[0].lineno - 1)[1]
        unit = {"start": start - shift, "end": end - shift, "head": head - shift}
        unit["line"] = min(n.lineno for n in [root, *getattr(root, "decorator_list", ())])
        owner = parent.name if isinstance(parent, ast.ClassDef) else None
        found.append({**unit, "name": getattr(root, "name", None), "owner": owner})
    return found


class Behaviour(BaseModel):
    """What `inside/vetting.py` observed of the program with one edit."""

    job: _Count
    unreached: _Count
    examples: _Count
    outputs: Annotated[list[int], Field(max_length=1000)]


@dataclass
class Candidate:
    edit: Edit
    cost: float
    """The edit's own cost, plus that of its statement. A likelier edit costs less."""
    untidiness: float
    behaviour: Behaviour | None = None
    is_vetted: bool = False
    score: float = 0
    """The cost, corrected by all that was observed. The lowest is best."""


def untidiness(before: str, after: str) -> float:
    """A penalty for the unused names and pointless code that an edit adds."""
    change = _blemishes(parse(after)) - _blemishes(parse(before))
    return 1.8 * min(change, 2) if change > 0 else 1.0 * max(change, -1)


def _blemishes(tree: ast.Module) -> int:
    functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
    unused = sum(len(_unused(function)) for function in functions)
    return unused + sum(map(_is_pointless, ast.walk(tree)))


def _unused(function: Function) -> set[str]:
    made, read = set(), {"self", "_"}
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else made).add(node.id)
        elif isinstance(node, ast.arg):
            made.add(node.arg)
        elif isinstance(node, Function) and node is not function:
            made.add(node.name)
        elif isinstance(node, ast.Nonlocal | ast.Global):
            read.update(node.names)
    return made - read


def _is_pointless(node: ast.AST) -> bool:
    """Whether the node is like `x = x`, `x - x` or `1 < 2`, or is overwritten at once."""
    sides: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        sides = [node.targets[0], node.value]
    elif isinstance(node, ast.Compare):
        sides = [node.left, node.comparators[0]]
        if all(isinstance(side, ast.Constant) for side in sides):
            return True
    elif isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Mult):
        sides = [node.left, node.right]
    elif isinstance(node, ast.BoolOp):
        sides = node.values
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("min", "max"):
        sides = node.args
    elif isinstance(body := getattr(node, "body", None), list):
        return any(map(_overwrites, body, body[1:]))
    return len(set(map(ast.unparse, sides))) < len(sides)


def _overwrites(first: ast.stmt, second: ast.stmt) -> bool:
    if not (isinstance(first, ast.Assign) and isinstance(second, ast.Assign)):
        return False
    target = ast.unparse(first.targets[0])
    return target == ast.unparse(second.targets[0]) and target not in ast.unparse(second.value)


def rank(candidates: list[Candidate]) -> None:
    """Score the candidates, and sort them with the best first."""
    for each in candidates:
        each.score = each.cost + each.untidiness + 1.5 * (each.behaviour is None)
    known = [(each, each.behaviour) for each in candidates if each.behaviour]
    if known:
        fewest = min(seen.unreached for _, seen in known)
        most = max(seen.examples for _, seen in known)
        for each, seen in known:
            each.score += 1.2 * min(seen.unreached - fewest, 3) + 3 * min(most - seen.examples, 2)
        _weigh_outputs(known)
    candidates.sort(key=lambda each: each.score)


def _weigh_outputs(known: list[tuple[Candidate, Behaviour]]) -> None:
    """Penalize candidates that disagree with the majority on new inputs.

    An input on which all of them fail is probably not valid, and costs nothing.
    """
    best = min(each.score for each, _ in known)
    votes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for each, seen in known:
        for number, output in enumerate(seen.outputs):
            votes[number][output] += math.exp(-(each.score - best) / 1.5)  # pyright: ignore
    for each, seen in known:
        broken = dissent = disputed = 0.0
        for number, output in enumerate(seen.outputs):
            total = sum(votes[number].values())
            if output in (_RAISED, _HUNG):
                broken += sum(share for value, share in votes[number].items() if value >= 0) / total
            if len(votes[number]) > 1:
                dissent, disputed = dissent + 1 - votes[number][output] / total, disputed + 1
        each.score += min(math.log1p(2 * broken), 3) + 1.0 * dissent / max(disputed, 1)
