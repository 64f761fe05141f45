"""What the hooks behind `%fix` and `%%ask` share: flags, replies, interrupts and approval."""

import inspect
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from kernel_pool import AsyncSession, InvalidRequest, KernelPoolError, Output, sdk
from kernel_pool.hooks import Cell, Reject
from kernel_pool.sdk import in_thread, mask, secrets_of
from kernel_pool.sdk.text import inert

T = TypeVar("T")
Approve = Callable[[str], Any]
"""A function that is shown the proposed code, and says whether to run it. It may be async."""


def flags_of(words: list[str], magic: str, known: Collection[str]) -> set[str]:
    if unknown := [word for word in words if word not in known]:
        raise InvalidRequest(f"{magic} takes only {', '.join(known)}, and not {unknown[0][:40]!r}")
    return {*words}


def shown(text: str, session: AsyncSession) -> Output:
    """Make a cell's output from untrusted text, with secrets masked and controls escaped."""
    text = inert(mask(text, secrets_of(session)), colour=False).replace("\b", "\\b")
    return {"output_type": "stream", "name": "stdout", "text": text.replace("\r", "\\r") + "\n"}


async def is_approved(approve: Approve | None, text: str) -> bool:
    if approve is None:
        return False
    answer = await in_thread(approve, text)  # it may wait for a person
    return (await answer if inspect.isawaitable(answer) else answer) is True


async def answer_or_reject(cell: Cell, magic: str, work: Coroutine[Any, Any, T]) -> T | Reject:
    """Await the work of a magic. If that fails or is interrupted, reject the cell."""
    try:
        return await sdk.unless_interrupted(cell.session, work)
    except sdk.Interrupted:
        return Reject(f"{magic} was interrupted")
    except KernelPoolError as error:
        return Reject(str(error))
