"""Starts kernels, in the first sandbox that works of those that a policy allows."""

import ast
import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ..errors import Closed, KernelStartError
from ..inside import boot
from ..inside.protocol import Exited
from ..policy import Policy
from ..sandboxes import choice, shortages
from ..sandboxes.base import CannotStart
from ..sandboxes.grants import check_paths, host_path
from ..tasks import Tasks
from . import blueprints
from .blueprints import Blueprint
from .family import Families, NoSandbox, Preload
from .kernel import START_TIMEOUT, Kernel, describe
from .languages import BASH, BUILT_IN, IPYKERNEL, PYTHON, SQL, Language
from .packages.fetching import Added, Packages
from .stamps import Basis, Stamps
from .standalone import Standalone
from .template import Template, TemplateGone, UntestedIpykernel, refusal

log = logging.getLogger("kernel_pool")

T = TypeVar("T")

_BLUEPRINTS_KEPT = 256
_said: set[str] = set()
_PRINTED_KEPT = 2000
_LIST_FILES = f"__import__('importlib').import_module('{boot.NAME}.loading').source_files()"


def policy_key(policy: Policy) -> str:
    """A key that is equal for policies whose kernels are the same. It ignores the timeout."""
    return repr([policy._links, *(value for name, value in policy if name != "timeout")])


