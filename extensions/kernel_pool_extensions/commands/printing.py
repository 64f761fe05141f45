"""Prints the commands' output, and asks the user for approval."""

import json
import shutil
import sys
from collections.abc import Callable
from typing import Any, TextIO

from pydantic import BaseModel

from kernel_pool.sdk import mask
from kernel_pool.sdk.cli import print_text
from kernel_pool.sdk.text import inert_json, log_line, one_line


def text(said: object, stream: TextIO | None = None) -> None:
    lines = mask(str(said)).split("\n")
    print_text(stream or sys.stdout, "".join(f"{log_line(line)}\n" for line in lines))


def code(source: str) -> None:
    """Print code. Its control characters are escaped, but nothing is masked."""
    print_text(sys.stdout, source)


def remark(line: str) -> None:
    print(f"kpool: {one_line(line)}", file=sys.stderr)


def document(data: Any) -> None:
    """Print JSON text, or data as JSON, escaped so that no CI runner takes it for a command."""
    written = data if isinstance(data, str) else json.dumps(data, default=_as_data)
    sys.stdout.buffer.write(f"{inert_json(written)}\n".encode())
    sys.stdout.flush()


def _as_data(value: object) -> object:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else repr(value)


def either(as_json: bool, data: Any, said: object) -> None:
    if as_json:
        document(data)
    else:
        text(said)


def exactly(content: str) -> None:
    """Print a file or a diff byte for byte. Only on a terminal are control characters escaped."""
    if sys.stdout.isatty():
        code(content)
    else:
        sys.stdout.buffer.write(content.encode())


def progress(said: str) -> None:
    """Show a line of progress on a terminal, in place of the last one."""
    line = one_line(said)[: shutil.get_terminal_size().columns - 1]
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def approval(yes: bool, question: str, shows: bool = True) -> Callable[[str], bool]:
    """Make a function that asks the question. With neither `yes` nor a terminal, it says no."""

    def approve(what: str) -> bool:
        if yes or not (sys.stdin and sys.stdin.isatty()):
            return yes
        if shows:
            text(what, sys.stderr)
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return approve
