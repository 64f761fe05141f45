"""Families of templates. A family is one outer sandbox and the tree of templates in it.

`Families` keeps one for each interpreter and set of grants.
"""

import asyncio
import contextlib
import itertools
import json
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..errors import Closed, KernelStartError
from ..inside import owner, protocol
from ..result import SandboxInfo
from ..sandboxes import choice, shortages
from ..sandboxes.base import CannotStart
from ..sandboxes.cgroups import Cgroup
from ..sandboxes.limits import Limits
from ..tasks import Tasks
from .keeper import Keeper
from .kernel import START_TIMEOUT, Kernel
from .link import SocketLink, Supervisor
from .stamps import Basis
from .template import Template, TemplateGone, UntestedIpykernel, refusal

_IDLE_FAMILIES = 8


class NoSandbox(Exception):
    def __init__(self, refusals: dict[str, str]) -> None:
        self.refusals = refusals


@dataclass(frozen=True)
class Preload:
    """Modules to import ahead. Each stage is a fork of the template before it, so templates whose
    first stages are the same share the time and the memory of those imports.
    """

    stages: tuple[tuple[str, ...], ...] = ()
    folder: str | None = None
    """Where to look for local modules."""
    rehearse_after: int | None = None
    """After so many forks, the template formats a traceback, which is slow only the first time."""
    may_be_edited: bool = False
    """Some of the modules may not be installed ones, so their files are to be watched."""


class Family:
    def __init__(self, basis: Basis, sandboxes: tuple[str, ...], bounds: Limits | None) -> None:
        """Try `sandboxes` in order. With `bounds`, the templates have a cgroup too."""
        self.callers = 0
        self.on_session_end: Callable[[], None] = lambda: None
        self._blueprint, self._stamps = basis.blueprint, basis.shared
        self._bounds = bounds
        self._name = owner.new_name()
        self._serial = itertools.count()
        self._sessions: set[Supervisor] = set()
        self._most_sessions = 0
        self._refusals: dict[str, str] = {}
        self._sandbox = SandboxInfo(name="")
        self._hard: frozenset[str] = frozenset()
        self._tasks, self._cleaning = Tasks(), Tasks()
        self._keeper: Keeper | None = None
        self._cgroup: Cgroup | None = None
        self._templates: list[Template] = []
        self._root = self._tasks.start(self._launch(sandboxes))
        self._extended: dict[Preload, asyncio.Task[Template]] = {}

    @property
    def idle(self) -> bool:
        return not self._sessions and not self.callers

    @property
    def usable(self) -> bool:
        """Whether the family is starting or alive, or failed in a way that a retry would repeat."""
        if not self._root.done():
            return True
        if self._root.cancelled() or self._root.exception():
            return not self._root.cancelled() and type(self._root.exception()) is UntestedIpykernel
        return self._root.result().alive

    @property
    def is_current(self) -> bool:
        """Whether a new family would have the same mounts and modules."""
        stamps = (self._stamps, *(each.sources for each in self._templates))
        return not any(each and each.changed() for each in stamps)

    async def template(self, preload: Preload) -> Template:
        """The template with these preloads. A cancelled caller does not disturb the others."""
        task = self._extended.get(preload) if preload.stages else self._root
        if task is None or (preload.stages and task.done() and not _is_alive(task)):
            task = self._extended[preload] = self._tasks.start(self._extend(preload))
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise TemplateGone
        await task.result().rehearse(preload.rehearse_after)
        return task.result()

    async def fork(self, template: Template, basis: Basis) -> Kernel:
        """Start a kernel in a cgroup of its own, with this family's grants."""
        blueprint = basis.blueprint
        if (
            self._cgroup
            and self._bounds
            and len(self._sessions) + self.callers > self._most_sessions
        ):
            self._most_sessions = len(self._sessions) + self.callers
            self._cgroup.limit(self._bounds.for_templates(self._most_sessions))
        cgroup = Cgroup(f"{self._name}-{next(self._serial)}", blueprint.limits)
        hard = self._hard | cgroup.hard
        proxy = blueprint.new_proxy(shared_loopback=self._sandbox.name != "bubblewrap")
        try:
            with cgroup.opened() as handles:
                roles = [role for role, _ in handles]
                request = protocol.ForkSession(
                    os.urandom(4).hex(), blueprint.session(hard, proxy), roles
                )
                sock = await template.fork(request, socket.SOCK_STREAM, *(fd for _, fd in handles))
        except BaseException:
            self._cleaning.start(cgroup.remove())
            raise
        gaps = self._sandbox.unenforced + blueprint.limits.unenforced(hard)
        sandbox = SandboxInfo(name=self._sandbox.name, unenforced=gaps)
        supervisor = Supervisor(lambda listener: SocketLink(sock, listener), basis, sandbox, proxy)
        supervisor.passed_over, supervisor.rank = self._refusals, cgroup.rank
        supervisor.expect_completions = lambda: self._tasks.start(template.rehearse_completion())
        self._sessions.add(supervisor)

        async def clean_up() -> None:
            await supervisor.ended()
            self._sessions.discard(supervisor)
            self.on_session_end()
            await cgroup.remove()

        self._cleaning.start(clean_up())
        return Kernel(supervisor)

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        await asyncio.gather(*(each.close() for each in list(self._sessions)))
        await self._end_sandbox()
        await self._cleaning.wait()

    async def _end_sandbox(self) -> None:
        while self._templates:
            self._templates.pop().close()
        if self._keeper:
            await self._keeper.close()
        if self._cgroup:
            await self._cgroup.remove()

    async def _launch(self, sandboxes: tuple[str, ...]) -> Template:
        for name in sandboxes:
            try:
                template = await self._start_sandbox(name, is_last=name == sandboxes[-1])
                await self._until_ready(template)
            except CannotStart as error:
                await self._end_sandbox()
                if shortage := shortages.named_in(str(error)):
                    raise shortage from None
                shortages.check_now()
                self._refusals[name] = str(error)
                continue
            except Exception:
                await self._end_sandbox()
                raise
            return template
        raise NoSandbox(self._refusals)

    async def _start_sandbox(self, name: str, is_last: bool) -> Template:
        sandbox, blueprint = choice.forking(name), self._blueprint
        plan = sandbox.plan(blueprint.grants, [blueprint.python, blueprint.boot, "template"])
        if self._bounds:
            self._cgroup = Cgroup(f"{self._name}-templates", self._bounds.for_templates(0))
        join_files = self._cgroup.join_files if self._cgroup else []
        self._keeper = Keeper(plan, self._name, join_files, socket.SOCK_SEQPACKET)
        self._sandbox = SandboxInfo(name=name, unenforced=sandbox.unenforced(blueprint.grants))
        self._hard = plan.hard
        template = Template(self._keeper.control)
        self._templates.append(template)
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await template.tell(protocol.StartTemplate(blueprint.build, plan.isolation))
                await template.hear()
        except TimeoutError:
            raise KernelStartError(
                f"the {name} sandbox did not start in {START_TIMEOUT} s; try again when this "
                "machine is less busy"
            ) from None
        except TemplateGone:
            await self._end_sandbox()
            words = self._keeper.last_words
            if is_last or shortages.is_refusal(words) or shortages.named_in(words):
                raise CannotStart(words) from None
            raise KernelStartError(
                f"the {name} sandbox failed as it started ({words}), perhaps for want of memory; "
                "try again, or if it never starts here, choose another with --sandbox"
            ) from None
        return template

    async def _extend(self, preload: Preload) -> Template:
        parent = await self.template(Preload(preload.stages[:-1], preload.folder))
        request = protocol.ForkTemplate(preload.stages[-1], preload.folder)
        control = await parent.fork(request, socket.SOCK_SEQPACKET)
        template = Template(control)
        self._templates.append(template)
        try:
            await self._until_ready(template)
        except Exception:
            template.close()
            self._templates.remove(template)
            raise
        return template

    async def _until_ready(self, template: Template) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                event = await template.hear()
        except TimeoutError:
            raise KernelStartError(f"the kernel did not start in {START_TIMEOUT} s") from None
        except TemplateGone:
            raise KernelStartError(
                "the kernel died while it started; check that its packages and preloads load"
            ) from None
        if isinstance(event, protocol.Refused):
            raise refusal(event, self._blueprint.python)


