"""Finds the function that a snippet is about."""

import ast
import re

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean

from .text import python_tree, syntax_tree


def defined(code: str, language: str) -> dict[str, str]:
    """The text of each function, or SQL macro, at the top level, by its name."""
    if language == "python":
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
        found = (node for node in python_tree(code).body if isinstance(node, kinds))
        return {node.name: ast.unparse(node) for node in found}
    if language == "sql":
        from .sql import macros

        return macros(code)
    from kernel_pool_analysis.syntax import text

    from . import bash, deno_names

    root = syntax_tree(code, language)
    nodes = bash.functions(root) if language == "bash" else deno_names.functions(root)
    return {name: text(node) for name, node in nodes}


def principal(functions: dict[str, str]) -> str | None:
    """The only one that no other mentions, if there is just one such."""
    mentioned = set()
    for name, body in functions.items():
        mentioned |= {*re.findall(r"[\w$]+", body), *re.findall(r"[\w:.-]+", body)} - {name}
    left = [name for name in functions if name not in mentioned]
    return left[0] if len(left) == 1 else None


def chosen(code: str, language: str, function: str | None) -> str:
    """The name of the function to rewrite, as the code spells it."""
    functions = defined(code, language)
    if not functions:
        raise InvalidRequest("the code defines no function at its top level; put it in one")
    known = ", ".join(functions)
    if function is None:
        if found := principal(functions):
            return found
        raise InvalidRequest(f"the code has several functions ({known:.200}); choose by function=")
    if not isinstance(function, str):
        raise InvalidRequest(f"the function must be a name, not {type(function).__name__}")
    for name in functions:
        if name == function or (language == "sql" and name.lower() == function.lower()):
            return name
    raise InvalidRequest(
        f"the code defines no function {function!r:.80}{did_you_mean(function[:80], functions)}; "
        f"it has {known:.200}"
    )
