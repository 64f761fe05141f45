"""Find the names that code defines and uses."""

import ast
from collections.abc import Iterator
from typing import Any

from .source import Source, below, part, text

OF_IPYTHON = frozenset(
    "display get_ipython In Out exit quit _ __ ___ _i _ii _iii _dh _ih _oh".split()
)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Lambda)


def used(source: Source) -> set[str]:
    """The names that Python code reads in any scope, so local names are among them."""
    names = {node.id for node in source._nodes if type(node) is ast.Name and not is_stored(node)}
    counted = (node.target for node in source._nodes if type(node) is ast.AugAssign)
    return names | {target.id for target in counted if isinstance(target, ast.Name)}


def defined(source: Source) -> dict[str, int]:
    """The global names that Python code defines, each with the line that first does."""
    found: dict[str, int] = {}
    for node in in_scope(source.tree) if source.tree else ():
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
            found.pop(node.id, None)
        elif name := bound_by(node):
            found.setdefault(name, getattr(node, "lineno", 1))
    shared = (node for node in source._nodes if type(node) is ast.Global)
    return {name: node.lineno for node in shared for name in node.names} | found


def deleted(source: Source) -> set[str]:
    nodes = in_scope(source.tree) if source.tree and "del" in source.code else ()
    return {node.id for node in nodes if type(node) is ast.Name and type(node.ctx) is ast.Del}


def defines_anything(source: Source) -> bool:
    """Whether the code may define names that its text does not show."""
    calls = (node.func for node in source._nodes if type(node) is ast.Call)
    return any(type(each) is ast.Name and each.id in ("exec", "globals") for each in calls) or any(
        type(node) is ast.alias and node.name == "*" for node in source._nodes
    )


def is_deferred(source: Source, line: int) -> bool:
    """Whether the line is in a function, which looks a name up only when it is called."""
    bodies = (node for node in source._nodes if isinstance(node, (*FUNCTIONS, ast.Lambda)))
    return any(
        (each.body if isinstance(each, ast.Lambda) else each.body[0]).lineno
        <= line
        <= (each.end_lineno or 0)
        for each in bodies
    )


def in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield a scope's nodes in order, without entering its functions and classes."""
    waiting = [*ast.iter_child_nodes(scope)][::-1]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, ast.comprehension):
            waiting += [*node.ifs, node.iter]
        elif not isinstance(node, _SCOPES):
            waiting += [*ast.iter_child_nodes(node)][::-1]


def is_stored(node: ast.Name) -> bool:
    return type(node.ctx) is ast.Store


def bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id if is_stored(node) else None
    if isinstance(node, ast.alias):
        return None if node.name == "*" else node.asname or node.name.partition(".")[0]
    if isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.MatchAs, ast.MatchStar)):
        return node.name
    return None


def last_name(node: ast.AST) -> str:
    """The name `b`, for both `b` and `a.b`. It is empty for other expressions."""
    return getattr(node, "attr", getattr(node, "id", ""))


def left_by(source: Source) -> set[str]:
    """The names that a cell of Python, bash or Deno may leave for the cells after it."""
    if source.language == "python":
        return defined(source).keys() | deleted(source)
    return _set_by_bash(source) if source.language == "bash" else _declared_in_deno(source)


def _set_by_bash(source: Source) -> set[str]:
    """The variables that bash may set: every word that is not in an expansion."""
    nodes = (each for each in source._nodes if each.type in ("variable_name", "word"))
    return {text(each) for each in nodes if "expansion" not in each.parent.type}


def _declared_in_deno(source: Source) -> set[str]:
    """The names that a Deno cell leaves for those after it."""
    targets = []
    for node in (
        each.named_children[-1] if _is_export(each) else each for each in source.tree.named_children
    ):
        inner = [node, *node.named_children]
        targets += [each for each in inner if each.type == "import_clause"]
        targets += filter(None, (part(each, "name") for each in inner))
        targets += (part(each, "left") for each in inner if each.type == "assignment_expression")
    named = (each for target in targets for each in below(target))
    return {text(each) for each in named if "identifier" in each.type}


def _is_export(node: Any) -> bool:
    return node.type == "export_statement" and bool(node.named_children)
