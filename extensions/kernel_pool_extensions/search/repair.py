"""Searches for a small edit that makes a program pass its tests.

A `Frontier` makes edits as they are needed, likeliest first. A worker in the sandbox screens them
in batches, and then observes those that pass, so that they can be ranked.
"""

import ast
import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from kernel_pool import AsyncSession

from ..edits import Edit, Source, Space
from ..edits.space import compiles
from .ranking import Behaviour, Candidate, Survey, rank, ranked, units, untidiness
from .running import Ended, Worker, checked_path, started

LEVELS = 4  # as many as `inside/screening.py` has amounts of fuel

_BANDS = (4.0, 5.5, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.5)
_MOST_WAITING = 400_000

_MARGIN = 2.5  # how much dearer than the best so far an edit may be, and still be tried
_SLICE = 1.0  # seconds of screening between two looks at the results
_BATCH, _BATCH_TEXT = 4000, 500_000
_MOST_VETTED, _MOST_KEPT = 24, 300
_REPORT_EVERY = 5


class Entry(NamedTuple):
    turn: float
    """The entry with the lowest turn is tried first."""
    serial: int
    """A number that breaks ties, since edits cannot be compared."""
    cost: float
    """The edit's own cost, plus that of its statement."""
    level: int
    """The edit's level of fuel, an index into `FUEL`."""
    edit: Edit


class Frontier:
    def __init__(self, space: Space, statements: list[tuple[ast.stmt, float]]) -> None:
        """Each statement comes with what it adds to the cost of its edits."""
        self._space, self._statements = space, statements
        self._waiting: list[Entry] = []
        self._seen: set[int] = set()
        self._serials = itertools.count()
        self._bands = iter(_BANDS)
        self.reach = 0.0
        """Every edit that costs less than this has been made."""

    def take(self, count: int, limit: float, deadline: float) -> list[Entry]:
        """Take up to `count` entries whose turn is within `limit`. An empty list ends the
        search.
        """
        while self.reach < limit and not (self._waiting and self._waiting[0].turn <= self.reach):
            self._widen(deadline)
        found: list[Entry] = []
        limit = min(limit, self.reach)
        while self._waiting and self._waiting[0].turn <= limit and len(found) < count:
            found.append(heapq.heappop(self._waiting))
        return found

    def put_back(self, entry: Entry) -> None:
        heapq.heappush(self._waiting, entry)

    def refuel(self, entry: Entry, mended: float) -> None:
        """Queue an edit that ran out of fuel to get more, and sooner if it mended more tests."""
        if entry.level + 1 < LEVELS:
            delay = 5.5 if not mended else 3 - 2.5 * mended
            self.put_back(entry._replace(turn=entry.turn + delay, level=entry.level + 1))

    def _widen(self, deadline: float) -> None:
        self.reach = next(self._bands, math.inf)
        found = []
        for statement, extra in self._statements if self.reach < math.inf else ():
            if time.monotonic() > deadline or len(found) > _MOST_WAITING:
                break
            if self.reach - extra >= 2:
                edits = self._space.of(statement, self.reach - extra)
                edits.sort(key=lambda edit: edit.cost)
                for edit in self._space.distinct(edits, self._seen):
                    cost = edit.cost + extra
                    found.append(Entry(cost, next(self._serials), cost, 0, edit))
        self._waiting += found
        heapq.heapify(self._waiting)


@dataclass(frozen=True)
class Case:
    code: str
    path: str
    """The path of the program's file, relative to the working folder."""
    test_path: str
    """The path of the file of tests, which may be the program's own file."""
    test_code: str
    seconds: float


@dataclass(frozen=True)
class Suggestion:
    code: str
    """The text of the whole program after the edit."""
    line: int
    why: str


class _Screened(BaseModel):
    begun: Annotated[int, Field(ge=0)]
    results: list[tuple[int, Literal["passed", "starved"], Annotated[float, Field(ge=0, le=1)]]]
    """For each edit that did not fail: its index, and the share of failing tests that it mended."""


class _Vetted(BaseModel):
    results: list[Behaviour]


async def search(
    session: AsyncSession, case: Case, report: Callable[[str], object] | None = None
) -> AsyncGenerator[Suggestion]:
    """Yield the edits that pass a quick run of the tests, best first.

    Confirm each with `run_tests`. The session must be a trial. The search goes on while the caller
    asks for more, until `case.seconds` after its start. Close it with `contextlib.aclosing`.
    """
    deadline = time.monotonic() + case.seconds
    path, test_path = checked_path(case.path), checked_path(case.test_path)
    source, shift = Source(case.code), int(case.code.startswith("\ufeff"))
    order = {"path": path, "test_path": test_path, "seconds": case.seconds}
    order |= {"text": case.code[shift:], "units": units(source, shift)}
    order |= {"cpus": math.ceil(session.policy.cpus or 0)}
    files = {test_path: case.test_code, path: case.code}
    async with started(session, "searching", files, **order) as worker:
        with contextlib.suppress(Ended):
            if survey := await worker.ask(None, Survey, deadline):
                run = _Search(worker, source, deadline, report)
                async for found in run.suggestions(survey, path == test_path):
                    yield found


