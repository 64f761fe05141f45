"""Deno's own kernel behind the relay, with exact output and errors that say what happened."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import shutil
import socket
from pathlib import Path
from typing import Any

import zmq

from ..exchange import in_deno
from ..isolation import Isolation
from ..protocol import Key
from . import deno_errors, values
from .connection import Connection, Message
from .relay import Relay
from .words import inspection, word_at

_PRELUDE = Path(__file__).with_name("prelude.js").read_text()
_INSPECTING = "kpool-inspecting-"


class DenoRelay(Relay):
    _value: Any = None
    _uncaught: Message | None = None

    def serve(self, connection: Connection, isolation: Isolation) -> None:
        self._socket, self._theirs = socket.socketpair()
        self._received = bytearray()
        self._latest: Message = {}
        self._inspections: dict[str, Message] = {}
        self.pass_fds = [self._theirs.fileno()]
        # V8 would otherwise take its limit from the machine, and collect too late for ours.
        heap = f"--max-old-space-size={max(connection.memory_limit >> 20, 64)}"
        flags = ",".join(filter(None, (heap, os.environ.get("DENO_V8_FLAGS"))))
        self.plan["env"]["DENO_V8_FLAGS"] = flags
        if registries := os.environ.get("KPOOL_NPMRC"):
            with contextlib.suppress(OSError), open(os.path.expanduser("~/.npmrc"), "x") as file:
                file.write(registries)
        if fetched := self.plan.get("fetched"):
            _adopt(fetched, self.plan["may_fetch"])
        super().serve(connection, isolation)

    def prepare(self) -> None:
        self.waits.register(self._socket.fileno(), zmq.POLLIN)
        self.run_quietly(f"({_PRELUDE})({self._theirs.fileno()});")

    def code_for_value_file(self, path: str) -> str:
        return in_deno.code_for(path)

    def on_readable(self, fd: int) -> None:
        data = self._socket.recv(1 << 20)
        self._received += data
        if not data.endswith(b"\n"):
            return
        # An interrupt can leave half a line in front of a whole one.
        line, self._received = self._received[self._received.rfind(b"\x1e") + 1 :], bytearray()
        told = json.loads(line)
        self._latest = self.cell or self._latest
        if told["type"] == "description":
            self._described(**told["content"])
        elif told["type"] == "value":
            self._value = values.plain(told["content"])
        else:
            if told["type"] == "error" and self.cell:  # uncaught, so it would have ended a script
                self._uncaught = told["content"]
            message = self.session.msg(told["type"], told["content"], self._latest)
            buffers = [base64.b64decode(buffer) for buffer in told["buffers"]]
            self.relay_output({**message, "metadata": told["metadata"], "buffers": buffers})
        self._socket.send(b".")

    def explain(self, request: Message, reply: Message) -> None:
        content = reply["content"]
        facts = reply["metadata"][Key.FACTS] = {"value": self._value}
        uncaught, self._uncaught, self._value = self._uncaught, None, None
        if uncaught and content["status"] == "ok":
            content.update(uncaught, status="error")
        if content["status"] != "error":
            return
        code = request["content"]["code"]
        tool = deno_errors.Tool(self.plan["argv"][0], self.plan["env"], self.isolation)
        if content["traceback"] or content["evalue"] != "Execution failed":
            facts["line"] = tool.failing_line(code, content["traceback"])
            return
        # Deno says no more than that for these three, and shows nothing.
        if self.interrupted:
            name, message = "KeyboardInterrupt", "the cell was interrupted"
        elif problem := tool.syntax_error(code):
            name, (message, facts["line"]) = "SyntaxError", problem
        elif remote := self._first_remote(code):
            name, message = "ImportError", f"could not fetch {remote[1]}"
            facts["line"] = code.count("\n", 0, remote.start()) + 1
        else:
            name, message = content["ename"], content["evalue"]
        error = {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
        content.update(error)
        self.send("iopub", self.session.msg("error", error, request))

    def to_kernel(self, message: Message) -> None:
        """Deno finds nothing when it is asked to inspect, so a silent cell does that."""
        content = message["content"]
        if message["msg_type"] == "inspect_request" and type(content.get("cursor_pos")) is int:
            name = word_at(str(content.get("code")), content["cursor_pos"], r"[\w$.]").strip(".")
            key = f"{_INSPECTING}{message['msg_id']}"
            self._inspections[key] = message
            code = f"Deno[Deno.internal].jupyter.describe(...{json.dumps([key, name or '?'])})"
            self.send_quietly(code, key)
        else:
            super().to_kernel(message)

    def from_kernel(self, channel: str, message: Message) -> None:
        if not message["parent_header"].get("msg_id", "").startswith(_INSPECTING):
            super().from_kernel(channel, message)

    def _described(self, id: str, text: str) -> None:
        if request := self._inspections.pop(id, None):
            for channel, kind, content in (
                ("iopub", "status", {"execution_state": "busy"}),
                ("shell", "inspect_reply", inspection(text)),
                ("iopub", "status", {"execution_state": "idle"}),
            ):
                self.send(channel, self.session.msg(kind, content, request))

    def _first_remote(self, code: str) -> re.Match[str] | None:
        found = re.finditer(r"""["']((?:npm:|jsr:|https?://)[^"']+)["']""", code)
        return next((each for each in found if each[1] not in self.plan.get("imports", ())), None)


def _adopt(fetched: str, may_fetch: bool) -> None:
    """Put the imports that were fetched ahead in Deno's cache. Only a copy can take more."""
    cache = os.environ.get("DENO_DIR") or os.path.expanduser("~/.cache/deno")
    os.makedirs(cache, exist_ok=True)
    for name in ("npm", "remote"):
        source, target = f"{fetched}/{name}", f"{cache}/{name}"
        if os.path.isdir(source) and not os.path.lexists(target):
            (shutil.copytree if may_fetch else os.symlink)(source, target)


def build(plan: dict[str, Any]) -> DenoRelay:
    if not shutil.which(plan["argv"][0]):
        raise ModuleNotFoundError("Deno is not on PATH", name="deno")
    return DenoRelay(plan)
