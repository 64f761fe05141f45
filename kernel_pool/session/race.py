"""A race: several candidate cells run at once, each on a trial of its own, and one wins."""

import asyncio
import contextlib
import inspect
import math
import numbers
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ..errors import CannotFork, InvalidRequest
from ..inside.protocol import ForkOptions
from ..result import Result
from ..state.state import State
from ..tasks import Tasks, in_thread
from ..workdir import trials
from .run import Request

if TYPE_CHECKING:
    from .session import AsyncSession

MAX_CANDIDATES = 32
_ADOPT = "Pass adopt=True, or close that file first"
_OBSTACLES = {
    "held": ("changed {}, on which the session has a lock", _ADOPT),
    "open": ("changed {}, which the session is still writing", _ADOPT),
    "in use": (
        "has a child process that still uses the race's copy of {}",
        "Have the candidate wait for that process or close its pool, or start it after the race",
    ),
    "locked": (
        "changed {}, on which another process has a lock",
        "Close it there, or use session.run",
    ),
    "outdated": ("changed {}, which has also changed outside the race", "Run the race again"),
}

Select = Literal["fastest", "best", "all"]
Score = Callable[[Result], Any] | str
Combine = Callable[[dict[str, Any]], Any] | bool


@dataclass(frozen=True)
class Race:
    winner: str | None
    """None if no candidate succeeded."""
    results: dict[str, Result]
    """By name, in the order given."""
    scores: dict[str, float] = field(default_factory=dict)
    value: Any = None
    """The winner's value. With `merge`, the joined values of all that succeeded."""


@dataclass(frozen=True)
class Rules:
    candidates: Mapping[str, str]
    select: Select
    score: Score | None
    merge: Combine
    adopt: bool
    replay: bool

    def __post_init__(self) -> None:
        given, select = self.candidates, self.select
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InvalidRequest("a race takes a mapping of names to code, such as {'a': '1 + 1'}")
        if not 1 <= len(given) <= MAX_CANDIDATES:
            raise InvalidRequest(f"a race takes 1 to {MAX_CANDIDATES} candidates, not {len(given)}")
        if select not in ("fastest", "best", "all"):
            raise InvalidRequest(f"select is {select!r}; use 'fastest', 'best' or 'all'")
        if not (self.score is None or isinstance(self.score, str) or callable(self.score)):
            raise InvalidRequest("score must be a function of a Result, or an expression as text")
        if select == "fastest" and self.score is not None:
            raise InvalidRequest("'fastest' scores nothing; use select='best' with a score")
        if not (isinstance(self.merge, bool) or callable(self.merge)):
            raise InvalidRequest("merge must be True, or a function of the values by name")
        if self.merge and select != "all":
            raise InvalidRequest("merge needs every candidate's value; use select='all'")


async def run_race(session: "AsyncSession", rules: Rules, request: Request) -> Race:
    """The caller must hold the session's turn."""
    if session._state.trial_kernels:
        raise CannotFork("a trial or a race's candidate cannot hold a race; race its session")
    count, can_fork, tasks = len(rules.candidates), session._state.can_fork, Tasks()
    history, in_a_cell = session._context.undo, session._lender is not None
    is_step = history.is_on and rules.adopt and can_fork and not in_a_cell
    before = await history.present() if is_step else None
    began = time.time_ns()
    try:
        async with session._trials(
            count, ForkOptions(trial="candidate"), replay=rules.replay, hooks=session._hooks
        ) as made:
            racers = dict(zip(rules.candidates, made, strict=True))
            try:
                race = await _Contest(session._state, racers, rules, request).run(tasks)
            finally:
                tasks.cancel()
            if rules.adopt and race.winner is not None and can_fork:
                # A hook's cell is still adding to the log.
                await session._state.restore(racers[race.winner]._state, keep_log=in_a_cell)
                if before:
                    history.add(rules.candidates[race.winner], before).began = began
            elif race.winner is not None and not rules.adopt:
                session._note_change("a race")
    finally:
        await asyncio.shield(tasks.wait())
    if rules.adopt and race.winner is not None and not can_fork:
        race.results[race.winner] = await session._run(rules.candidates[race.winner], request)
    return race