class _Search:
    def __init__(
        self,
        worker: Worker,
        source: Source,
        deadline: float,
        report: Callable[[str], object] | None,
    ) -> None:
        self._worker, self._source, self._report = worker, source, report
        self._deadline, self._reported = deadline, time.monotonic()
        self._span = deadline - time.monotonic()
        self._shift = int(source.code.startswith("\ufeff"))
        self._found: list[Candidate] = []
        self._witness: Edit | None = None
        self._tried = 0

    async def suggestions(self, survey: Survey, has_tests: bool) -> AsyncGenerator[Suggestion]:
        space = Space(self._source, survey.types())
        frontier = Frontier(space, ranked(self._source, survey, has_tests))
        while await self._gather(frontier):
            while self._found:
                edit = self._found.pop(0).edit
                inserted = edit.text[:1] in ("\r", "\n")
                line = self._source.line_at(edit.start) + inserted
                yield Suggestion(edit.applied(self._source.code), line, edit.why)

    async def _gather(self, frontier: Frontier) -> bool:
        """Screen edits until one passes, and then a while longer for a likelier one."""
        stop = self._deadline - min(self._span / 20, 2)  # the rest is for vetting
        while time.monotonic() < stop:
            limit = self._found[0].score + _MARGIN if self._found else math.inf
            if not (entries := await asyncio.to_thread(frontier.take, _BATCH, limit, stop)):
                break
            is_first = not self._found
            await self._screen(frontier, entries, stop)
            if is_first and self._found:
                stop = min(stop, time.monotonic() + self._span / 4)
            await self._vet()
            self._tell()
        return bool(self._found)

    def _splice(self, edit: Edit) -> list[int | str]:
        return [edit.start - self._shift, edit.end - self._shift, edit.text]

    async def _screen(self, frontier: Frontier, entries: list[Entry], stop: float) -> None:
        edits, size = [], 0
        for entry in entries:
            if (size := size + len(entry.edit.text)) > _BATCH_TEXT and edits:
                break
            edits.append([*self._splice(entry.edit), entry.level])
        left = max(stop - time.monotonic(), 0.01)
        order = {"edits": edits, "seconds": min(_SLICE, left), "grace": max(left - _SLICE, 0.2)}
        if not (screened := await self._worker.ask(order, _Screened, self._deadline + 2)):
            raise Ended("the search's worker stopped answering")
        begun = entries[: screened.begun]
        self._tried += sum(entry.level == 0 for entry in begun)
        for entry in entries[screened.begun :]:
            frontier.put_back(entry)
        passed = []
        for job, verdict, mended in sorted(screened.results):
            if 0 <= job < len(begun):
                entry = begun[job]
                if verdict == "starved":
                    frontier.refuel(entry, mended)
                else:
                    passed.append(entry)
        await asyncio.to_thread(self._keep, passed[: _MOST_KEPT - len(self._found)])

    def _keep(self, entries: list[Entry]) -> None:
        code = self._source.code
        for entry in entries:
            if time.monotonic() > self._deadline and self._found:
                break
            if compiles(after := entry.edit.applied(code)):
                self._found.append(Candidate(entry.edit, entry.cost, untidiness(code, after)))

    async def _vet(self) -> None:
        self._found.sort(key=lambda each: each.cost + each.untidiness)
        fresh = [each for each in self._found[:_MOST_VETTED] if not each.is_vetted]
        left = self._deadline - time.monotonic()
        if fresh and len(self._found) > 1 and left > 0.1:
            self._witness = self._witness or fresh[0].edit
            order = {"witness": self._splice(self._witness), "seconds": min(left / 2, 4)}
            order["edits"] = [self._splice(each.edit) for each in fresh]
            vetted = await self._worker.ask(order, _Vetted, self._deadline + 2)
            behaviours = {each.job: each for each in vetted.results} if vetted else {}
            for job, each in enumerate(fresh):
                each.behaviour, each.is_vetted = behaviours.get(job), True
        rank(self._found)

    def _tell(self) -> None:
        if self._report and time.monotonic() - self._reported >= _REPORT_EVERY:
            self._reported = time.monotonic()
            self._report(f"tried {self._tried:,} edits, of which {len(self._found)} pass")
