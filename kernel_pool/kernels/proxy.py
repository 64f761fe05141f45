"""The HTTP and HTTPS proxy of one session, on the host's side of its link.

A connection carries one request, to one address that was checked, so nothing later in it can lead
elsewhere. TLS passes through unread.
"""

import asyncio
import base64
import contextlib
import hmac
import http
import logging
import os
import re
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..formats import hosts
from ..inside import protocol
from ..inside.protocol import ACK, CLOSE, DATA, END, OPEN
from ..tasks import Tasks, in_thread

if TYPE_CHECKING:
    import h11

log = logging.getLogger("kernel_pool")

_SETUP_TIMEOUT = 30
_CONNECT_TIMEOUT = 10
_AFTER_END = 3  # seconds of silence from a server whose client has stopped sending
_MAX_HEAD = 65536
_LOOKUPS = 4
_REFUSALS_KEPT = 16
_NOT_PASSED_ON = (
    b"host",
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"proxy-authorization",
)


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = http.HTTPStatus(status)


class _Tunnel:
    """One connection from the sandbox. Neither side sends more than the other has room for."""

    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self.send = send
        self.task: asyncio.Task[None] | None = None
        self._received = bytearray()
        self._ended = False
        self._patience: asyncio.Timeout | None = None
        self._credit = protocol.TUNNEL_WINDOW
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    def take(self, op: int, data: bytes) -> None:
        if op == ACK:
            self._credit += int.from_bytes(data[:4], "big")
            self._writable.set()
        else:
            self._received += data
            self._ended |= op == END
            self._readable.set()
            if op == END and self._patience and not self._patience.expired():
                self._patience.reschedule(asyncio.get_running_loop().time() + _AFTER_END)
        if max(self._credit, len(self._received)) > protocol.TUNNEL_WINDOW:
            raise protocol.ProtocolError("a tunnel went past its window")

    async def read(self) -> bytes:
        while not self._received and not self._ended:
            self._readable.clear()
            await self._readable.wait()
        data, self._received = bytes(self._received), bytearray()
        self.send(ACK, len(data).to_bytes(4, "big"))
        return data

    async def receive(self, upstream: socket.socket) -> bytes:
        """Read from the server. It times out if the client has stopped sending, or has gone."""
        try:
            async with asyncio.timeout(_AFTER_END if self._ended else None) as self._patience:
                return await asyncio.get_running_loop().sock_recv(upstream, 65536)
        finally:
            self._patience = None

    async def write(self, data: bytes) -> None:
        while data:
            while not self._credit:
                self._writable.clear()
                await self._writable.wait()
            part, data = data[: self._credit], data[self._credit :]
            self._credit -= len(part)
            self.send(DATA, part)