class _Contest:
    def __init__(
        self, origin: State, racers: dict[str, "AsyncSession"], rules: Rules, request: Request
    ) -> None:
        self._origin, self._racers, self._rules, self._request = origin, racers, rules, request
        self._results: dict[str, Result] = {}

    async def run(self, tasks: Tasks) -> Race:
        rules = self._rules
        running = {
            tasks.start(self._racers[name]._run(code, self._request)): name
            for name, code in rules.candidates.items()
        }
        winner = await self._finish(running)
        passed = {name: self._results[name] for name in self._racers if self._results[name].ok}
        scores = await self._scores(passed)
        if rules.select != "fastest":
            winner = max(scores, key=scores.__getitem__, default=None)
        if rules.select == "all" and rules.score is None:
            winner = next(iter(passed), None)
        value = await self._value(passed, winner)
        others = [name for name in passed if rules.select == "all" and name != winner]
        keeping = asyncio.ensure_future(self._keep_files(winner, others))
        try:
            await asyncio.shield(keeping)
        except asyncio.CancelledError:  # it goes on, so that no file is left half written
            await asyncio.wait([keeping])
            raise
        return Race(winner, {name: self._results[name] for name in self._racers}, scores, value)

    async def _finish(self, running: dict[asyncio.Task[Result], str]) -> str | None:
        """Wait for all. For `fastest`, stop the rest at the first success, and return its name."""
        ended: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
        for task in running:
            task.add_done_callback(ended.put_nowait)
        first = None
        for _ in running:
            name = running[task := await ended.get()]
            self._origin.check_open()
            result = self._results[name] = task.result()
            if first is not None and result.status == "interrupted":
                self._amend(name, message=f"it was stopped, as {first!r} had won", state_lost=False)
            elif first is None and result.ok and self._rules.select == "fastest":
                first = name
                for other in self._racers.keys() - self._results.keys():
                    _stop(self._racers[other]._state)
        return first

    async def _scores(self, passed: dict[str, Result]) -> dict[str, float]:
        """A candidate whose score is None or NaN, or fails to be computed, has no score."""
        score, scores = self._rules.score, {}
        for name, result in passed.items() if score or self._rules.select == "best" else ():
            if isinstance(score, str):
                scored = await self._racers[name]._run(score, self._request, logged=False)
                found = _number(scored) if scored.ok else None
                if not scored.ok:
                    self._amend(name, message=f"its score failed: {scored.message}")
            else:
                found = await called(score, result) if score else _number(result)
            if found is not None and not isinstance(found, numbers.Real):
                raise InvalidRequest(
                    f"the score of {name!r} is a {type(found).__name__}; give score= a function "
                    "that returns a number, or end each candidate with one"
                )
            if found is not None and (isinstance(found, int) or not math.isnan(found)):
                scores[name] = found
            elif score is None:
                self._amend(name, message="it has no score; end it with a number, or give score=")
        return scores

    async def _value(self, passed: dict[str, Result], winner: str | None) -> Any:
        if not (merge := self._rules.merge):
            return None if winner is None else passed[winner].value
        values = {name: await self._whole_value(name, result) for name, result in passed.items()}
        if callable(merge):
            return await called(merge, values)
        if values and all(isinstance(each, dict) for each in values.values()):
            return {key: item for each in values.values() for key, item in each.items()}
        return [
            item
            for each in values.values()
            for item in (each if isinstance(each, list) else [each])
        ]

    async def _whole_value(self, name: str, result: Result) -> Any:
        """Python keeps a last value that JSON cannot hold as `_`. A hook may have hidden it."""
        racer = self._racers[name]
        if result.value is not None or result.text in (None, "null"):
            return result.value
        if self._origin.main.language.dialect != "python" or racer._hooks:
            raise InvalidRequest(f"the value of {name!r} is not JSON data, so it cannot be merged")
        return await racer.get("_")

    async def _keep_files(self, winner: str | None, others: list[str]) -> None:
        """The winner's are kept last, so that its open files are at their ends."""
        names = [*filter(self._has_lasted, others), *([] if winner is None else [winner])]
        kept = {each._state: name for name, each in self._racers.items() if name in names}
        for racer in self._racers.values():
            if racer._state not in kept:
                racer._state.discard()
        if sum(bool(state.trial_kernels) for state in kept) > 1:
            await _refuse_a_clash(kept)
        if self._rules.adopt and winner is not None and not self._origin.can_fork:
            names.remove(winner)  # the session runs the winner's cell itself
        for name in names:
            await _refuse_an_obstacle(kept, name, self._rules.adopt and name == winner)
        for name in names:
            state = self._racers[name]._state
            for kernel in state.trial_kernels:
                await trials.keep(kernel)
            self._amend(name, files=await trials.changed(state.main.kernel))

    def _has_lasted(self, name: str) -> bool:
        """A candidate whose kernel has ended since its cell has no files to keep, so it fails."""
        if not any(slot.kernel.exited for slot in self._racers[name]._state.slots):
            return True
        self._amend(name, status="crashed", message="its kernel ended before its files were kept")
        return False

    def _amend(self, name: str, **fields: Any) -> None:
        self._results[name] = self._results[name].model_copy(update=fields)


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


def _stop(racer: State) -> None:
    racer.interrupt()
    for slot in racer.slots:
        if slot.execution:
            slot.execution.kill()


async def _refuse_a_clash(names: dict[State, str]) -> None:
    """If two candidates changed one file differently, set each one's files aside and raise."""
    first, *others = names
    clashes = [
        f"{names[one][:40]!r} and {names[other][:40]!r} both changed {path[:200]!r}"
        for path, one, other in (await first.compare(*others)).clashes
    ]
    if clashes:
        problem = f"{'; '.join(clashes[:3])}{', and more' * (len(clashes) > 3)}"
        await _refuse(names, problem, "Give each candidate files of its own, or use select='best'")


async def _refuse_an_obstacle(names: dict[State, str], name: str, is_adopted: bool) -> None:
    """The same, if keeping one candidate's files would undo the work of the session or another."""
    (state,) = (each for each in names if names[each] == name)
    for kernel in state.trial_kernels:
        for path, kind in await trials.obstacles(kernel, is_adopted):
            why, remedy = _OBSTACLES[kind]
            await _refuse(names, f"{name[:40]!r} {why.format(repr(path[:200]))}", remedy)


async def _refuse(names: dict[State, str], problem: str, remedy: str) -> NoReturn:
    folder = f"kpool-clash-{secrets.token_hex(3)}"
    kernels = [(name, kernel) for state, name in names.items() for kernel in state.trial_kernels]
    for number, (name, kernel) in enumerate(kernels, 1):
        plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:40]
        await trials.set_aside(kernel, f"{folder}/{number}-{plain}")
    raise InvalidRequest(
        f"{problem}. No change was kept, and each candidate's files are in {folder}, in the "
        f"session's current folder. {remedy}"
    )


async def called(function: Callable[[Any], Any], argument: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    return await in_thread(function, argument)
