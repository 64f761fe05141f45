"""The kernel of a kernelspec: a session in the project of its notebook, behind ZeroMQ."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest, KernelPoolError
from ..kernels.languages import Language
from ..kernels.launcher import policy_key
from ..local_run import Caller, LocalRun, folder_for_copies
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import projects, settings
from ..result import Result
from ..sandboxes.denials import Flag
from ..session.control import Control
from ..session.session import AsyncSession
from ..tasks import Tasks
from .bridge import UNDO, Bridge
from .sockets import Sockets

_KEPT = 4  # with no session
_MAX_SESSIONS = 10_000

_IN_HOME = (
    "This notebook is in your home folder itself, which is never opened to a kernel, so it works "
    "in a private folder that a restart empties. Move it to a folder of its own."
)
_NEW_SANDBOX = (
    "The restart needed a new sandbox, since the settings or the project's files have changed, so "
    "these checkpoints are gone: {}"
)

_BY_FLAG = {f"--{flag}": name for name, flag in settings.FLAGS.items()}
_NAMED = re.compile(r"\((memory_mb|disk_mb|processes|timeout)=\)")


@dataclass(eq=False)
class _Kept:
    pool: AsyncPool
    key: object
    callers: int = 0

    @property
    def idle(self) -> bool:
        return not (self.callers or self.pool._registry.sessions)


class Pools:
    """The pools of one Jupyter server. A project's notebooks share one until its settings
    change.
    """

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


@dataclass(frozen=True)
class SpecOptions:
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


@dataclass(frozen=True)
class _Opened:
    session: AsyncSession
    hooks: Sequence[str]


class LocalKernel(Bridge):
    """What Jupyter sees as one kernel. It outlives real kernels that die, and if none can start,
    each cell says why.
    """

    def __init__(
        self,
        options: SpecOptions,
        folder: Path,
        variables: Mapping[str, str],
        sockets: Sockets,
        pools: Pools,
        before: "LocalKernel | None" = None,
    ) -> None:
        """`variables` are the environment that Jupyter would have given a kernel's process. No cell
        runs until the kernel `before` this one has ended. After a restart, this one goes on in the
        same session if that has checkpoints.
        """
        super().__init__(options.language, sockets.publish)
        self.stopped = asyncio.Event()
        self._options, self._folder, self._variables = options, folder, variables
        self._sockets, self._pools = sockets, pools
        self._earlier = before and before._ending
        self._opened: _Opened | None = None
        """The session that this kernel must close, or else hand to the next."""
        if before and self._earlier:
            self._opened, before._opened = before._opened, None
        self._ending: asyncio.Task[None] | None = None
        self._notice = ""
        self._failure_told = False
        self._opening = asyncio.create_task(self._open())
        sockets.serve(lambda message, respond: self.receive(message, respond, self.shut_down))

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

    def shut_down(self, restart: bool = False) -> None:
        """Begin to end. For a restart, the client starts the next kernel."""
        if not self._ending:
            self._sockets.pause()
            self._opening.cancel()
            control = self._opened and Control(self._opened.session)
            stays = bool(restart and control and control.checkpoint_names)
            self._opened = self._opened if stays else None
            self._ending = asyncio.create_task(self._end(control, stays))
            self.stopped.set()

    async def end(self) -> None:
        """Shut down, and wait until the session's processes are gone."""
        self.shut_down()
        assert self._ending is not None
        await asyncio.shield(self._ending)
        if self._opened:  # no kernel came to take it over
            await self._opened.session.close()

    def after_cell(self, code: str, result: Result, denied: tuple[Flag, ...]) -> str:
        notice, self._notice = self._notice, ""
        policy = self._opening.result().policy
        said = advice_for(result, denied, policy, self._options.flags)
        return "\n".join(filter(None, (said, notice)))

    async def _open(self) -> AsyncSession:
        options, project = self._options, settings.find_project(self._folder)
        policy, hooks = options.read(self._folder, project)
        given = {
            name: self._variables.get(name) for name, text in policy.env.items() if text is None
        }
        policy = policy.model_copy(update={"env": policy.env | given})
        self._notice = self._notice or ("" if policy.workdir else _IN_HOME)
        if session := await self._inherited(policy, hooks):
            return session
        session = await self._pools.open(
            options.language, policy, hooks, options.preload, options.audit
        )
        self._opened = _Opened(session, hooks)
        name = Path(self._variables.get("JPY_SESSION_NAME") or "kernel").name
        Control(session).keep_undo(UNDO, notebook=name)
        caller = Caller(
            frozenset(self._variables), self._folder, folder_for_copies(self._folder / name)
        )
        Control(session).compare_with(LocalRun(caller, policy, interactive=True))
        return session

    async def _inherited(self, policy: Policy, hooks: Sequence[str]) -> AsyncSession | None:
        """The session from before a restart, unless a new one would differ from it."""
        if not (opened := self._opened):
            return None
        if self._earlier:
            await asyncio.wait([self._earlier])
        session, control = opened.session, Control(opened.session)
        is_same = (session.policy, opened.hooks) == (policy, hooks)
        if is_same and not (session.closed or control.needs_new_sandbox()):
            return session
        if names := ", ".join(control.checkpoint_names):
            self._notice = _NEW_SANDBOX.format(names)
        await session.close()
        return None

    async def _end(self, control: Control | None, stays: bool) -> None:
        closing = control.begin_closing() if control and not stays else None
        await asyncio.wait([self._opening])
        await self.close()
        if waits := [each for each in (closing, self._earlier) if each]:
            await asyncio.wait(waits)
        if control and stays:
            with contextlib.suppress(KernelPoolError):  # the next cell tells of it
                await control.restart_as_in_jupyter()
        self._pools.tidy()


