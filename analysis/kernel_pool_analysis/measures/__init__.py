"""The size, complexity and structure of code."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..source import Source

TOP = "<top level>"


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Definition(Model):
    name: str
    """With its class's."""
    kind: Literal["function", "class", "top-level"]
    file: str | None = None
    cell: int | None = None
    line: int = 1
    end_line: int = 1
    complexity: int = 1
    """McCabe's: one more than its decisions, without those of functions inside it."""
    parameters: list[str] = []
    documented: bool | None = None
    """None for what is private, and where the language has no documentation."""


class Structure(Model):
    functions: list[Definition] = []
    classes: list[Definition] = []
    imports: list[str] = []


class Metrics(Model):
    lines: int = 0
    code_lines: int = 0
    complexity: int = 1
    """One more than all of its decisions, in functions or not."""
    max_complexity: int = 1
    """Of any one function, or of the top level."""
    maintainability: float | None = None
    """radon's index, from 0 to 100. Only Python has one."""
    documented: float | None = None
    """The percentage of public functions and classes, if there are any."""


@dataclass
class Measured:
    """Of one source."""

    lines: int
    code_lines: int
    definitions: list[Definition] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    volume: float | None = None
    """Halstead's."""
    statements: int = 0
    comment_lines: int = 0


def measure(source: Source) -> Measured:
    lines = source.lines if source.lines[-1] else source.lines[:-1]
    comment = {"sql": "--", "deno": ("//", "/*", "*")}.get(source.language, "#")
    filled = [text for text in map(str.strip, lines) if text]
    comments = sum(text.startswith(comment) for text in filled)
    measured = Measured(len(lines), len(filled) - comments, comment_lines=comments)
    if source.language == "python" and source.tree:
        from . import python

        python.measure(source, measured)
    elif source.language in ("deno", "bash"):
        from . import by_trees

        by_trees.measure(source, measured)
    return measured


def metrics_of(parts: Sequence[Measured]) -> Metrics:
    """Of a file or a notebook."""
    definitions = [each for part in parts for each in part.definitions]
    blocks = [each.complexity for each in definitions if each.kind != "class"]
    complexity, index = 1 + sum(blocks) - len(blocks), None
    if python := [part for part in parts if part.volume is not None]:
        from radon.metrics import mi_compute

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
