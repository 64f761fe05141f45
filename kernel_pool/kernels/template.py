"""The host's handle on a template process, and the errors that its refusals mean."""

import asyncio
import contextlib
import json
import select
import socket
import time

from ..errors import InvalidRequest, KernelStartError
from ..inside import protocol
from ..inside.protocol import MAX_DATAGRAM, ForkSession, ForkTemplate, Refused, Rehearse
from .link import untrusted_json
from .stamps import Stamps

_KERNELS_NEED = ("ipykernel", "jupyter_client", "zmq", "tornado", "duckdb", "deno")


class UntestedIpykernel(Exception):
    """Our forked kernel was not tested on this ipykernel. The text is its version."""


class TemplateGone(Exception):
    """The template has ended."""


class Template:
    def __init__(self, control: socket.socket) -> None:
        control.setblocking(False)
        self.report = protocol.TemplateReady()
        self.began = time.time_ns()
        self.sources: Stamps | None = None
        """The files of the preloads, once a fork has listed them."""
        self._control = control
        self._forks = 0
        self._rehearsed = self._completes = False

    @property
    def alive(self) -> bool:
        """Whether the process runs. A ready template sends nothing, so any input is its end."""
        if self._control.fileno() < 0:
            return False
        waits = select.poll()
        waits.register(self._control, select.POLLIN)
        return not waits.poll(0)

    async def hear(self) -> protocol.TemplateEvent:
        try:
            data = await asyncio.get_running_loop().sock_recv(self._control, MAX_DATAGRAM)
            event = protocol.parse_datagram(data, untrusted_json)
        except (OSError, ValueError):
            raise TemplateGone from None
        if isinstance(event, protocol.TemplateReady):
            self.report = event
        return event

    async def tell(self, order: protocol.StartTemplate | protocol.TemplateOrder, *fds: int) -> None:
        data = json.dumps(protocol.document_of(order)).encode()  # a path need not be UTF-8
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
            await self.tell(Rehearse("failure"))

    async def rehearse_completion(self) -> None:
        if not self._completes:
            self._completes = True
            await self.tell(Rehearse("completion"))

    async def fork(self, order: ForkSession | ForkTemplate, kind: int, *fds: int) -> socket.socket:
        """Ask for a fork, and return our end of its socket. The fork ends when that closes."""
        self._forks += 1
        ours, theirs = socket.socketpair(type=kind)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            await self.tell(order, theirs.fileno(), *fds)
            on_failure.pop_all()
        return ours

    def close(self) -> None:
        self._control.close()


def refusal(refused: Refused, python: str) -> Exception:
    """The error for a kernel that was not built. `python` is a bare name if it is an image's."""
    if refused.untested:
        return UntestedIpykernel(refused.message[:40])
    in_image = "/" not in python
    where = "the image" if in_image else python
    problem = f"{refused.error[:100]}: {refused.message[:500]}"
    if refused.module:
        return InvalidRequest(
            f"cannot preload {refused.module[:200]} ({problem}); install it for {where}, "
            "or take it out of preload"
        )
    if in_image and refused.missing in _KERNELS_NEED:
        return KernelStartError(
            f"the image has no {refused.missing}; add the kernels with `kpool image build --base`"
        )
    if refused.missing == "ipykernel":
        return KernelStartError(
            f"{python} has no ipykernel; install it ({python} -m pip install ipykernel), "
            "or name another interpreter with --python"
        )
    return KernelStartError(f"the kernel did not start on {where}: {problem}")
