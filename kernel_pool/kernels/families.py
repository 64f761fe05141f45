"""Keeps a family of templates for each interpreter and set of grants."""

import contextlib
import json
from collections.abc import Iterator

from ..errors import Closed
from ..tasks import Tasks
from .family import Family, Preload
from .kernel import Kernel
from .stamps import Basis
from .template import Template

_IDLE_FAMILIES = 8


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
        """A kernel that is starting, and what it is a fork of."""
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
        order = basis.order
        plan = order.build.kernel
        # Added packages run code in the template, which must then be under the limits too.
        bounds = order.limits if "packages" in plan else None
        key = (sandboxes, order.python, order.grants, json.dumps(plan), bounds)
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
