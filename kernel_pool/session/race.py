"""Runs several cells at once, each on a branch of its own, and picks a winner."""

import asyncio
import contextlib
import inspect
import math
import numbers
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from ..errors import InvalidRequest, KernelPoolError
from ..kernels.kernel import START_TIMEOUT, Kernel
from ..result import Result
from ..tasks import in_thread
from . import branches
from .engine import Engine
from .values import get

MAX_PATHS = 32

_FILES = "kpool_files_request"  # which `Trial.answer` answers

Select = Literal["fastest", "best", "all"]
Score = Callable[[Result], Any] | str
Combine = Callable[[dict[str, Any]], Any] | bool


@dataclass(frozen=True)
class Race:
    winner: str | None
    """None if no path succeeded."""
    results: dict[str, Result]
    """By name, in the order given."""
    scores: dict[str, float] = field(default_factory=dict)
    value: Any = None
    """The winner's, or with `merge` that of all the paths which succeeded."""


@dataclass(frozen=True)
class Rules:
    paths: Mapping[str, str]
    select: Select
    score: Score | None
    merge: Combine
    adopt: bool
    replay: bool
    hooked: bool
    """A hook may have hidden a value."""

    def __post_init__(self) -> None:
        paths, select = self.paths, self.select
        if not isinstance(paths, Mapping) or not all(isinstance(name, str) for name in paths):
            raise InvalidRequest("a race takes a mapping of names to code, such as {'a': '1 + 1'}")
        if not 1 <= len(paths) <= MAX_PATHS:
            raise InvalidRequest(f"a race has {len(paths)} paths; give it 1 to {MAX_PATHS}")
        if select not in ("fastest", "best", "all"):
            raise InvalidRequest(f"select is {select!r}; use 'fastest', 'best' or 'all'")
        if not (self.score is None or isinstance(self.score, str) or callable(self.score)):
            raise InvalidRequest("score must be a function of a Result, or an expression as text")
        if select == "fastest" and self.score is not None:
            raise InvalidRequest("'fastest' scores nothing; use select='best' with a score")
        if not (isinstance(self.merge, bool) or callable(self.merge)):
            raise InvalidRequest("merge must be True, or a function of the values by name")
        if self.merge and select != "all":
            raise InvalidRequest("merge needs every path's value; use select='all'")


RunCell = Callable[[str, Engine, str, bool], Awaitable[Result]]
"""(path's name, its engine, code, whether that is only its score)."""


class Contest:
    """The caller has the session's turn."""

    def __init__(self, engine: Engine, rules: Rules, run_cell: RunCell) -> None:
        self._engine, self._rules, self._run_cell = engine, rules, run_cell
        self._racers: dict[str, Engine] = {}
        self._results: dict[str, Result] = {}
        self._tasks: dict[asyncio.Task[Result], str] = {}
        self.can_adopt = all(each.kernel.forks for each in engine.family)
        """If not, the caller has to run the winner's code again."""

    async def run(self) -> Race:
        engine, rules = self._engine, self._rules
        try:
            for name in rules.paths:
                self._racers[name] = await branches.copy_live(engine, rules.replay, trial=True)
                engine.racers.append(self._racers[name])
            for name, racer in self._racers.items():
                work = self._run_cell(name, racer, rules.paths[name], False)
                self._tasks[asyncio.ensure_future(work)] = name
            winner = await self._finish()
            passed = {name: self._results[name] for name in rules.paths if self._results[name].ok}
            scores = await self._scores(passed)
            if rules.select != "fastest":
                winner = max(scores, key=scores.__getitem__, default=None)
            if rules.select == "all" and rules.score is None:
                winner = next(iter(passed), None)
            value = await self._value(passed, winner)
            others = [name for name in passed if rules.select == "all" and name != winner]
            await self._crown(winner, others)
        finally:
            await self._clear_away()
        return Race(winner, {name: self._results[name] for name in rules.paths}, scores, value)

    async def _finish(self) -> str | None:
        """Wait for every path. For `fastest`, stop the rest at the first success, and name it."""
        ended: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
        for task in self._tasks:
            task.add_done_callback(ended.put_nowait)
        first = None
        for _ in self._tasks:
            name = self._tasks[task := await ended.get()]
            self._engine.check_open()
            result = self._results[name] = task.result()
            if first is not None and result.status == "interrupted":
                told = {"message": f"it was stopped, as {first!r} had won", "state_lost": False}
                self._results[name] = result.model_copy(update=told)
            elif first is None and result.ok and self._rules.select == "fastest":
                first = name
                for other, racer in self._racers.items():
                    if other not in self._results:
                        _stop(racer)
        return first

    async def _scores(self, passed: dict[str, Result]) -> dict[str, float]:
        """A path whose score is None or NaN, or cannot be computed in its branch, has none."""
        score, scores = self._rules.score, {}
        for name, result in passed.items() if score or self._rules.select == "best" else ():
            if isinstance(score, str):
                scored = await self._run_cell(name, self._racers[name], score, True)
                found = _number(scored) if scored.ok else None
                if not scored.ok:
                    told = {"message": f"its score failed: {scored.message}"}
                    self._results[name] = result.model_copy(update=told)
            else:
                found = await _called(score, result) if score else _number(result)
            if found is not None and not isinstance(found, numbers.Real):
                raise InvalidRequest(
                    f"the score of {name!r} is a {type(found).__name__}; give score= a function "
                    "that returns a number, or end each path with one"
                )
            if found is not None and (isinstance(found, int) or not math.isnan(found)):
                scores[name] = found
            elif score is None:
                told = {"message": "it has no score; end it with a number, or give score="}
                self._results[name] = result.model_copy(update=told)
        return scores

    async def _value(self, passed: dict[str, Result], winner: str | None) -> Any:
        if not (merge := self._rules.merge):
            return None if winner is None else passed[winner].value
        values = {name: await self._whole_value(name, result) for name, result in passed.items()}
        if callable(merge):
            return await _called(merge, values)
        if values and all(isinstance(each, dict) for each in values.values()):
            return {key: item for each in values.values() for key, item in each.items()}
        return [
            item
            for each in values.values()
            for item in (each if isinstance(each, list) else [each])
        ]

    async def _whole_value(self, name: str, result: Result) -> Any:
        """Python has a last value that JSON cannot hold under the name `_`."""
        if result.value is not None or result.text in (None, "null"):
            return result.value
        if self._engine.language.dialect != "python" or self._rules.hooked:
            raise InvalidRequest(f"the value of {name!r} is not JSON data, so it cannot be merged")
        return await get(self._racers[name], "_")

    async def _crown(self, winner: str | None, others: list[str]) -> None:
        """Keep the files of the winner, and of these others.

        Once this has begun it is not cancelled, so that no file is left half written.
        """
        names = [name for name in others if self._has_lasted(name)]
        names += (
            [] if winner is None else [winner]
        )  # last, so that its open files are at their ends
        for name, racer in self._racers.items():
            if name not in names:
                branches.discard(racer)
        runs_again = winner if self._rules.adopt and not self.can_adopt else None
        keeping = asyncio.ensure_future(self._keep_files(names, runs_again))
        try:
            await asyncio.shield(keeping)
        except asyncio.CancelledError:
            await asyncio.wait([keeping])
            raise
        if winner is not None and self._rules.adopt and self.can_adopt:
            self._engine.racers.remove(adopted := self._racers.pop(winner))
            branches.become(self._engine, adopted)

    def _has_lasted(self, name: str) -> bool:
        """One whose kernel has ended since its cell has no files to keep, so it has failed."""
        if not any(each.kernel.exited for each in self._racers[name].family):
            return True
        told = {"status": "crashed", "message": "its kernel ended before its files were kept"}
        self._results[name] = self._results[name].model_copy(update=told)
        return False

    async def _keep_files(self, names: list[str], runs_again: str | None) -> None:
        trials = [
            (name, each.kernel)
            for name in self._rules.paths
            for each in self._racers[name].family
            if name in names and "trial" in each.kernel.confinement
        ]
        if len(trials) > 1:
            await _refuse_a_clash(trials)
        for name in (name for name in names if name != runs_again):
            for kernel in (kernel for owner, kernel in trials if owner == name):
                kernel.release()
                await _ask_trial(name, kernel, "kpool_keep_request")
            answer = await self._racers[name].kernel.ask({"op": "changed"})
            changed = answer.data.decode(errors="replace")
            files = changed.split("\0")[:10_000] if changed else []
            self._results[name] = self._results[name].model_copy(update={"files": files})

    async def _clear_away(self) -> None:
        self._engine.racers.clear()
        for task in self._tasks:
            task.cancel()
        for racer in self._racers.values():
            racer.closed = True
            branches.discard(racer)
        closing = (racer.close() for racer in self._racers.values())
        await asyncio.shield(asyncio.gather(*self._tasks, *closing, return_exceptions=True))


