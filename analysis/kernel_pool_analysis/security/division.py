"""Find a division by the length of something that may be empty."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kernel_pool import Finding

from ..names import FUNCTIONS, in_scope
from ..source import Source, finding

_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CATCHES = ("ZeroDivisionError", "ArithmeticError", "Exception", "BaseException")


def check(source: Source) -> Iterator[Finding]:
    if "len(" not in source.code or not any(map(_divisor, source._nodes)):
        return
    scopes = [source.tree, *(n for n in source._nodes if isinstance(n, (*FUNCTIONS, ast.Lambda)))]
    for scope in scopes:
        nodes = [*in_scope(scope)]
        lengths = _lengths(nodes)
        for node in nodes:
            divisor = _divisor(node)
            names = [divisor.id] if isinstance(divisor, ast.Name) else []
            measured = _measured(divisor) or (lengths.get(names[0]) if names else None)
            if measured and not _is_filled(measured, nodes, source.tree):
                subject = ast.unparse(measured)
                if not _is_guarded(node, {subject, *names}, nodes):
                    message = f"`len({subject})` is zero when it is empty, and this divides by it"
                    advice = f"handle the empty case first: `if not len({subject}): ...`"
                    place = source.place(node)
                    yield finding(
                        "security", "division-by-length", "warning", message, advice, **place
                    )


def _divisor(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign) and isinstance(node.op, _DIVISIONS):
        return node.value
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, _DIVISIONS)):
        return None
    if isinstance(node.op, ast.Mod):  # it is as likely to fill in a text
        is_number = isinstance(node.left, ast.BinOp) and not isinstance(node.left.op, ast.Add)
        is_number |= (
            isinstance(node.left, ast.Name) and len(node.left.id) < 2 and node.left.id != "s"
        )
        return node.right if is_number else None
    return node.right


def _measured(node: ast.AST | None) -> ast.expr | None:
    """The argument of `len(...)` or `float(len(...))`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) == 1):
        return None
    if node.func.id == "float":
        return _measured(node.args[0])
    return node.args[0] if node.func.id == "len" else None


def _assigned(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((each.id, node.value) for each in targets if isinstance(each, ast.Name))


def _lengths(nodes: list[ast.AST]) -> dict[str, ast.expr | None]:
    found: dict[str, ast.expr | None] = {}
    for name, value in _assigned(nodes):
        found[name] = None if name in found else _measured(value)
    return found


def _is_filled(node: ast.expr, nodes: list[ast.AST], module: ast.Module) -> bool:
    """Whether every value of the expression is a literal that is not empty."""
    values = [node]
    if isinstance(node, ast.Name):
        is_local = any(isinstance(n, ast.arg) and n.arg == node.id for n in nodes)
        scopes = [nodes] if is_local else [nodes, [*module.body]]
        values = [value for each in scopes for name, value in _assigned(each) if name == node.id]
    return bool(values) and all(map(_has_something, values))


def _has_something(node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
        return _has_something(node.values[-1])
    is_text = isinstance(node, ast.Constant) and node.value
    return bool(is_text or getattr(node, "elts", None) or getattr(node, "keys", None))


def _is_guarded(division: Any, subjects: set[str], nodes: list[ast.AST]) -> bool:
    def mentions(*parts: ast.AST) -> bool:
        inner = (each for part in parts for each in ast.walk(part))
        named = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
        return any(isinstance(each, named) and ast.unparse(each) in subjects for each in inner)

    before = (node for node in nodes if getattr(node, "lineno", math.inf) <= division.lineno)
    return any(
        _is_caught(node, division) or mentions(*_evidence(node, division)) for node in before
    )


def _evidence(node: Any, division: Any) -> Sequence[ast.AST]:
    """The parts of `node` that prove a value not empty at the division, if they name it."""
    match node:
        case ast.If() | ast.While() if _holds([node], division) or _changes_course(node):
            return [node.test]
        case ast.Assert() | ast.IfExp():
            return [node.test]
        case ast.BoolOp(values=[first, *rest]) if _holds(rest, division):
            return [first]
        case ast.For() if _holds(node.body, division):
            return [node.iter]
        case (
            ast.Call(func=ast.Name(id="max" | "min"), args=[only], keywords=[])
            | ast.Subscript(value=only, slice=ast.Constant(value=0) | ast.UnaryOp())
        ) if node.lineno < division.lineno:  # it would have failed first
            return [only]
    is_inside = isinstance(node, _COMPREHENSIONS) and _holds([node], division)
    return node.generators if is_inside and not _holds(node.generators[:1], division) else []


def _changes_course(test: ast.AST) -> bool:
    """Whether an `if` or `while` does more than print or log."""
    quiet = re.compile(r"print|log|warn")
    statements = (
        each for each in ast.walk(test) if isinstance(each, ast.stmt) and each is not test
    )
    return not all(
        isinstance(each, ast.Expr) and quiet.match(ast.unparse(each)) for each in statements
    )


def _holds(parts: Sequence[ast.AST], node: ast.AST) -> bool:
    return any(each is node for part in parts for each in ast.walk(part))


def _is_caught(node: ast.AST, division: ast.AST) -> bool:
    if not (isinstance(node, ast.Try) and _holds(node.body, division)):
        return False
    caught = (ast.unparse(each.type) if each.type else "Exception" for each in node.handlers)
    return any(name in text for text in caught for name in _CATCHES)
