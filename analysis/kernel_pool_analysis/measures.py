"""Measure the size, complexity and structure of code."""

import ast
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict
from radon.metrics import h_visit_ast, mi_compute
from radon.visitors import ComplexityVisitor

from .names import FUNCTIONS, last_name
from .source import Source, part, text

if TYPE_CHECKING:
    from tree_sitter import Node


TOP = "<top level>"

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)

_FUNCTIONS = {
    *["function_declaration", "function_expression", "arrow_function", "method_definition"],
    *["generator_function_declaration", "generator_function", "function_definition"],
}
_CLASSES = {"class_declaration", "abstract_class_declaration"}
_DECISIONS = {
    *["if_statement", "elif_clause", "for_statement", "for_in_statement", "c_style_for_statement"],
    *"while_statement do_statement switch_case case_item catch_clause ternary_expression".split(),
    "list",  # bash's && and ||
}
_SHORT_CIRCUITS = ("&&", "||", "??")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Definition(Model):
    name: str
    """The name, as `Class.method` for a method."""
    kind: Literal["function", "class", "top-level"]
    file: str | None = None
    cell: int | None = None
    line: int = 1
    end_line: int = 1
    complexity: int = 1
    """McCabe's complexity: one more than its decisions, not counting inner functions."""
    parameters: list[str] = []
    documented: bool | None = None
    """Whether it has a docstring. None if it is private, or not Python."""


class Structure(Model):
    functions: list[Definition] = []
    classes: list[Definition] = []
    imports: list[str] = []


class Metrics(Model):
    lines: int = 0
    code_lines: int = 0
    complexity: int = 1
    """One more than all the decisions in the code, in functions or not."""
    max_complexity: int = 1
    """The highest complexity of a function, or of the top-level code."""
    maintainability: float | None = None
    """radon's index, from 0 to 100. Only Python has one."""
    documented: float | None = None
    """The percentage of public functions and classes that have a docstring, if there are any."""


@dataclass
class Measured:
    """The raw measures of one source."""

    lines: int
    code_lines: int
    definitions: list[Definition] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    volume: float | None = None
    """Halstead's volume, which the maintainability index needs."""
    statements: int = 0
    comment_lines: int = 0


def measure(source: Source) -> Measured:
    lines = source.lines if source.lines[-1] else source.lines[:-1]
    comment = {"sql": "--", "deno": ("//", "/*", "*")}.get(source.language, "#")
    filled = [line for line in map(str.strip, lines) if line]
    comments = sum(line.startswith(comment) for line in filled)
    measured = Measured(len(lines), len(filled) - comments, comment_lines=comments)
    if source.language == "python" and source.tree:
        _measure_python(source, measured)
    elif source.language in ("deno", "bash"):
        _measure_tree(source, measured)
    return measured


def metrics_of(parts: Sequence[Measured]) -> Metrics:
    """Combine the measures of a file's or a notebook's sources."""
    definitions = [each for part in parts for each in part.definitions]
    blocks = [each.complexity for each in definitions if each.kind != "class"]
    complexity, index = 1 + sum(blocks) - len(blocks), None
    if python := [part for part in parts if part.volume is not None]:
        comments = sum(part.comment_lines for part in python)
        share = 100 * comments / max(1, sum(part.code_lines for part in python))
        volume = math.fsum(part.volume or 0 for part in python)
        index = round(mi_compute(volume, complexity, sum(p.statements for p in python), share), 1)
    return Metrics(
        lines=sum(part.lines for part in parts),
        code_lines=sum(part.code_lines for part in parts),
        complexity=complexity,
        max_complexity=max(blocks, default=1),
        maintainability=index,
        documented=documented(definitions),
    )


def documented(definitions: Iterable[Definition]) -> float | None:
    public = [each.documented for each in definitions if each.documented is not None]
    return round(100 * sum(public) / len(public), 1) if public else None


def structure_of(parts: Sequence[Measured]) -> Structure:
    definitions = [each for part in parts for each in part.definitions]
    return Structure(
        functions=[each for each in definitions if each.kind == "function"],
        classes=[each for each in definitions if each.kind == "class"],
        imports=[*dict.fromkeys(name for part in parts for name in part.imports)],
    )


def span(source: Source, first: int, last: int) -> dict[str, object]:
    lines = {"line": first + source._above, "end_line": last + source._above}
    return {"file": source.file, "cell": source.cell, **lines}


