"""The pools behind the kernels of one Jupyter server."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.languages import Language
from ..kernels.launcher import policy_key
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..session.session import AsyncSession
from ..tasks import Tasks

_KEPT = 4  # with no session
_MAX_SESSIONS = 10_000


@dataclass(eq=False)
class _Kept:
    pool: AsyncPool
    key: object
    callers: int = 0

    @property
    def idle(self) -> bool:
        return not (self.callers or self.pool._registry.sessions)


class Pools:
    """The notebooks of a project share one, until its settings change."""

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
        kept = next((each for each in self._kept if each.key == key), None)
        if kept is None:
            about = {"hooks": hooks, "preload": preload, "audit": audit, "warm": self._warm}
            pool = AsyncPool(policy, max_sessions=_MAX_SESSIONS, **about)
            kept = _Kept(pool, key)
        self._kept = [*(each for each in self._kept if each is not kept), kept]
        kept.callers += 1
        try:
            self.tidy()
            return await kept.pool._open(language, policy, None, stock_key=policy.workdir or "")
        finally:
            kept.callers -= 1

    def tidy(self) -> None:
        idle = [each for each in self._kept if each.idle]
        for each in idle[:-_KEPT]:
            self._kept.remove(each)
            self._closing.start(each.pool.close())

    async def close(self) -> None:
        while self._kept:
            self._closing.start(self._kept.pop().pool.close())
        await self._closing.wait()
