"""Prints what came of a cell, so that neither a terminal nor a CI runner obeys any of it."""

import sys
from collections.abc import Sequence
from typing import Protocol, TextIO

from ..formats.terminal import inert, inert_json, one_line, without_colour
from ..result import CellError, Finding, Output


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


def write(stream: TextIO, text: str) -> None:
    stream.buffer.write(inert(text).encode(stream.encoding, "replace"))
    stream.flush()


def show(output: Output) -> None:
    kind = output["output_type"]
    if kind == "stream":
        write(getattr(sys, output["name"]), output["text"])
    elif kind == "error":
        if (output["ename"], output["evalue"]) in (("SystemExit", "0"), ("SystemExit", "")):
            return
        text = "\n".join(output["traceback"]).strip() or f"{output['ename']}: {output['evalue']}"
        write(sys.stderr, f"{text if sys.stderr.isatty() else without_colour(text)}\n")
    else:
        text = output["data"].get("text/plain") or f"<{', '.join(output['data'])}>"
        write(sys.stdout, f"{text}\n")


def summarise(ended: Ended, ok: bool) -> None:
    for finding in ended.findings:
        print(f"kpool: {one_line(finding._line)}", file=sys.stderr)
    if not ok:
        where = f" at line {ended.error.line}" if ended.error and ended.error.line else ""
        print(f"kpool: {ended.status}{where}: {one_line(ended.message)}", file=sys.stderr)


def document(text: str) -> None:
    """JSON, in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(inert_json(text).encode() + b"\n")
    sys.stdout.flush()
