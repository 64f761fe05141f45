"""The kernel of a kernelspec: a session in its notebook's project, behind ZeroMQ."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import KernelPoolError
from ..kernels.languages import Language
from ..local_run import Caller, LocalRun, folder_for_copies
from ..policy import Policy
from ..project import projects, settings
from ..result import Result
from ..sandboxes.denials import Flag
from ..session.session import AsyncSession
from . import advice
from .bridge import Bridge
from .pools import Pools
from .sockets import Sockets

_IN_HOME = (
    "This notebook is in your home folder itself, which is never opened to a kernel, so it works "
    "in a private folder that a restart empties. Move it to a folder of its own."
)


@dataclass(frozen=True)
class Wishes:
    """What a kernelspec's command line says."""

    language: Language
    flags: Mapping[str, Any]
    read_only: bool
    preload: tuple[str, ...]
    audit: str | None

    def read(self, folder: Path, project: Path | None) -> tuple[Policy, list[str]]:
        """The policy and the hooks, by the settings as they are now."""
        chosen = settings.load(self.flags, project)
        defaults = {**projects.defaults_for(1), "timeout": None}
        return projects.policy_for(folder, project, chosen, defaults, self.read_only), chosen.hooks


class LocalKernel(Bridge):
    """It outlives any number of kernels that die. If none can start, each cell says why."""

    def __init__(
        self,
        wishes: Wishes,
        folder: Path,
        variables: Mapping[str, str],
        sockets: Sockets,
        pools: Pools,
        before: "LocalKernel | None" = None,
    ) -> None:
        """`variables` are those that Jupyter would have given its process. It runs no cell until
        the one `before` it has ended.
        """
        super().__init__(wishes.language, sockets.publish)
        self.stopped = asyncio.Event()
        self._wishes, self._folder, self._variables = wishes, folder, variables
        self._sockets, self._pools = sockets, pools
        self._earlier = before and before._ending
        self._ending: asyncio.Task[None] | None = None
        self._notice = ""
        self._failure_told = False
        self._opening = asyncio.create_task(self._open())
        sockets.serve(
            lambda message, respond: self.receive(message, respond, lambda _: self.shut_down())
        )

    async def session(self) -> AsyncSession:
        if self._failure_told:  # the user may have mended it
            self._failure_told, self._opening = False, asyncio.create_task(self._open())
        try:
            session = await asyncio.shield(self._opening)
        except KernelPoolError:
            self._failure_told = True
            raise
        if self._earlier:
            await asyncio.wait([self._earlier])
            self._earlier = None
        return session

    def shut_down(self) -> None:
        """Also for a restart, since the next kernel is its client's to start."""
        if not self._ending:
            self._sockets.pause()
            self._ending = asyncio.create_task(self._end())
            self.stopped.set()

    async def end(self) -> None:
        """Returns when its processes are gone."""
        self.shut_down()
        assert self._ending is not None
        await asyncio.shield(self._ending)

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        notice, self._notice = self._notice, ""
        policy = self._opening.result().policy
        said = advice.for_result(result, denied, policy, self._wishes.flags)
        return "\n".join(filter(None, (said, notice)))

    async def _open(self) -> AsyncSession:
        wishes, project = self._wishes, settings.find_project(self._folder)
        policy, hooks = wishes.read(self._folder, project)
        given = {
            name: self._variables.get(name) for name, text in policy.env.items() if text is None
        }
        policy = policy.model_copy(update={"env": policy.env | given})
        self._notice = "" if policy.workdir else _IN_HOME
        session = await self._pools.open(
            wishes.language, policy, hooks, wishes.preload, wishes.audit
        )
        name = Path(self._variables.get("JPY_SESSION_NAME") or "kernel").name
        caller = Caller(
            frozenset(self._variables), self._folder, folder_for_copies(self._folder / name)
        )
        session._context.safeguards.local_run = LocalRun(caller, policy, interactive=True)
        return session

    async def _end(self) -> None:
        self._opening.cancel()
        await asyncio.wait([self._opening])
        closing = None
        with contextlib.suppress(asyncio.CancelledError, KernelPoolError):
            closing = self._opening.result()._begin_closing()
        await self.close()
        if waits := [each for each in (closing, self._earlier) if each]:
            await asyncio.wait(waits)
        self._pools.tidy()
