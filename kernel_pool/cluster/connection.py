"""The caller's connection to a Dask cluster, and the plugins that run its tasks on each worker."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import distributed
from distributed import SchedulerPlugin, WorkerPlugin, get_worker
from distributed.client import FutureCancelledError

from ..errors import InvalidRequest, KernelPoolError, Unreachable
from . import WorkerLost, shipping

log = logging.getLogger("kernel_pool")

PATIENCE = 20  # seconds, for the scheduler to answer
_LOCAL = re.compile(r"(\w+://)?(localhost|127\.[\d.]+|\[::1\]):")


class Handler(Protocol):
    """Does a run's tasks on one worker. An `Opener` makes it from folders and a thread count."""

    async def handle(self, order: Any) -> Any: ...

    def stop(self) -> None:
        """Let the work that is running end now, with what it has."""

    async def close(self) -> None: ...


Opener = Callable[[list[Path], int], Handler]


class RunPlugin(WorkerPlugin):
    """A run's part of a worker: its copies of the folders, and a thread that does its tasks.

    The scheduler sends it once to each worker, also to one that joins later. It holds the secrets,
    so that no task does.
    """

    def __init__(self, name: str, sent: Sequence[tuple[str, bytes]], opener: Opener) -> None:
        """`sent` has the name and the archive of each folder."""
        self.name, self._sent, self._opener = name, sent, opener
        self._version = version("kernel-pool")

    def setup(self, worker: Any) -> None:
        """Start the thread. This must not fail, since that would end a worker that is starting."""
        self._local_directory, self._width = worker.local_directory, worker.state.nthreads
        self._guard, self._is_closed = threading.Lock(), False
        self._folder: Path | None = None
        self._handler: Handler | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kpool", daemon=True)
        self._thread.start()

    async def teardown(self, worker: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        await asyncio.to_thread(self._close)

    def call(self, order: Any) -> Any:
        with self._guard:
            if self._is_closed:
                raise KernelPoolError("the run has ended")
            handler = self._handler or self._open()
            handling = self._soon(handler.handle(order))
        return handling.result()

    def stop(self) -> None:
        if self._handler:
            self._loop.call_soon_threadsafe(self._handler.stop)

    def _open(self) -> Handler:
        if (own := version("kernel-pool")) != self._version:
            raise KernelPoolError(f"it has kernel-pool {own}; install {self._version} there")
        self._folder = (
            self._folder or Path(tempfile.mkdtemp("", "kpool-", self._local_directory)).resolve()
        )
        place = Path(tempfile.mkdtemp(dir=self._folder))
        folders = [place / str(index) / name for index, (name, _) in enumerate(self._sent)]
        for top, (_, archive) in zip(folders, self._sent, strict=True):
            shipping.unpack(archive, top)

        async def made() -> Handler:
            return self._opener(folders, self._width)

        self._handler = handler = self._soon(made()).result()
        self._sent = ()
        return handler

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
        if self._handler:
            self._handler.stop()
            await self._handler.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _soon(self, work: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def __repr__(self) -> str:
        return self.name


class CleanupPlugin(SchedulerPlugin):
    """Removes a run from the workers when its client has gone, even if that was killed."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self.name)
            if self.name in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


def perform(name: str, order: Any) -> tuple[str, Any]:
    """The Dask task. It returns its error, since Dask would log one that it raised."""
    worker = get_worker()
    try:
        plugin: Any = worker.plugins[name]
        return worker.address, plugin.call(order)
    except KernelPoolError as error:
        return worker.address, error
    except Exception as error:  # its text could hold anything
        return worker.address, KernelPoolError(f"it failed with {type(error).__name__}")


def stop(name: str, dask_worker: Any) -> None:
    if plugin := dask_worker.plugins.get(name):
        plugin.stop()


class Cluster:
    """The caller's connection to the scheduler, for one run."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name, self._numbers = client, name, itertools.count(1)
        self.width = 1
        """How many threads the workers had when they were last counted."""

    async def call(
        self, order: Any, priority: float = 0, near: str | None = None
    ) -> tuple[str, Any]:
        """Have a worker do an order, and return the worker's address and its answer.

        If the worker is lost, Dask asks another. `near` is the address of a worker to prefer. The
        order is an object of ours, which Dask does not look into. It must hold no secret.
        """
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        key = f"{self._name}-{next(self._numbers)}"
        try:
            future = self._client.submit(
                perform, self._name, order, key=key, priority=priority, **place
            )
            address, answer = await future
        except distributed.KilledWorker as error:
            raise WorkerLost(
                f"{error.allowed_failures + 1} workers died while they ran it"
            ) from None
        except (FutureCancelledError, OSError, RuntimeError):
            raise Unreachable("the scheduler has gone; start it, and run this again") from None
        if isinstance(answer, KernelPoolError):
            kind = InvalidRequest if isinstance(answer, InvalidRequest) else KernelPoolError
            raise kind(f"on the worker {address}: {answer}")
        return address, answer

    async def stop(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, TimeoutError):
            telling = self._client.run(stop, self._name, on_error="ignore")
            await asyncio.wait_for(telling, PATIENCE)

    async def wait_for_a_worker(self) -> None:
        if not await self._client.nthreads():
            log.warning("kpool: the scheduler has no worker yet; waiting for one")
            await self._client.wait_for_workers(1)
        self.width = max(sum((await self._client.nthreads()).values()), 1)


@contextlib.asynccontextmanager
async def connected(
    address: str, sent: Sequence[tuple[str, bytes]], opener: Opener, has_secrets: bool
) -> AsyncIterator[Cluster]:
    """Connect, and send the archives to every worker. `address` may be a scheduler's JSON file."""
    name = f"kpool-{uuid.uuid4().hex[:12]}"
    client = await _client(address)
    try:
        reached = client.scheduler.address
        if has_secrets and not (reached.startswith(("tls", "wss")) or _LOCAL.match(reached)):
            log.warning("kpool: secrets go to %s unencrypted; set Dask up with TLS", reached)
        cluster = Cluster(client, name)
        await cluster.wait_for_a_worker()
        try:
            await client.register_plugin(CleanupPlugin(name, client.id))
            await client.register_plugin(RunPlugin(name, sent, opener))
        except Exception as error:
            raise KernelPoolError(
                f"the cluster cannot load kpool ({error!r:.200}); install the same kernel-pool, "
                "with the same extras, for its scheduler and its workers"
            ) from None
        yield cluster
    finally:
        with contextlib.suppress(Exception):  # `CleanupPlugin` removes it otherwise
            await asyncio.wait_for(client.unregister_worker_plugin(name), PATIENCE)
        await client.close()


async def _client(address: str) -> Any:
    if not (isinstance(address, str) and re.fullmatch(r".*\.json|\S+:\d{1,5}/?", address)):
        raise InvalidRequest(
            f"{address!r:.200} is not a scheduler's address; write tcp://HOST:PORT"
        )
    where: dict[str, Any] = {"scheduler_file" if address.endswith(".json") else "address": address}
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    client: Any = None
    try:
        make: Any = distributed.Client
        client = make(
            **where, asynchronous=True, set_as_default=False, timeout=PATIENCE, name="kpool"
        )
        return await asyncio.wait_for(client, PATIENCE + 1)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if client:
            await client.close()
        why = str(error.__cause__ or error).rpartition(": ")[2] or "no answer"
        why = "no such file" if "scheduler_file" in where and not os.path.exists(address) else why
        raise Unreachable(
            f"cannot reach the scheduler {address} ({why:.200}); start it, or correct --scheduler"
        ) from None
