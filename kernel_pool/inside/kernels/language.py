"""What the bash and SQL kernels have in common."""

from __future__ import annotations

import signal
from typing import Any

from ipykernel.kernelbase import Kernel

from ..protocol import Key
from .connection import Message


class CellError(Exception):
    def __init__(self, name: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.message = message
        self.line = line


class LanguageKernel(Kernel):
    implementation = "kpool"
    implementation_version = "1"
    facts: Message  # for the reply's metadata: value, exit_code, state_lost
    asked: Message  # the request's metadata
    interrupted = False

    def run(self, code: str) -> None:
        """Run a cell, publish what it shows, and raise CellError if it fails or is interrupted."""
        raise NotImplementedError

    def exchange(self, path: str) -> None:
        """Answer the value file at `path`. It raises as `run` does."""
        raise NotImplementedError

    def publish(self, msg_type: str, content: Message) -> None:
        self.send_response(self.iopub_socket, msg_type, content)

    async def do_execute(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, code: str, silent: bool, **_: Any
    ) -> Message:
        self.facts = {}
        self.interrupted = False
        reply = {"execution_count": self.execution_count}
        handler = signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            self.asked = request_metadata(self)
            if path := self.asked.get(Key.VALUE_FILE):
                self.exchange(path)
            else:
                self.run(code)
        except CellError as error:
            self.facts["line"] = error.line
            content = {
                "ename": error.name,
                "evalue": error.message,
                "traceback": f"{error.name}: {error.message}".splitlines(),
            }
            self.publish("error", content)
            return {"status": "error", **content, **reply}
        finally:
            signal.signal(signal.SIGINT, handler)
        return {"status": "ok", "payload": [], "user_expressions": {}, **reply}

    def _on_interrupt(self, *_: Any) -> None:
        self.interrupted = True

    def finish_metadata(self, parent: Message, metadata: Message, reply_content: Message) -> Any:
        return {**metadata, Key.FACTS: self.facts}


def request_metadata(kernel: Any) -> Message:
    return kernel.get_parent("shell")["metadata"]
