"""The unmodified ipykernel, behind the relay."""

from __future__ import annotations

import ast
import contextlib
import re
from typing import Any

from ..exchange import in_python
from ..protocol import Key
from . import values
from .connection import Message
from .relay import Relay

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class StockRelay(Relay):
    """The relay sees only what the kernel prints, and reads the value and the line from that."""

    shown: str | None = None

    def prepare(self) -> None:
        for module in self.plan["preload"]:
            self.run_quietly(f"__import__({module!r})")

    def code_for_value_file(self, path: str) -> str:
        return in_python.code_for(path)

    def relay_output(self, message: Message) -> None:
        if message["msg_type"] == "execute_result":
            self.shown = message["content"]["data"].get("text/plain")
        super().relay_output(message)

    def explain(self, request: Message, reply: Message) -> None:
        content = reply["content"]
        facts = reply["metadata"][Key.FACTS] = {}
        shown, self.shown = self.shown, None
        if shown and len(shown) <= values.MAX_TEXT:
            facts["value"] = values.plain(_literal(shown))
        if content["status"] != "error":
            return
        if content["ename"] == "SystemExit":
            text = content["evalue"][:20]
            facts["exit_code"] = values.exit_code(
                _literal(text) if text.lstrip("-").isdigit() else text or None
            )
        trace = _COLOUR.sub("", "\n".join(content["traceback"]))
        if lines := re.findall(rf"In\s?\[{content['execution_count']}\](?:, line |:)(\d+)", trace):
            code = request["content"]["code"]
            facts["line"] = int(lines[-1]) + code[: len(code) - len(code.lstrip())].count("\n")


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return None


def build(plan: dict[str, Any]) -> StockRelay:
    return StockRelay(plan)
