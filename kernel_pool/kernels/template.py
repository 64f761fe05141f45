"""The host's handle on a template process."""

import asyncio
import contextlib
import json
import os
import select
import socket
import time
from typing import Any

from pydantic import ValidationError

from ..errors import InvalidRequest
from ..inside.frames import MAX_DATAGRAM
from .reports import Report
from .stamps import Stamps


class TemplateGone(Exception):
    """The template has ended."""


class Template:
    def __init__(self, control: socket.socket) -> None:
        control.setblocking(False)
        self.report = Report(event="starting")
        self.began = time.time_ns()
        self.sources: Stamps | None = None
        """The files of its preloads, once a fork has listed them."""
        self._control = control
        self._forks = 0
        self._rehearsed = self._completes = False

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

    async def tell(self, request: dict[str, Any], *fds: int) -> None:
        data = json.dumps(request).encode()
        if len(data) > MAX_DATAGRAM:
            raise InvalidRequest("the policy names too many paths; grant their folders instead")
        while True:
            try:
                socket.send_fds(self._control, [data], fds)
                return
            except BlockingIOError:  # it is busy forking
                await asyncio.sleep(0.005)
            except OSError:
                raise TemplateGone from None

    async def rehearse(self, after_forks: int | None) -> None:
        if not self._rehearsed and after_forks is not None and self._forks >= after_forks:
            self._rehearsed = True
            await self.tell({"op": "rehearse"})

    async def rehearse_completion(self) -> None:
        if not self._completes:
            self._completes = True
            await self.tell({"op": "rehearse_completion"})

    async def fork(self, request: dict[str, Any], kind: int, *fds: int) -> socket.socket:
        """Ask for a fork, and return our end of its socket. The fork ends when that closes."""
        self._forks += 1
        ours, theirs = socket.socketpair(type=kind)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            await self.tell({**request, "name": os.urandom(4).hex()}, theirs.fileno(), *fds)
            on_failure.pop_all()
        return ours

    def close(self) -> None:
        self._control.close()
