"""A stock of started kernels of one language, each handed out once."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from ..errors import Closed
from ..kernels.kernel import Kernel
from ..kernels.launcher import Launcher
from ..tasks import Tasks

_AFTER_DEATH = 0.5  # so that kernels which die at once do not keep a core busy
_AFTER_TAKE = 0.025  # the first cell of the kernel that was taken has the cores to itself


class Stock:
    def __init__(
        self, size: int, launcher: Launcher, start: Callable[[], Awaitable[Kernel]]
    ) -> None:
        self._size = size
        self._start = start
        self._discard, self._is_current = launcher.discard, launcher.is_current
        self._ready: deque[Kernel] = deque()
        self._tasks = Tasks()
        self._refilling: asyncio.Task[None] | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._ready)

    async def take(self) -> Kernel:
        """A warm kernel that is up to date and has just answered, or else a new one."""
        while self._ready:
            kernel = self._ready.popleft()
            kernel.mailbox.on_exit = None
            self.refill(_AFTER_TAKE)
            try:
                if await self._is_current(kernel) and await kernel.answers():
                    return kernel
            except BaseException:
                self._discard(kernel)
                raise
            self._discard(kernel)
        kernel = await self._start()
        self.refill(_AFTER_TAKE)
        return kernel

    async def full(self) -> None:
        """Wait for the stock to fill, and raise what stops it."""
        while len(self._ready) < self._size:
            if self._closed:
                raise Closed("the pool is closed")
            self.refill()
            assert self._refilling is not None
            refilling = self._refilling
            await asyncio.wait([refilling])
            if not refilling.cancelled():
                refilling.result()

    def refill(self, delay: float = 0) -> None:
        """Start kernels in the background until the stock is full.

        A failure is not reported: the next call tries again, and a caller who needs a kernel meets
        the same failure itself.
        """
        if self._size and not self._closed and (not self._refilling or self._refilling.done()):
            self._refilling = self._tasks.start(self._refill(delay))

    async def close(self) -> None:
        self._closed = True
        self._tasks.cancel()
        while self._ready:
            self._discard(self._ready.pop())
        await self._tasks.wait()

    async def _refill(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while len(self._ready) < self._size:
            kernel = await self._start()
            try:
                await kernel.rehearse()
                await kernel.started()  # raises if that killed it
            except BaseException:
                self._discard(kernel)
                raise
            kernel.warm = True
            kernel.mailbox.on_exit = lambda kernel=kernel: self._replace(kernel)
            self._ready.append(kernel)

    def _replace(self, kernel: Kernel) -> None:
        self._ready.remove(kernel)
        self._discard(kernel)
        self.refill(_AFTER_DEATH)
