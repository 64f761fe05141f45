"""Copies a session's state: by a fork where its kernel can, and else by running its cells again."""

import asyncio
import contextlib
from typing import Any

from ..errors import CannotFork
from ..inside.exchange import Unfit
from ..kernels.kernel import START_TIMEOUT, Kernel, describe
from . import values
from .engine import Engine
from .history import MAX_SIZE, History

MAX_KERNELS = 128  # of one sandbox, whose supervisor has four descriptors for each
_MAX_NAMED = 20


def check(engines: list[Engine], replay: bool) -> None:
    """Raise what is sure to keep them from being copied."""
    for each in engines:
        if each.kernel.forks:
            continue
        if not replay:
            name = "ipykernel" if each.language.name == "python" else each.language.name
            raise CannotFork(
                f"a {name} kernel cannot be forked; pass replay=True to run its cells again in a "
                "new one, which repeats their side effects"
            )
        if not each.history.is_whole:
            raise CannotFork(
                f"its cells and values are over {MAX_SIZE >> 20} MB, and were not kept for a "
                "replay; put large data in files"
            )


async def copy_live(engine: Engine, replay: bool, **how: Any) -> Engine:
    """Of an engine whose turn the caller has, with its companions. With `park`, a snapshot."""
    for each in engine.family:
        await each.ready()
    check(engine.family, replay)
    return await copy(engine, **how)


async def copy(engine: Engine, **how: Any) -> Engine:
    """Of a snapshot, or of a live engine that is ready. If it raises, it leaves nothing."""
    made = await copy_kernel(engine, **how)
    try:
        for language, companion in engine.companions.items():
            made.companions[language] = await copy_kernel(companion, **how)
    except BaseException:
        discard(made)
        raise
    return made


async def copy_kernel(engine: Engine, **how: Any) -> Engine:
    made = begin(engine, **how)
    try:
        if engine.kernel.forks or not how.get("park"):
            await finish(made, engine)
    except BaseException:
        made.kernel.discard()
        raise
    return made


def begin(engine: Engine, **how: Any) -> Engine:
    """A copy that is starting."""
    source = engine.kernel
    if source.supervisor.users >= MAX_KERNELS + bool(how.get("brief") or how.get("replacing")):
        raise CannotFork(
            f"its sandbox is at its limit of {MAX_KERNELS} branches and checkpoints; close some"
        )
    if not source.forks and how.get("park"):
        return engine.like(source.placeholder())
    if source.forks and source.exited:
        raise CannotFork(f"its copy of the state is gone: {describe(source.exited)}")
    return engine.like(source.fork(**how) if source.forks else source.beside(**how))


async def finish(made: Engine, original: Engine) -> None:
    await _born(made.kernel, original)
    if made.kernel.forks:
        left = (*made.left_behind, *made.kernel.ready.left_behind)
        made.left_behind = tuple(dict.fromkeys(left))[-_MAX_NAMED:]
    else:
        await _replay(made)


def become(engine: Engine, other: Engine) -> None:
    """Give an engine the state of a live copy, companions and all."""
    if engine.closed:
        discard(other)
        engine.check_open()
    for companion in engine.companions.values():
        companion.kernel.discard()
    engine.companions = other.companions
    engine.take_over(other)


def discard(engine: Engine) -> None:
    for each in engine.family:
        each.kernel.discard()


async def _born(kernel: Kernel, parent: Engine) -> None:
    limit = max(parent.policy.timeout or 0, START_TIMEOUT)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit):
            await kernel.settled()
        parent.check_open()
        if not (exited := kernel.exited):
            return
        told = exited.log.strip().rpartition("\n")[2][:500] if exited.cause is None else ""
        raise CannotFork(f"cannot fork the session: {told or describe(exited)}")
    raise CannotFork(
        f"its kernel did not fork in {limit:g} s; stop the background task that keeps it busy"
    )


async def _replay(engine: Engine) -> None:
    steps, engine.history = engine.history.steps, History()
    for number, step in enumerate(steps, 1):
        if step.status == "stopped":  # there is no telling how far it got
            engine.left_behind = ("what a cell that was stopped had done",)
            continue
        code = step.work if isinstance(step.work, str) else ""
        cell = engine.aside(code, step.timeout, step.stdin)
        try:
            if isinstance(step.work, str):
                await engine.execute(cell)
            else:
                await values.exchange(engine, step.work, cell)
        except Unfit as error:
            cell.outcome.fail("error", str(error))
        fields = cell.outcome.fields
        if fields.get("state_lost") or fields["status"] not in ("ok", step.status):
            raise CannotFork(
                f"cell {number} failed when it was run again: {fields.get('message', '')}"
            )
