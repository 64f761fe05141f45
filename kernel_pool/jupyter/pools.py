"""The pools behind the kernels of one Jupyter server."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.languages import Language
from ..kernels.launcher import policy_key
from ..policy import Policy
from ..pool import AsyncPool
from ..sandboxes import interpreter
from ..session import AsyncSession
from ..tasks import Tasks

_KEPT = 4  # with no session
_MAX_SESSIONS = 10_000


@dataclass(eq=False)
class _Kept:
    pool: AsyncPool
    key: object
    stamp: object
    callers: int = 0

    @property
    def idle(self) -> bool:
        return not (self.callers or self.pool._registry.sessions)


class Pools:
    """The notebooks of a project share one, until its settings or its packages change."""

    def __init__(self, warm: int) -> None:
        self._warm = warm
        self._kept: list[_Kept] = []  # the latest used is last
        self._closing = Tasks()

    async def open(
        self,
        language: Language,
        policy: Policy,
        hooks: Sequence[str],
        preload: Sequence[str],
        audit: str | None,
    ) -> AsyncSession:
        key = (policy_key(policy.model_copy(update={"workdir": None})), [*hooks], [*preload], audit)
        stamp = _stamp(policy)
        for each in self._kept:
            if each.key == key and each.stamp != stamp:
                each.key = None
        kept = next((each for each in self._kept if each.key == key), None)
        if kept is None:
            about = {"hooks": hooks, "preload": preload, "audit": audit, "warm": self._warm}
            pool = AsyncPool(policy, max_sessions=_MAX_SESSIONS, **about)
            kept = _Kept(pool, key, stamp)
        self._kept = [*(each for each in self._kept if each is not kept), kept]
        kept.callers += 1
        try:
            self.tidy()
            folder = policy.workdir and (policy.workdir, os.stat(policy.workdir).st_ino)
            return await kept.pool._open(language, policy, None, stock_key=folder or "")
        finally:
            kept.callers -= 1

    def tidy(self) -> None:
        idle = [each for each in self._kept if each.idle]
        for each in {*idle[:-_KEPT], *(each for each in idle if each.key is None)}:
            self._kept.remove(each)
            self._closing.start(each.pool.close())

    async def close(self) -> None:
        while self._kept:
            self._closing.start(self._kept.pop().pool.close())
        await self._closing.wait()


def _stamp(policy: Policy) -> object:
    """It changes when a template made earlier would differ from a new one: a granted folder was
    replaced or got a `.git`, or a package was installed.
    """
    places = [*policy.read, *policy.write, *(path / ".git" for path in policy.write)]
    sites = () if policy._in_image else interpreter.inspect(policy.python or sys.executable).sites
    found: list[object] = []
    for path in (*places, *sites):
        with contextlib.suppress(OSError):
            info = os.stat(path)
            found.append((path, info.st_ino, info.st_mtime_ns if path in sites else 0))
    return found