def _measure_python(source: Source, measured: Measured) -> None:
    """Measure Python on its tree. radon's count of lines takes minutes for one long statement."""
    tree, nodes = source.tree, source._nodes
    top: Any = span(source, 1, max(1, measured.lines))
    whole = Definition(name=TOP, kind="top-level", complexity=1 + decisions(tree.body), **top)
    measured.definitions = [whole, *(each for each, _ in _python_definitions(source))]
    measured.imports = [name for node in nodes for name in _imports(node)]
    measured.volume = h_visit_ast(tree).total.volume
    measured.statements = sum(isinstance(node, ast.stmt | ast.ExceptHandler) for node in nodes)
    documented = (node for node in nodes if isinstance(node, (ast.Module, *_DEFINITIONS)))
    for docstring in (each.body[0] for each in documented if ast.get_docstring(each, clean=False)):
        lines = map(str.strip, source.lines[docstring.lineno - 1 : docstring.end_lineno])
        count = sum(bool(line) and not line.startswith("#") for line in lines)
        measured.code_lines -= count
        measured.comment_lines += count if count > 1 else 0  # as radon has it


def decisions(nodes: Iterable[ast.AST]) -> int:
    """Count the decisions. An `assert` does not count, as it adds no path to follow."""
    visitor = _Decisions(off=False, no_assert=True)
    for node in nodes:
        visitor.visit(node)
    return visitor.complexity


class _Decisions(ComplexityVisitor):
    def visit_FunctionDef(self, node: Any) -> None:
        """Skip an inner definition, which is measured by itself."""

    visit_ClassDef = visit_FunctionDef


def _python_definitions(source: Source) -> Iterator[tuple[Definition, Any]]:
    """Yield each function and class with its node, in order."""
    waiting: list[tuple[ast.AST, str, bool]] = [(source.tree, "", True)]
    while waiting:
        node, prefix, is_public = waiting.pop()
        if isinstance(node, _DEFINITIONS):
            is_public = is_public and not node.name.startswith("_") and not _is_inherited(node)
            yield _python_definition(source, node, prefix + node.name, is_public), node
            prefix, is_public = f"{prefix}{node.name}.", is_public and type(node) is ast.ClassDef
        inner = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]
        waiting += [(each, prefix, is_public) for each in reversed(inner)]


def _python_definition(source: Source, node: Any, name: str, is_public: bool) -> Definition:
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
    """Whether another definition holds its documentation, as for an overload or a setter."""
    marks = map(last_name, node.decorator_list)
    return not {"overload", "override", "setter", "deleter"}.isdisjoint(marks)


def _imports(node: ast.AST) -> list[str]:
    if type(node) is ast.Import:
        return [alias.name for alias in node.names]
    return ["." * node.level + (node.module or "")] if type(node) is ast.ImportFrom else []


def _measure_tree(source: Source, measured: Measured) -> None:
    counts: dict[Node, int] = {source.tree: 1}
    waiting = [(source.tree, source.tree)]
    while waiting:
        node, owner = waiting.pop()
        if node.type in _FUNCTIONS or node.type in _CLASSES:
            owner, counts[node] = node, 1
        elif _is_decision(node):
            counts[owner] += 1
        elif node.type == "import_statement":
            measured.imports.append(text(part(node, "source"))[1:-1])
        waiting += [(each, owner) for each in reversed(node.named_children)]
    measured.definitions = [_tree_definition(source, *each) for each in counts.items()]


def _is_decision(node: "Node") -> bool:
    if node.type == "binary_expression":
        return text(part(node, "operator")) in _SHORT_CIRCUITS
    return node.type in _DECISIONS


def _tree_definition(source: Source, node: "Node", complexity: int) -> Definition:
    about: Any = span(source, node.start_point[0] + 1, node.end_point[0] + 1)
    if node.parent is None:
        return Definition(name=TOP, kind="top-level", complexity=complexity, **about)
    name = text(part(node, "name") or part(node.parent, "name") or part(node.parent, "key"))
    if node.type == "method_definition" and (owner := node.parent.parent):
        name = ".".join(filter(None, (text(part(owner, "name")), name)))
    listed = part(node, "parameters")
    given = listed.named_children if listed else filter(None, [part(node, "parameter")])
    about["parameters"] = [text(part(each, "pattern") or each) for each in given]
    kind = "class" if node.type in _CLASSES else "function"
    return Definition(name=name or "<anonymous>", kind=kind, complexity=complexity, **about)
