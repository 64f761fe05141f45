"""Checks and parses the code that a rewrite is given, and picks words for what is added."""

import ast
import re
from typing import TYPE_CHECKING

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import built_in_language
from kernel_pool_analysis.syntax import Source, normalize, parse_python

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_CODE = 100_000  # characters
MAX_DEPTH = 100  # libcst walks its trees by recursion

_SENSITIVE = re.compile(r"pass(w|phr|$)|pwd|secret|token$|credential|auth(?!or)|.key$|cookie", re.I)


def checked(code: str, language: str) -> tuple[str, str]:
    """The code with plain line ends, and the language by its own name."""
    known = built_in_language(language) if isinstance(language, str) else None
    if known is None:
        raise InvalidRequest(f"unknown language {language!r:.80}; use python, deno, bash or sql")
    if not isinstance(code, str):
        raise InvalidRequest(f"the code must be text, not {type(code).__name__}")
    if len(code) > MAX_CODE:
        raise InvalidRequest(
            f"the code has {len(code):,} characters, over the limit of {MAX_CODE:,}; split it"
        )
    if re.search("[\0\ud800-\udfff]", code):
        raise InvalidRequest("the code holds a NUL or bytes that are not UTF-8; escape them")
    return normalize(code), known.dialect


def python_tree(code: str) -> ast.Module:
    try:
        tree = parse_python(code)
    except SyntaxError as error:
        raise unparsed(error.lineno, error.msg) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep()
    return tree


def syntax_tree(code: str, language: str) -> "Node":
    """Of Deno or bash. tree-sitter goes on past errors, but no edit of such a tree is safe."""
    root = Source(code, language).tree
    level, broken = [root], []
    for _ in range(MAX_DEPTH):
        broken += [node.start_point[0] + 1 for node in level if node.is_error or node.is_missing]
        level = [child for node in level for child in node.children]
    if level:
        raise too_deep()
    if root.has_error:
        raise unparsed(min(broken, default=None), "invalid syntax")
    return root


def unparsed(line: int | None, why: str) -> InvalidRequest:
    where = f" at line {line}" if line else ""
    return InvalidRequest(f"the code does not parse{where} ({why}); correct it first")


def no_functions() -> InvalidRequest:
    return InvalidRequest("the code defines no function to add that to; put it in one")


def too_deep() -> InvalidRequest:
    return InvalidRequest(f"the code is nested over {MAX_DEPTH} levels deep; split it")


def sentence(name: str) -> str:
    """`parseDate` gives "Parse date."."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", " ", name).strip().capitalize()
    return f"{words or 'TODO'}."


def is_sensitive(parameter: str) -> bool:
    """By its name, its value does not belong in a log."""
    return bool(_SENSITIVE.search(parameter))


def indent_unit(code: str) -> str:
    found = re.search(r"^(\t| {2,4})[^\s*]", code, re.MULTILINE)
    return found[1] if found else "  "
