"""Trials on the workers of a Dask cluster."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from kernel_pool.cluster import parcels
from kernel_pool.cluster.client import Cluster, Lost, connected
from kernel_pool.policy import Policy
from kernel_pool.pool.pool import AsyncPool
from kernel_pool.project import projects
from kernel_pool.tasks import in_thread

from .runner import Layout, Measured, Runner, Trial


@dataclass(frozen=True)
class _Order:
    trial: Trial = field(repr=False)
    is_renewed: bool


@dataclass(frozen=True)
class _Opener:
    layout: Layout
    policy: Policy

    def __call__(self, tops: list[Path], width: int) -> "_Service":
        env = projects.defaults_for(width)["env"] | self.policy.env
        return _Service(self.layout, tops[0], self.policy.model_copy(update={"env": env}), width)


class _Service:
    def __init__(self, layout: Layout, copy: Path, policy: Policy, width: int) -> None:
        self._pool = AsyncPool(policy, warm=0, max_sessions=2 * width)
        self._runner, self._is_renewed = Runner(layout, copy, self._pool, policy, width), False

    async def handle(self, order: _Order) -> Measured:
        if order.is_renewed and not self._is_renewed:
            self._is_renewed = True
            await self._runner.renew()
        return await self._runner.run(order.trial)

    def stop(self) -> None:
        """A trial has nothing to save."""

    async def close(self) -> None:
        await self._pool.close()


class RemoteRunner:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.width = cluster, cluster.width
        self._is_renewed = False
        self._last: str | None = None

    async def run(self, trial: Trial) -> Measured:
        near = self._last if self._is_renewed else None
        try:
            self._last, found = await self._cluster.call(_Order(trial, self._is_renewed), near=near)
        except Lost as error:
            return Measured(status="crashed", detail=str(error))
        return found

    async def renew(self) -> None:
        self._is_renewed = True


@contextlib.asynccontextmanager
async def on_a_cluster(
    address: str, layout: Layout, copy: Path, policy: Policy
) -> AsyncIterator[RemoteRunner]:
    env = {
        name: os.environ.get(name) if value is None else value for name, value in policy.env.items()
    }
    opener = _Opener(layout, policy.model_copy(update={"env": env}))
    sent = [(copy.name, await in_thread(parcels.pack, copy, lambda _: False, {}))]
    async with connected(address, sent, opener, None in policy.env.values()) as cluster:
        yield RemoteRunner(cluster)
