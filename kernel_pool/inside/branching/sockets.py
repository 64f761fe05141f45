"""What becomes of a socket in a copy.

A pair whose ends are both the kernel's is made again, with what is in it. A connection to anything
else is reset, so that a client sees the end and connects again. Any other socket is made anew, and
takes an address when the copy starts to run.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .descriptors import Descriptor

_ENDED = b"\0kpool-ended-"
_PEEK_OFFSET = 42
_MAX_BYTES, _MAX_MESSAGES = 1 << 20, 4096
_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_REUSEADDR),
    (socket.SOL_SOCKET, socket.SO_REUSEPORT),
    (socket.SOL_SOCKET, socket.SO_BROADCAST),
    (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY),
)


class Address(NamedTuple):
    """Where the original's socket of this number was bound."""

    number: int
    address: Any
    is_listening: bool

    def take(self, fd: int, is_free: bool) -> str | None:
        """Bind the copy's socket, if need be. Returns a note if it gets another address."""
        with _borrowed(fd) as sock:
            note = None
            if is_free and not isinstance(self.address, str):
                with contextlib.suppress(OSError):
                    sock.bind(self.address)
            if not _is_bound(sock.getsockname()):
                is_inet = isinstance(self.address, tuple)
                sock.bind((self.address[0], 0, *self.address[2:]) if is_inet else _new_name())
                note = f"a socket at {_shown(self.address)}"
                note += f" (now at port {sock.getsockname()[1]})" if is_inet else ""
            if self.is_listening:
                sock.listen(socket.SOMAXCONN)
            return note


def ended() -> int:
    """A descriptor on which a read raises ConnectionResetError, and a write BrokenPipeError."""
    end, other = socket.socketpair()
    with other:
        end.bind(_new_name(_ENDED))
        other.bind(_new_name())  # anyio takes a peer's name apart
        end.send(b".")  # the other end is closed with this unread
    return end.detach()


def renew(found: list[Descriptor]) -> tuple[list[tuple[Descriptor, str]], list[Address]]:
    """Replace each socket. Returns the connections that end, with names, and the addresses."""
    lost, addresses = [], []
    with contextlib.ExitStack() as stack:
        opened = {each: stack.enter_context(_borrowed(each.fd)) for each in found}
        for sock in opened.values():
            # The two ends of a pair can be told only by their names, so each gets one.
            if sock.family == socket.AF_UNIX and _peer(sock) is not None and not sock.getsockname():
                sock.bind(_new_name())
        names = {each: (sock.getsockname(), _peer(sock)) for each, sock in opened.items()}
        local = {names[each]: each for each in found if opened[each].family == socket.AF_UNIX}
        for each, sock in opened.items():
            own, peer = names[each]
            if each.new is not None:
                continue
            if peer and (other := local.get((peer, own))):
                _renew_pair({each: sock, other: opened[other]})
            elif not _make_anew(each, sock, peer):
                each.replace(ended())
                if not (isinstance(own, bytes) and own.startswith(_ENDED)):
                    lost.append((each, f"a socket to {_shown(peer)}" if peer else "a socket"))
            elif peer is None and _is_bound(own):
                is_listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                addresses.append(Address(each.number, own, bool(is_listening)))
    return lost, addresses


def _make_anew(each: Descriptor, old: socket.socket, peer: Any) -> bool:
    """Returns False for a connection, or a socket of a kind that we cannot make."""
    is_known = old.family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    if not is_known or (peer is not None and old.type != socket.SOCK_DGRAM):
        return False
    with contextlib.suppress(OSError), socket.socket(old.family, old.type, old.proto) as new:
        for option in _OPTIONS:
            with contextlib.suppress(OSError):
                new.setsockopt(*option, old.getsockopt(*option))
        if peer is not None:
            new.connect(peer)
        each.replace(new.detach())
        return True
    return False


def _renew_pair(old: dict[Descriptor, socket.socket]) -> None:
    pair = socket.socketpair(type=next(iter(old.values())).type)
    with pair[0], pair[1]:
        for reader, writer in zip(old.values(), reversed(pair)):
            waits = select.poll()
            waits.register(reader, select.POLLIN | select.POLLRDHUP)
            events = sum(found for _, found in waits.poll(0))
            writer.setblocking(False)
            for data in _unread(reader) if events else ():
                writer.sendall(data)
            if events & select.POLLRDHUP:
                writer.shutdown(socket.SHUT_WR)
        for each, end in zip(old, pair):
            each.replace(end.detach())


def _unread(sock: socket.socket) -> list[bytes]:
    """What waits to be read from a socket, which keeps it."""
    peek, found = socket.MSG_PEEK | socket.MSG_DONTWAIT, []
    if sock.type == socket.SOCK_STREAM:
        return [sock.recv(_MAX_BYTES, peek)]
    sock.setsockopt(socket.SOL_SOCKET, _PEEK_OFFSET, 0)
    with contextlib.suppress(BlockingIOError):
        while len(found) < _MAX_MESSAGES and (data := sock.recv(_MAX_BYTES, peek)):
            found.append(data)
    sock.setsockopt(socket.SOL_SOCKET, _PEEK_OFFSET, -1)
    return found


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    blocking = os.get_blocking(fd)  # a preload's default timeout would change that
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()
        os.set_blocking(fd, blocking)


def _is_bound(address: Any) -> bool:
    return bool(address[1] if isinstance(address, tuple) else address)


def _new_name(prefix: bytes = b"\0kpool-") -> bytes:
    """An abstract address, which is no file."""
    return prefix + os.urandom(8).hex().encode()


def _peer(sock: socket.socket) -> Any:
    try:
        return sock.getpeername()
    except OSError:
        return None


def _shown(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else repr(address)
