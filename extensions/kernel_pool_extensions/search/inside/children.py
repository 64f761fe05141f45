"""The kernel's side: it forks a child for each trial or search, and passes JSON to and fro."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import json
import os
import signal
import socket
import sys
import time
import traceback
from typing import Any

from . import mirror
from .collecting import suits_pytest


class Link:
    """Lines of JSON over a socket."""

    def __init__(self, end: socket.socket) -> None:
        self.end, self._heard = end, bytearray()

    def send(self, message: Any) -> None:
        self.end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float | None = None) -> Any:
        """None if nothing came in time. Raises EOFError if nothing will."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self._heard.endswith(b"\n"):
            self.end.settimeout(deadline and max(deadline - time.monotonic(), 0.001))
            try:
                data = self.end.recv(1 << 20)
            except socket.timeout:
                return None
            if not data:
                raise EOFError
            self._heard += data
        message, self._heard = json.loads(self._heard), bytearray()
        return message


_children: dict[str, tuple[int, Link, dict[str, bytes | None]]] = {}


def start(key: str, role: str, text: str) -> None:
    """Write the order's files, and have a child run `serve` of the module `role`."""
    order = json.loads(text)
    module = importlib.import_module(f"{__package__}.{role}")
    for name in ("path", "test_path"):
        order[name] = os.path.abspath(order[name])
    files = {os.path.abspath(name): mirror.encoded(code) for name, code in order["files"].items()}
    if order["test_path"] not in files and not os.path.isfile(order["test_path"]):
        raise FileNotFoundError(f"there is no {os.path.relpath(order['test_path'])}")
    before = {path: mirror.replace(path, data) for path, data in files.items()}
    if suits_pytest(order["test_path"]):
        preload()
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        _children[key] = pid, Link(ours), before
        return
    link = Link(theirs)
    try:
        _leave_the_kernel(theirs.fileno())
        mirror.prefer_mirror(order["path"], order["test_path"])
        module.serve(order, link)
    except BaseException:
        link.send({"failure": traceback.format_exc()[-1000:]})
    finally:
        os._exit(0)


@functools.lru_cache(1)
def preload() -> None:
    """Once, for all the children. Pytest's plugins can take longer to import than tests to run."""
    if not importlib.util.find_spec("pytest"):
        return
    importlib.import_module("pytest")
    for package in importlib.metadata.distributions():
        for entry in package.entry_points:
            if entry.group == "pytest11":
                with contextlib.suppress(Exception):  # pytest will say what is wrong
                    entry.load()


def exchange(key: str, text: str | None, seconds: float) -> dict[str, Any]:
    """Send the text, if there is any, and wait for the child's next message."""
    link = _children[key][1]
    try:
        if text is not None:
            link.end.settimeout(30)
            link.end.sendall(text.encode() + b"\n")
        message = link.receive(seconds)
    except (EOFError, OSError, ValueError):
        return {"ended": True}
    return message if message and "failure" in message else {"message": message}


def stop(key: str) -> None:
    """End the child and all that it started, and put the files back."""
    pid, link, before = _children.pop(key)
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    link.end.close()
    for path, data in before.items():
        mirror.replace(path, data)


def _leave_the_kernel(kept: int) -> None:
    os.setsid()
    gc.freeze()  # also so that nothing of the kernel's closes a descriptor that has been reused
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGVTALRM):
        signal.signal(number, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(nothing, number)
    os.closerange(3, kept)
    os.closerange(kept + 1, 4096)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = open(1, "w", errors="replace", closefd=False)  # noqa: SIM115
    sys.displayhook, sys.excepthook = sys.__displayhook__, sys.__excepthook__
    builtins.input = _input
    if events := sys.modules.get("asyncio.events"):
        events._set_running_loop(None)


def _input(prompt: object = "") -> str:
    """The kernel's own would ask the host."""
    sys.stdout.write(str(prompt))
    if not (line := sys.stdin.readline()):
        raise EOFError("EOF when reading a line")
    return line.removesuffix("\n")
