"""Trials on the workers of a Dask cluster."""

import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernel_pool import AsyncPool, Policy, sdk

from .runner import Layout, Measured, Runner, Trial


@dataclass(frozen=True)
class _Order:
    trial: Trial = field(repr=False)
    is_renewed: bool


class _OnAWorker:
    def __init__(self, layout: Layout, copy: Path, pool: AsyncPool, width: int) -> None:
        self._runner, self._is_renewed = Runner(layout, copy, pool, pool.policy, width), False

    async def __call__(self, order: _Order) -> Measured:
        if order.is_renewed and not self._is_renewed:
            self._is_renewed = True
            await self._runner.renew()
        return await self._runner.run(order.trial)


class RemoteRunner:
    def __init__(self, cluster: Any) -> None:
        self._cluster, self.width = cluster, cluster.width
        self._is_renewed = False
        self._last: str | None = None

    async def run(self, trial: Trial) -> Measured:
        near = self._last if self._is_renewed else None
        try:
            self._last, found = await self._cluster.call(_Order(trial, self._is_renewed), near=near)
        except sdk.WorkerLost as error:
            return Measured(status="crashed", detail=str(error))
        return found

    async def renew(self) -> None:
        self._is_renewed = True


@contextlib.asynccontextmanager
async def on_a_cluster(
    address: str, layout: Layout, copy: Path, policy: Policy
) -> AsyncIterator[RemoteRunner]:
    start = functools.partial(_OnAWorker, layout)
    async with sdk.on_cluster(address, copy, policy, start) as cluster:
        yield RemoteRunner(cluster)
