"""Checks and parses the code that a rewrite is given, and picks words for what is added."""

import ast
import re
from typing import TYPE_CHECKING

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import Source, normalize

from ..edits.source import does_not_parse, parse
from ..verifier import dialect_of

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_CODE = 100_000  # characters
MAX_DEPTH = 100  # libcst walks its trees by recursion

_SENSITIVE = re.compile(r"pass(w|phr|$)|pwd|secret|token$|credential|auth(?!or)|.key$|cookie", re.I)


def checked(code: str, language: str) -> tuple[str, str]:
    """Check the arguments. Return the code with `\\n` line ends, and the language's dialect."""
    dialect = dialect_of(language)
    if not isinstance(code, str):
        raise InvalidRequest(f"the code must be text, not {type(code).__name__}")
    if len(code) > MAX_CODE:
        raise InvalidRequest(
            f"the code has {len(code):,} characters, over the limit of {MAX_CODE:,}; split it"
        )
    if re.search("[\0\ud800-\udfff]", code):
        raise InvalidRequest("the code holds a NUL or bytes that are not UTF-8; escape them")
    return normalize(code), dialect


def python_tree(code: str) -> ast.Module:
    tree = parse(code)
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep()
    return tree


def syntax_tree(code: str, language: str) -> "Node":
    """Parse Deno or bash. Refuse a tree with errors, since no edit of it would be safe."""
    root = Source(code, language).tree
    level, broken = [root], []
    for _ in range(MAX_DEPTH):
        broken += [node.start_point[0] + 1 for node in level if node.is_error or node.is_missing]
        level = [child for node in level for child in node.children]
    if level:
        raise too_deep()
    if root.has_error:
        raise does_not_parse(min(broken, default=None), "invalid syntax")
    return root


def no_functions() -> InvalidRequest:
    return InvalidRequest("the code defines no function to add to; wrap the code in a function")


def too_deep() -> InvalidRequest:
    return InvalidRequest(f"the code is nested over {MAX_DEPTH} levels deep; split it")


def name_as_sentence(name: str) -> str:
    """Turn a name such as `parseDate` into the sentence "Parse date." for a docstring."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", " ", name).strip().capitalize()
    return f"{words or 'TODO'}."


def is_sensitive(parameter: str) -> bool:
    """Whether the parameter's name suggests a secret, which must not be logged."""
    return bool(_SENSITIVE.search(parameter))


def indent_unit(code: str) -> str:
    found = re.search(r"^(\t| {2,4})[^\s*]", code, re.MULTILINE)
    return found[1] if found else "  "
