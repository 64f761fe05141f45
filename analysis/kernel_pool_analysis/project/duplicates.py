"""Find repeated lines in any language, and Python functions that differ only in names."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernel_pool import Finding

from ..documents import Document
from ..names import FUNCTIONS
from ..source import Source, finding

LINES = 8
_NODES = 60  # that make a function worth sharing
_SKIPPED = ("#", "//", "--", "/*", "*", "import ", "from ", "@")
_ADVICE = "keep one, as a function that both use"


@dataclass(frozen=True)
class Copy:
    source: Source
    first: int
    last: int
    original: Source
    original_line: int
    name: str = ""

    @property
    def lines(self) -> set[tuple[Source, int]]:
        return {(self.source, line) for line in range(self.first, self.last + 1)}

    def as_finding(self) -> Finding:
        other, size = self.original, self.last - self.first + 1
        place = [other.file] if other.file != self.source.file else []
        place += [f"cell {other.cell}"] if other.cell else []
        where = ", ".join([*map(str, place), f"line {self.original_line + other._above}"])
        message = f"these {size} lines repeat those at {where}"
        if self.name:
            message = f"`{self.name}` is the function at {where}, but for its names"
        at = {
            "file": self.source.file,
            "cell": self.source.cell,
            "line": self.first + self.source._above,
        }
        return finding("duplication", "duplicate", "info", message, _ADVICE, **at)


def find(documents: Sequence[Document]) -> list[Copy]:
    sources = [source for each in documents for source in each.sources if not source._is_fragment]
    copies = [*_of_functions(sources)]
    taken = {line for each in copies for line in each.lines}
    return [*copies, *_of_lines(sources, taken)]


def _of_lines(sources: Sequence[Source], taken: set[tuple[Source, int]]) -> Iterator[Copy]:
    seen: dict[tuple[str, ...], tuple[Source, int, int]] = {}
    for source in sources:
        numbers, texts = _comparable_lines(source, taken)
        run: Copy | None = None
        for at in range(len(texts) - LINES + 1):
            window = tuple(texts[at : at + LINES])
            first, last = numbers[at], numbers[at + LINES - 1]
            other, other_first, other_last = seen.setdefault(window, (source, first, last))
            if (other is source and other_last >= first) or len({*window}) < LINES - 2:
                continue
            if run and first <= run.last:
                run = Copy(source, run.first, last, run.original, run.original_line)
            else:
                yield from filter(None, [run])
                run = Copy(source, first, last, other, other_first)
        yield from filter(None, [run])


def _comparable_lines(
    source: Source, taken: set[tuple[Source, int]]
) -> tuple[list[int], list[str]]:
    """The numbers and texts of the lines that are not comments, brackets or declarations."""
    quiet = {line for first, last in _declarations(source) for line in range(first, last + 1)}
    quiet |= {line for line in range(len(source.lines) + 1) if (source, line) in taken}
    texts = enumerate(("".join(line.split()), line.lstrip()) for line in source.lines)
    kept = [
        (n + 1, text)
        for n, (text, line) in texts
        if len(text) > 3 and n + 1 not in quiet and not line.startswith(_SKIPPED)
    ]
    return [number for number, _ in kept], [text for _, text in kept]


def _declarations(source: Source) -> Iterator[tuple[int, int]]:
    """The first and last lines of signatures, imports, docstrings and tables of constants."""
    for node in source._nodes if source.language == "python" else ():
        kind = type(node)
        if kind in FUNCTIONS:
            yield node.lineno, node.body[0].lineno - 1
        elif kind in (ast.ImportFrom, ast.Constant) or (kind is ast.AnnAssign and not node.value):
            if kind is not ast.Constant or node.end_lineno > node.lineno:
                yield node.lineno, node.end_lineno
        elif kind in (ast.List, ast.Tuple, ast.Set, ast.Dict) and node.end_lineno - node.lineno > 3:
            yield node.lineno, node.end_lineno
        elif kind is ast.keyword and isinstance(node.value, ast.Name) and node.arg == node.value.id:
            yield from [(node.lineno, node.lineno)] * (
                source.lines[node.lineno - 1].strip() == f"{node.arg}={node.arg},"
            )


def _of_functions(sources: Sequence[Source]) -> Iterator[Copy]:
    seen: dict[tuple[Any, ...], tuple[Source, int]] = {}
    for source in (each for each in sources if each.language == "python"):
        done = 0
        for node in (each for each in source._nodes if type(each) in FUNCTIONS):
            body = node.body[ast.get_docstring(node, clean=False) is not None :]
            if node.lineno > done and len(shape := _shape(node, body)) >= _NODES:
                other, line = seen.setdefault(shape, (source, node.lineno))
                if (other, line) != (source, node.lineno):
                    done = node.end_lineno
                    yield Copy(source, node.lineno, done, other, line, node.name)


def _shape(function: Any, body: list[ast.stmt]) -> tuple[Any, ...]:
    """A function's nodes, with its own names numbered so that renaming changes nothing."""
    nodes = [each for statement in body for each in ast.walk(statement)]
    if sum(isinstance(each, ast.stmt) for each in nodes) < 4:
        return ()
    own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    own |= {each.id for each in nodes if type(each) is ast.Name and type(each.ctx) is ast.Store}
    numbers = {function.name: 0}

    def token(node: Any) -> Any:
        if type(node) is ast.Name:
            is_own = node.id in own or node.id == function.name
            return numbers.setdefault(node.id, len(numbers)) if is_own else node.id
        if type(node) is ast.Constant:
            return type(node.value), node.value
        return getattr(node, "attr", None) or getattr(node, "arg", None) or type(node)

    return tuple(map(token, nodes))
