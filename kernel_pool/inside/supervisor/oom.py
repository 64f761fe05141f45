"""Decides which kernel of a sandbox is killed when they are over a limit together."""

from __future__ import annotations

from collections.abc import Collection

from .. import processes, protocol
from .channel import Channel
from .process_tree import ProcessTree
from .uplink import Uplink
from .watchdog import Watchdog

# Thousandths of the limit, which Linux adds to a process's size when it looks for one to kill.
_SNAPSHOT, _IDLE, _BUSY = 10, 50, 1000
_EXITING, _SIGKILL = 4, 1 << 8


def choose(channels: Collection[Channel], watchdog: Watchdog) -> Channel | None:
    """Pick one that Linux has killed, the largest busy one, the oldest snapshot or the largest."""
    born = [each for each in channels if each.child.pid]
    if len(born) < 2:
        return born[0] if born else None

    def guilt(each: Channel) -> tuple[bool, bool, bool, int]:
        size = 0 if each.parked else watchdog.size_of(each.child.pid)
        return _is_dying(each.child.pid), each.requested, each.parked, size

    return max(born, key=guilt)


def _is_dying(pid: int) -> bool:
    fields = processes.stat_fields(pid)
    return not fields or bool(int(fields[6]) & _EXITING or int(fields[28]) & _SIGKILL)


class Ranks:
    """Steers the out-of-memory killer to running cells, and away from snapshots."""

    def __init__(self, tree: ProcessTree, link: Uplink) -> None:
        self._tree, self._link = tree, link
        self._scores: dict[int | None, int] = {}
        self._by_host = False  # outside a container, /proc is read-only here

    def update(self, channels: Collection[Channel]) -> None:
        tree = self._tree
        scores: dict[int | None, int] = {}
        for each in channels:
            busy = each.requested or tree.awake == 1
            scores[each.child.pid] = _SNAPSHOT if each.parked else _BUSY if busy else _IDLE
        changed = {pid: score for pid, score in scores.items() if self._scores.get(pid) != score}
        self._scores = scores
        if not changed:
            return
        owners = {pid: tree.owner(pid) for pid in tree.ours}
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
