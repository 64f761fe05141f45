"""The files of trials. Each works on its own copy, which can be compared, kept or set aside."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from ..errors import KernelPoolError
from ..inside import protocol
from ..kernels.kernel import START_TIMEOUT, Kernel

_MAX_FILES = 10_000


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
    listings = []
    for kernel in kernels:
        doings = (await kernel.ask(protocol.ListDoings())).data.decode(errors="replace")
        listings.append(await _request(kernel, protocol.ListChanges(doings)))
    answer = await _request(kernels[0], protocol.CompareChanges(listings))
    with contextlib.suppress(ValueError):
        found = TypeAdapter(list[tuple[str, int, int]]).validate_python(answer or [])
        if all(place in range(len(kernels)) for _, *places in found for place in places):
            return found
    raise KernelPoolError("the candidates' files could not be compared")


async def keep(kernel: Kernel) -> None:
    """Apply a trial's changes to the real files, and let it change those from now on."""
    kernel.release()
    await _request(kernel, None)


async def set_aside(kernel: Kernel, folder: str) -> None:
    """Save the files that a trial changed in `folder`, below the session's current folder."""
    kernel.release()
    await _request(kernel, protocol.SetAside(folder))


def _paths(data: bytes) -> list[str]:
    return data.decode(errors="replace").split("\0") if data else []


async def _request(kernel: Kernel, order: protocol.TrialOrder | None) -> Any:
    """Give an order to a trial's kernel, and return its answer. None means: keep the files."""
    request, content = protocol.KEEP_REQUEST, {}
    if order is not None:
        request, content = protocol.FILES_REQUEST, {"order": protocol.document_of(order)}
    reply = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT):
            reply = await kernel.request(request, content)
    if reply is None or reply["content"].get("status") != "ok":
        why = str(reply["content"].get("evalue"))[:300] if reply else "its kernel has ended"
        raise KernelPoolError(f"a candidate's files could not be kept: {why}")
    return reply["content"].get("found")
