"""Concrete ways to make a complex Python function simpler."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from ..names import FUNCTIONS, bound_by, in_scope
from .python import decisions

_BLOCKS = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.Try, ast.With, ast.AsyncWith, ast.Match)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_MOST = 3


def suggest(function: Any) -> list[str]:
    """`function` may also be a module."""
    nodes = [*in_scope(function)]
    ways = (
        _tables(nodes),
        _extraction(function, nodes),
        _guards(function, nodes),
        _conditions(nodes),
    )
    return [text for way in ways for text in itertools.islice(way, 1)][:_MOST]


def _lines(first: Any, last: Any) -> str:
    return f"lines {first.lineno}-{last.end_lineno}"


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:6]) + (" and more" if names[6:] else "")


def _tables(nodes: list[ast.AST]) -> Iterator[str]:
    for node in (each for each in nodes if isinstance(each, ast.If)):
        chain = [node]
        while len(rest := chain[-1].orelse) == 1 and isinstance(rest[0], ast.If):
            chain.append(rest[0])
        subjects = {_subject(each.test) for each in chain}
        if len(chain) >= 4 and len(subjects) == 1 and (subject := subjects.pop()):
            yield (
                f"replace the {len(chain)} tests of `{subject}` at {_lines(node, node)} "
                "with a dict or a `match`"
            )


def _subject(test: ast.expr) -> str | None:
    match test:
        case ast.Compare(left=left, ops=[ast.Eq() | ast.In() | ast.Is()]):
            return ast.unparse(left)[:60]
        case ast.Call(func=ast.Name(id="isinstance"), args=[left, _]):
            return ast.unparse(left)[:60]
    return None


def _extraction(function: Any, nodes: list[ast.AST]) -> Iterator[str]:
    """The run of statements that comes nearest to half of its decisions and can be moved."""
    total = decisions(function.body)
    runs = [run for node in (function, *nodes) for run in _runs(node)]
    weighed = sorted(((decisions(run), run) for run in runs), key=lambda p: abs(p[0] - total / 2))
    for weight, run in weighed[:40]:
        if 3 <= weight < total and not _leaves(run):
            takes, gives = _flow(run, nodes)
            clauses = [f"takes {_names(takes)}"] * bool(takes) + [
                f"returns {_names(gives)}"
            ] * bool(gives)
            that = f" that {' and '.join(clauses)}" if clauses else ""
            lines = _lines(run[0], run[-1])
            yield f"move {lines}, with {weight} of its decisions, into a function{that}"


def _runs(node: ast.AST) -> Iterator[list[Any]]:
    if isinstance(node, _BLOCKS):
        yield [node]
    body = getattr(node, "body", None)
    if isinstance(body, list) and len(body) > 1:
        yield from (body, body[: len(body) // 2], body[len(body) // 2 :])


def _leaves(run: list[Any]) -> bool:
    """Whether control can go from it to anywhere but its end."""
    waiting = [(each, False) for each in run]
    while waiting:
        node, in_loop = waiting.pop()
        if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Nonlocal):
            return True
        if isinstance(node, ast.Break | ast.Continue) and not in_loop:
            return True
        if not isinstance(node, (*FUNCTIONS, ast.Lambda)):
            waiting += [
                (e, in_loop or isinstance(node, _LOOPS)) for e in ast.iter_child_nodes(node)
            ]
    return False


def _flow(run: list[Any], nodes: list[Any]) -> tuple[list[str], list[str]]:
    """The local names that it needs, and those that it sets for what follows."""
    first, last = run[0].lineno, run[-1].end_lineno
    placed = [each for each in nodes if hasattr(each, "lineno")]
    before = {
        n.arg if isinstance(n, ast.arg) else bound_by(n)
        for n in placed
        if n.lineno < first and not isinstance(n, ast.alias)
    }
    inside = [each for node in run for each in ast.walk(node) if isinstance(each, ast.Name)]
    counted = {n.target for node in run for n in ast.walk(node) if isinstance(n, ast.AugAssign)}
    read = (each.id for each in inside if not bound_by(each) or each in counted)
    takes = [name for name in dict.fromkeys(read) if name in before]
    after: dict[str, bool] = {}  # whether its next use reads it
    for each in (n for n in placed if isinstance(n, ast.Name) and n.lineno > last):
        after.setdefault(each.id, not bound_by(each))
    written = dict.fromkeys(each.id for each in inside if bound_by(each))
    return takes, [name for name in written if after.get(name) or name in takes]


def _guards(function: Any, nodes: list[ast.AST]) -> Iterator[str]:
    for owner in (function, *(each for each in nodes if isinstance(each, _LOOPS))):
        last = owner.body[-1] if owner.body and not isinstance(owner, ast.Module) else None
        if isinstance(last, ast.If) and not last.orelse and decisions(last.body) >= 3:
            word = "return" if owner is function else "continue"
            lines = _lines(last.body[0], last)
            yield f"invert the test at line {last.lineno} and `{word}` early, to unindent {lines}"


def _conditions(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.BoolOp) and (parts := decisions([node]) + 1) >= 4:
            yield f"give the condition of {parts} parts at line {node.lineno} a function of its own"
