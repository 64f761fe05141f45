"""Calls a session's hooks for one cell, in order and within their deadlines."""

import asyncio
import copy
import dataclasses
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from .. import plugins
from ..errors import InvalidRequest
from ..hooks import Answer, Cell, Reject, Rewrite
from ..inside import protocol
from ..kernels.outputs import checked_output
from ..masking.outputs import Masker
from ..result import Finding, Output, Result
from ..tasks import in_thread

log = logging.getLogger("kernel_pool")

PHASES = ("before_cell", "on_output", "after_cell")
DEFAULT_TIMEOUT = 10

Lend = Callable[[Any, bool], AbstractAsyncContextManager[Any]]
"""`lend(hook, blocking)` gives a hook the session for one call, in the blocking form or not."""


def load_hooks(given: Iterable[Any]) -> tuple[Any, ...]:
    """The hooks for these items. Each is a hook, a hook's class, or an entry point's name."""
    hooks = []
    for item in [given] if isinstance(given, str) else given:
        hook = plugins.load(plugins.HOOKS, item, "hook") if isinstance(item, str) else item
        if inspect.isclass(hook):
            hook = hook()
        if not any(callable(getattr(hook, phase, None)) for phase in PHASES):
            raise InvalidRequest(f"{item!r} is not a hook; give it one of {', '.join(PHASES)}")
        hooks.append(hook)
    return tuple(hooks)


async def close_hooks(hooks: Iterable[Any]) -> None:
    for hook in hooks:
        if close := getattr(hook, "on_close", None):
            try:
                async with asyncio.timeout(DEFAULT_TIMEOUT):
                    await (close() if inspect.iscoroutinefunction(close) else in_thread(close))
            except Exception as error:
                log.warning("kpool: the hook %r did not close: %r", _name(hook), error)


class HookChain:
    def __init__(self, hooks: Sequence[Any], cell: Cell, lend: Lend) -> None:
        self.cell = cell
        self.findings: list[Finding] = []
        self.rejection: str | None = None
        self._hooks = list(hooks)
        self._maskers = [hook for hook in hooks if isinstance(hook, Masker)]
        self._lend = lend
        self._withhold = False

    def has(self, phase: str) -> bool:
        return bool(self._having(phase))

    async def before_cell(self) -> tuple[bool, list[Output]]:
        """Whether a hook answered for the cell, and the outputs that hooks want shown.

        It stops at the first hook that answers or rejects.
        """
        outputs: list[Output] = []
        for hook in self._having("before_cell"):
            answer = None
            for item in await self._call(hook, "before_cell", (Finding, Rewrite, Answer, Reject)):
                if isinstance(item, Rewrite):
                    self.cell = dataclasses.replace(self.cell, code=item.code)
                    outputs += item.outputs
                elif isinstance(item, Reject):
                    self.rejection = item.message
                elif isinstance(item, Answer):
                    answer = item
            if self.rejection is not None:
                break
            if answer:
                shown = {"output_type": "execute_result", "data": {"text/plain": answer.text}}
                text = [] if answer.text is None else [checked_output(shown)]
                return True, [*outputs, *answer.outputs, *text]
        return False, outputs

    async def on_output(self, output: Output) -> Output | None:
        """The output after all hooks. None if a required hook has broken, since it may mask."""
        return await self._through(self._having("on_output"), output)

    async def flush_output(self) -> list[Output]:
        """The outputs that hooks have held back. Each goes through the hooks after the one that
        held it.
        """
        released: list[Output] = []
        for hook in self._having("flush_output"):
            later = [*itertools.dropwhile(lambda each, own=hook: each is not own, self._hooks)][1:]
            for held in await self._call(hook, "flush_output", (dict,)):
                passed = await self._through([h for h in later if hasattr(h, "on_output")], held)
                released += filter(None, [passed])
        return released

    async def on_comm(self, message: protocol.Message) -> protocol.Message:
        """Mask the secrets in a widget's message, if any hook masks."""
        for hook in self._maskers if message["msg_type"].startswith("comm_") else ():
            content, buffers = await in_thread(hook._comm, message["content"], message["buffers"])
            message = {**message, "content": content, "buffers": buffers}
        return message

    def masked(self, result: Result) -> Result:
        """Mask the result's message, value and findings, which `on_output` never sees."""
        for hook in self._maskers:
            result = hook._result(result)
        return result

    async def after_cell(self, result: Result) -> list[Output]:
        added = []
        for hook in self._having("after_cell"):
            items = await self._call(hook, "after_cell", (Finding, dict), result)
            added += [item for item in items if isinstance(item, dict)]
        return added

    async def _through(self, hooks: list[Any], output: Output) -> Output | None:
        for hook in hooks:
            if self._withhold:
                break
            for changed in await self._call(hook, "on_output", (dict,), copy.deepcopy(output)):
                output = changed
        return None if self._withhold else output

    def _having(self, phase: str) -> list[Any]:
        return [hook for hook in self._hooks if hasattr(hook, phase)]

    async def _call(
        self, hook: Any, phase: str, allowed: tuple[type, ...], *extra: Any
    ) -> list[Any]:
        timeout = getattr(hook, "timeout", DEFAULT_TIMEOUT)
        whole = phase in ("before_cell", "after_cell")
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                returned = await self._invoke(hook, phase, whole, extra)
            many = isinstance(returned, list | tuple) and phase != "on_output"
            items = list(returned) if many else [] if returned is None else [returned]
            items = [_checked(item, allowed) for item in items]
        except Exception as error:
            log.debug("a hook broke", exc_info=True)
            # The text of an exception could quote the output that the hook was there to mask.
            detail = f": {error}" if whole else ""
            problem = f"raised {type(error).__name__}{detail}"
            self._broke(hook, phase, f"took over {timeout} s" if deadline.expired() else problem)
            return []
        self.findings += [item for item in items if isinstance(item, Finding)]
        return items

    async def _invoke(
        self, hook: Any, phase: str, with_session: bool, extra: tuple[Any, ...]
    ) -> Any:
        blocking = not inspect.iscoroutinefunction(method := getattr(hook, phase))

        async def call(cell: Cell) -> Any:
            return await (in_thread(method, cell, *extra) if blocking else method(cell, *extra))

        if not with_session:
            return await call(self.cell)
        async with self._lend(hook, blocking) as session:
            return await call(dataclasses.replace(self.cell, session=session))

    def _broke(self, hook: Any, phase: str, problem: str) -> None:
        message = f"the hook {_name(hook)!r} {problem} in {phase}"
        self._hooks = [other for other in self._hooks if other is not hook]
        if getattr(hook, "required", False):
            self.rejection = f"{message}, and it is required"
            self._withhold |= hasattr(hook, "on_output")
        else:
            self.findings.append(Finding(rule="hook-failed", message=message))


def _name(hook: Any) -> str:
    return getattr(hook, "name", type(hook).__name__)


def _checked(item: Any, allowed: tuple[type, ...]) -> Any:
    if not isinstance(item, allowed):
        names = ", ".join(kind.__name__ for kind in allowed)
        raise TypeError(f"it returned {type(item).__name__}, not one of {names}")
    if isinstance(item, Rewrite) and not isinstance(item.code, str):
        raise TypeError("a Rewrite needs text")
    if isinstance(item, Answer | Rewrite):
        return dataclasses.replace(item, outputs=[*map(checked_output, item.outputs)])
    return checked_output(item) if isinstance(item, dict) else item
