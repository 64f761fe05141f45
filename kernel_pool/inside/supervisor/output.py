"""Batches a kernel's output and holds each cell to its limit."""

from __future__ import annotations

import codecs
import time
from collections import deque
from collections.abc import Callable

from ..packets import STDERR, STDOUT

_HOLD = 0.1  # unflushed text waits this long, so the two streams group as under ipykernel
_BATCH = 0.005  # flushed text waits this long for more of the same stream
_MAX_HELD = 256 * 1024
_OVERHEAD = 512  # what one stream message costs beyond its text
_MESSAGE = -1

_Decoder = codecs.getincrementaldecoder("utf-8")


class Output:
    """The first half of the limit is sent as it comes. After that only the newest output that
    fits in the rest is kept, and `finish` sends it behind a note that marks the cut.
    """

    def __init__(
        self,
        limit: int,
        send_text: Callable[[int, int, str], None],
        send_message: Callable[[bytes], None],
    ) -> None:
        self._limit = limit
        self._send_text = send_text
        self._send_message = send_message
        self._decoders = {STDOUT: _Decoder("replace"), STDERR: _Decoder("replace")}
        self._held: dict[tuple[int, int], bytearray] = {}
        self._held_until = 0.0
        self._batch = bytearray()
        self._batch_key = (STDOUT, 0)
        self._batch_until = 0.0
        self._tail: deque[tuple[int, int, bytes]] = deque()
        self._spent = self._tail_size = self._dropped = 0
        self._cut_stream = STDERR

    def text(self, stream: int, tag: int, data: bytes) -> None:
        if not self._held:
            self._held_until = time.monotonic() + _HOLD
        held = self._held.setdefault((stream, tag), bytearray())
        held += data
        if len(held) > _MAX_HELD or len(self._held) > 64:
            self.flush()

    def release(self, stream: int) -> None:
        """The kernel flushed this stream: its text now goes ahead of the other's."""
        for key in [key for key in self._held if key[0] == stream]:
            if key != self._batch_key or len(self._batch) > _MAX_HELD:
                self._send_batch()
                self._batch_key = key
            if not self._batch:
                self._batch_until = time.monotonic() + _BATCH
            self._batch += self._held.pop(key)

    def flush(self) -> None:
        if self._held:
            self.release(STDOUT)
            self.release(STDERR)
        self._send_batch()

    def message(self, payload: bytes) -> None:
        self.flush()
        self._admit(_MESSAGE, 0, payload)

    def deadline(self) -> float | None:
        """When `tick` next has something to send."""
        if self._batch:
            return self._batch_until
        return self._held_until if self._held else None

    def tick(self, now: float) -> None:
        if self._held and now >= self._held_until:
            self.flush()
        elif self._batch and now >= self._batch_until:
            self._send_batch()

    def finish(self, tag: int) -> bool:
        """Send all that is kept and start a new allowance. True if anything was dropped."""
        was_cut = self.renew(tag)
        for stream, decoder in self._decoders.items():
            if rest := decoder.decode(b"", True):
                self._send_text(stream, tag, rest)
        return was_cut

    def renew(self, tag: int) -> bool:
        """As `finish`, for streams that go on and may be in the middle of a character."""
        self.flush()
        dropped = self._dropped
        if dropped:
            self._decoders[self._cut_stream].reset()
            note = f"\n[kpool: {dropped:,} bytes of output cut here; raise --max-output]\n"
            self._send_text(self._cut_stream, tag, note)
        while self._tail:
            self._send(*self._tail.popleft())
        self._spent = self._tail_size = self._dropped = 0
        return dropped > 0

    def _send_batch(self) -> None:
        if self._batch:
            data = bytes(self._batch)
            self._batch.clear()
            self._admit(*self._batch_key, data)

    def _admit(self, stream: int, tag: int, data: bytes) -> None:
        if not self._tail and not self._dropped:
            room = self._limit // 2 - self._spent - _OVERHEAD
            if len(data) <= room or (stream != _MESSAGE and room > 0):
                head, data = data[:room], data[room:]
                self._spent += len(head) + _OVERHEAD
                self._send(stream, tag, head)
                if not data:
                    return
        self._tail.append((stream, tag, data))
        self._tail_size += len(data) + _OVERHEAD
        while (excess := self._spent + self._tail_size - self._limit) > 0 and self._tail:
            self._drop_oldest(excess)

    def _drop_oldest(self, excess: int) -> None:
        stream, tag, data = self._tail.popleft()
        if not self._dropped:
            self._cut_stream = STDERR if stream == _MESSAGE else stream
        kept = b"" if stream == _MESSAGE else data[excess:].lstrip(bytes(range(0x80, 0xC0)))
        self._dropped += len(data) - len(kept)
        self._tail_size -= len(data) - len(kept)
        if kept:
            self._tail.appendleft((stream, tag, kept))
        else:
            self._tail_size -= _OVERHEAD

    def _send(self, stream: int, tag: int, data: bytes) -> None:
        if stream == _MESSAGE:
            self._send_message(data)
        elif text := self._decoders[stream].decode(data):
            self._send_text(stream, tag, text)
