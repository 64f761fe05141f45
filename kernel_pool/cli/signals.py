"""Turns Ctrl-C and SIGTERM into a cancellation, so that work can be saved."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any


@contextlib.contextmanager
def handled(handle: Callable[[int], object]) -> Iterator[None]:
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    heeded = [n for n in numbers if signal.getsignal(n) is not signal.SIG_IGN]  # as under nohup
    before = {each: signal.signal(each, lambda number, _: handle(number)) for each in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_until_signal(work: Coroutine[Any, Any, Any]) -> int | None:
    """Run the work, and return the signal that stopped it, if any.

    A second signal cancels the work's clean-up too.
    """
    received: list[int] = []

    async def main() -> None:
        task, loop = asyncio.create_task(work), asyncio.get_running_loop()

        def handle(number: int) -> None:
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)

        try:
            with handled(handle):
                await task
        except asyncio.CancelledError:
            if not received:
                raise

    asyncio.run(main())
    return received[0] if received else None
