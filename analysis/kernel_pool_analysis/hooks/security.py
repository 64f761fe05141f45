"""The hooks `security`, which advises, `guard`, which rejects, and `redact`, which masks."""

import ast
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kernel_pool import InvalidRequest, Result
from kernel_pool.hooks import Cell, Finding
from kernel_pool.sdk import MaskingHook, did_you_mean, in_thread
from kernel_pool.sdk.project import read_toml, user_file

from .. import checks, security
from ..documents import Document
from ..security import python
from ..security.python import Aliases, Resolver
from ..source import Severity, Source, finding
from ..tools import ruff
from .base import Checker, read, words

BLOCKED = ("ctypes", "pty", "socket", "subprocess", "os.system", "os.popen")
_KNOWN = "security"  # by language


class Security(Checker):
    """Finds what is unsafe in each cell, knowing what the cells before it have imported."""

    name = "security"

    async def check(self, cell: Cell, document: Document) -> list[Finding]:
        return await in_thread(self._check, document, cell.memory.get(_KNOWN, {}))

    async def after_cell(self, cell: Cell, result: Result) -> None:
        if (document := read(cell)) is None or result.status == "rejected":
            return
        memory = dict(cell.memory.get(_KNOWN, {}))
        for source in filter(security.shares, document.sources):
            earlier = memory.get(source.language, {})
            checks.attempt(functools.partial(security.check, source, known := dict(earlier)))
            # A cell that failed may not have reached the line that ends an alias.
            memory[source.language] = known if result.ok else earlier | known
        cell.memory[_KNOWN] = memory

    def on_close(self) -> None:
        ruff.SERVER.close()

    def _check(self, document: Document, memory: Mapping[str, Aliases]) -> list[Finding]:
        found = [*checks.secrets_in(document)]
        for source in document.sources:
            earlier = memory.get(source.language, {}) if security.shares(source) else {}
            check = functools.partial(self._python, source, earlier)
            if source.language != "python":
                check = functools.partial(security.check, source, dict(earlier))
            found += checks.attempt(check, source)
        return found

    def _python(self, source: Source, aliases: Aliases) -> list[Finding]:
        unaliased = python.Unaliased(source, aliases)
        by_ruff = [
            each for each in ruff.SERVER.check(unaliased.code) if each.category == "security"
        ]
        return [*unaliased.mapped_back(by_ruff), *python.check(source, dict(aliases))]


class Guard(Security):
    """Rejects a cell that has a finding of `severity` or worse, or uses something `blocked`.

    What is not given comes from `KPOOL_GUARD_*`, then from `[guard]` in the user's settings.
    """

    name = "guard"
    heeds_comments = False

    def __init__(
        self,
        *,
        severity: Severity | None = None,
        blocked: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
    ) -> None:
        given = {"severity": severity, "blocked": blocked, "ignore": ignore}
        chosen = _settings() | {key: value for key, value in given.items() if value is not None}
        super().__init__(reject=chosen.get("severity") or "error", ignore=chosen.get("ignore", ()))
        self._blocked = words(chosen.get("blocked", BLOCKED), "blocked")
        for name in self._blocked:
            if not all(part.isidentifier() for part in name.split(".")):
                raise InvalidRequest(f"blocked has {name!r}; list names such as os or os.system")

    def _check(self, document: Document, memory: Mapping[str, Aliases]) -> list[Finding]:
        modules = (pair for parts in document.parts.values() for pair in parts.modules)
        loaded = [
            f for line, name in modules for f in _refusal(name, self._blocked, {"line": line})
        ]
        return super()._check(document, memory) + loaded

    def _python(self, source: Source, aliases: Aliases) -> list[Finding]:
        unaliased = python.Unaliased(source, aliases)
        by_ruff = ruff.check_despite_comments(unaliased.code)
        if source.tree is None:  # what cannot be read cannot be let through
            return checks.python_syntax(source, by_ruff)
        unsafe = unaliased.mapped_back(each for each in by_ruff if each.category == "security")
        return [
            *unsafe,
            *python.check(source, dict(aliases)),
            *_blocked(source, aliases, self._blocked),
        ]


def _blocked(source: Source, aliases: Aliases, blocked: Sequence[str]) -> Iterator[Finding]:
    resolver, said = Resolver(source, aliases), set()
    for node in resolver.walk():
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            meant = [prefix + alias.name for alias in node.names]
        else:
            is_read = isinstance(node, ast.expr) and not isinstance(
                getattr(node, "ctx", None), ast.Store
            )
            meant = resolver.meanings(node) if is_read else []
        for name in meant:
            for found in _refusal(name, blocked, source.place(node)):
                if found.message not in said:
                    said.add(found.message)
                    yield found


def _refusal(name: str, blocked: Sequence[str], place: dict[str, Any]) -> Iterator[Finding]:
    """Report a blocked name, even when reached through another module: `os.path.os.system`."""
    dotted = f".{name.replace('posix.', 'os.')}."
    for each in blocked:
        if dotted.startswith(f".{each}.") or ("." in each and f".{each}." in dotted):
            yield finding("security", "blocked-import", "error", f"`{each}` is blocked", **place)


def _settings() -> dict[str, Any]:
    """The user's settings for `guard`. A project's are never read, as a cell could rewrite them."""
    path, keys = user_file(), ("severity", "blocked", "ignore")
    if not isinstance(table := read_toml(path).get("guard", {}), dict):
        raise InvalidRequest(f"guard in {path} is not a table; put its settings under [guard]")
    for key in (key for key in table if key not in keys):
        raise InvalidRequest(
            f"unknown setting {key!r} of [guard] in {path}{did_you_mean(key, keys)}; remove it"
        )
    for key in keys:
        if (text := os.environ.get(f"KPOOL_GUARD_{key.upper()}")) is not None:
            table[key] = text if key == "severity" else text.replace(",", " ").split()
    return table


class Redact(MaskingHook):
    """Masks what looks like a secret, these `values`, and granted variables named like secrets."""

    name = "redact"
    timeout = 60

    def __init__(self, values: Iterable[str] = ()) -> None:
        super().__init__(words(values, "values"))