class Proxy:
    def __init__(self, allowed: Sequence[str], shared_loopback: bool) -> None:
        """With `shared_loopback`, others can reach the port, so the proxy wants a password."""
        self.send: Callable[[bytes], None] = lambda _: None
        self.refused: dict[str, str] = {}
        """Maps each entry that the allow-list lacked to the reason. The caller clears it."""
        self._allowed = hosts.AllowList(allowed)
        self._login = f"kpool:{os.urandom(16).hex()}" if shared_loopback else None
        self._tunnels: dict[int, _Tunnel] = {}
        self._tasks = Tasks()
        self._lookups = asyncio.Semaphore(_LOOKUPS)

    def variables(self) -> dict[str, str]:
        """The variables that name the proxy. The supervisor adds the port that it chooses."""
        address = f"http://{self._login}@127.0.0.1" if self._login else "http://127.0.0.1"
        return dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address)

    def exceptions(self) -> dict[str, str]:
        """The variables that let a session reach its own servers without the proxy.

        They are empty if the allow-list names the host's loopback.
        """
        own = "" if self._allowed.names_loopback else "localhost,127.0.0.1,::1"
        return {"NO_PROXY": own, "no_proxy": own, "NODE_USE_ENV_PROXY": "1"}

    def on_frame(self, payload: bytes) -> None:
        """Take a tunnel's frame. Raises ProtocolError for what no honest supervisor sends."""
        number, op, data = protocol.untunnel(payload)
        tunnel = self._tunnels.get(number)
        if op == OPEN:
            if tunnel or len(self._tunnels) >= protocol.MAX_TUNNELS:
                raise protocol.ProtocolError("a tunnel was opened twice, or too many were")
            tunnel = _Tunnel(lambda op, data: self.send(protocol.tunnel(number, op, data)))
            self._tunnels[number] = tunnel
            tunnel.task = self._tasks.start(self._serve(tunnel))
            tunnel.task.add_done_callback(lambda _: self._tunnels.pop(number).send(CLOSE, b""))
        elif tunnel and tunnel.task and op == CLOSE:
            tunnel.task.cancel()
        elif tunnel:  # or we have just closed it
            tunnel.take(op, data)

    def stop(self) -> None:
        self._tasks.cancel()

    async def stopped(self) -> None:
        await self._tasks.wait()

    async def _serve(self, tunnel: _Tunnel) -> None:
        try:
            async with asyncio.timeout(_SETUP_TIMEOUT):
                request, early = await _read_request(tunnel)
                self._check_login(request)
                host, port, head = _destination(request)
                upstream = await self._connect(host, port)
        except (_Refused, TimeoutError) as error:
            refusal = error if isinstance(error, _Refused) else _Refused(504, "it took too long")
            await tunnel.write(_answer(refusal))
            return
        with upstream, contextlib.suppress(OSError):
            if not head:
                await tunnel.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            sending = self._tasks.start(_send_on(tunnel, upstream, head + early))
            try:
                if head:
                    await _pass_head(tunnel, upstream)
                while data := await tunnel.receive(upstream):
                    await tunnel.write(data)
            finally:
                sending.cancel()
                await asyncio.wait([sending])  # before its socket closes

    def _check_login(self, request: "h11.Request") -> None:
        if self._login:
            given = dict(request.headers).get(b"proxy-authorization", b"").split()[-1:] or [b""]
            if not hmac.compare_digest(given[0], base64.b64encode(self._login.encode())):
                raise _Refused(407, "use the whole address in HTTPS_PROXY, with its password")

    async def _connect(self, host: str, port: int) -> socket.socket:
        shown = hosts.join(host, None if port in (80, 443) else port)
        if not self._allowed.has(host, port):  # before any lookup, which could carry a secret out
            raise self._refuse(shown, f"{shown} is not on the allow-list")
        try:
            async with self._lookups:
                found = await in_thread(socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            raise _Refused(502, f"cannot look up {host}: {error}") from None
        addresses = [hosts.as_address(str(place[0])) for *_, place in found]
        usable = [
            (family, place)
            for (family, *_, place), address in zip(found, addresses, strict=True)
            if address and self._allowed.may_lead_to(address, port)
        ]
        if not usable:
            private = hosts.join(str(addresses[0]), None if port in (80, 443) else port)
            raise self._refuse(private, f"{host} leads to the private address {addresses[0]}")
        problem = None
        for family, place in usable:
            with contextlib.ExitStack() as on_failure:
                try:
                    sock = on_failure.enter_context(socket.socket(family))
                    sock.setblocking(False)
                    async with asyncio.timeout(_CONNECT_TIMEOUT):
                        await asyncio.get_running_loop().sock_connect(sock, place)
                except OSError as error:
                    problem = error
                    continue
                on_failure.pop_all()
                log.debug("kpool: the proxy connected to %s", shown)
                return sock
        raise _Refused(502, f"cannot connect to {shown}: {problem!r}")

    def _refuse(self, entry: str, reason: str) -> _Refused:
        if len(self.refused) < _REFUSALS_KEPT and entry not in self.refused:
            log.info("kpool: the proxy refused a request: %s", reason)
            self.refused[entry] = reason
        return _Refused(403, f"{reason}; add --allow-host {entry}")


async def _read_request(tunnel: _Tunnel) -> tuple["h11.Request", bytes]:
    """Read a request's head, of at most 64 KiB. Also returns what came after it."""
    import h11

    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await tunnel.read())
    except h11.ProtocolError:
        event = None
    if not isinstance(event, h11.Request):
        raise _Refused(400, "this proxy carries only HTTP and HTTPS")
    return event, parser.trailing_data[0]


def _destination(request: "h11.Request") -> tuple[str, int, bytes]:
    """The host, the port, and the head to send there, which is empty for CONNECT."""
    target = request.target.decode()
    try:
        url = urlsplit(f"//{target}" if request.method == b"CONNECT" else target)
        host, port = hosts.split(url.netloc.rpartition("@")[2])
        if "*" in host or url.scheme not in ("", "http"):
            raise ValueError
    except ValueError:
        raise _Refused(400, "ask for a whole http:// address, or use CONNECT") from None
    if request.method == b"CONNECT":
        return host, port or 443, b""
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [
        pair for pair in request.headers.raw_items() if pair[0].lower() not in _NOT_PASSED_ON
    ]
    after = b"Upgrade" if b"upgrade" in dict(request.headers) else b"close"
    headers += [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", after)]
    lines = [b"%s %s HTTP/%s" % (request.method, path.encode(), request.http_version)]
    lines += [b": ".join(pair) for pair in headers]
    return host, port or 80, b"\r\n".join([*lines, b"", b""])


async def _pass_head(tunnel: _Tunnel, upstream: socket.socket) -> None:
    """Tell the client not to use the connection again. A server need not say so itself."""
    pending = b""
    while len(pending) <= _MAX_HEAD:
        head, blank, rest = pending.partition(b"\r\n\r\n")
        if blank and re.match(rb"\S+ 1(?!01)", head):  # such as 100 Continue: the answer follows
            await tunnel.write(head + blank)
            pending = rest
        elif blank:
            if not re.match(rb"\S+ 101", head):
                head = re.sub(rb"(?i)\r\n(connection|keep-alive):[^\r]*", b"", head)
                pending = head + b"\r\nConnection: close" + blank + rest
            break
        elif data := await tunnel.receive(upstream):
            pending += data
        else:
            break
    await tunnel.write(pending)


async def _send_on(tunnel: _Tunnel, upstream: socket.socket, data: bytes) -> None:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(upstream, data)
    while data := await tunnel.read():
        await loop.sock_sendall(upstream, data)
    upstream.shutdown(socket.SHUT_WR)


def _answer(refusal: _Refused) -> bytes:
    body = f"kpool: {refusal}\n".encode(errors="replace")
    challenge = 'Proxy-Authenticate: Basic realm="kpool"\r\n' if refusal.status == 407 else ""
    return (
        f"HTTP/1.1 {refusal.status.value} {refusal.status.phrase}\r\n{challenge}"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    ).encode() + body
