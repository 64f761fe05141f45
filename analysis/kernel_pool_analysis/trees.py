"""Parses bash, JavaScript and TypeScript with tree-sitter, which goes on past errors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node

    from .source import Source

JAVASCRIPT = (".js", ".mjs", ".cjs", ".jsx")


def parse(source: Source) -> Node:
    from tree_sitter import Parser

    markup = (source.file or "").lower().endswith((*JAVASCRIPT, ".tsx"))
    name = "bash" if source.language == "bash" else "tsx" if markup else "typescript"
    return Parser(_grammar(name)).parse(source.code.encode()).root_node


@functools.cache
def _grammar(name: str) -> Language:
    from tree_sitter import Language

    if name == "bash":
        import tree_sitter_bash

        return Language(tree_sitter_bash.language())
    import tree_sitter_typescript

    return Language(getattr(tree_sitter_typescript, f"language_{name}")())


def text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def part(node: Node, name: str) -> Node | None:
    return node.child_by_field_name(name)


def below(node: Node) -> Iterator[Node]:
    """It and all that it holds."""
    waiting = [node]
    while waiting:
        yield (each := waiting.pop())
        waiting += reversed(each.named_children)


def above(node: Node) -> Iterator[Node]:
    each = node.parent
    while each:
        yield each
        each = each.parent


def variables(source: Source) -> set[str]:
    """Those that bash may set: all that it names, but to expand them."""
    nodes = (each for each in source._nodes if each.type in ("variable_name", "word"))
    return {text(each) for each in nodes if "expansion" not in each.parent.type}


def declared(source: Source) -> set[str]:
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


def _is_export(node: Node) -> bool:
    return node.type == "export_statement" and bool(node.named_children)
