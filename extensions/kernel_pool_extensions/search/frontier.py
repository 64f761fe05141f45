"""The edits that are yet to be tried, likeliest first. They are made only as they are needed."""

import ast
import heapq
import itertools
import math
import time
from typing import NamedTuple

from ..edits import Edit, Space

LEVELS = 4  # as many as `inside/screen.py` has amounts of fuel

_BANDS = (4.0, 5.5, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.5)
_MOST_WAITING = 400_000


class Entry(NamedTuple):
    turn: float
    """The lowest is tried first."""
    serial: int
    """It breaks ties, since edits cannot be compared."""
    cost: float
    """Of the edit, at its line."""
    level: int
    """Of fuel."""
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
        """The next few whose turn is within the limit. With none, there are no more."""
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
        """It ran out of fuel. It will get more, and the sooner the more tests it has mended."""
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
