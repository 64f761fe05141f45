"""Gathers a cell's outputs, and makes its `Result`."""

import re
from typing import Any

from ..kernels.events import Exited
from ..kernels.execution import Execution
from ..kernels.kernel import describe
from ..policy import Policy
from ..result import CellError, Output, Usage

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# A request for memory that was refused, before it could cost the kernel its life.
_NO_MEMORY = re.compile(
    r"^((_Array|Arrow)?MemoryError|OutOfMemoryException):|^RangeError: Array buffer allocation"
)
_NO_MEMORY_LEFT = re.compile(r"Fatal (JavaScript|process) out of memory|x\w*alloc: cannot allocate")


class Outcome:
    """`fields` are those of the `Result`, filled in as the cell goes."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {"status": "ok"}
        self.shown_error: Output | None = None
        self._streams: dict[str, list[str]] = {"stdout": [], "stderr": []}

    def add(self, output: Output) -> None:
        kind = output["output_type"]
        if kind == "stream":
            self._streams[output["name"]].append(output["text"])
        elif kind == "execute_result":
            self.fields["text"] = output["data"].get("text/plain")
        elif kind == "error":
            self.shown_error = output

    def stream(self, name: str) -> str:
        return "".join(self._streams[name])

    def note(self, sentence: str) -> None:
        if sentence:
            earlier = self.fields.get("message", "")
            self.fields["message"] = f"{earlier.rstrip('.')}. {sentence}" if earlier else sentence

    def fail(self, status: str, message: str) -> None:
        exit_code = self.fields.get("exit_code") or 1
        self.fields.update(status=status, message=message, exit_code=exit_code)

    def record_reply(self, execution: Execution, error: Output | None, exit_is_ok: bool) -> None:
        """`error` is the failure that the reply reports, as the hooks let it be seen."""
        summary = execution.summary
        self.fields["files"] = summary.files
        self.fields["truncated"] = self.fields.get("truncated", False) or summary.truncated
        self.fields["usage"] = Usage(
            wall_ms=execution.wall_ms, cpu_ms=summary.cpu_ms, peak_memory_mb=summary.peak_memory_mb
        )
        if execution.reply is None:
            return
        facts = execution.reply["metadata"].get("kpool")
        facts = facts if isinstance(facts, dict) else {}
        if facts.get("state_lost") is True:
            self.fields["state_lost"] = True
        exit_code = _whole_number(facts.get("exit_code"))
        if execution.reply["content"].get("status") == "ok":
            self.fields.setdefault("value", facts.get("value"))
        elif not (exit_code == 0 and exit_is_ok):
            error = error or {"ename": "Error", "evalue": "the kernel refused the cell"}
            self.fields["exit_code"] = exit_code
            self.record_error(error, facts.get("line"))

    def record_error(self, error: Output, line: object) -> None:
        failure = self.fields["error"] = CellError(
            name=error["ename"],
            message=error["evalue"],
            traceback=_ESCAPES.sub("", "\n".join(error.get("traceback", ()))),
            line=_whole_number(line),
        )
        self.fail("error", failure._headline)

    def record_ending(
        self,
        execution: Execution,
        timeout: float | None,
        policy: Policy,
        *,
        exit_is_ok: bool,
        atomic: bool,
    ) -> None:
        """What becomes of the state after an `atomic` cell fails is for the caller to say."""
        exited = execution.exited
        lost = "The kernel was replaced, so its state is lost"
        state = lost if exited or self.fields.get("state_lost") else "Its state is kept"
        state = "" if atomic else f". {state}"
        if exited:
            self.fields["state_lost"] = True
        error = self.fields.get("error")
        refused = error and _NO_MEMORY.search(f"{error.name}: {error.message[:200]}")
        if exited and exited.cause is None and exited.returncode:
            refused = _NO_MEMORY_LEFT.search(self.stream("stderr")[-20_000:])
        if (exited and exited.cause == "memory") or refused:
            peak = execution.summary.peak_memory_mb
            self.fail(
                "out_of_memory",
                f"the session ran out of memory at a peak of {peak:.0f} MB, with a limit of "
                f"{policy.memory_mb} MB; raise --memory (memory_mb=){state}",
            )
        elif execution.timed_out:
            remedy = "raise --timeout (timeout=)"
            self.fail("timeout", f"the cell ran past its limit of {timeout:g} s; {remedy}{state}")
        elif execution.interrupted and (exited or self.fields["status"] != "ok"):
            self.fail("interrupted", f"the cell was interrupted{state}")
        elif exited and exited.returncode == 0 and exit_is_ok:
            self.note(lost)
        elif exited:
            if code := exited.returncode:
                self.fields["exit_code"] = code if code > 0 else 128 - code
            self.fail("crashed", f"the kernel died: {describe(exited)}{state}")
        elif execution.reply is None:
            self.fail("error", "the kernel ended the cell without a reply")
        elif self.fields.get("state_lost"):
            self.note(lost)
        if exited and exited.removed:
            self.note(removal(exited))


def removal(exited: Exited) -> str:
    names = ", ".join(exited.removed[:5]) + (" and more" if exited.removed[5:] else "")
    return f"To make room, its largest private files were removed: {names}" if names else ""


def _whole_number(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 32 else None
