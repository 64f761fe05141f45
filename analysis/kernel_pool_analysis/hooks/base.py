"""What the hooks that read a cell's code have in common."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.hooks import Cell, Finding, Reject
from kernel_pool.sdk import in_thread
from kernel_pool.sdk.project import language_named

from .. import checks, magics
from ..documents import Document
from ..source import SEVERITIES, Severity, at_least

_SHOWN = 3
_LONG = 4096  # characters, which take long enough to parse to hold up other sessions


class Checker:
    """A hook that adds findings to each cell, and rejects it from the severity `reject` up."""

    name: str
    heeds_comments = True

    def __init__(self, *, reject: Severity | None = None, ignore: Iterable[str] = ()) -> None:
        if reject is not None and reject not in SEVERITIES:
            raise InvalidRequest(f"{reject!r} is not a severity; use {', '.join(SEVERITIES)}")
        self.required = reject is not None
        self._reject: Severity | None = reject
        self._ignore = words(ignore, "ignore")

    async def check(self, cell: Cell, document: Document) -> list[Finding]:
        raise NotImplementedError

    async def before_cell(self, cell: Cell) -> list[Finding | Reject]:
        document = read(cell) if len(cell.code) < _LONG else await in_thread(read, cell)
        if document is None:
            return self._unknown_language(cell)
        found = checks.tidied([*document.problems, *await self.check(cell, document)], [document])
        found = [
            each.model_copy(update={"cell": cell.number})
            for each in found
            if not checks.is_ignored(each, self._ignore)
            if not (self.heeds_comments and checks.is_suppressed(each, document.line(each)))
        ]
        return [*found, *self._verdict(found)]

    def _verdict(self, findings: Sequence[Finding]) -> list[Reject]:
        bad = [each for each in findings if self._reject and self._fails(each, self._reject)]
        listed = [each.headline.partition(": ")[2] for each in bad[:_SHOWN]]
        listed += [f"and {len(bad) - _SHOWN} more"] if bad[_SHOWN:] else []
        return [Reject(f"the hook {self.name!r} refused it: {'; '.join(listed)}")] if bad else []

    def _fails(self, found: Finding, bar: Severity) -> bool:
        return at_least(found.severity, bar) or found.rule == "not-checked"

    def _unknown_language(self, cell: Cell) -> list[Finding | Reject]:
        if not self.required and cell.number > 1:
            return []
        message = f"the hook {self.name!r} cannot read {cell.language}"
        found = Finding(rule="not-checked", category="syntax", severity="info", message=message)
        return [found, *self._verdict([found])]


def read(cell: Cell) -> Document | None:
    """Split a cell into sources. Returns None if its language is unknown."""
    first = cell.code.split(None, 1)[:1] if len(cell.code) < _LONG else []
    hides = tuple(word for word in first if word in cell.memory.get("lint", ()))
    return _read(cell.code, cell.language, hides)


@functools.lru_cache(maxsize=8)
def _read(code: str, kernel: str, known: tuple[str, ...]) -> Document | None:
    if (language := _language_of(kernel)) is None:
        return None
    (document := Document(language)).add_cell(None, code, known)
    return document


@functools.lru_cache(maxsize=64)
def _language_of(kernel: str) -> str | None:
    try:
        return language_named(kernel, installed=True)
    except InvalidRequest:
        return None


def first_part(cell: Cell) -> magics.Parts | None:
    document = read(cell)
    return document.parts.get(None) if document else None


def words(given: Any, name: str) -> tuple[str, ...]:
    listed = (*given,) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, str) for each in listed):
        raise InvalidRequest(f"{name} is {given!r:.80}; give a list of names")
    return listed
