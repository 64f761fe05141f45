"""The life of one container, on threads of its own, since the SDK blocks."""

import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ..base import CannotStart
from . import daemon

_CHUNK = struct.Struct(">B3xI")  # the stream, and the length of what follows
_STDOUT = 1
_LOG_KEPT = 4096
_EVENTS_LAG = 1.0  # seconds


class Container:
    """Input and output have a connection each: TLS and Windows' pipes cannot do both at once."""

    def __init__(
        self,
        api: Any,
        config: dict[str, Any],
        on_output: Callable[[bytes], None],
        on_end: Callable[[bool], None],
    ) -> None:
        """Both are called on a thread of ours, and `on_output` may block it. `on_end` comes when
        the container's processes are gone, and is told whether they ran out of memory.
        """
        self._api = api
        self._config = config
        self._on_output = on_output
        self._on_end = on_end
        self._id: str | None = None
        self._log = b""
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued = self._sent = 0
        self._wanted = True
        self._dismissed = threading.Event()
        self._reader = threading.Thread(target=self._live, name="kpool-container", daemon=True)
        self._reader.start()

    @property
    def gone(self) -> bool:
        return not self._reader.is_alive()

    @property
    def last_words(self) -> str:
        """The last line that the engine or the container's own programs printed."""
        lines = self._log.decode(errors="replace").strip().splitlines()
        return lines[-1][:600] if lines else "it ended without a word"

    def write(self, data: bytes) -> int:
        """Returns the number of bytes that are still to be sent."""
        self._queued += len(data)
        self._input.put(data)
        return self._queued - self._sent

    def allow_tasks(self, extra: int) -> None:
        """Put its limit of processes so far above the first. It blocks, and raises CannotStart."""
        api = self._api
        if most := self._config["HostConfig"].get("PidsLimit"):
            with daemon.explained("the engine cannot raise its limit of processes"):
                url = f"{api.base_url}/v{api.api_version}/containers/{self._id}/update"
                wanted = {"PidsLimit": min(most + extra, 1 << 22)}  # which the SDK cannot send
                api.post(url, json=wanted, timeout=api.timeout).raise_for_status()

    def end_input(self) -> None:
        self._wanted = False
        self._input.put(None)

    def kill(self) -> None:
        self.end_input()
        self._dismissed.set()

    def _live(self) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                with daemon.explained("cannot start a container"):
                    self._run(cleanup)
            except CannotStart as error:
                self._log += f"\n{error}".encode()
            finally:
                self._on_end(self._wanted and self._ran_out_of_memory())

    def _run(self, cleanup: contextlib.ExitStack) -> None:
        api = self._api
        self._id = container = api.create_container_from_config(self._config)["Id"]
        cleanup.callback(daemon.remove, api, container)
        output = self._attach(cleanup, stdout=1, stderr=1)
        source = self._attach(cleanup, stdin=1)
        if not self._wanted:
            return
        api.start(container)
        # The writer may be stuck on a container that reads nothing, so a third thread does this.
        for work, argument in ((self._write_all, source), (self._remove_on_call, container)):
            thread = threading.Thread(target=work, args=(argument,), name="kpool-container")
            thread.daemon = True
            thread.start()
            cleanup.callback(thread.join)
        cleanup.callback(self.kill)
        cleanup.callback(_shut, source)
        self._read_all(output)

    def _attach(self, cleanup: contextlib.ExitStack, **streams: int) -> Any:
        handle = self._api.attach_socket(self._id, {**streams, "stream": 1})
        if response := getattr(handle, "_response", None):
            cleanup.callback(response.close)
        sock = getattr(handle, "_sock", handle)
        sock.settimeout(None)
        cleanup.callback(_shut, sock)
        return sock

    def _read_all(self, sock: Any) -> None:
        pending = bytearray()
        while data := sock.recv(256 * 1024):
            pending += data
            output = bytearray()
            while len(pending) >= _CHUNK.size:
                stream, length = _CHUNK.unpack_from(pending)
                if len(pending) < (end := _CHUNK.size + length):
                    break
                if stream == _STDOUT:
                    output += pending[_CHUNK.size : end]
                else:
                    self._log = (self._log + pending[_CHUNK.size : end])[-_LOG_KEPT:]
                del pending[:end]
            if output:
                self._on_output(bytes(output))

    def _write_all(self, sock: Any) -> None:
        with contextlib.suppress(Exception):  # each transport has its own; the reader sees the end
            while (data := self._input.get()) is not None:
                sock.sendall(data)
                self._sent += len(data)
        _shut(sock)

    def _remove_on_call(self, container: str) -> None:
        self._dismissed.wait()
        daemon.remove(self._api, container)

    def _ran_out_of_memory(self) -> bool:
        """The container has removed itself, so only the engine's events can say. They come a
        little after the end of its output.
        """
        if self._id:
            with contextlib.suppress(CannotStart, ValueError), daemon.explained("no events"):
                now = datetime.fromisoformat(self._api.info()["SystemTime"]).timestamp()
                wanted = {"container": self._id, "event": ["oom", "destroy"]}
                until = f"{now + _EVENTS_LAG:.6f}"
                events = self._api.events(since=1, until=until, filters=wanted, decode=True)
                try:
                    return next(events, {}).get("Action") == "oom"
                finally:
                    with contextlib.suppress(Exception):  # the SDK cannot close one over ssh
                        events.close()
        return False


def _shut(sock: Any) -> None:
    with contextlib.suppress(Exception):
        if isinstance(sock, socket.socket):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)  # beneath any TLS, which is not ours now
        else:
            sock.close()
