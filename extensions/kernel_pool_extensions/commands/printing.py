"""What the commands print, and how they ask for a yes."""

import json
import shutil
import sys
from collections.abc import Callable
from typing import Any, TextIO

from pydantic import BaseModel

from kernel_pool.sdk import mask
from kernel_pool.sdk.cli import print_json, print_text
from kernel_pool.sdk.text import log_line, one_line


def text(said: object, stream: TextIO | None = None) -> None:
    lines = mask(str(said)).split("\n")
    print_text(stream or sys.stdout, "".join(f"{log_line(line)}\n" for line in lines))


def code(source: str) -> None:
    """With its control characters spelled out, and nothing masked."""
    print_text(sys.stdout, source)


def remark(line: str) -> None:
    print(f"kpool: {one_line(line)}", file=sys.stderr)


def document(data: Any) -> None:
    """JSON, or plain data and models to make it from. No CI runner finds a command in it."""
    print_json(data if isinstance(data, str) else json.dumps(data, default=_as_data))


def _as_data(value: object) -> object:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else repr(value)


def either(as_json: bool, data: Any, said: object) -> None:
    if as_json:
        document(data)
    else:
        text(said)


def exactly(content: str) -> None:
    """A file or a diff, which only a terminal gets with its controls spelled out."""
    if sys.stdout.isatty():
        code(content)
    else:
        sys.stdout.buffer.write(content.encode())


def progress(said: str) -> None:
    """One line that is written over, on a terminal."""
    line = one_line(said)[: shutil.get_terminal_size().columns - 1]
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def approval(yes: bool, question: str, shows: bool = True) -> Callable[[str], bool]:
    """With neither `yes` nor a terminal, the answer is no."""

    def approve(what: str) -> bool:
        if yes or not (sys.stdin and sys.stdin.isatty()):
            return yes
        if shows:
            text(what, sys.stderr)
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return approve
