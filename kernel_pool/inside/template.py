"""The process that builds a kernel once and forks it for each session.

It runs no cell. The host sends it JSON datagrams, each with a socket: a `session` request forks
a supervisor on that socket, and an `extend` request forks a template with more imports.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import warnings
from typing import Any, NoReturn

from . import folders, frames, isolation, linux, processes
from .kernels import Kernel, UntestedVersion, build
from .supervisor import Supervisor, report_failure


def main() -> None:
    control = socket.socket(fileno=frames.CONTROL_FD)
    control.set_inheritable(False)
    plan = json.loads(control.recv(frames.MAX_DATAGRAM))
    gc.disable()  # nothing to collect while importing, and the supervisor makes no cycles
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    confinement = isolation.from_plan(plan["isolation"])
    try:
        confinement.prepare()
        _try_isolation(confinement)
    except OSError as error:
        sys.exit(f"cannot isolate a session: {error}")
    control.send(frames.dump({"event": "isolated"}))

    root = confinement.root("template")
    folders.make_private(root, plan["links"])
    for name, source in plan["copies"].items():
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
            shutil.copyfile(source, f"{root}/{name}")
    os.chdir(f"{root}/work")
    try:
        kernel = build(plan["kernel"])
    except Exception as error:
        _refuse(control, error)
    Template(control, confinement, kernel, plan["links"]).serve([], None)


def _try_isolation(confinement: isolation.Isolation) -> None:
    """Enter a session's sandbox once, while forking is cheap, so that `auto` learns the truth."""
    read_end, write_end = os.pipe()
    root = confinement.root("trial")
    pid = confinement.fork()
    if pid == 0:
        try:
            confinement.enter(root, frames.MIB)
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


def _refuse(control: socket.socket, error: BaseException, module: str | None = None) -> NoReturn:
    reply = {
        "event": "untested" if isinstance(error, UntestedVersion) else "failed",
        "error": type(error).__name__,
        "message": str(error)[:2000],
        "missing": getattr(error, "name", None) if isinstance(error, ImportError) else None,
        "module": module,
    }
    control.send(frames.dump(reply))
    os._exit(1)


def _uncompiled() -> str | None:
    module: Any = sys.modules.get("ipykernel")
    if module and not os.path.exists(module.__spec__.cached or ""):
        return os.path.dirname(module.__path__[0])
    return None


class _ImportLog:
    """A finder that finds nothing. It notes each name that a local module could have taken."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if path is None:
            self.names.add(name)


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
        self._imports = _ImportLog()
        self._noisy = False
        self._seed: dict[str, bytes | None] = {}
        self._children: dict[int, str | None] = {}  # pid: the folder to remove when it ends

    def serve(self, modules: list[str], folder: str | None) -> NoReturn:
        self._preload(modules, folder)
        self._seed = folders.read_seed(os.environ["HOME"])
        # The collector would write to every object's page, and each fork would then copy it.
        gc.freeze()
        if modules:  # it costs about five forks, which a template with preloads is made to repay
            linux.use_huge_pages()
        linux.become_subreaper()
        self._children = {}
        watch = processes.ChildWatch()
        waits = select.poll()
        waits.register(watch.fd, select.POLLIN)
        waits.register(self._control, select.POLLIN)
        ready = {"event": "ready", "names": sorted(self._imports.names), "noisy": self._noisy}
        self._control.send(frames.dump({**ready, "uncompiled": _uncompiled()}))
        while True:
            for fd, _ in waits.poll():
                if fd == watch.fd:
                    watch.clear()
                    self._reap()
                    continue
                data, fds, _, _ = socket.recv_fds(self._control, frames.MAX_DATAGRAM, 1)
                if not data:
                    os._exit(0)
                if fds:
                    self._fork(json.loads(data), fds[0], watch)

    def _preload(self, modules: list[str], folder: str | None) -> None:
        if not modules:
            return
        finder: Any = self._imports
        sys.meta_path.insert(0, finder)
        saved = {fd: os.dup(fd) for fd in (1, 2)}
        with tempfile.TemporaryFile() as printed:
            for fd in saved:
                os.dup2(printed.fileno(), fd)
            for module in modules:
                try:
                    os.chdir(folder or ".")
                    self._kernel.preload(module)
                except BaseException as error:
                    _refuse(self._control, error, module)
            self._noisy |= os.fstat(1).st_size > 0
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
        sys.meta_path.remove(finder)

    def _fork(self, request: dict[str, Any], fd: int, watch: processes.ChildWatch) -> None:
        os.set_inheritable(fd, False)
        root = self._confinement.root(request["name"]) if request["op"] == "session" else None
        try:
            with warnings.catch_warnings():  # about BLAS threads, which handle a fork themselves
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = self._confinement.fork() if root else os.fork()
        except OSError as error:
            if root:
                report_failure(fd, error)
            os.close(fd)
            return
        if pid:
            os.close(fd)
            self._children[pid] = root if self._confinement.folders_on_host else None
            return
        try:
            watch.close()
            self._control.close()
            if root is None:
                self._control = socket.socket(fileno=fd)
                self.serve(request["modules"], request["folder"])
            self._become_supervisor(request, root, fd)
            os._exit(0)
        finally:
            os._exit(1)

    def _become_supervisor(self, request: dict[str, Any], root: str, link: int) -> None:
        try:
            self._confinement.enter(root, request["disk"])
            os.setsid()
            folders.write_seed(f"{root}/home", self._seed)
            folders.make_private(root, {**self._links, **request["links"]})
            os.environ.update(HOME=f"{root}/home", TMPDIR=f"{root}/tmp")
            os.chdir(request["folder"] or f"{root}/work")
            os.environ["PWD"] = os.getcwd()
        except OSError as error:
            report_failure(link, error)
            return
        try:
            Supervisor(link, self._kernel, self._confinement, root, request).run()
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
                processes.kill_descendants(spare={0, *self._children})
            if root:
                folders.remove(root)
