"""Runs an extension's tasks on the workers of a Dask cluster."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import cluster
from ..cluster import shipping
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import projects
from ..tasks import in_thread

if TYPE_CHECKING:
    from ..cluster.connection import Cluster

Start = Callable[[Path, AsyncPool, int], Callable[[Any], Awaitable[Any]]]


@contextlib.asynccontextmanager
async def on_cluster(
    address: str, folder: Path, policy: Policy, start: Start
) -> AsyncIterator["Cluster"]:
    """Give each worker of a Dask scheduler a copy of `folder`, and a pool with `policy`.

    Each worker calls `start(copy, pool, threads)` once, which returns the async function that
    does its tasks. `await cluster.call(task)` gives a worker's address and its answer, or raises
    `WorkerLost`. `start` and the tasks are pickled, and a task must hold no secret.
    """
    cluster.require()
    from ..cluster.connection import connected

    env = {
        name: os.environ.get(name) if text is None else text for name, text in policy.env.items()
    }
    opener = functools.partial(_Handler, start, policy.model_copy(update={"env": env}))
    sent = [(folder.name, await in_thread(shipping.pack, folder, lambda _: False, {}))]
    async with connected(address, sent, opener, None in policy.env.values()) as connection:
        yield connection


class _Handler:
    """Does an extension's tasks on one worker, with a pool of its own."""

    def __init__(self, start: Start, policy: Policy, folders: list[Path], threads: int) -> None:
        env = projects.defaults_for(threads)["env"] | policy.env
        policy = policy.model_copy(update={"env": env})
        self._pool = AsyncPool(policy, warm=0, max_sessions=2 * threads)
        self._perform = start(folders[0], self._pool, threads)

    async def handle(self, order: Any) -> Any:
        return await self._perform(order)

    def stop(self) -> None:
        """An extension's task has nothing to save, so `close` is enough."""

    async def close(self) -> None:
        await self._pool.close()
