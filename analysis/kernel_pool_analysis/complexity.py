"""Report code that is too complex, and suggest concrete ways to simplify it."""

import ast
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernel_pool import Finding

from .measures import Definition, Measured, Metrics, decisions
from .names import FUNCTIONS, bound_by, in_scope
from .source import Severity, Source, finding

NOTABLE, HIGH = 10, 20
"""radon's ranks C and D begin above these."""
UNMAINTAINABLE = 10

_BLOCKS = (ast.If, ast.For, ast.AsyncFor, ast.While, ast.Try, ast.With, ast.AsyncWith, ast.Match)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_MOST = 3


def too_complex(source: Source, measured: Measured, limit: int | None) -> Iterator[Finding]:
    """Report complex functions. Only one above the project's own `limit` is an error."""
    bar = NOTABLE if limit is None else min(NOTABLE, limit)
    for each in measured.definitions:
        if each.kind != "class" and each.complexity > bar:
            severity: Severity = "warning" if limit is None and each.complexity > HIGH else "info"
            what = "the top-level code" if each.kind == "top-level" else f"`{each.name}`"
            message = f"{what} has a complexity of {each.complexity}"
            if limit is not None and each.complexity > limit:
                severity, message = "error", f"{message}, over the limit of {limit}"
            place = {"file": each.file, "cell": each.cell, "line": each.line}
            advice = "; ".join(_suggestions(source, each)) or "split it into smaller functions"
            yield finding("complexity", "too-complex", severity, message, advice, **place)


def hard_to_maintain(file: str | None, metrics: Metrics, least: float | None) -> Iterator[Finding]:
    index, bar = metrics.maintainability, UNMAINTAINABLE if least is None else least
    if index is not None and index < bar:
        message = f"its maintainability index is {index:g}, under {bar:g}"
        severity, advice = "info" if least is None else "error", "split it into smaller files"
        yield finding("maintainability", "hard-to-maintain", severity, message, advice, file=file)


def _suggestions(source: Source, definition: Definition) -> list[str]:
    if source.language != "python" or source._above:
        return []
    if definition.kind == "top-level":
        return _simplifications(source.tree)
    return _simplifications(
        next(n for n in source._nodes if type(n) in FUNCTIONS and n.lineno == definition.line)
    )


def _simplifications(function: Any) -> list[str]:
    """Up to three ways to simplify a function or a module."""
    nodes = [*in_scope(function)]
    ways = (
        _tables(nodes),
        _extraction(function, nodes),
        _guards(function, nodes),
        _conditions(nodes),
    )
    return [text for way in ways for text in itertools.islice(way, 1)][:_MOST]


def _lines(first: Any, last: Any) -> str:
    if first.lineno == last.end_lineno:
        return f"line {first.lineno}"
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
    """Suggest statements to extract: those with the most decisions and the fewest variables."""
    weigh = functools.cache(lambda statement: decisions([statement]))
    total = sum(map(weigh, function.body))
    runs = ((sum(map(weigh, run)), run) for node in (function, *nodes) for run in _runs(node))
    useful = [(min(weight, total - weight), weight, run) for weight, run in runs]
    useful = sorted((each for each in useful if each[0] >= 3), key=lambda each: -each[0])[:12]
    names = _variables(function)
    choices = [(*each, *_flow(each[2], names)) for each in useful if not _leaves(each[2])]
    if choices:
        _, weight, run, takes, gives = max(choices, key=lambda c: c[0] - len(c[3]) / 2 - len(c[4]))
        clauses = [
            f"{verb} {_names(of)}" for verb, of in (("takes", takes), ("returns", gives)) if of
        ]
        that = f" that {' and '.join(clauses)}" if clauses else ""
        lines = _lines(run[0], run[-1])
        yield f"move {lines}, with {weight} of its decisions, into a function{that}"
    for _, weight, run in useful[:1]:
        lines = _lines(run[0], run[-1])
        yield f"move {lines}, with {weight} of its decisions, into a function that says if to go on"


def _runs(node: ast.AST) -> Iterator[list[Any]]:
    if isinstance(node, _BLOCKS):
        yield [node]
    body = getattr(node, "body", None)
    if isinstance(body, list) and len(body) > 1:
        cuts = sorted({len(body) * part // 4 for part in range(5)})
        yield from (body[first:last] for first, last in itertools.combinations(cuts, 2))


def _leaves(run: list[Any]) -> bool:
    """Whether the statements can return, yield or jump out, so that they cannot be moved."""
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


class _Use(NamedTuple):
    line: int
    is_write: bool
    name: str


def _variables(function: Any) -> list[_Use]:
    """Each read and write of the function's variables, in order. On a line, reads are first."""
    written = (node for node in in_scope(function) if isinstance(node, ast.Name | ast.arg))
    writes = [(node.lineno, getattr(node, "arg", None) or bound_by(node)) for node in written]
    uses = [_Use(line, True, name) for line, name in writes if name]
    own = {each.name for each in uses} - {"self", "cls"}
    for node in ast.walk(function):
        read = node.target if isinstance(node, ast.AugAssign) else node
        if (
            isinstance(read, ast.Name)
            and read.id in own
            and (read is not node or not bound_by(read))
        ):
            uses.append(_Use(read.lineno, False, read.id))
    return sorted(uses)


def _flow(run: list[Any], uses: list[_Use]) -> tuple[list[str], list[str]]:
    """The parameters and the results that the statements would have as a function."""
    first, last = run[0].lineno, run[-1].end_lineno
    before = {each.name for each in uses if each.line < first and each.is_write}
    inside = [each for each in uses if first <= each.line <= last]
    next_use = {each.name: each for each in reversed(uses) if each.line > last}
    read_later = {name for name, each in next_use.items() if not each.is_write}
    read, written = ({e.name: 0 for e in inside if e.is_write is kind} for kind in (False, True))
    gives = [name for name in written if name in read_later or (name in before and name in read)]
    return [name for name in {**read, **dict.fromkeys(gives)} if name in before], gives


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
