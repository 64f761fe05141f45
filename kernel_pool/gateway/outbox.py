"""What one client has yet to get from a kernel. It outlasts the client's connection."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable

from ..inside.protocol import Message
from .frames import Packed


class Outbox:
    def __init__(self, room: int, note: Callable[[str, Message], Packed]) -> None:
        """`note(text, parent)` makes the message that stands for those which had no room."""
        self.left_at: float | None = None
        """When its connection ended, if it has none."""
        self._room, self._note = room, note
        self._waiting: deque[Packed] = deque()
        self._sent: deque[tuple[int, Packed]] = deque()  # with no receipt yet
        self._size = 0
        self._numbers = itertools.count(1)
        self._filled = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def put(self, message: Packed) -> None:
        self._waiting.append(message)
        self._size += message.size
        if self._size > self._room:
            self._make_room()
        self._filled.set()

    async def take(self) -> tuple[int, Packed]:
        """The next message, with the number for its receipt."""
        while not self._waiting:
            self._filled.clear()
            await self._filled.wait()
        self._sent.append((next(self._numbers), self._waiting.popleft()))
        return self._sent[-1]

    def received(self, number: int) -> None:
        while self._sent and self._sent[0][0] <= number:
            self._size -= self._sent.popleft()[1].size

    def hang_up(self) -> None:
        """What has no receipt will be sent again."""
        self.left_at = time.monotonic()
        while self._sent:
            self._waiting.appendleft(self._sent.pop()[1])

    def _make_room(self) -> None:
        """The oldest outputs go first. Without its replies and statuses a client would hang."""
        goal = self._room * 3 // 4
        while self._sent and self._size > goal:
            self._size -= self._sent.popleft()[1].size
        for only_outputs in (True, False):
            kept: deque[Packed] = deque()
            noted: set[object] = set()
            for each in self._waiting:
                is_output = each.channel == "iopub" and each.kind != "status"
                if self._size <= goal or (only_outputs and not is_output):
                    kept.append(each)
                    continue
                self._size -= each.size
                if only_outputs and (cell := each.parent.get("msg_id")) not in noted:
                    noted.add(cell)
                    kept.append(self._note("output was left out, as it was not read", each.parent))
                    self._size += kept[-1].size
            self._waiting = kept
