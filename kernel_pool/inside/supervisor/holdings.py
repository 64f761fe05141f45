"""Measures what sleeping copies hold: pages, page tables and the contents of saved files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from .. import processes
from ..workdir.snapshots import Node, Owned

_PRIVATE = re.compile(rb"Private_Dirty:\s*(\d+)")
_TABLES = re.compile(rb"VmPTE:\s*(\d+)")


def own_pages(pid: int) -> int:
    """The bytes of a process's page tables, and of the pages that it shares with no other."""
    return _size(_PRIVATE, f"/proc/{pid}/smaps_rollup") + page_tables(pid)


def page_tables(pid: int) -> int:
    return _size(_TABLES, f"/proc/{pid}/status")


def own_files(snapshots: Iterable[Node | None], others: Iterable[Node | None]) -> int:
    """The bytes of the contents that `snapshots` have and `others` lack."""
    seen: set[Node] = set()
    shared = dict(_contents(others, seen))
    return sum(
        size for each, size in dict(_contents(snapshots, seen)).items() if each not in shared
    )


def _contents(snapshots: Iterable[Node | None], seen: set[Node]) -> Iterator[tuple[Owned, int]]:
    """Snapshots share most of their nodes, so those in `seen` are passed over."""
    pending = {each for each in snapshots if each} - seen
    while pending:
        seen.add(node := pending.pop())
        if node.content:
            yield node.content, node.bytes
        pending |= {*node.children.values()} - seen


def _size(field: re.Pattern[bytes], path: str) -> int:
    found = field.search(processes.read_proc(path))
    return int(found[1]) << 10 if found else 0