def advice_for(
    result: Result, denied: tuple[Flag, ...], policy: Policy, flags: Mapping[str, Any]
) -> str:
    """The lines for the user's settings that would grant what a cell was denied.

    A notebook has no command line to add a flag to. `flags` are the kernelspec's own, which no
    setting overrides.
    """
    wanted: dict[str, Any] = {}
    for flag, *values in denied:
        name = _BY_FLAG[flag]
        if name in ("read", "write") and not os.path.exists(values[0]):
            continue  # with such a line, no kernel would start
        wanted[name] = [*wanted.get(name, ()), *values] if values else True
    if not wanted and not result.ok and (named := _NAMED.search(result.message)):
        name = named[1]
        if limit := getattr(policy, name):
            wanted[name] = round(2 * limit) or 1
            if name in flags:
                flag = f"--{settings.FLAGS[name]} {wanted[name]}"
                return f"This kernel has its own limit: run `kpool install` again with {flag}."
    if not wanted:
        return ""
    present: dict[str, Any] = {}
    with contextlib.suppress(InvalidRequest):
        present = settings.from_user_file()
    lines = "".join(f"\n    {_line(name, value, present)}" for name, value in wanted.items())
    replacing = ", in place of what it has for that" if present.keys() & wanted else ""
    if "env" in wanted:
        lines += f"\nOr, if it is to be absent:\n    {_line('unset', wanted['env'], present)}"
    return f"Put this in {settings.user_file()}{replacing}, and restart the kernel:{lines}"


def _line(name: str, value: Any, present: Mapping[str, Any]) -> str:
    if name == "env":  # a value there may be a secret, and must not land in the notebook
        kept = present.get(name, {}).items()
        value = [*(key if text is None else f"{key}=..." for key, text in kept), *value]
    elif isinstance(value, list):
        value = [*map(str, present.get(name, ())), *value]
    value = [*dict.fromkeys(value)] if isinstance(value, list) else value
    return f"{name} = {json.dumps(value, ensure_ascii=False)}"
