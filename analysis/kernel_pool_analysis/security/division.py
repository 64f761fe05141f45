"""A division by the length of something that nothing has shown to be filled."""

import ast
from collections.abc import Iterator

from kernel_pool.result import Finding

from ..names import FUNCTIONS, in_scope
from ..source import Source, finding

_DIVISIONS = (ast.Div, ast.FloorDiv, ast.Mod)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CATCHES = ("ZeroDivisionError", "ArithmeticError", "Exception", "BaseException")
_FAIL_IF_EMPTY = ("max", "min")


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
    """What `len(...)` or `float(len(...))` is of."""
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
    """It is written out with something in it."""
    values = [node]
    if isinstance(node, ast.Name):
        is_local = any(isinstance(n, ast.arg) and n.arg == node.id for n in nodes)
        scopes = [nodes] if is_local else [nodes, [*module.body]]
        values = [value for each in scopes for name, value in _assigned(each) if name == node.id]
    return bool(values) and all(
        getattr(each, "elts", None)
        or getattr(each, "keys", None)
        or (isinstance(each, ast.Constant) and each.value)
        for each in values
    )


def _is_guarded(division: ast.AST, subjects: set[str], nodes: list[ast.AST]) -> bool:
    line = getattr(division, "lineno", 0)

    def mentions(*parts: ast.AST) -> bool:
        inner = (each for part in parts for each in ast.walk(part))
        named = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
        return any(isinstance(each, named) and ast.unparse(each) in subjects for each in inner)

    def holds(*parts: ast.AST) -> bool:
        return any(each is division for part in parts for each in ast.walk(part))

    for node in nodes:
        if getattr(node, "lineno", line + 1) > line:
            continue
        match node:
            case ast.If() | ast.While() | ast.Assert() | ast.IfExp() if mentions(node.test):
                return True
            case ast.BoolOp(values=[first, *rest]) if holds(*rest) and mentions(first):
                return True
            case ast.For() if mentions(node.iter) and holds(*node.body):
                return True
            case ast.Try() if holds(*node.body) and any(map(_catches, node.handlers)):
                return True
            case ast.Call(func=ast.Name(id=name), args=[only], keywords=[]) if (
                name in _FAIL_IF_EMPTY
            ):
                if node.lineno < line and mentions(only):
                    return True
            case _ if isinstance(node, _COMPREHENSIONS) and holds(node):
                if not holds(*node.generators[:1]) and mentions(*node.generators):
                    return True
    return False


def _catches(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or any(name in ast.unparse(handler.type) for name in _CATCHES)
