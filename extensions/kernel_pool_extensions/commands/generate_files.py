"""What `kpool generate` reads and writes."""

import argparse
import codecs
import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

from kernel_pool import safe_files
from kernel_pool.cli import exec as one_cell
from kernel_pool.errors import InvalidRequest
from kernel_pool.terminal import one_line


def read(name: str) -> str:
    """`-` is the standard input."""
    if name.lower().endswith(".ipynb"):
        raise InvalidRequest(f"{name} is a notebook; give a file that holds only code")
    try:
        return one_cell._code(argparse.Namespace(file=name, code=None))
    except InvalidRequest as error:
        raise InvalidRequest(
            str(error).replace("give -f a file of code", "check its name")
        ) from None


def language_of(name: str, arguments: argparse.Namespace) -> str:
    return arguments.language or one_cell._BY_ENDING.get(Path(name).suffix.lower(), "python")


def data(text: str, what: str, like: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{what} is not JSON; write it like {like}") from None


def table(name: str) -> dict[str, Any]:
    """A file of JSON or TOML."""
    text = read(name)
    try:
        return json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot read {name} ({error}); write it in TOML or JSON") from None


def check_output(arguments: argparse.Namespace) -> None:
    """Before the work, so that none is lost."""
    if (name := arguments.output) is None:
        return
    if os.path.isdir(name) or not Path(name).parent.is_dir():
        raise InvalidRequest(f"--output cannot be {name!r}; name a file in a folder that exists")
    if os.path.lexists(name) and not arguments.force:
        raise InvalidRequest(f"{name} exists; choose another name, or add --force to replace it")


def write(code: str, arguments: argparse.Namespace) -> None:
    """A file that is replaced keeps its line ends and its BOM. If it fails, the code is printed."""
    path, content = Path(os.path.realpath(arguments.output)), code.encode()
    try:
        if not (arguments.force and path.exists()):
            with open(path, "xb") as file:
                file.write(content)
            return
        with safe_files.open_regular(path) as file:
            start = file.read(1 << 16)
        if start.partition(b"\n")[0].endswith(b"\r"):
            content = content.replace(b"\n", b"\r\n")
        safe_files.replace(path, codecs.BOM_UTF8 * start.startswith(codecs.BOM_UTF8) + content)
    except OSError as error:
        show(code)
        raise InvalidRequest(
            f"cannot write {arguments.output}: {error.strerror}; choose another --output"
        ) from None


def show(text: str) -> None:
    one_cell._write(sys.stdout, text)


def show_json(document: Any) -> None:
    show(json.dumps(document, default=repr).replace("##[", "#\\u0023[") + "\n")


def say(line: str) -> None:
    print(f"kpool: {one_line(line)}", file=sys.stderr)
