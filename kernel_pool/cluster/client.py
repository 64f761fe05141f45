"""The caller's end of a run on Dask."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import distributed
from distributed.client import FutureCancelledError

from ..errors import InvalidRequest, KernelPoolError, Unreachable
from . import WorkerLost, stations

log = logging.getLogger("kernel_pool")

PATIENCE = 20  # seconds, for the scheduler to answer
_LOCAL = re.compile(r"(\w+://)?(localhost|127\.[\d.]+|\[::1\]):")


class Cluster:
    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name, self._numbers = client, name, itertools.count(1)
        self.width = 1
        """The threads of the workers, when they were last counted."""

    async def call(
        self, order: Any, priority: float = 0, near: str | None = None
    ) -> tuple[str, Any]:
        """The worker's address and its answer. If the worker is lost, Dask asks another.

        The order is an object of ours, which Dask does not look into. It must hold no secret.
        """
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        key = f"{self._name}-{next(self._numbers)}"
        try:
            future = self._client.submit(
                stations.perform, self._name, order, key=key, priority=priority, **place
            )
            address, answer = await future
        except distributed.KilledWorker as error:
            raise WorkerLost(
                f"{error.allowed_failures + 1} workers died while they had it"
            ) from None
        except (FutureCancelledError, OSError, RuntimeError):
            raise Unreachable("the scheduler has gone; start it, and run this again") from None
        if isinstance(answer, KernelPoolError):
            kind = InvalidRequest if isinstance(answer, InvalidRequest) else KernelPoolError
            raise kind(f"on the worker {address}: {answer}")
        return address, answer

    async def stop(self) -> None:
        with contextlib.suppress(OSError, RuntimeError, TimeoutError):
            telling = self._client.run(stations.stop, self._name, on_error="ignore")
            await asyncio.wait_for(telling, PATIENCE)

    async def wait_for_a_worker(self) -> None:
        if not await self._client.nthreads():
            log.warning("kpool: the scheduler has no worker yet; waiting for one")
            await self._client.wait_for_workers(1)
        self.width = max(sum((await self._client.nthreads()).values()), 1)


@contextlib.asynccontextmanager
async def connected(
    address: str, sent: Sequence[tuple[str, bytes]], opener: stations.Opener, has_secrets: bool
) -> AsyncIterator[Cluster]:
    """`address` may also be a scheduler's JSON file."""
    name = f"kpool-{uuid.uuid4().hex[:12]}"
    client = await _client(address)
    try:
        reached = client.scheduler.address
        if has_secrets and not (reached.startswith(("tls", "wss")) or _LOCAL.match(reached)):
            log.warning("kpool: secrets go to %s unencrypted; set Dask up with TLS", reached)
        cluster = Cluster(client, name)
        await cluster.wait_for_a_worker()
        try:
            await client.register_plugin(stations.Undertaker(name, client.id))
            await client.register_plugin(stations.Station(name, sent, opener))
        except Exception as error:
            raise KernelPoolError(
                f"the cluster cannot load kpool ({error!r:.200}); install the same kernel-pool, "
                "with the same extras, for its scheduler and its workers"
            ) from None
        yield cluster
    finally:
        with contextlib.suppress(Exception):  # the undertaker is there for that
            await asyncio.wait_for(client.unregister_worker_plugin(name), PATIENCE)
        await client.close()


async def _client(address: str) -> Any:
    if not (isinstance(address, str) and re.fullmatch(r".*\.json|\S+:\d{1,5}/?", address)):
        raise InvalidRequest(f"{address!r:.200} is no scheduler's address; write tcp://HOST:PORT")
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
