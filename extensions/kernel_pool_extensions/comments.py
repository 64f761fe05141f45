"""Finds the comments of code, and says which of them another version has lost."""

import ast
import contextlib
import io
import re
import tokenize

from kernel_pool_analysis import syntax
from kernel_pool_analysis.syntax import Source

_IN_SQL = re.compile(r"""'[^']*'|"[^"]*"|\$(\w*)\$.*?\$\1\$|(--[^\n]*|/\*.*?\*/)""", re.S)
_FOR_TOOLS = re.compile(
    r"#!|\W*(noqa|type: ?ignore|pyright:|pylint:|pragma|fmt:|shellcheck |deno-(lint|fmt)-|@ts-"
    r"|eslint-|kpool: ignore|(-\*- )?coding[:=])"
)


def comments(code: str, language: str) -> list[str]:
    """List the text of the comments and docstrings, less directives such as `noqa`."""
    found = (each for each in _as_written(code, language) if not _FOR_TOOLS.match(each))
    return [text for text in map(_unmarked, found) if _words(text)]


def lost(original: str, language: str, code: str, target: str) -> list[str]:
    """The comments whose words are not in the comments of `code`, in the same order.

    Marks, case and line breaks may differ. Where `target` cannot be parsed, all its text counts.
    """
    parsed = target in ("python", "deno", "bash", "sql")
    kept = f" {_words(' '.join(comments(code, target)) if parsed else code)} "
    return [each for each in comments(original, language) if f" {_words(each)} " not in kept]


def _as_written(code: str, language: str) -> list[str]:
    if language == "sql":
        return [found[2] for found in _IN_SQL.finditer(code) if found[2]]
    tree = Source(code, language).tree
    if language != "python":
        return [syntax.text(node) for node in syntax.below(tree) if node.type == "comment"]
    found = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # those before the fault count
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if token.type == tokenize.COMMENT:
                found.append((token.start[0], token.string))
    for node in ast.walk(tree) if tree else ():
        holds_one = isinstance(
            node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        )
        if holds_one and (text := ast.get_docstring(node)):
            found.append((node.body[0].lineno, text))
    return [text for _, text in sorted(found)]


def _unmarked(comment: str) -> str:
    lines = comment.removesuffix("*/").split("\n")
    return "\n".join(re.sub(r"^\s*(#+|//+|--+|/?\*+)", "", line).strip() for line in lines).strip()


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
