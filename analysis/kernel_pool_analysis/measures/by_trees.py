"""The measures of bash, JavaScript and TypeScript, on tree-sitter's trees."""

from typing import Any

from tree_sitter import Node

from ..source import Source
from ..trees import part, text
from . import TOP, Definition, Measured, span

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


def measure(source: Source, measured: Measured) -> None:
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
    measured.definitions = [_definition(source, *each) for each in counts.items()]


def _is_decision(node: Node) -> bool:
    if node.type == "binary_expression":
        return text(part(node, "operator")) in _SHORT_CIRCUITS
    return node.type in _DECISIONS


def _definition(source: Source, node: Node, complexity: int) -> Definition:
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
