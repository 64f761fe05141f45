"""The host's handle on a template process."""

import asyncio
import contextlib
import json
import os
import select
import socket
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from ..errors import InvalidRequest
from ..inside.frames import MAX_DATAGRAM
from ..result import SandboxInfo
from ..sandboxes.grants import Grants


class TemplateGone(Exception):
    """The template has ended."""


class Report(BaseModel):
    """What a template says as it starts."""

    model_config = ConfigDict(defer_build=True)

    event: str
    names: frozenset[str] = frozenset()
    """The top-level modules that its preloads looked for."""
    noisy: bool = False
    """Its preloads printed something."""
    uncompiled: str | None = None
    """The folder of its packages, if they have no bytecode. A sandbox cannot save any."""
    error: str = ""
    message: str = ""
    missing: str | None = None
    module: str | None = None


class Template:
    def __init__(self, control: socket.socket, sandbox: SandboxInfo, grants: Grants) -> None:
        control.setblocking(False)
        self.sandbox = sandbox
        self.grants = grants
        self.report = Report(event="starting")
        self._control = control

    @property
    def alive(self) -> bool:
        """A template that is ready says nothing more, so anything to read is its end."""
        if self._control.fileno() < 0:
            return False
        waits = select.poll()
        waits.register(self._control, select.POLLIN)
        return not waits.poll(0)

    async def hear(self) -> Report:
        try:
            data = await asyncio.get_running_loop().sock_recv(self._control, MAX_DATAGRAM)
            self.report = Report.model_validate_json(data)
        except (OSError, ValidationError):
            raise TemplateGone from None
        return self.report

    async def tell(self, request: dict[str, Any], *sockets: socket.socket) -> None:
        data = json.dumps(request).encode()
        if len(data) > MAX_DATAGRAM:
            raise InvalidRequest("the policy names too many paths; grant their folders instead")
        while True:
            try:
                socket.send_fds(self._control, [data], [sock.fileno() for sock in sockets])
                return
            except BlockingIOError:  # it is busy forking
                await asyncio.sleep(0.005)
            except OSError:
                raise TemplateGone from None

    async def fork(self, request: dict[str, Any], kind: int) -> socket.socket:
        """Ask for a fork, and return our end of its socket. The fork ends when that closes."""
        ours, theirs = socket.socketpair(type=kind)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            await self.tell({**request, "name": os.urandom(4).hex()}, theirs)
            on_failure.pop_all()
        return ours

    def close(self) -> None:
        self._control.close()