class Launcher:
    def __init__(self) -> None:
        self._blueprints: dict[tuple[object, ...], Basis] = {}
        self._families = Families()
        self._standalone = Standalone()
        self._packages = Packages(self._run_script)
        self._given_up: dict[str, dict[str, str]] = {}  # by policy: why it fell back to Docker
        self._closing = Tasks()
        self._closed = False

    async def template(
        self, language: Language, policy: Policy, preload: Preload
    ) -> Template | None:
        """Start a template ahead of need. None if there will be none to fork from."""

        async def forking(names: tuple[str, ...]) -> Template | None:
            basis = await self._on_host(language, policy, preload)
            return await self._families.template(basis, names, _for(language, preload))

        async def alone(name: str) -> None:
            if name == "docker":
                basis = await self._docker(language, policy, preload)
                await self._standalone.prepare_docker(basis.blueprint)

        try:
            with shortages.named():
                return (await self._in_first(policy, forking, alone))[0]
        except UntestedIpykernel:
            return None
        except TemplateGone:
            raise self._gone() from None

    async def start(self, language: Language, policy: Policy, preload: Preload) -> Kernel:
        """A new kernel that is ready. If cancelled, it leaves nothing behind."""

        async def forking(names: tuple[str, ...]) -> Kernel:
            try:
                return await self._fork(language, policy, preload, names)
            except TemplateGone:  # it was killed or is out of date, so this builds another
                return await self._fork(language, policy, preload, names)

        try:
            with shortages.named():
                kernel, refusals = await self._in_first(
                    policy, forking, lambda name: self._start_alone(language, policy, preload, name)
                )
        except TemplateGone:
            raise self._gone() from None
        except KernelStartError as error:
            raise _with_remedy(error, language) from None
        except UntestedIpykernel as version:
            if _is_news(f"ipykernel {version}"):
                log.warning(
                    "kpool: the forked kernel is not tested on ipykernel %s, so Python runs on "
                    "the unmodified ipykernel, which is slower",
                    version,
                )
            return await self.start(IPYKERNEL, policy, preload)
        kernel.forked_python = language is PYTHON
        kernel.forks = language in (PYTHON, BASH, SQL)
        _announce(kernel, refusals | kernel.supervisor.passed_over)
        return kernel

    def check(self, policy: Policy) -> None:
        """Raise now what would keep every kernel under this policy from starting."""
        choice.candidates(policy)
        if not policy.in_image:
            self._blueprint(PYTHON, policy, Preload(), Added())

    async def describe(self, language: Language, policy: Policy) -> tuple[Blueprint, Added]:
        """What a sandbox on this host would be told. It fetches the policy's packages."""
        added = await self._packages.provide(policy)
        return self._blueprint(language, policy, Preload(), added).blueprint, added

    async def is_current(self, kernel: Kernel) -> bool:
        """Whether a kernel that started now would be given the same files and modules."""
        basis = kernel.supervisor.basis
        if kernel.sandbox.name != "docker":
            return basis.is_current
        try:
            return basis.is_current and basis.image == await self._standalone.image_id(
                basis.blueprint
            )
        except CannotStart:
            return False

    def discard(self, kernel: Kernel) -> None:
        """Close a kernel in the background."""
        kernel.mailbox.on_exit = None
        kernel.link.hang_up()
        self._closing.start(kernel.close())

    async def close(self) -> None:
        self._closed = True
        await self._packages.close()
        self._closing.start(self._families.close())
        self._closing.start(self._standalone.close())
        await self._closing.wait()

    async def _in_first(
        self,
        policy: Policy,
        forking: Callable[[tuple[str, ...]], Awaitable[T]],
        alone: Callable[[str], Awaitable[T]],
    ) -> tuple[T, dict[str, str]]:
        """Try each sandbox in turn. Returns the first result, and why the earlier ones failed."""
        names = choice.candidates(policy)
        refusals = self._given_up.get(policy_key(policy), {}) if self._given_up else {}
        if not refusals and (first := tuple(name for name in names if name in choice.FORKING)):
            try:
                return await forking(first), {}
            except NoSandbox as error:
                refusals = error.refusals
        if names[-1] not in choice.FORKING:
            try:
                found = await alone(names[-1])
            except CannotStart as error:
                self._check_open()
                if shortage := shortages.named_in(str(error)):
                    raise shortage from None
                refusals = {**refusals, names[-1]: str(error)}
            else:
                if refusals and len(self._given_up) < _BLUEPRINTS_KEPT:
                    self._given_up[policy_key(policy)] = refusals
                return found, refusals
        raise choice.unavailable(refusals)

    async def _fork(
        self, language: Language, policy: Policy, preload: Preload, names: tuple[str, ...]
    ) -> Kernel:
        basis, began = await self._on_host(language, policy, preload), time.time_ns()
        kernel, template = await self._families.fork(basis, names, _for(language, preload))
        try:
            await self._started(kernel)
            if language is PYTHON and preload.may_be_edited:
                if not (found := template.sources):
                    found = template.sources = await self._sources(kernel, template.began)
                    kernel.restart()  # listing its modules has copied their pages
                    await self._started(kernel)
                kernel.supervisor.basis = basis.with_sources(found)
                if template.began < began and found.changed():  # as it waited for its first fork
                    self.discard(kernel)
                    raise TemplateGone
            elif language is IPYKERNEL and preload.may_be_edited:  # each imports them itself
                kernel.supervisor.basis = basis.with_sources(await self._sources(kernel, began))
        except KernelStartError:
            if self._closed or not template.alive:
                raise TemplateGone from None
            check_paths(policy)
            raise
        return kernel

    async def _start_alone(
        self, language: Language, policy: Policy, preload: Preload, name: str
    ) -> Kernel:
        modules, began = sum(_for(language, preload).stages, ()), time.time_ns()
        if name == "docker":
            basis = await self._docker(language, policy, preload)
            await self._standalone.prepare_docker(basis.blueprint)
            self._check_open()
            kernel, last_words = await self._standalone.start_docker(basis, modules)
        else:
            basis = await self._on_host(language, policy, preload)
            kernel, last_words = self._standalone.start_registered(name, basis, modules)
        try:
            await self._started(kernel)
        except KernelStartError as error:
            self._check_open()
            check_paths(policy)
            if refused := kernel.supervisor.refused:
                raise refusal(refused, basis.blueprint.python) from None
            no_memory = kernel.exited and kernel.exited.cause == "memory"
            if not kernel.supervisor.isolated and not no_memory:
                raise CannotStart(last_words()) from None
            if name == "docker" and kernel.lost and not no_memory:  # the engine may not have said
                raise KernelStartError(
                    f"{error}; if it ran out of memory, raise --memory"
                ) from None
            raise
        if language in (PYTHON, IPYKERNEL) and preload.may_be_edited:
            found = await self._sources(kernel, began)
            kernel.supervisor.basis = kernel.supervisor.basis.with_sources(found)
        return kernel

    async def _sources(self, kernel: Kernel, read_since: int) -> Stamps:
        try:
            return Stamps((), await _preloaded_files(kernel), read_since)
        except BaseException:
            self.discard(kernel)
            raise

    async def _started(self, kernel: Kernel) -> None:
        try:
            await kernel.started()
        except BaseException:
            self.discard(kernel)
            raise

    async def _docker(self, language: Language, policy: Policy, preload: Preload) -> Basis:
        self._check_open()
        if not policy.image and (await self._standalone.daemon()).abilities.is_this_machine:
            return await self._on_host(language, policy, preload)
        return self._blueprint(language, policy, preload, None)

    async def _on_host(self, language: Language, policy: Policy, preload: Preload) -> Basis:
        self._check_open()
        try:
            added = await self._packages.provide(policy)
        finally:
            self._check_open()
        return self._blueprint(language, policy, preload, added)

    def _blueprint(
        self, language: Language, policy: Policy, preload: Preload, added: Added | None
    ) -> Basis:
        """The blueprint, for an image if `added` is None. It is kept until the host changes."""
        modules = sum(preload.stages, ()) if language is IPYKERNEL else ()
        key = (language, policy_key(policy), modules, added)
        if known := self._blueprints.get(key):
            if known.is_current:
                return known
            known.check_links()
        elif len(self._blueprints) >= _BLUEPRINTS_KEPT:
            self._blueprints.clear()
        began = time.time_ns()
        blueprint = (
            blueprints.on_host(language, policy, modules, added)
            if added
            else blueprints.in_image(language, policy, modules)
        )
        self._blueprints[key] = Basis.of(blueprint, began, on_host=bool(added))
        return self._blueprints[key]

    async def _run_script(self, policy: Policy, script: str) -> str | None:
        kernel = await self.start(BASH, policy, Preload())
        try:
            return await _run_in_bash(kernel, script)
        finally:
            await kernel.close()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the pool is closed")

    def _gone(self) -> Exception:
        if self._closed:
            return Closed("the pool is closed")
        return KernelStartError("the kernel's template keeps dying; is the host out of memory?")


