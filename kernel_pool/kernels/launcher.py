"""Starts kernels, in the first sandbox that works of those that a policy allows."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..errors import Closed, KernelStartError
from ..policy import Policy
from ..sandboxes import choice, shortages
from ..sandboxes.base import CannotStart
from ..sandboxes.grants import check_paths
from ..tasks import Tasks
from . import orders, scripts, sources
from .families import Families
from .family import NoSandbox, Preload
from .kernel import Kernel
from .languages import BASH, BUILT_IN, IPYKERNEL, PYTHON, SQL, Language
from .orders import Order
from .packages import Added, Packages
from .stamps import Basis, Stamps
from .standalone import Standalone
from .template import Template, TemplateGone, UntestedIpykernel, refusal

log = logging.getLogger("kernel_pool")

T = TypeVar("T")

_ORDERS_KEPT = 256
_said: set[str] = set()


def policy_key(policy: Policy) -> str:
    """Equal for policies whose kernels are the same. The timeout is kept by the host."""
    return repr([policy._links, *(value for name, value in policy if name != "timeout")])


class Launcher:
    def __init__(self) -> None:
        self._orders: dict[tuple[object, ...], Basis] = {}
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
                await self._standalone.prepare_docker(basis.order)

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
        if not policy._in_image:
            self._order(PYTHON, policy, Preload(), Added())

    async def describe(self, language: Language, policy: Policy) -> tuple[Order, Added]:
        """What a sandbox on this host would be told. It fetches the policy's packages."""
        added = await self._packages.provide(policy)
        return self._order(language, policy, Preload(), added).order, added

    async def is_current(self, kernel: Kernel) -> bool:
        """Whether a kernel that started now would be given the same files and modules."""
        basis = kernel.supervisor.basis
        if kernel.sandbox.name != "docker":
            return basis.is_current
        try:
            return basis.is_current and basis.image == await self._standalone.image_id(basis.order)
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
        """What the first sandbox that works gives, and why those before it did not."""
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
                if refusals and len(self._given_up) < _ORDERS_KEPT:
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
            await self._standalone.prepare_docker(basis.order)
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
                raise refusal(refused, basis.order.python) from None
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
            return Stamps((), await sources.of(kernel), read_since)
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
        return self._order(language, policy, preload, None)

    async def _on_host(self, language: Language, policy: Policy, preload: Preload) -> Basis:
        self._check_open()
        try:
            added = await self._packages.provide(policy)
        finally:
            self._check_open()
        return self._order(language, policy, preload, added)

    def _order(
        self, language: Language, policy: Policy, preload: Preload, added: Added | None
    ) -> Basis:
        """For an image if `added` is None. It is worked out again when the host has changed."""
        modules = sum(preload.stages, ()) if language is IPYKERNEL else ()
        key = (language, policy_key(policy), modules, added)
        if known := self._orders.get(key):
            if known.is_current:
                return known
            known.check_links()
        elif len(self._orders) >= _ORDERS_KEPT:
            self._orders.clear()
        began = time.time_ns()
        order = (
            orders.on_host(language, policy, modules, added)
            if added
            else orders.in_image(language, policy, modules)
        )
        self._orders[key] = Basis.of(order, began, on_host=bool(added))
        return self._orders[key]

    async def _run_script(self, policy: Policy, script: str) -> str | None:
        kernel = await self.start(BASH, policy, Preload())
        try:
            return await scripts.run(kernel, script)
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
    """True only the first time in this process."""
    news = fact not in _said
    _said.add(fact)
    return news
