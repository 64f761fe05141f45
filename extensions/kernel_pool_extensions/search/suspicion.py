"""Ranks a program's statements by how well they tell the failing tests from the passing ones."""

import ast
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ..edits import Source, Types
from ..edits.source import Function, is_docstring

_Line = Annotated[int, Field(ge=0, lt=1 << 31)]
_Word = Annotated[str, Field(max_length=1000)]
_OF_TESTS = ("test", "setup", "teardown", "check", "assert", "verify", "expect", "reference")
_MOST_STATEMENTS = 400


class _Run(BaseModel):
    status: Literal["passed", "failed", "hung", "skipped"]
    lines: list[_Line]
    line: _Line
    """Where the program raised, or 0."""


class Survey(BaseModel):
    """What `inside/survey.py` saw."""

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
    """The statements that may be edited, most suspicious first, and what each adds to a cost."""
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
    """The lines that each such test runs, and its weight."""
    # A test that was stopped may only be slow, so it counts for less where another has failed.
    weight = {"failed": 1.0, "hung": 0.3 if any(t.status == "failed" for t in survey.tests) else 1}
    failing = [(set(t.lines), weight[t.status]) for t in survey.tests if t.status in weight]
    return [each for each in failing if each[0]] or failing


def _evidence(source: Source, statement: ast.stmt) -> set[int]:
    """The lines that show it to matter to a test. With none, it matters to all."""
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
    """In a file that has its own tests, all data outside the functions may be theirs too."""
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
    """A `checksum` or a `check_brackets` that the tests call, and that asserts nothing, is not."""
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
    """The roots as `inside/subject.py` takes them. It has the text without its first `shift`."""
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
