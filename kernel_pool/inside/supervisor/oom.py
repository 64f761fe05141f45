"""Decides which kernel of a sandbox is killed when they are over a limit together."""

from __future__ import annotations

from collections.abc import Collection

from .. import processes, protocol
from . import holdings
from .channel import Channel
from .process_tree import ProcessTree
from .uplink import Uplink
from .watchdog import Watchdog

MOST_BETWEEN_SAMPLES = 512 * protocol.MIB
# Thousandths of the limit, which Linux adds to a process's size when it looks for one to kill.
_SNAPSHOT, _IDLE, _BUSY, _SPARE = 10, 50, 1000, 1000


def choose(channels: Collection[Channel], watchdog: Watchdog) -> Channel | None:
    """Pick one that Linux has killed, the largest busy one, the oldest snapshot or the largest."""
    born = [each for each in channels if each.child.pid]
    if len(born) < 2:
        return born[0] if born else None

    def guilt(each: Channel) -> tuple[bool, bool, bool, int]:
        size = 0 if each.parked else watchdog.size_of(each.child.pid)
        return processes.is_dying(each.child.pid), each.requested, each.parked, size

    return max(born, key=guilt)


def least_spare(channels: Collection[Channel], limit: int, watchdog: Watchdog) -> int:
    """How large a spare copy must be for Linux to kill it before a cell, while a cell that does not
    fit still goes before any checkpoint or branch. This is 0 unless those fill half of the limit.
    """
    born = [each for each in channels if each.child.pid]
    is_alone = sum(not each.parked for each in born) < 2
    kept = (each for each in born if each.parked or not is_alone)
    sizes = [holdings.anonymous(e.child.pid) for e in kept if not _is_about_to_wake(e)] or [0]
    for_a_cell = limit * 31 // 32 - min(sum(sizes), watchdog.in_processes.in_use)
    return max(0, max(sizes) - max(0, for_a_cell)) * 15 // 16


def _is_about_to_wake(channel: Channel) -> bool:
    return channel.parked and channel.setup.options.replacing


class Ranks:
    """Steers the out-of-memory killer to spare copies, then to running cells, then to snapshots.

    No score is above a cell's usual one. So while there are spare copies, the others are lowered.
    """

    def __init__(self, tree: ProcessTree, link: Uplink, limit: int, watchdog: Watchdog) -> None:
        self.are_lowered = False
        self._tree, self._link, self._limit, self._watchdog = tree, link, limit, watchdog
        self._scores: dict[int | None, int] = {}
        self._by_host = False  # outside a container, /proc is read-only here

    def update(self, channels: Collection[Channel], lifeline: Channel | None) -> None:
        """The `lifeline` is a spare copy that ranks as a snapshot."""
        tree, top = self._tree, self._top_score(channels, lifeline and lifeline.child.pid)
        self.are_lowered = bool(tree.spares)
        scores: dict[int | None, int] = dict.fromkeys(tree.spares, _SPARE)
        for each in (*channels, *filter(None, [lifeline])):
            busy = each.requested or tree.awake == 1
            score = _SNAPSHOT if each.parked else _BUSY if busy else _IDLE
            scores[each.child.pid] = score * top // _BUSY
        changed = {pid: score for pid, score in scores.items() if self._scores.get(pid) != score}
        self._scores = scores
        if not changed:
            return
        owners = {pid: tree.owner(pid) for pid in tree.ours} | {pid: pid for pid in tree.spares}
        wanted = [(pid, changed[owner]) for pid, owner in owners.items() if owner in changed]
        for pid, score in () if self._by_host else wanted:
            try:
                with open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
                    file.write(b"%d" % score)
            except (FileNotFoundError, ProcessLookupError):
                pass
            except OSError:
                self._by_host = True
        if self._by_host and wanted:
            self._link.report(0, protocol.Ranks(wanted))

    def _top_score(self, channels: Collection[Channel], but: int | None) -> int:
        """The highest with which a process that fills the limit is behind every spare copy."""
        if not self._tree.spares:
            return _BUSY
        least = least_spare(channels, self._limit, self._watchdog)
        others = (size for pid, size in self._tree.spares.items() if pid != but)
        if not (sizes := [size for size in others if size >= least]):
            return _BUSY
        # The other half is for mapped files, which Linux adds to a size.
        return min(_BUSY, max(min(sizes) // 2, least) * 1000 // self._limit)
