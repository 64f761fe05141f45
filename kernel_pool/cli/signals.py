"""Turns Ctrl-C and SIGTERM into a cancellation, so that work can be saved."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


def run_until_signal(work: Coroutine[Any, Any, Any]) -> int | None:
    """The signal that stopped it, if one did. A second signal cancels its clean-up too."""
    received: list[int] = []

    async def main() -> None:
        task, loop = asyncio.create_task(work), asyncio.get_running_loop()

        def handle(number: int, _: object) -> None:
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)

        names = ("SIGINT", "SIGTERM", "SIGHUP")
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        heeded = [n for n in numbers if signal.getsignal(n) is not signal.SIG_IGN]  # as under nohup
        before = {number: signal.signal(number, handle) for number in heeded}
        try:
            await task
        except asyncio.CancelledError:
            if not received:
                raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    asyncio.run(main())
    return received[0] if received else None
