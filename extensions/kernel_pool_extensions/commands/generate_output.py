"""The file that `kpool generate --output` writes."""

import argparse
import os
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import open_regular, replace_file
from kernel_pool.sdk.text import encode_like, read_text

from . import printing


def check(arguments: argparse.Namespace) -> None:
    """Before the work, so that none is lost."""
    if (name := arguments.output) is None:
        return
    if os.path.isdir(name) or not Path(name).parent.is_dir():
        raise InvalidRequest(f"--output cannot be {name!r}; name a file in a folder that exists")
    if os.path.lexists(name) and not arguments.force:
        raise InvalidRequest(f"{name} exists; choose another name, or add --force to replace it")


def write(code: str, arguments: argparse.Namespace) -> None:
    """A file that is replaced keeps its line ends and encoding. On failure the code is printed."""
    path = Path(os.path.realpath(arguments.output))
    try:
        if not (arguments.force and path.exists()):
            with open(path, "xb") as file:
                file.write(code.encode())
            return
        with open_regular(path) as file:
            start = file.read(1 << 16)
        first_line = read_text(start, errors="replace", keep_ends=True).partition("\n")[0]
        text = code.replace("\n", "\r\n") if first_line.endswith("\r") else code
        replace_file(path, encode_like(start, text))
    except OSError as error:
        printing.code(code)
        raise InvalidRequest(
            f"cannot write {arguments.output}: {error.strerror}; choose another --output"
        ) from None
