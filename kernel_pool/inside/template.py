"""The process that builds a kernel once and forks it for each session.

It runs no cell. The host sends it a `protocol.TemplateOrder` in each datagram.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from . import isolation, linux, loading, processes, protocol
from .job import CONTROL_FD
from .kernels import Kernel
from .protocol import ForkSession, ForkTemplate
from .supervisor.limits import Limits
from .supervisor.loop import Supervisor
from .supervisor.uplink import report_failure
from .workdir import folders

_MAX_HANDLES = 16


def main() -> None:
    control = socket.socket(fileno=CONTROL_FD)
    control.set_inheritable(False)
    start: protocol.StartTemplate
    start = protocol.order_from(json.loads(control.recv(protocol.MAX_DATAGRAM)))
    gc.disable()  # nothing to collect while importing, and the supervisor makes no cycles
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the cells' programs
    confinement = isolation.from_plan(start.isolation)
    try:
        confinement.prepare()
        _try_isolation(confinement)
    except OSError as error:
        sys.exit(f"cannot isolate a session: {error}")
    control.send(_datagram(protocol.Isolated()))

    root = confinement.root("template")
    loading.make_folders(root, start.build.links, start.build.copies)
    os.chdir(f"{root}/work")
    try:
        kernel = loading.build(start.build.kernel)
    except loading.Refusal as refusal:
        _refuse(control, refusal)
    Template(control, confinement, kernel, start.build.links).serve([], None)


def _try_isolation(confinement: isolation.Isolation) -> None:
    """Enter a session's sandbox once, while forking is cheap, so that `auto` learns the truth."""
    read_end, write_end = os.pipe()
    root = confinement.root("trial")
    pid = confinement.fork()
    if pid == 0:
        try:
            confinement.enter(root, protocol.MIB)
            confinement.leave_supervisor()
            confinement.confine_kernel()
            os.write(write_end, b"ok")
        except Exception as error:
            os.write(write_end, str(error).encode())
        finally:
            os._exit(0)
    os.close(write_end)
    answer = os.read(read_end, 4096).decode()
    os.close(read_end)
    os.waitpid(pid, 0)
    if answer != "ok":
        raise OSError(answer)


def _datagram(event: protocol.TemplateEvent) -> bytes:
    return protocol.dump(protocol.document_of(event))


def _refuse(control: socket.socket, refusal: loading.Refusal) -> NoReturn:
    control.send(_datagram(refusal.event))
    os._exit(1)


def _settle(has_preloads: bool) -> None:
    # The collector would write to every object's page, and each fork would then copy it.
    gc.freeze()
    if has_preloads:  # it costs about five forks, which such a template is made to repay
        linux.use_huge_pages()


def _uncompiled() -> str | None:
    module: Any = sys.modules.get("ipykernel")
    if module and not os.path.exists(module.__spec__.cached or ""):
        return os.path.dirname(module.__path__[0])
    return None


class Template:
    def __init__(
        self,
        control: socket.socket,
        confinement: isolation.Isolation,
        kernel: Kernel,
        links: dict[str, str],
    ) -> None:
        self._control = control
        self._confinement = confinement
        self._kernel = kernel
        self._links = links
        self._preloader = loading.Preloader(kernel)
        self._seed: dict[str, bytes | None] = {}
        self._children: dict[int, str] = {}  # pid: the folder to remove when it ends

    def serve(self, modules: Sequence[str], folder: str | None) -> NoReturn:
        preloader = self._preloader
        try:
            preloader.load(modules, folder)
        except loading.Refusal as refusal:
            _refuse(self._control, refusal)
        self._seed = folders.read_seed(os.environ["HOME"])
        _settle(bool(modules))
        linux.become_subreaper()
        self._children = {}
        watch = processes.ChildWatch()
        waits = select.poll()
        waits.register(watch.fd, select.POLLIN)
        waits.register(self._control, select.POLLIN)
        ready = protocol.TemplateReady(frozenset(preloader.names), preloader.noisy, _uncompiled())
        self._control.send(_datagram(ready))
        while True:
            for fd, _ in waits.poll():
                if fd == watch.fd:
                    watch.clear()
                    self._reap()
                    continue
                data, fds, _, _ = socket.recv_fds(
                    self._control, protocol.MAX_DATAGRAM, _MAX_HANDLES
                )
                if not data:
                    os._exit(0)
                order: protocol.TemplateOrder = protocol.order_from(json.loads(data))
                if not isinstance(order, protocol.Rehearse):
                    if fds:  # Linux drops them if we have too many open
                        self._fork(order, fds, watch)
                    continue
                if order.what == "failure":
                    self._kernel.rehearse_failure()
                else:
                    self._kernel.rehearse_completion()
                _settle(bool(modules))

    def _fork(
        self, order: ForkSession | ForkTemplate, fds: list[int], watch: processes.ChildWatch
    ) -> None:
        for fd in fds:
            os.set_inheritable(fd, False)
        root = self._confinement.root(order.name) if isinstance(order, ForkSession) else ""
        try:
            with warnings.catch_warnings():  # about BLAS threads, which handle a fork themselves
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = self._confinement.fork() if root else os.fork()
        except OSError as error:
            if root:
                report_failure(fds[0], error)
            else:
                with contextlib.suppress(OSError):
                    os.write(fds[0], _datagram(loading.Refusal(error).event))
            pid = None
        if pid != 0:
            for fd in fds:
                os.close(fd)
            if pid:
                self._children[pid] = root if self._confinement.folders_on_host else ""
            return
        try:
            watch.close()
            self._control.close()
            if isinstance(order, ForkTemplate):
                self._control = socket.socket(fileno=fds[0])
                self.serve(order.modules, order.folder)
            self._become_supervisor(order, root, *fds)
            os._exit(0)
        finally:
            os._exit(1)

    def _become_supervisor(self, order: ForkSession, root: str, link: int, *fds: int) -> None:
        plan = order.session
        try:
            self._confinement.enter(root, plan.disk)
            os.setsid()
            folders.write_seed(f"{root}/home", self._seed)
            folders.make_private(root, {**self._links, **plan.links})
            loading.move_in(root, plan.folder, plan.env)
        except OSError as error:
            report_failure(link, error)
            return
        try:
            limits = Limits(plan, list(zip(order.handles, fds)))
            Supervisor((link, link), self._kernel, self._confinement, root, plan, limits).run()
        except Exception as error:
            report_failure(link, f"its supervisor failed: {error!r}")
        finally:
            if self._confinement.folders_on_host:
                folders.remove(root)

    def _reap(self) -> None:
        for pid, returncode in list(processes.reap()):
            root = self._children.pop(pid, None)
            if returncode and self._confinement.folders_on_host:
                # A supervisor was killed, and what it watched is now ours.
                processes.kill_descendants(spare=self._children.__contains__)
            if root:
                folders.remove(root)
