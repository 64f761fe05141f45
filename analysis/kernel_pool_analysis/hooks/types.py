"""The hook `types`."""

import ast
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernel_pool import Policy, Result
from kernel_pool.hooks import Cell, Finding
from kernel_pool.sdk import in_thread

from .. import checks, names
from ..documents import Document
from ..source import Severity, Source
from ..tools import pyright
from ..tools.language_server import LanguageServer
from .base import Checker, first_part

_SERVERS_KEPT = 4
_MAX_DEPTH = 12
_MAX_CONTEXT = 200_000  # characters


@dataclass(frozen=True, eq=False)
class _Statement:
    """A statement that has run, with the statements that defined the names that it uses."""

    order: tuple[int, int]
    code: str
    needs: tuple["_Statement", ...]
    depth: int


class Types(Checker):
    """Checks each Python cell with pyright, after the earlier statements that define its names."""

    name = "types"
    timeout = 120  # the first cell that imports a large library waits for that to be read

    def __init__(self, *, reject: Severity | None = None, ignore: Iterable[str] = ()) -> None:
        super().__init__(reject=reject, ignore=ignore)
        self._servers: dict[str | None, LanguageServer] = {}
        self._lock = threading.Lock()

    async def check(self, cell: Cell, document: Document) -> list[Finding]:
        source = document.sources[0] if document.sources else None
        if source is None or source.language != "python" or not _may_be_shown(source):
            return []
        earlier = _context(cell.memory.get(self.name, {}), source)
        policy = cell.session.policy

        def check() -> list[Finding]:
            return pyright.check_cell(self._server(policy), earlier, source)

        return [each for each in await in_thread(checks.attempt, check) if each.severity != "info"]

    async def after_cell(self, cell: Cell, result: Result) -> None:
        parts = first_part(cell)
        if not parts or result.status == "rejected" or result.rolled_back or result.state_lost:
            return
        source = parts.sources[0]
        if source.language == "python" and _may_be_shown(source):
            past = {} if parts.forgets or parts.defines_anything else cell.memory.get(self.name, {})
            reached = None if result.ok else (result.error and result.error.line) or 0
            cell.memory[self.name] = _after(past, source, cell.number, reached)

    def on_close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()

    def _server(self, policy: Policy) -> LanguageServer:
        """The server for a policy. It runs on the host, so it sees no folder that cells
        can write.
        """
        key = policy.python and str(policy.python)
        with self._lock:
            server = self._servers.pop(key, None)
            self._servers[key] = server or pyright.server(pyright.Packages.of(key, editable=False))
            for old in [*self._servers][:-_SERVERS_KEPT]:
                self._servers.pop(old).close()
            return self._servers[key]


def _context(past: Mapping[str, _Statement], source: Source) -> str:
    """Only the earlier statements that a cell needs, so that checks stay fast in a long session."""
    needed: set[_Statement] = set()
    waiting, size = [past[name] for name in names.used(source) if name in past], 0
    while waiting:
        if (each := waiting.pop()) not in needed:
            needed.add(each)
            waiting += each.needs
            if (size := size + len(each.code)) > _MAX_CONTEXT:
                return ""
    return "\n".join(each.code for each in sorted(needed, key=lambda each: each.order))


def _after(
    past: Mapping[str, _Statement], source: Source, number: int, reached: int | None
) -> dict[str, _Statement]:
    """Map each name to the statement that last defined it. `reached` is the line that failed."""
    now = dict(past)
    for index, node in enumerate(source.tree.body):
        alone = Source(_text(node), "python")
        defines, uses = frozenset(names.defined(alone)) | names.deleted(alone), names.used(alone)
        is_run = reached is None or (node.end_lineno or 0) < reached
        code = alone.code if is_run and alone.tree else ""
        needs = tuple({now[name] for name in uses if name in now})
        depth = 1 + max((each.depth for each in needs), default=0)
        if not code or depth > _MAX_DEPTH:  # then nothing is claimed of these names
            code, needs, depth = _unknown(defines), (), 0
        made = _Statement((number, index), code, needs, depth)
        now |= dict.fromkeys(defines, made)
    return now


def _text(node: ast.stmt) -> str:
    """The statement's code without a declared type, since a later cell may assign another type."""
    try:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
            name, declared = node.target.id, ast.unparse(node.annotation)
            return f"from typing import cast as _cast; {name} = _cast({declared}, 0)"
        return ast.unparse(node)
    except RecursionError:
        return ""


def _unknown(defined: frozenset[str]) -> str:
    return "".join(f"{name} = " for name in sorted(defined)) + "eval('')"


def _may_be_shown(source: Source) -> bool:
    """Whether pyright may see the cell. A relative import would have it quote the host's files."""
    relative = (node.level for node in source._nodes if isinstance(node, ast.ImportFrom))
    return source.tree is not None and not any(relative)
