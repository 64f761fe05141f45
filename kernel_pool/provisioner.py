"""Lets Jupyter take our kernels from warm pools in its own process, with no launch of `argv`."""

import asyncio
import functools
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.local_provisioner import LocalProvisioner

if TYPE_CHECKING:
    from .jupyter.local import LocalKernel
    from .jupyter.sockets import Sockets

T = TypeVar("T")

_FOR_ITS_MESSAGE = 2  # seconds, for a shutdown_request that has been sent to arrive


class _KernelThread:
    """The thread that all kernels live on. Jupyter's blocking clients stop their loop between
    calls, so it cannot be theirs. When the process ends, the sandboxes' links close and end them.
    """

    def __init__(self) -> None:
        from .jupyter.local import Pools

        self.pools: Pools = Pools(warm=1)
        self.loop = asyncio.SelectorEventLoop()
        threading.Thread(target=self.loop.run_forever, name="kpool", daemon=True).start()


@functools.cache
def _kernel_thread(pid: int) -> _KernelThread:
    """This process's thread for kernels. A forked process has none of its parent's threads."""
    return _KernelThread()


async def _on_kernel_thread(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    running = asyncio.run_coroutine_threadsafe(work(), _kernel_thread(os.getpid()).loop)
    return await asyncio.shield(asyncio.wrap_future(running))


class Provisioner(LocalProvisioner):
    """Starts kernels from warm pools. The base class picks the ports and writes their file."""

    _kernel: "LocalKernel | None" = None
    _sockets: "Sockets | None" = None
    _launched = False

    @property
    def has_process(self) -> bool:
        return self._launched

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        from .cli.kernel import options_of_spec
        from .jupyter.local import LocalKernel
        from .jupyter.sockets import Sockets

        options = options_of_spec(self.kernel_spec.argv)
        self.cwd = folder = Path(kwargs.get("cwd") or Path.cwd()).resolve()

        async def launch() -> None:
            if self._sockets and self._sockets.info != self.connection_info:
                await self._close_sockets()
            self._sockets = self._sockets or Sockets(self.connection_info)
            about = (
                kwargs.get("env", os.environ),
                self._sockets,
                _kernel_thread(os.getpid()).pools,
            )
            self._kernel = LocalKernel(options, folder, *about, before=self._kernel)

        await _on_kernel_thread(launch)
        self._launched = True
        return self.connection_info

    async def poll(self) -> int | None:
        return None if self._kernel and not self._kernel.stopped.is_set() else 0

    async def wait(self) -> int | None:
        if self._kernel:
            await _on_kernel_thread(self._kernel.stopped.wait)
        self._launched = False
        return 0

    async def send_signal(self, signum: int) -> None:
        async def deliver() -> None:
            if self._kernel and signum == signal.SIGINT:
                self._kernel.interrupt()
            elif self._kernel and signum:
                self._kernel.shut_down()

        await _on_kernel_thread(deliver)

    async def kill(self, restart: bool = False) -> None:
        """Jupyter may not say until `cleanup` that this is for a restart."""

        async def stop() -> None:
            if self._kernel:
                self._kernel.shut_down(restart=True)

        await _on_kernel_thread(stop)

    async def terminate(self, restart: bool = False) -> None:
        await self.kill(restart)

    async def shutdown_requested(self, restart: bool = False) -> None:
        """Wait for the kernel to stop, since Jupyter would poll only every tenth of a second."""

        async def stopped() -> None:
            assert self._kernel is not None
            try:
                await asyncio.wait_for(self._kernel.stopped.wait(), _FOR_ITS_MESSAGE)
            except TimeoutError:  # its request must not reach the next kernel
                self._kernel.shut_down(restart)
                await self._close_sockets()

        if await self.poll() is None:
            await _on_kernel_thread(stopped)

    async def cleanup(self, restart: bool = False) -> None:
        async def clean_up() -> None:
            if self._kernel and not restart:
                await self._kernel.end()
            # The manager removes the files of other transports.
            if not restart or self.connection_info.get("transport") != "tcp":
                await self._close_sockets()

        await _on_kernel_thread(clean_up)
        await super().cleanup(restart)

    async def _close_sockets(self) -> None:
        sockets, self._sockets = self._sockets, None
        if sockets:
            await sockets.close()
