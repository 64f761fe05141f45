"""Parses bash, JavaScript and TypeScript with tree-sitter, which goes on past errors."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tree_sitter import Language, Node, Parser

if TYPE_CHECKING:
    from .source import Source

JAVASCRIPT = (".js", ".mjs", ".cjs", ".jsx")


def parse(source: "Source") -> Node:
    markup = (source.file or "").lower().endswith((*JAVASCRIPT, ".tsx"))
    name = "bash" if source.language == "bash" else "tsx" if markup else "typescript"
    return Parser(_grammar(name)).parse(source.code.encode()).root_node


@functools.cache
def _grammar(name: str) -> Language:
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
