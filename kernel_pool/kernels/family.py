"""One outer sandbox, and the tree of templates in it."""

import asyncio
import socket
from dataclasses import dataclass
from pathlib import Path

from ..errors import InvalidRequest, KernelStartError, SandboxUnavailable
from ..result import SandboxInfo
from ..sandboxes import SANDBOXES
from ..sandboxes.base import CannotStart
from ..sandboxes.grants import Grants
from ..tasks import Tasks
from .keeper import Keeper
from .kernel import START_TIMEOUT, Kernel
from .languages import BOOT
from .template import Report, Template, TemplateGone


class UntestedIpykernel(Exception):
    """The text is its version."""


@dataclass(frozen=True)
class Preload:
    """Modules to import ahead. Each stage is a fork of the template before it, so templates whose
    first stages are the same share the time and the memory of those imports.
    """

    stages: tuple[tuple[str, ...], ...] = ()
    folder: str | None = None
    """Where to look for local modules."""


@dataclass(frozen=True)
class Blueprint:
    """All that makes one family differ from another."""

    sandbox: str
    python: Path
    grants: Grants
    kernel: str
    """The recipe's plan, as JSON."""


class Family:
    def __init__(
        self, blueprint: Blueprint, sandboxes: list[str], start: dict[str, object]
    ) -> None:
        """Try `sandboxes` in order. `start` is the first template's plan, less the isolation."""
        self.blueprint = blueprint
        self.kernels: set[Kernel] = set()
        self.callers = 0
        self.refusals: dict[str, str] = {}
        self._tasks = Tasks()
        self._keeper: Keeper | None = None
        self._templates: list[Template] = []
        self._root = self._tasks.start(self._launch(sandboxes, start))
        self._extended: dict[Preload, asyncio.Task[Template]] = {}

    @property
    def usable(self) -> bool:
        """Starting, or started and still there, or known to be of no use to a second try."""
        if not self._root.done():
            return True
        if self._root.cancelled() or self._root.exception():
            return not self._root.cancelled() and type(self._root.exception()) is UntestedIpykernel
        return self._root.result().alive

    async def template(self, preload: Preload) -> Template:
        """Cancelling one caller does not disturb the others who wait for the same template."""
        task = self._extended.get(preload) if preload.stages else self._root
        if task is None or (preload.stages and task.done() and not _is_alive(task)):
            task = self._extended[preload] = self._tasks.start(self._extend(preload))
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise TemplateGone
        return task.result()

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        await asyncio.gather(*(kernel.close() for kernel in list(self.kernels)))
        await self._end_sandbox()

    async def _end_sandbox(self) -> None:
        while self._templates:
            self._templates.pop().close()
        if self._keeper:
            await self._keeper.close()

    async def _launch(self, sandboxes: list[str], start: dict[str, object]) -> Template:
        for name in sandboxes:
            try:
                template = await self._start_sandbox(name, start)
            except CannotStart as error:
                self.refusals[name] = str(error)
                continue
            try:
                await self._until_ready(template)
            except Exception:
                await self._end_sandbox()
                raise
            return template
        reasons = (
            f"{name}: {why} ({SANDBOXES[name].remedy})" for name, why in self.refusals.items()
        )
        raise SandboxUnavailable(f"no sandbox works here, so nothing ran. {'; '.join(reasons)}")

    async def _start_sandbox(self, name: str, start: dict[str, object]) -> Template:
        sandbox, grants = SANDBOXES[name], self.blueprint.grants
        plan = sandbox.plan(grants, [str(self.blueprint.python), BOOT, "template"])
        self._keeper = Keeper(plan)
        info = SandboxInfo(name=name, unenforced=sandbox.unenforced(grants))
        template = Template(self._keeper.control, info, grants)
        self._templates.append(template)
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await template.tell({**start, "isolation": plan.isolation})
                await template.hear()
        except (TemplateGone, TimeoutError):
            await self._end_sandbox()
            raise CannotStart(self._keeper.last_words) from None
        return template

    async def _extend(self, preload: Preload) -> Template:
        parent = await self.template(Preload(preload.stages[:-1], preload.folder))
        request = {"op": "extend", "modules": preload.stages[-1], "folder": preload.folder}
        control = await parent.fork(request, socket.SOCK_SEQPACKET)
        template = Template(control, parent.sandbox, parent.grants)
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
                report = await template.hear()
        except TimeoutError:
            raise KernelStartError(f"the kernel did not start in {START_TIMEOUT} s") from None
        except TemplateGone:
            raise KernelStartError(
                "the kernel died while it started; check that its preloads can be imported"
            ) from None
        if report.event != "ready":
            raise self._refusal(report)

    def _refusal(self, report: Report) -> Exception:
        python = self.blueprint.python
        if report.event == "untested":
            return UntestedIpykernel(report.message)
        problem = f"{report.error}: {report.message}"
        if report.module:
            return InvalidRequest(
                f"cannot preload {report.module} ({problem}); install it for {python}, "
                "or take it out of preload"
            )
        if report.missing == "ipykernel":
            return KernelStartError(
                f"{python} has no ipykernel; install it ({python} -m pip install ipykernel), "
                "or name another interpreter with --python"
            )
        return KernelStartError(f"the kernel did not start on {python}: {problem}")


def _is_alive(task: asyncio.Task[Template]) -> bool:
    return not task.cancelled() and not task.exception() and task.result().alive
