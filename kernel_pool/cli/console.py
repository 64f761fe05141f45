"""Reads a command's code, and prints so that neither a terminal nor a CI runner obeys any text."""

import sys
from collections.abc import Sequence
from typing import Protocol, TextIO

from ..errors import InvalidRequest
from ..formats.terminal import inert, inert_json, one_line, without_colour
from ..formats.text_file import read_text
from ..policy import Policy
from ..result import CellError, Finding, Output
from ..session.run import MAX_INPUT


class Ended(Protocol):
    """A `Result`, or a report of the same shape."""

    @property
    def status(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def error(self) -> CellError | None: ...
    @property
    def findings(self) -> Sequence[Finding]: ...


def read_code(name: str, remedy: str = "check its name") -> str:
    """Read the code in a file, or on standard input if `name` is `-`. Raises InvalidRequest.

    `remedy` ends the error's message if the file cannot be opened.
    """
    try:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
            data = file.read(4 * MAX_INPUT + 1)
        if len(data) > 4 * MAX_INPUT:
            raise InvalidRequest(f"{name} is over {MAX_INPUT:,} characters; put its data in a file")
        return read_text(data, keep_ends=True).replace("\r\n", "\n")
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}; {remedy}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8"
        ) from None


def print_text(stream: TextIO, text: str) -> None:
    """Write text at once, with control characters spelled out. Colour stays."""
    stream.buffer.write(inert(text).encode(stream.encoding, "replace"))
    stream.flush()


def print_output(output: Output) -> None:
    """Print one output of a cell, as `kpool exec` does. It suits `on_output`."""
    kind = output["output_type"]
    if kind == "stream":
        print_text(getattr(sys, output["name"]), output["text"])
    elif kind == "error":
        if (output["ename"], output["evalue"]) in (("SystemExit", "0"), ("SystemExit", "")):
            return
        text = "\n".join(output["traceback"]).strip() or f"{output['ename']}: {output['evalue']}"
        print_text(sys.stderr, f"{text if sys.stderr.isatty() else without_colour(text)}\n")
    else:
        text = output["data"].get("text/plain") or f"<{', '.join(output['data'])}>"
        print_text(sys.stdout, f"{text}\n")


def print_outcome(ended: Ended, ok: bool) -> None:
    """Print a result's findings on standard error and, unless `ok`, why it failed."""
    for finding in ended.findings:
        print(f"kpool: {one_line(finding.headline)}", file=sys.stderr)
    if not ok:
        where = f" at line {ended.error.line}" if ended.error and ended.error.line else ""
        print(f"kpool: {ended.status}{where}: {one_line(ended.message)}", file=sys.stderr)


def print_json(text: str) -> None:
    """Print a JSON document, in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(inert_json(text).encode() + b"\n")
    sys.stdout.flush()


def reach(policy: Policy, hooks: Sequence[str], folder: str) -> list[str]:
    """Lines that say what sessions under this policy can reach.

    `folder` describes where they work, if the policy names no working folder.
    """
    files = [f"{policy.workdir} as the working folder" if policy.workdir else folder]
    files += [f"{path}, writable" for path in policy.write]
    files += [f"{path}, read-only" for path in policy.read]
    hosts = ", ".join(policy.allow_hosts)
    time = f"{policy.timeout:g} s for a cell" if policy.timeout else "no time limit"
    rows = {
        "Sandbox": policy.sandbox,
        "Files": "; ".join(files),
        "Network": "all" if policy.network else hosts or "none",
        "Variables": ", ".join(policy.env) or "none",
        "Python": policy.image or policy.python or sys.executable,
        "Packages": ", ".join(policy.packages),
        "Limits": f"{policy.memory_mb:,} MB of memory, {policy.processes} processes, {time}",
        "Hooks": ", ".join(hooks) or "none",
    }
    if policy.sandbox == "none":
        rows |= dict.fromkeys(("Files", "Network"), "all that you can, as there is no sandbox")
    return [f"  {name:10} {one_line(text)}" for name, text in rows.items() if text]