def _number(result: Result) -> Any:
    """A cell's value, the one value of a query, or the last line that a shell printed."""
    value = result.value
    if (
        isinstance(value, list)
        and len(value) == 1
        and type(value[0]) is dict
        and len(value[0]) == 1
    ):
        [value] = value[0].values()
    if value is None:
        with contextlib.suppress(ValueError):
            return float(result.text or result.stdout.strip().rpartition("\n")[2])
    return value


def _stop(racer: Engine) -> None:
    racer.interrupt()
    for each in racer.family:
        if each.execution:
            each.execution.kill()


async def _refuse_a_clash(trials: list[tuple[str, Kernel]]) -> None:
    """If two have changed one path differently, put each one's files aside and raise."""
    listings = []
    for name, kernel in trials:
        doings = (await kernel.ask({"op": "doings"})).data.decode(errors="replace")
        listings.append(await _ask_trial(name, kernel, _FILES, step="list", doings=doings))
    found = await _ask_trial(*trials[0], _FILES, step="compare", listings=listings)
    if not found:
        return
    try:
        clashes = [
            f"{trials[one][0][:40]!r} and {trials[other][0][:40]!r} both changed {path[:200]!r}"
            for path, one, other in TypeAdapter(list[tuple[str, int, int]]).validate_python(found)
        ]
    except (ValueError, IndexError):
        raise KernelPoolError("the files of the race's candidates could not be compared") from None
    folder = f"kpool-clash-{secrets.token_hex(3)}"
    for number, (name, kernel) in enumerate(trials, 1):
        kernel.release()
        own = f"{folder}/{number}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', name)[:40]}"
        await _ask_trial(name, kernel, _FILES, step="set aside", folder=own)
    raise InvalidRequest(
        f"{'; '.join(clashes[:3])}{', and more' * (len(clashes) > 3)}. No change was kept, and "
        f"each candidate's files are in {folder}, in the session's current folder. Give each "
        "candidate files of its own, or use select='best'"
    )


async def _ask_trial(name: str, kernel: Kernel, request: str, **content: Any) -> Any:
    reply = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(START_TIMEOUT):
            reply = await kernel.request(request, content)
    if reply is None or reply["content"].get("status") != "ok":
        why = str(reply["content"].get("evalue"))[:300] if reply else "its kernel has ended"
        raise KernelPoolError(f"the files of the candidate {name[:40]!r} could not be kept: {why}")
    return reply["content"].get("found")


async def _called(function: Callable[[Any], Any], argument: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    return await in_thread(function, argument)
