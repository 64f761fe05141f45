"""Python's measures, by radon. Its `cc` leaves out top-level code, which is most of a cell."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from radon.metrics import h_visit_ast
from radon.visitors import ComplexityVisitor

from ..names import FUNCTIONS, last_name
from ..source import Source
from . import TOP, Definition, Measured, span

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


def measure(source: Source, measured: Measured) -> None:
    """radon's own count of lines takes minutes for one long statement, so the tree is counted."""
    tree, nodes = source.tree, source._nodes
    top: Any = span(source, 1, max(1, measured.lines))
    whole = Definition(name=TOP, kind="top-level", complexity=1 + decisions(tree.body), **top)
    measured.definitions = [whole, *(each for each, _ in definitions(source))]
    measured.imports = [name for node in nodes for name in _imports(node)]
    measured.volume = h_visit_ast(tree).total.volume
    measured.statements = sum(isinstance(node, ast.stmt | ast.ExceptHandler) for node in nodes)
    documented = (node for node in nodes if isinstance(node, (ast.Module, *_DEFINITIONS)))
    for text in (each.body[0] for each in documented if ast.get_docstring(each, clean=False)):
        lines = map(str.strip, source.lines[text.lineno - 1 : text.end_lineno])
        count = sum(bool(line) and not line.startswith("#") for line in lines)
        measured.code_lines -= count
        measured.comment_lines += count if count > 1 else 0  # as radon has it


def decisions(nodes: Iterable[ast.AST]) -> int:
    """An `assert` is not counted: it adds no path that a reader must follow."""
    visitor = _Decisions(off=False, no_assert=True)
    for node in nodes:
        visitor.visit(node)
    return visitor.complexity


class _Decisions(ComplexityVisitor):
    def visit_FunctionDef(self, node: Any) -> None:
        """It is measured by itself."""

    visit_ClassDef = visit_FunctionDef


def definitions(source: Source) -> Iterator[tuple[Definition, Any]]:
    """Each with its node, in order."""
    waiting: list[tuple[ast.AST, str, bool]] = [(source.tree, "", True)]
    while waiting:
        node, prefix, is_public = waiting.pop()
        if isinstance(node, _DEFINITIONS):
            is_public = is_public and not node.name.startswith("_") and not _is_inherited(node)
            yield _definition(source, node, prefix + node.name, is_public), node
            prefix, is_public = f"{prefix}{node.name}.", is_public and type(node) is ast.ClassDef
        inner = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]
        waiting += [(each, prefix, is_public) for each in reversed(inner)]


def _definition(source: Source, node: Any, name: str, is_public: bool) -> Definition:
    about: Any = span(source, node.lineno, node.end_lineno)
    about["documented"] = bool(ast.get_docstring(node, clean=False)) if is_public else None
    if isinstance(node, ast.ClassDef):
        complexity = 1 + decisions(node.body)
        return Definition(name=name, kind="class", complexity=complexity, **about)
    given = node.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    about["parameters"] = [each.arg for each in every if each]
    return Definition(name=name, kind="function", complexity=1 + decisions(node.body), **about)


def _is_inherited(node: Any) -> bool:
    """Its documentation is that of another definition."""
    marks = map(last_name, node.decorator_list)
    return not {"overload", "override", "setter", "deleter"}.isdisjoint(marks)


def _imports(node: ast.AST) -> list[str]:
    if type(node) is ast.Import:
        return [alias.name for alias in node.names]
    return ["." * node.level + (node.module or "")] if type(node) is ast.ImportFrom else []
