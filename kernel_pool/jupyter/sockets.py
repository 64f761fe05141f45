"""A kernel's five ZeroMQ sockets. jupyter_client signs and checks the messages."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from ..errors import InvalidRequest, KernelStartError
from ..inside.protocol import Message
from ..tasks import Tasks
from .messages import MAX_MESSAGE, Send

log = logging.getLogger("kernel_pool")

_KINDS = dict.fromkeys(("shell", "control", "stdin", "hb"), zmq.ROUTER) | {"iopub": zmq.XPUB}
_UNREAD = 100_000  # messages, past which a client that does not read misses some
_LINGER_MS = 500
_MORE = int(zmq.SNDMORE)


class Sockets:
    """The sockets can serve one kernel after another, so a restart breaks no connection."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        """`info` is what a connection file holds."""
        self.info = dict(info)
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.MAXMSGSIZE, 2 * MAX_MESSAGE)
        self._context.setsockopt(zmq.SNDHWM, _UNREAD)
        self._sockets = {name: self._context.socket(kind) for name, kind in _KINDS.items()}
        self._senders = {name: zmq.Socket(shadow=each) for name, each in self._sockets.items()}
        self._tasks, self._readers = Tasks(), Tasks()
        try:
            self._session = _session(info)
            self._bind()
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._tasks.start(self._beat())
        self._tasks.start(self._welcome())

    def serve(self, receive: Callable[[Message, Send], None]) -> None:
        for channel in ("control", "shell", "stdin"):
            self._readers.start(self._read(channel, receive))

    def pause(self) -> None:
        """Stop reading. Requests wait for the next call of `serve`."""
        self._readers.cancel()

    def publish(self, message: Message) -> None:
        self._send(message, [message["msg_type"].encode(errors="replace")])

    async def close(self) -> None:
        for tasks in (self._readers, self._tasks):
            tasks.cancel()
            await tasks.wait()
        for socket in self._sockets.values():
            socket.close(_LINGER_MS)
        await asyncio.to_thread(self._context.term)

    def _bind(self) -> None:
        self._sockets["iopub"].setsockopt(zmq.XPUB_VERBOSE, 1)
        transport, ip = self.info.get("transport", "tcp"), self.info.get("ip", "127.0.0.1")
        for name, socket in self._sockets.items():
            if not (port := self.info.get(f"{name}_port")):
                raise InvalidRequest(f"the connection file has no {name}_port; let Jupyter make it")
            if name != "iopub":
                socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
            address = f"tcp://{ip}:{port}" if transport == "tcp" else f"{transport}://{ip}-{port}"
            try:
                socket.bind(address)
            except zmq.ZMQError as error:
                raise KernelStartError(f"cannot listen at {address}: {error.strerror}") from None

    def _send(self, message: Message, route: list[bytes]) -> None:
        socket = self._sockets[message["channel"]]
        if socket.closed:
            return
        # Neither kind of socket ever waits to send, so this skips the futures, at half the cost.
        send = self._senders[message["channel"]].send
        *parts, last = *self._session.serialize(message, route), *message["buffers"]
        for part in parts:
            send(part, _MORE)
        send(last)
        socket.get(zmq.EVENTS)  # sending can swallow the signal that a request has come

    async def _read(self, channel: str, receive: Callable[[Message, Send], None]) -> None:
        socket = self._sockets[channel]
        while True:
            await socket.poll()  # unlike a receive, this can be cancelled with nothing lost
            parts = await socket.recv_multipart()
            try:
                route, signed = self._session.feed_identities(parts)
                message = self._session.deserialize(signed)
            except Exception as error:  # it raises many kinds
                log.warning("kpool: a message on %s was refused: %.100s", channel, error)
                continue
            receive({**message, "channel": channel}, lambda m, route=route: self._send(m, route))

    async def _beat(self) -> None:
        socket = self._sockets["hb"]
        while True:
            await socket.send_multipart(await socket.recv_multipart())

    async def _welcome(self) -> None:
        """Greet each new subscriber. It has missed what was published before it came, and would
        otherwise wait half a second to ask again whether the kernel is there.
        """
        while True:
            if (await self._sockets["iopub"].recv()).startswith(b"\x01"):
                message = self._session.msg("iopub_welcome", {"subscription": ""})
                self.publish({**message, "channel": "iopub", "buffers": []})


def _session(info: Mapping[str, Any]) -> Session:
    key = info.get("key", "")
    try:
        return Session(
            key=key.encode() if isinstance(key, str) else key,
            signature_scheme=info.get("signature_scheme") or "hmac-sha256",
        )
    except Exception as error:  # traitlets' errors
        raise InvalidRequest(f"the connection file's key cannot be used: {error}") from None
