"""Finds the peak of traced memory, and the lines that had allocated it."""

from __future__ import annotations

import _tracemalloc
import contextlib
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from kernel_pool.sdk.inside import FILENAME

if TYPE_CHECKING:
    from .stopwatch import Line, Unit

    Place = tuple[Unit | None, int]

_FRAMES = 12  # between an allocation and the user's line. Each one slows every allocation
_NOTICEABLE = 32 << 10
_SAMPLE, _LARGE = 10_000, 2048  # blocks, and bytes
_RISES = 1000
_CLOSE_LOOKS = 3000
_EVERY = 61  # lines after that: a prime, so as not to keep step with a loop


class Allocations:
    """Lists the lines that own the memory each time it rises, as tracemalloc keeps only a size.

    With `patience` it gives up after about that many lines, since tracing slows loops greatly.
    """

    def __init__(self, patience: int | None = None) -> None:
        self.units: dict[str, Unit] = {}
        self.at_peak: dict[Place, int] = {}
        self._patience = patience
        self._listed: dict[Place, int] = {}
        self._peak = self._explained = self._level = self._looks = 0
        self._deep: dict[Place, int] = {}
        self._shallow: dict[Place, int] = {}
        self._rises: list[tuple[Place, int]] = []
        """The lines that have allocated since the last listing, each with its bytes still held."""
        self._drift = 0  # the sum of the changes too small for that
        self._on = self._is_slow = False
        self._complete = True

    def start(self) -> None:
        if not self._on and _tracemalloc.is_tracing():  # the user's own, which is left alone
            self._complete = False
        elif not self._on:
            _tracemalloc.start(_FRAMES)
            self._on = True

    def stop(self) -> None:
        if self._on:
            self._on = False
            self._complete &= _tracemalloc.is_tracing()
            _tracemalloc.stop()

    def ignore_peak(self) -> None:
        """Forget the peak since the user's last statement, which was IPython's."""
        if self._on:
            self._follow(None, 0, _tracemalloc.get_traced_memory()[0])
            _tracemalloc.reset_peak()

    def look(self, line: Line, is_new: bool) -> int:
        """Check the memory after `line` has run. Return how many lines may run before the next.

        `is_new` says that the code has not gone this way before, as at the end of a loop.
        """
        if not self._on:
            return 255
        self._looks += 1
        now, peak = _tracemalloc.get_traced_memory()
        level = self._level
        self._follow(line.unit, line.number, now)
        if peak >= self._peak and line.unit:
            self._peak = peak
            # A list of millions of blocks takes seconds, so a loop that makes them gets few.
            margin = (1.05 if is_new else 1.5) if self._is_slow else 1.02
            if peak > self._explained * margin + _NOTICEABLE:
                self._explain(line, level, now, peak)
                _tracemalloc.reset_peak()
        if self._patience and (self._looks - _CLOSE_LOOKS) * _EVERY > self._patience:
            self.stop()
            self._complete = False
        return 0 if self._looks < _CLOSE_LOOKS else _EVERY

    def report(self) -> dict[str, Any]:
        return {"peak": self._peak, "complete": self._complete}

    def _follow(self, unit: Unit | None, number: int, now: int) -> None:
        """Record the change in memory for this line. The newest blocks count as freed first."""
        change, self._level, rises = now - self._level, now, self._rises
        if abs(change) <= _NOTICEABLE:
            self._drift += change
            return
        with contextlib.suppress(IndexError):  # none is left, or another thread has taken it
            while change < 0:
                place, size = rises.pop()
                if (change := change + size) > 0:
                    rises.append((place, change))
                    return
        if change > 0:
            rises.append(((unit, abs(number)), change))
        if len(rises) > _RISES:  # a loop's, which are joined by line
            self._rises = [*_by_place(rises).items()][-_RISES // 2 :]

    def _explain(self, line: Line, level: int, now: int, peak: int) -> None:
        began = time.process_time()
        here = line.unit, abs(line.number)
        before, self._listed = self._listed, self._owners(here)
        found, gone = dict(self._listed), peak - now
        # What this line freed was still there at its peak, as when a name is given a new value.
        if abs(sum(before.values()) - level) < 0.25 * level:
            for place, size in before.items():
                freed = min(gone, max(0, size - found.get(place, 0)))
                found[place], gone = found.get(place, 0) + freed, gone - freed
        found[here] = found.get(here, 0) + gone  # its temporary values
        self.at_peak, self._explained = found, peak
        self._is_slow = time.process_time() - began > 0.01

    def _owners(self, here: Place) -> dict[Place, int]:
        traces: Any = _tracemalloc._get_traces()  # a Snapshot would make an object of each block
        # All that we make here is traced too, which is slow, so a sample stands for small blocks.
        stride = len(traces) // _SAMPLE + 1
        sample = [each for each in traces[::stride] if each[1] < _LARGE]
        found: dict[Place, int] = {}
        for block in sample + [each for each in traces if each[1] >= _LARGE]:
            size, frames = block[1:3]
            place: Place = None, 0
            for name, number in frames:  # the innermost first
                if name == FILENAME or name in self.units:
                    place = self.units.get(name), number
                    break
            found[place] = found.get(place, 0) + size * (stride if size < _LARGE else 1)
        self._share_out(found.pop((None, 0), 0), found, here)
        return dict(Counter(found) + Counter(self._deep))

    def _share_out(self, deep: int, shallow: dict[Place, int], here: Place) -> None:
        """Share out blocks from deep in a library among the lines on which memory grew."""
        grown = _by_place([*self._rises, (here, max(0, self._drift))])
        shares = grown - (Counter(shallow) - Counter(self._shallow))
        whole, owners = sum(shares.values()), Counter(self._deep)
        new = min(whole, deep - sum(owners.values()))
        owners += Counter({at: share * new // whole for at, share in shares.items() if new > 0})
        # What is left over was freed, or is the sample's error, so it is no one line's.
        known = sum(owners.values())
        self._deep = {place: size * deep // known for place, size in owners.items()} or {here: deep}
        self._shallow, self._rises, self._drift = shallow, [], 0


def _by_place(rises: list[tuple[Place, int]]) -> Counter[Place]:
    sizes: Counter[Place] = Counter()
    for place, size in rises:
        sizes[place] += size
    return sizes
