"""A run's place on a Dask worker: a folder, and a loop on a thread that does the run's work."""

import asyncio
import contextlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from distributed import SchedulerPlugin, WorkerPlugin, get_worker

from ..errors import KernelPoolError
from . import parcels


class Service(Protocol):
    """Made on each worker, from the folders of the parcels and its number of threads."""

    async def handle(self, order: Any) -> Any: ...

    def stop(self) -> None:
        """Let the work that is running end now, with what it has."""

    async def close(self) -> None: ...


Opener = Callable[[list[Path], int], Service]


class Station(WorkerPlugin):
    """The scheduler sends it once to each worker, also to one that joins later. It holds the
    secrets, so that no task does.
    """

    def __init__(self, name: str, sent: Sequence[tuple[str, bytes]], opener: Opener) -> None:
        """Each parcel comes with the name for its folder."""
        self.name, self._sent, self._opener = name, sent, opener
        self._version = version("kernel-pool")

    def setup(self, worker: Any) -> None:
        """It cannot fail, which would end a worker that is starting."""
        self._home, self._width = worker.local_directory, worker.state.nthreads
        self._guard, self._is_closed = threading.Lock(), False
        self._folder: Path | None = None
        self._service: Service | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kpool", daemon=True)
        self._thread.start()

    async def teardown(self, worker: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        await asyncio.to_thread(self._close)

    def call(self, order: Any) -> Any:
        with self._guard:
            if self._is_closed:
                raise KernelPoolError("the run has ended")
            service = self._service or self._open()
            handling = self._soon(service.handle(order))
        return handling.result()

    def stop(self) -> None:
        if self._service:
            self._loop.call_soon_threadsafe(self._service.stop)

    def _open(self) -> Service:
        if (own := version("kernel-pool")) != self._version:
            raise KernelPoolError(f"it has kernel-pool {own}; install {self._version} there")
        self._folder = self._folder or Path(tempfile.mkdtemp("", "kpool-", self._home)).resolve()
        place = Path(tempfile.mkdtemp(dir=self._folder))
        tops = [place / str(index) / name for index, (name, _) in enumerate(self._sent)]
        for top, (_, parcel) in zip(tops, self._sent, strict=True):
            parcels.unpack(parcel, top)

        async def made() -> Service:
            return self._opener(tops, self._width)

        self._service = service = self._soon(made()).result()
        self._sent = ()
        return service

    def _close(self) -> None:
        with self._guard:
            self._is_closed = True
        with contextlib.suppress(KernelPoolError):
            self._soon(self._end()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _end(self) -> None:
        if self._service:
            self._service.stop()
            await self._service.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _soon(self, work: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def __repr__(self) -> str:
        return self.name


class Undertaker(SchedulerPlugin):
    """Removes the station when its client has gone, even by a kill."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self.name)
            if self.name in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


def perform(name: str, order: Any) -> tuple[str, Any]:
    """The task. It gives its error back, since Dask would log one that it raised."""
    worker = get_worker()
    try:
        station: Any = worker.plugins[name]
        return worker.address, station.call(order)
    except KernelPoolError as error:
        return worker.address, error
    except Exception as error:  # its text could hold anything
        return worker.address, KernelPoolError(f"it failed with {type(error).__name__}")


def stop(name: str, dask_worker: Any) -> None:
    if station := dask_worker.plugins.get(name):
        station.stop()