def _is_alive(task: asyncio.Task[Template]) -> bool:
    return not task.cancelled() and not task.exception() and task.result().alive


class Families:
    def __init__(self) -> None:
        self._families: dict[tuple[object, ...], Family] = {}  # least recently used first
        self._retired: set[Family] = set()  # out of date, and kept for their open sessions
        self._closing = Tasks()
        self._closed = False

    async def template(
        self, basis: Basis, sandboxes: tuple[str, ...], preload: Preload
    ) -> Template:
        with self._family(basis, sandboxes) as family:
            return await family.template(preload)

    async def fork(
        self, basis: Basis, sandboxes: tuple[str, ...], preload: Preload
    ) -> tuple[Kernel, Template]:
        """Start a kernel. Also returns the template that it is a fork of."""
        with self._family(basis, sandboxes) as family:
            template = await family.template(preload)
            return await family.fork(template, basis), template

    async def close(self) -> None:
        self._closed = True
        while self._families:
            self._closing.start(self._families.popitem()[1].close())
        while self._retired:
            self._closing.start(self._retired.pop().close())
        await self._closing.wait()

    def _close_retired(self) -> None:
        for family in [each for each in self._retired if each.idle]:
            self._retired.remove(family)
            self._closing.start(family.close())

    @contextlib.contextmanager
    def _family(self, basis: Basis, sandboxes: tuple[str, ...]) -> Iterator[Family]:
        if self._closed:
            raise Closed("the pool is closed")
        blueprint = basis.blueprint
        plan = blueprint.build.kernel
        # Added packages run code in the template, which must then be under the limits too.
        bounds = blueprint.limits if "packages" in plan else None
        key = (sandboxes, blueprint.python, blueprint.grants, json.dumps(plan), bounds)
        family = self._families.pop(key, None)
        if family and not family.usable:
            self._closing.start(family.close())
            family = None
        if family is None or not family.is_current:
            self._retired.update(filter(None, [family]))
            family = Family(basis, sandboxes, bounds)
            family.on_session_end = self._close_retired
            idle = [key for key, each in self._families.items() if each.idle]
            for old in idle[: max(0, len(idle) - _IDLE_FAMILIES)]:
                self._closing.start(self._families.pop(old).close())
        self._families[key] = family
        family.callers += 1
        try:
            yield family
        finally:
            family.callers -= 1
            self._close_retired()
