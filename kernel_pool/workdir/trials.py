"""The files of trials. Each works on its own copy, which can be compared, kept or set aside."""

import asyncio
import posixpath
from collections.abc import Sequence

from ..errors import KernelPoolError
from ..inside import protocol
from ..inside.protocol import OBSTACLES, Change
from ..kernels.kernel import START_TIMEOUT, Kernel
from ..kernels.link import untrusted_json

_MAX_FILES, _MAX_PAGES = 10_000, 8


async def touched(kernels: Sequence[Kernel]) -> list[str] | None:
    """The files that these trials changed or tried to change. None if one of them has ended."""
    answers = [await kernel.ask(protocol.ListTouched()) for kernel in kernels]
    if any(answer.problem for answer in answers):
        return None
    return [path for answer in answers for path in _paths(answer.data)]


async def changed(kernel: Kernel) -> list[str]:
    """The files that are new or changed in the kernel's private working folder."""
    return _paths((await kernel.ask(protocol.ListChanged())).data)[:_MAX_FILES]


async def private(kernel: Kernel) -> set[str]:
    """The names at the top of the kernel's private home and temporary folder."""
    return {*_paths((await kernel.ask(protocol.ListPrivate())).data)}


async def clashes(kernels: Sequence[Kernel]) -> list[tuple[str, int, int]]:
    """Each path that two of these trials changed differently, with their places in `kernels`."""
    by_path: dict[str, list[tuple[int, Change]]] = {}
    folder = ""
    for place, kernel in enumerate(kernels):
        for _ in range(_MAX_PAGES):
            listed = await _changes(kernel)
            folder = folder or listed.folder
            for path, change in listed.paths:
                if change.kind not in (*OBSTACLES, "more"):
                    by_path.setdefault(path, []).append((place, change))
            if ("", Change("more")) not in listed.paths[-1:]:
                break
        else:
            raise KernelPoolError(
                "a candidate changed too many files to compare with the others'; have it write an "
                "archive, or use select='best'"
            )
    found = _find_clashes(by_path).items()
    return [(path.removeprefix(f"{folder}/"), one, other) for path, (one, other) in found]


async def obstacles(kernel: Kernel, is_adopted: bool) -> list[tuple[str, str]]:
    """Files for which `keep` would lose someone's work, each with one of `OBSTACLES`.

    An adopted trial takes its session's place, and only its children live on. They wait from now
    until it is kept or discarded, so that they open no copy and see no half-kept files.
    """
    if not (is_adopted or kernel.ready.written or await touched([kernel])):
        return []
    folder, paths = await _changes(kernel, is_adopted)
    kinds = [e for e in OBSTACLES if e not in (("held", "open") if is_adopted else ("in use",))]
    found = ((path, kind) for kind in kinds for path, change in paths if change.kind == kind)
    return [(path.removeprefix(f"{folder}/"), kind) for path, kind in found]


async def keep(kernel: Kernel) -> None:
    """Apply a trial's changes to the real files. Its kernel then sleeps, until it is restored."""
    kernel.trial, kernel.is_asleep = False, kernel.forks
    await _ask(kernel, protocol.KeepChanges(), "kept")


async def set_aside(kernel: Kernel, folder: str) -> None:
    """After `clashes`, save a trial's changed files in `folder`, below the current folder."""
    await _ask(kernel, protocol.SetAside(folder), "saved")


async def _changes(kernel: Kernel, is_adopted: bool = False) -> protocol.Changes:
    answer = await _ask(kernel, protocol.ListChanges(is_adopted), "compared")
    try:
        return protocol.checker(protocol.Changes)(untrusted_json(answer))
    except ValueError:
        raise KernelPoolError("a candidate sent a malformed list of its files") from None


def _find_clashes(by_path: dict[str, list[tuple[int, Change]]]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    for path, changes in sorted(by_path.items()):
        first, change = changes[0]
        for place, other in changes[1:]:
            if not _agree(change, other):
                found.setdefault(path, (first, place))
        # What one has made in a folder needs that folder, which another may have taken away.
        for place in (place for place, each in changes if each.kind != "gone"):
            above = path[:4096]
            while (above := posixpath.dirname(above)).strip("/"):
                for taker, each in by_path.get(above, ()):
                    if taker != place and each.kind not in ("folder", "moved"):
                        found.setdefault(above, (min(taker, place), max(taker, place)))
    return found


def _agree(one: Change, other: Change) -> bool:
    """Each trial's lines are added to a log. Of two equal appends, one would be lost."""
    if (one.kind, one.mode) != (other.kind, other.mode):
        return False
    return one.kind == "log" or (one.kind != "added" and one.value == other.value)


def _paths(data: bytes) -> list[str]:
    return data.decode(errors="replace").split("\0") if data else []


async def _ask(kernel: Kernel, question: protocol.Question, outcome: str) -> bytes:
    try:
        async with asyncio.timeout(START_TIMEOUT):
            _, problem, data = await kernel.ask(question)
    except TimeoutError:
        problem, data = f"its kernel did not stop in {START_TIMEOUT} s", b""
    if problem:
        raise KernelPoolError(f"a candidate's files could not be {outcome}: {problem[:300]}")
    return data
