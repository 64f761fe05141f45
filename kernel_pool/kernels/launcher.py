"""Starts kernels: it keeps a family of templates for each interpreter and set of grants."""

import contextlib
import json
import logging
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import Closed, KernelStartError, SandboxUnavailable
from ..inside.frames import MIB
from ..policy import Policy
from ..result import SandboxInfo
from ..sandboxes import AUTOMATIC, interpreter
from ..sandboxes.grants import check_paths, font_caches, grants_for, private_links
from ..tasks import Tasks
from . import languages
from .family import Blueprint, Family, Preload, UntestedIpykernel
from .kernel import Kernel
from .languages import IPYKERNEL, PYTHON, Language
from .template import Template, TemplateGone

log = logging.getLogger("kernel_pool")

_IDLE_FAMILIES = 8
_RESOLVED_KEPT = 256
_said: set[str] = set()


@dataclass(frozen=True)
class _Resolved:
    blueprint: Blueprint
    start: dict[str, object]
    links: dict[str, str]


def policy_key(policy: Policy) -> str:
    """Equal for policies whose kernels are the same. The timeout is kept by the host."""
    return repr([value for name, value in policy if name != "timeout"])


class Launcher:
    def __init__(self) -> None:
        self._resolved: dict[tuple[object, ...], _Resolved] = {}
        self._families: dict[Blueprint, Family] = {}  # least recently used first
        self._closing = Tasks()
        self._closed = False

    async def template(
        self, language: Language, policy: Policy, preload: Preload
    ) -> Template | None:
        """Start a template ahead of need. None if this Python cannot take the fork path."""
        with self._family(self._resolve(language, policy, preload)) as family:
            try:
                return await family.template(preload if language is PYTHON else Preload())
            except UntestedIpykernel:
                return None
            except TemplateGone:
                raise self._gone() from None

    async def start(self, language: Language, policy: Policy, preload: Preload) -> Kernel:
        """A new kernel that is ready. If cancelled, it leaves nothing behind."""
        try:
            try:
                return await self._start(language, policy, preload)
            except TemplateGone:  # it was killed since its last use, so this builds another
                return await self._start(language, policy, preload)
        except TemplateGone:
            raise self._gone() from None
        except UntestedIpykernel as version:
            if _is_news(f"ipykernel {version}"):
                log.warning(
                    "kpool: the forked kernel is not tested on ipykernel %s, so Python runs on "
                    "the unmodified ipykernel, which is slower",
                    version,
                )
            return await self.start(IPYKERNEL, policy, preload)

    def check(self, policy: Policy) -> None:
        """Raise now what would keep every kernel under this policy from starting."""
        self._resolve(PYTHON, policy, Preload())

    def discard(self, kernel: Kernel) -> None:
        """Close a kernel in the background."""
        kernel.on_exit = None
        kernel.link.hang_up()
        self._closing.start(kernel.close())

    async def close(self) -> None:
        self._closed = True
        while self._families:
            self._closing.start(self._families.popitem()[1].close())
        await self._closing.wait()

    def _gone(self) -> Exception:
        if self._closed:
            return Closed("the pool is closed")
        return KernelStartError("the kernel's template keeps dying; is the host out of memory?")

    async def _start(self, language: Language, policy: Policy, preload: Preload) -> Kernel:
        resolved = self._resolve(language, policy, preload)
        output = int(policy.output_mb * MIB)
        request = {
            "op": "session",
            "folder": policy.workdir and str(policy.workdir.resolve()),
            "links": resolved.links,
            "output": output,
            "memory": policy.memory_mb * MIB,
            "disk": policy.disk_mb * MIB,
            "processes": policy.processes,
        }
        with self._family(resolved) as family:
            template = await family.template(preload if language is PYTHON else Preload())
            sandbox = self._announce(family, template.sandbox, policy)
            link = await template.fork(request, socket.SOCK_STREAM)
            kernel = Kernel(link, output, sandbox, template.grants, family.kernels.discard)
            kernel.forked_python = language is PYTHON
            family.kernels.add(kernel)
        try:
            await kernel.started()
        except BaseException as error:
            self.discard(kernel)
            if isinstance(error, KernelStartError):
                if self._closed or not template.alive:
                    raise TemplateGone from None
                check_paths(policy)
            raise
        return kernel

    def _resolve(self, language: Language, policy: Policy, preload: Preload) -> _Resolved:
        modules = sum(preload.stages, ()) if language is IPYKERNEL else ()
        key = (language, policy_key(policy), modules)
        if key not in self._resolved:
            if len(self._resolved) >= _RESOLVED_KEPT:
                self._resolved.clear()
            self._resolved[key] = _resolve(language, policy, modules)
        return self._resolved[key]

    @contextlib.contextmanager
    def _family(self, resolved: _Resolved) -> Iterator[Family]:
        if self._closed:
            raise Closed("the pool is closed")
        blueprint = resolved.blueprint
        family = self._families.pop(blueprint, None)
        if family and not family.usable:
            self._closing.start(family.close())
            family = None
        if family is None:
            names = AUTOMATIC if blueprint.sandbox == "auto" else (blueprint.sandbox,)
            family = Family(blueprint, list(names), resolved.start)
            idle = [
                each for each in self._families.values() if not each.kernels and not each.callers
            ]
            for old in idle[: max(0, len(idle) - _IDLE_FAMILIES)]:
                self._closing.start(self._families.pop(old.blueprint).close())
        self._families[blueprint] = family
        family.callers += 1
        try:
            yield family
        finally:
            family.callers -= 1

    def _announce(self, family: Family, sandbox: SandboxInfo, policy: Policy) -> SandboxInfo:
        if policy.cpus:
            sandbox = SandboxInfo(name=sandbox.name, unenforced=[*sandbox.unenforced, "cpus"])
        refusals = [f"{name} does not work here ({why})" for name, why in family.refusals.items()]
        parts = [refusal for refusal in refusals if _is_news(refusal)]
        if gaps := [gap for gap in sandbox.unenforced if _is_news(f"{sandbox.name} {gap}")]:
            parts.append(f"the {sandbox.name!r} sandbox does not enforce: {', '.join(gaps)}")
        if parts:
            log.warning("kpool: %s", "; ".join(parts))
        return sandbox


def _resolve(language: Language, policy: Policy, modules: tuple[str, ...]) -> _Resolved:
    if sys.platform != "linux":
        raise SandboxUnavailable("kernel-pool's sandboxes need Linux; use WSL 2 or a Linux machine")
    user = interpreter.inspect(policy.python or sys.executable)
    recipe = languages.recipe(language, user.executable, policy.network, modules)
    interpreters = [user]
    if not recipe.on_user_interpreter and str(user.executable) != sys.executable:
        interpreters.append(interpreter.inspect(sys.executable))
    fonts = font_caches()
    grants = grants_for(policy, interpreters, [*recipe.paths, *fonts], recipe.relayed)
    links = private_links(policy)
    start = {
        "kernel": recipe.plan,
        "links": {name: path for name, path in links.items() if name.endswith("fonts")},
        "copies": {f"home/.cache/matplotlib/{path.name}": os.fspath(path) for path in fonts},
    }
    python = interpreters[-1].executable
    return _Resolved(
        Blueprint(policy.sandbox, python, grants, json.dumps(recipe.plan)), start, links
    )


def _is_news(fact: str) -> bool:
    """True only the first time in this process."""
    news = fact not in _said
    _said.add(fact)
    return news