def _for(language: Language, preload: Preload) -> Preload:
    return preload if language is PYTHON else Preload()


def _with_remedy(error: KernelStartError, language: Language) -> KernelStartError:
    if (said := str(error)).startswith("the kernel did not start"):
        if shortage := shortages.named_in(said):
            return shortage
        if language not in BUILT_IN and said.startswith("the kernel did not start: it"):
            return KernelStartError(f"{said}; if it lacks a file, grant that with --read")
    return error


def _announce(kernel: Kernel, refusals: dict[str, str]) -> None:
    sandbox = kernel.sandbox
    reasons = [f"{name} does not work here ({why})" for name, why in refusals.items()]
    parts = [reason for reason in reasons if _is_news(reason)]
    if gaps := [gap for gap in sandbox.unenforced if _is_news(f"{sandbox.name} {gap}")]:
        parts.append(f"the {sandbox.name!r} sandbox does not enforce: {', '.join(gaps)}")
    if parts:
        log.warning("kpool: %s; see `kpool doctor`", "; ".join(parts))


def _is_news(fact: str) -> bool:
    """Whether this is the first call with this `fact` in this process."""
    news = fact not in _said
    _said.add(fact)
    return news


async def _run_in_bash(kernel: Kernel, script: str) -> str | None:
    """Run a script of our own. If it fails, return the end of what it printed."""
    printed = ""
    with kernel.exchange("execute_request", {"code": script, "silent": False}) as inbox:
        while not isinstance(event := await inbox.queue.get(), Exited):
            if isinstance(event, dict) and event["msg_type"] == "stream":
                printed = (printed + event["content"]["text"])[-_PRINTED_KEPT:]
            elif isinstance(event, dict) and event["msg_type"] == "execute_reply":
                return None if event["content"].get("status") == "ok" else printed or "it failed"
    return describe(event)


async def _preloaded_files(kernel: Kernel) -> list[str]:
    """Ask a Python kernel that has run no cell which of the host's files its modules came from."""
    try:
        async with asyncio.timeout(START_TIMEOUT):
            reply = await _evaluate(kernel)
        found = json.loads(ast.literal_eval(reply["user_expressions"][""]["data"]["text/plain"]))
        return [host_path(path) for path in found if kernel.supervisor.grants.covers(path)]
    except Exception:  # it may have answered anything
        await kernel.started()  # raises if it has died
        raise KernelStartError(
            "the kernel did not list the files of its preloads, so a change to them would go "
            "unnoticed; preload fewer modules"
        ) from None


async def _evaluate(kernel: Kernel) -> Any:
    content = {"code": "pass", "silent": True, "user_expressions": {"": _LIST_FILES}}
    reply = None
    with kernel.exchange("execute_request", content) as inbox:
        while not (inbox.complete and inbox.queue.empty()):
            if isinstance(event := await inbox.queue.get(), dict) and event["channel"] == "shell":
                reply = event["content"]
    return reply
