"""Keeps a family of templates for each interpreter and set of grants."""

import contextlib
import json
from collections.abc import Iterator

from ..errors import Closed
from ..tasks import Tasks
from .family import Family, Preload
from .kernel import Kernel
from .orders import Order
from .template import Template

_IDLE_FAMILIES = 8


class Families:
    def __init__(self) -> None:
        self._families: dict[tuple[object, ...], Family] = {}  # least recently used first
        self._closing = Tasks()
        self._closed = False

    async def template(
        self, order: Order, sandboxes: tuple[str, ...], preload: Preload
    ) -> Template:
        with self._family(order, sandboxes) as family:
            return await family.template(preload)

    async def fork(
        self, order: Order, sandboxes: tuple[str, ...], preload: Preload
    ) -> tuple[Kernel, Template]:
        """A kernel that is starting, and what it is a fork of."""
        with self._family(order, sandboxes) as family:
            template = await family.template(preload)
            return await family.fork(template, order), template

    async def close(self) -> None:
        self._closed = True
        while self._families:
            self._closing.start(self._families.popitem()[1].close())
        await self._closing.wait()

    @contextlib.contextmanager
    def _family(self, order: Order, sandboxes: tuple[str, ...]) -> Iterator[Family]:
        if self._closed:
            raise Closed("the pool is closed")
        plan = order.start["kernel"]
        # Added packages run code in the template, which must then be under the limits too.
        bounds = order.limits if "packages" in plan else None
        key = (sandboxes, order.python, order.grants, json.dumps(plan), bounds)
        family = self._families.pop(key, None)
        if family and not family.usable:
            self._closing.start(family.close())
            family = None
        if family is None:
            family = Family(order, sandboxes, bounds)
            idle = [key for key, each in self._families.items() if each.idle]
            for old in idle[: max(0, len(idle) - _IDLE_FAMILIES)]:
                self._closing.start(self._families.pop(old).close())
        self._families[key] = family
        family.callers += 1
        try:
            yield family
        finally:
            family.callers -= 1
