"""Parse Python, bash, JavaScript, TypeScript and SQL without running them, and walk their trees.

Each language's parser loads when it is first needed.
"""

from typing import TYPE_CHECKING

from . import magics
from .documents import ENDINGS
from .source import Source, above, below, normalize, parse_python, part, text

if TYPE_CHECKING:
    from sqlglot.tokenizer_core import Token

    from .measures import Definition

__all__ = [
    "ENDINGS",
    "Source",
    "above",
    "below",
    "cell_source",
    "definitions",
    "first_error",
    "normalize",
    "parse_python",
    "part",
    "sql_statements",
    "text",
]


def cell_source(code: str, language: str = "python") -> Source:
    """A cell's code, in which plain code replaces each magic, line for line."""
    return magics.split(code, language).sources[0]


def first_error(source: Source) -> tuple[int, str] | None:
    """The line at which the parser gives up and its reason, which may be empty."""
    if source.language == "python":
        error = source._parsed
        return (error.lineno or 1, error.msg) if isinstance(error, SyntaxError) else None
    if source.language == "sql":
        from . import sql

        errors = (each for each in sql.check(source) if each.rule == "syntax-error")
        return next(((each.line or 1, each.message) for each in errors), None)
    if not source.tree.has_error:
        return None
    node = source.tree
    while inner := next((each for each in node.children if each.has_error), None):
        node = inner
    return node.start_point[0] + 1, f"`{node.type}` is missing" if node.is_missing else ""


def definitions(source: Source) -> list["Definition"]:
    """The top-level code, the functions and the classes of a source, in order."""
    from .measures import measure

    return measure(source).definitions


def sql_statements(source: Source) -> list[list["Token"]]:
    """sqlglot's tokens for each statement, including the statements that do not parse."""
    from . import sql

    return [each.tokens for each in sql.statements(source)]
