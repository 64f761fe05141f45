"""Tells which WebSocket messages have reached a client, with no help from its code.

A numbered ping goes just ahead of each message, and every WebSocket library answers pings. A
message whose ping had no answer when the connection ended was never read.
"""

from collections.abc import Callable
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.http11 import Request
from websockets.protocol import State

EXTENSION = "kpool.receipts"
_SIZE = 8  # uvicorn's own pings have 4 bytes


class Protocol(WebSocketsSansIOProtocol):
    """An application finds it among the scope's extensions, and sends with a `receipt` number."""

    on_receipt: Callable[[int], None] | None = None

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if scope := getattr(self, "scope", None):
            scope["extensions"][EXTENSION] = self

    def handle_pong(self, event: Frame) -> None:
        if len(event.data) == _SIZE and self.on_receipt:
            self.on_receipt(int.from_bytes(event.data))
        else:
            super().handle_pong(event)

    async def send(self, message: Any) -> None:
        if "receipt" in message:
            await self.writable.wait()
            if self.conn.state is State.OPEN and not self.disconnected:
                self.conn.send_ping(message["receipt"].to_bytes(_SIZE))
        await super().send(message)
