"""A Python program with its syntax tree, its operators' precedence, and the `Edit` type."""

import ast
import builtins
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import parse_python

from ..splicing import Splice, Text

MAX_SOURCE = 1 << 20
MAX_DEPTH = 100

TUPLE, LAMBDA, CHOICE, OR, AND, NOT, COMPARE = range(7)
SUM, PRODUCT, SIGN, POWER, AWAIT, ATOM = range(11, 17)

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While

_PRECEDENCE = {
    **dict.fromkeys((ast.Yield, ast.YieldFrom, ast.NamedExpr), TUPLE),
    ast.Lambda: LAMBDA,
    ast.IfExp: CHOICE,
    ast.Or: OR,
    ast.And: AND,
    ast.Not: NOT,
    ast.Compare: COMPARE,
    ast.BitOr: 7,
    ast.BitXor: 8,
    ast.BitAnd: 9,
    ast.Await: AWAIT,
    ast.LShift: 10,
    ast.RShift: 10,
    ast.Add: SUM,
    ast.Sub: SUM,
    ast.Pow: POWER,
    **dict.fromkeys((ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.MatMult), PRODUCT),
    **dict.fromkeys((ast.USub, ast.UAdd, ast.Invert), SIGN),
}
_OPERATOR = re.compile(r"#[^\r\n]*|(not\s+in|is\s+not|[a-z]+|[-+*/%@&|^<>=!]+)")


@dataclass(frozen=True, slots=True)
class Edit(Splice):
    """A change that might repair a program."""

    cost: float
    """Minus the logarithm of how often this is the repair: 2 is common, and 10 is rare."""
    why: str
    """A few words that tell the user what the edit does."""


def parse(code: str, what: str = "the code") -> ast.Module:
    """Parse Python without printing warnings. Raises InvalidRequest, which calls it `what`."""
    try:
        return parse_python(code.removeprefix("\ufeff"))
    except SyntaxError as error:
        raise does_not_parse(error.lineno, error.msg, what) from None


def does_not_parse(line: int | None, why: str, what: str = "the code") -> InvalidRequest:
    where = f" at line {line}" if line else ""
    return InvalidRequest(f"{what} does not parse{where} ({why}); correct it first")


class Source(Text):
    """A program that is parsed once, so that many edits can be made for it."""

    def __init__(self, code: str) -> None:
        if len(code) > MAX_SOURCE:
            raise InvalidRequest(f"the code is over {MAX_SOURCE:,} characters; give a smaller file")
        super().__init__(code)
        self.tree = parse(code)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.statements: list[ast.stmt] = []
        self._link_children(self.tree, 0)

    def _link_children(self, node: ast.AST, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InvalidRequest(f"the code is nested over {MAX_DEPTH} deep; split it up")
        for child in ast.iter_child_nodes(node):
            self.parents[child] = node
            if isinstance(child, ast.stmt):
                self.statements.append(child)
            self._link_children(child, depth + 1)

    @functools.cached_property
    def defined(self) -> frozenset[str]:
        """The builtins, and every name that anything in the program binds."""
        found = set(dir(builtins))
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                found.add(node.id)
            elif name := getattr(node, "asname", None) or getattr(node, "name", None):
                found.add(name.partition(".")[0])
            elif isinstance(node, ast.arg):
                found.add(node.arg)
        return frozenset(found)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def functions_around(self, node: ast.AST) -> list[Function]:
        """The functions that contain the node, innermost first."""
        return [each for each in self.ancestors(node) if isinstance(each, Function)]

    def loop_around(self, node: ast.AST) -> Loop | None:
        found = next((a for a in self.ancestors(node) if isinstance(a, Loop | Function)), None)
        return found if isinstance(found, Loop) else None

    def operator_between(self, left: ast.expr, right: ast.expr) -> tuple[int, int]:
        matches = _OPERATOR.finditer(self.code, self.span(left)[1], self.span(right)[0])
        return next(match.span(1) for match in matches if match[1])

    def precedence(self, node: ast.expr) -> int:
        """The precedence of the expression's outermost operator. Higher binds more tightly."""
        if isinstance(node, ast.Tuple):
            is_closed = not node.elts or self.span(node)[1] > self.span(node.elts[-1])[1]
            return ATOM if is_closed and self.text(node).startswith("(") else TUPLE
        return _PRECEDENCE.get(type(getattr(node, "op", node)), ATOM)

    def operand(self, node: ast.expr, required: int) -> str:
        """The expression's text, in brackets if its precedence is below `required`."""
        text = self.text(node)
        return text if self.precedence(node) >= required else f"({text})"

    def is_bracketed(self, node: ast.expr) -> bool:
        start, end = self.span(node)
        opens = self.code[max(start - 200, 0) : start].rstrip().endswith("(")
        return opens and self.code[end : end + 200].lstrip().startswith(")")

    def required_precedence(self, node: ast.expr) -> int:
        """The lowest precedence that can replace the node without brackets."""
        parent = self.parents[node]
        if self.is_bracketed(node) or isinstance(parent, ast.Return | ast.Assign):
            return LAMBDA if isinstance(parent, ast.Call) else TUPLE
        if isinstance(parent, ast.BinOp):
            is_late = (node is parent.right) != isinstance(parent.op, ast.Pow)
            return self.precedence(parent) + is_late
        if isinstance(parent, ast.BoolOp | ast.UnaryOp):
            return self.precedence(parent)
        if isinstance(parent, ast.Compare | ast.Starred):
            return COMPARE + 1
        if isinstance(parent, ast.Attribute | ast.Subscript | ast.Await) and node is parent.value:
            return ATOM
        return OR if isinstance(parent, ast.IfExp | ast.comprehension) else LAMBDA


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def expressions_of(statement: ast.stmt) -> Iterator[ast.expr]:
    """Yield a statement's expressions, outermost first.

    Those of nested statements, annotations, f-strings, `assert` and `raise` are left out.
    """
    if isinstance(statement, Function):
        roots = [*statement.args.defaults, *filter(None, statement.args.kw_defaults)]
    elif isinstance(statement, ast.AnnAssign):
        roots = [statement.value] if statement.value else []
    elif isinstance(statement, ast.ClassDef | ast.Assert | ast.Raise) or is_docstring(statement):
        roots = []
    else:
        roots = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr)]
    waiting: list[ast.AST] = [*reversed(roots)]
    while waiting:
        if not isinstance(node := waiting.pop(), ast.JoinedStr):
            if isinstance(node, ast.expr):
                yield node
            waiting += reversed(list(ast.iter_child_nodes(node)))
