"""Keeps a language server running, and asks it for a text's diagnostics."""

import contextlib
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .programs import ToolFailed, environment

_CAPABILITIES = {
    "general": {"positionEncodings": ["utf-32", "utf-16"]},
    "textDocument": {"diagnostic": {"dynamicRegistration": True}},
    "workspace": {"configuration": True},
}
_PATIENCE = 60
_CANCELLED = (-32800, -32801, -32802)


class LanguageServer:
    """A server in an empty folder, started on first use and after a failure. Threads take turns."""

    def __init__(
        self,
        tool: str,
        command: Sequence[str],
        options: Mapping[str, Any] | None = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        self._tool, self._command = tool, command
        self._options, self._files = options, files or {}
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._uri, self._count, self._began = "", 0, 0.0

    def diagnose(self, text: str) -> list[dict[str, Any]]:
        with self._taking_turn():
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                return self._diagnose(text)
            except (OSError, ValueError, LookupError, TypeError) as error:
                self._stop()
                raise ToolFailed(f"{self._tool}'s language server failed: {error}") from None

    def close(self) -> None:
        with self._taking_turn(patience=3):
            self._stop()

    @contextlib.contextmanager
    def _taking_turn(self, patience: float = _PATIENCE) -> Iterator[None]:
        """Hold the lock. If another call has held it too long, end that call first."""
        while not self._turn.acquire(timeout=0.5):
            if time.monotonic() - self._began > patience:
                self._kill()
        try:
            self._began = time.monotonic()
            yield
        finally:
            self._turn.release()

    def _kill(self) -> None:
        if process := self._process:
            process.kill()

    def _start(self) -> None:
        self._stop()
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kpool-")))
        for name, text in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
        process = subprocess.Popen(
            self._command,
            cwd=folder,
            # It finds no interpreter to run, and what it leaves when killed goes with the folder.
            env=environment(PATH=str(folder), TMPDIR=str(folder)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the host; this ends when its input does
        )
        self._process = self._cleanup.enter_context(process)
        self._uri = (folder / "cell.py").as_uri()
        about = {"capabilities": _CAPABILITIES, "initializationOptions": self._options}
        folders = [{"uri": folder.as_uri(), "name": "cells"}]
        self._ask("initialize", processId=None, rootUri=None, workspaceFolders=folders, **about)
        self._send(method="initialized", params={})
        opened = {"uri": self._uri, "languageId": "python", "version": 0, "text": ""}
        self._send(method="textDocument/didOpen", params={"textDocument": opened})

    def _stop(self) -> None:
        self._kill()
        self._process = None
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def _diagnose(self, text: str) -> list[dict[str, Any]]:
        document = {"uri": self._uri, "version": self._count + 1}
        change = {"textDocument": document, "contentChanges": [{"text": text}]}
        self._send(method="textDocument/didChange", params=change)
        for _ in range(20):
            if report := self._ask("textDocument/diagnostic", textDocument={"uri": self._uri}):
                return report["items"]
        raise ValueError("it cancelled the request 20 times in a row")

    def _ask(self, method: str, **params: Any) -> Any:
        """Send a request and return its result, or None if the server wants to be asked again."""
        self._count += 1
        self._send(id=self._count, method=method, params=params)
        while "method" in (message := self._receive()) or message.get("id") != self._count:
            if "method" in message and "id" in message:
                wanted = (message.get("params") or {}).get("items")
                self._send(id=message["id"], result=wanted and [None] * len(wanted))
        if (error := message.get("error")) and error["code"] not in _CANCELLED:
            raise ValueError(error["message"])
        return message.get("result")

    def _send(self, **message: Any) -> None:
        assert self._process and self._process.stdin
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._process.stdin.flush()

    def _receive(self) -> dict[str, Any]:
        assert self._process and self._process.stdout
        size = 0
        while (header := self._process.stdout.readline()).strip():
            if header.lower().startswith(b"content-length:"):
                size = int(header.partition(b":")[2])
        if not size:
            raise ValueError("its process exited before it answered")
        return json.loads(self._process.stdout.read(size))
