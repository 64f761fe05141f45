"""The functions and names in JavaScript and TypeScript, each name with its scope."""

from collections.abc import Iterator
from typing import Any

from tree_sitter import Node

from kernel_pool_analysis.syntax import above, below, part, text

from .signatures import Scope, Use

DECLARATIONS = ("function_declaration", "generator_function_declaration")
VALUES = ("arrow_function", "function_expression", "generator_function")
SHORTHANDS = ("shorthand_property_identifier", "shorthand_property_identifier_pattern")

_BLOCKS = ("statement_block", "for_statement", "for_in_statement", "switch_body", "catch_clause")
_NAMED = (*DECLARATIONS, "function_signature", "class_declaration", "abstract_class_declaration")
_NAMED += ("enum_declaration", "internal_module")
_IMPORTS = ("import_clause", "namespace_import", "import_specifier")
_PATTERNS = ("object_pattern", "array_pattern", "rest_pattern", "pair_pattern")


def functions(root: Node) -> Iterator[tuple[str, Node]]:
    """Yield the name and node of each function that is declared or assigned at the top level."""
    for statement in root.named_children:
        node = part(statement, "declaration") or statement
        if node.type in DECLARATIONS:
            yield text(part(node, "name")), node
        for each in (each for each in node.named_children if each.type == "variable_declarator"):
            if (value := part(each, "value")) and value.type in VALUES:
                yield text(part(each, "name")), value


def items(node: Node | None) -> list[Node]:
    return [each for each in node.named_children if each.type != "comment"] if node else []


def parameters(function: Node) -> list[Node]:
    bare = part(function, "parameter")  # as in `x => x`
    return [bare] if bare else items(part(function, "parameters"))


def pattern(parameter: Node) -> Node:
    return part(parameter, "pattern") or parameter


def comment_above(function: Node) -> Node | None:
    found = statement_of(function).prev_named_sibling
    is_near = found and found.end_point[0] + 1 >= statement_of(function).start_point[0]
    return found if found and is_near and found.type == "comment" else None


def statement_of(function: Node) -> Node:
    """The top-level statement or class member that holds the function, from its decorators."""
    chain: list[Any] = [function, *above(function)]
    found = next(each for each in chain if each.parent.type in ("program", "class_body"))
    while found.prev_named_sibling and found.prev_named_sibling.type == "decorator":
        found = found.prev_named_sibling
    return found


def _is_function(node: Node) -> bool:
    """Whether the node has parameters. That includes signatures and function types."""
    return bool(part(node, "parameters")) or node.type == "arrow_function"


def _opens_scope(node: Any) -> bool:
    if node.type == "statement_block":
        return not (_is_function(node.parent) or node.parent.type == "catch_clause")
    return node.type in _BLOCKS or node.type == "class" or _is_function(node)


class Names:
    def __init__(self, root: Node) -> None:
        self.top = Scope()
        self.scopes: dict[Node, Scope] = {root: self.top}
        self.uses: list[Use] = []
        for node in below(root):
            if node != root and _opens_scope(node):
                outer = self._around(node)
                if node.type in VALUES and part(node, "name"):  # a scope for its own name
                    outer = Scope(outer)
                self.scopes[node] = Scope(outer)
            elif _is_variable(node):
                owner = self._declared_in(node)
                self.uses.append(Use(text(node), owner or self._around(node), bool(owner), node))

    def _around(self, node: Any) -> Scope:
        return next(self.scopes[each] for each in above(node) if each in self.scopes)

    def _declared_in(self, node: Any) -> Scope | None:
        """The scope in which this identifier declares a variable. None if it only uses one."""
        while node.parent.type in _PATTERNS or (
            node.parent.type.endswith("assignment_pattern") and part(node.parent, "left") == node
        ):
            node = node.parent
        parent = node.parent
        is_parameter = node in (part(parent, "pattern"), part(parent, "parameter"))
        if parent.type in _IMPORTS or is_parameter:
            return self._around(node)
        if parent.type == "for_in_statement" and node == part(parent, "left"):
            keyword = text(part(parent, "kind"))
        elif node != part(parent, "name"):
            return None
        elif parent.type == "variable_declarator":
            keyword = text(parent.parent.children[0])
        elif parent.type in VALUES:
            return self.scopes[parent].parent
        elif parent.type == "class":
            return self.scopes[parent]
        else:
            return self._around(parent) if parent.type in _NAMED else None
        if keyword == "var":
            holders = (each for each in above(node) if _is_function(each))
            return next((self.scopes[each] for each in holders), self.top)
        return self._around(node) if keyword else None


def _is_variable(node: Any) -> bool:
    parent = node.parent
    if node.type == "type_identifier":
        return parent.type in (*_NAMED, "class") and node == part(parent, "name")
    if node.type != "identifier":
        return node.type in SHORTHANDS
    if parent.type == "import_specifier":
        return node == (part(parent, "alias") or node)
    if parent.type == "export_specifier":
        return node == part(parent, "name") and not part(parent.parent.parent, "source")
    return parent.type != "index_signature"
