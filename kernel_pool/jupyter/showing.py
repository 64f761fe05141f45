"""One cell as front ends see it: its messages, what the hooks found, and how it ended."""

import html
from datetime import UTC, datetime
from typing import Any

from ..errors import KernelPoolError
from ..inside.protocol import Message
from ..result import Finding, Result
from ..session.session import AsyncSession
from . import masking
from .messages import Asked, Voice, failure

_NAMES = {
    "crashed": "KernelDied",
    "out_of_memory": "OutOfMemory",
    "timeout": "Timeout",
    "rejected": "Rejected",
    "interrupted": "KeyboardInterrupt",
}
_COLOURS = {"info": "#4b7fc4", "warning": "#b97d00", "error": "#d8433b"}
_MAX_FINDINGS = 100


class Showing:
    def __init__(self, voice: Voice, code: str, asked: Asked | None) -> None:
        """`asked` is None for a cell that came by another door."""
        self.parent = asked.header if asked else voice.session.msg_header("execute_request")
        self.started = datetime.now(UTC)
        self.interrupted = False
        self.count: int | None = None
        self.error: Message | None = None
        """The last that was shown."""
        self._voice, self._code, self._asked = voice, code, asked
        self._silent = bool(asked and asked.content.get("silent"))
        self._begun = self._echoed = False

    def begin(self) -> None:
        if not self._begun:
            self._begun, self.started = True, datetime.now(UTC)
            self._voice.status("busy", self.parent)

    def end(self) -> None:
        if self._begun:
            self._voice.status("idle", self.parent)

    async def show(self, session: AsyncSession, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == "input_request":
            if self._asked:
                prompt = await masking.text(session, content.get("prompt"))
                hidden = content.get("password") is True
                self._voice.prompt(self._asked, {"prompt": prompt, "password": hidden})
            return
        if kind == "execute_input":  # hooks and magics change the code, and may run two kernels
            if self._echoed:
                return
            self._echoed, content = True, {**content, "code": self._code}
            self.count = count if type(count := content.get("execution_count")) is int else None
        elif kind == "error":
            self.error = {key: content[key] for key in ("ename", "evalue", "traceback")}
        self._voice.publish(kind, content, self.parent, message)

    def explain(self, result: Result, advice: str = "") -> None:
        """Show what the result has to say that the kernel has not said."""
        said = _unsaid(result)
        if not result.ok and (self.error is None or result.status in ("crashed", "rejected")):
            if result.status == "error" and result.error:
                self._fail(result.error.name, result.error.message)
            else:
                self._fail(_NAMES.get(result.status, "Error"), result.message)
                said = ""
        if self._silent:
            return
        if said or advice:
            self._voice.note("\n".join(filter(None, (said, advice))), self.parent)
        if result.findings:
            self._voice.publish("display_data", _display(result.findings), self.parent)

    def refuse(self, error: KernelPoolError) -> None:
        self.begin()
        self._fail(type(error).__name__, str(error))

    def _fail(self, name: str, message: str) -> None:
        self.error = failure(name, message)
        self._voice.publish("error", self.error, self.parent)


def _unsaid(result: Result) -> str:
    """The result's message, without what the traceback has."""
    if result.status == "interrupted" and not (result.state_lost or result.rolled_back):
        return ""
    if result.status != "error" or not result.error:
        return result.message
    return result.message.removeprefix(result.error._headline.rstrip(".")).lstrip(". ")


def _display(findings: list[Finding]) -> dict[str, Any]:
    lines = [each._line for each in findings[:_MAX_FINDINGS]]
    rows = [
        f'<div style="border-left: 3px solid {_COLOURS[each.severity]}; padding-left: 0.5em">'
        f"<code>{html.escape(line)}</code></div>"
        for each, line in zip(findings, lines, strict=False)
    ]
    if more := len(findings) - len(lines):
        lines.append(f"and {more:,} more")
        rows.append(f"<div>{lines[-1]}</div>")
    data = {"text/plain": "\n".join(lines), "text/html": "".join(rows)}
    return {"data": data, "metadata": {}, "transient": {}}
