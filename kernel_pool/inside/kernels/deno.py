"""Deno's own kernel behind the relay, with exact output and errors that say what happened."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import shutil
import socket
import string
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq

from ..exchange import in_deno
from ..isolation import Isolation
from ..protocol import Key
from . import values
from .connection import Connection, Message
from .relay import Relay
from .words import inspection, word_at

_PRELUDE = Path(__file__).with_name("prelude.js").read_text()
_INSPECTING = "kpool-inspecting-"
_FRAME = re.compile(r"^\s+at (?:async )?(?:(?:new )?(\S+) \()?<anonymous>:(\d+):\d+\)?$")
_BASE64 = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
# The kernel keeps unused imports, so they must take up their lines here too.
_SETTINGS = {"compilerOptions": {"verbatimModuleSyntax": True}}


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
        tool = _CommandLine(self.plan["argv"][0], self.plan["env"], self.isolation)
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


class _CommandLine:
    """Finds an error's line with Deno's command line, which is confined like its kernel.

    The kernel itself reports lines of the code that it generated.
    """

    def __init__(self, deno: str, env: dict[str, str], isolation: Isolation) -> None:
        self._deno = deno
        self._env = {**os.environ, **env}
        self._isolation = isolation

    def syntax_error(self, code: str) -> tuple[str, int] | None:
        try:
            message = json.loads(self._run(code, "lint", "--json"))["errors"][0]["message"]
        except (ValueError, LookupError):
            return None
        where = re.search(r"cell\.ts:(\d+):\d+", message)
        text = message.splitlines()[0].removeprefix("SyntaxError: ")
        return text, int(where[1]) if where else 1

    def failing_line(self, code: str, traceback: list[str]) -> int | None:
        """The deepest line of this cell in a stack trace."""
        # All cells are "<anonymous>", so a function counts only if this cell defines its name.
        found = [match.groups() for line in traceback if (match := _FRAME.match(line))]
        ours = [int(line) for name, line in found if name and _defines(code, name)]
        ours += [int(line) for name, line in found[-1:] if not name]
        if not ours:
            return None
        generated = self._run(code, "transpile", "--source-map", "inline")
        try:
            mappings = json.loads(base64.b64decode(generated.rpartition("base64,")[2]))["mappings"]
            return list(_source_lines(mappings))[ours[0] - 1]
        except (ValueError, LookupError):
            return None

    def _run(self, code: str, *arguments: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (("cell.ts", code), ("deno.json", json.dumps(_SETTINGS))):
                with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
                    file.write(text)
            return subprocess.run(
                [self._deno, *arguments, "cell.ts"],
                cwd=folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                preexec_fn=self._isolation.confine_kernel,
            ).stdout.decode(errors="replace")


def _defines(code: str, qualified: str) -> bool:
    name = re.escape(qualified.rpartition(".")[2])
    forms = rf"(function\*?|class|const|let|var)\s+{name}\b|^\s*(async\s+)?{name}\(.*\{{"
    return bool(re.search(forms, code, re.MULTILINE))


def _source_lines(mappings: str) -> Iterator[int]:
    """For each generated line of a source map, the source line where its last piece came from."""
    line = 1
    for group in mappings.split(";"):
        for segment in group.split(","):
            fields = list(_variable_length_numbers(segment))
            if len(fields) >= 4:
                line += fields[2]
        yield line


def _variable_length_numbers(segment: str) -> Iterator[int]:
    value = shift = 0
    for digit in map(_BASE64.index, segment):
        value |= (digit & 31) << shift
        shift += 5
        if not digit & 32:
            yield -(value >> 1) if value & 1 else value >> 1
            value = shift = 0
