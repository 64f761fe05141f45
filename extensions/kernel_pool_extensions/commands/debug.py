"""`kpool debug`."""

import argparse
import sys
from pathlib import Path

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import add_pool_flags, pool_options

SUMMARY = "say why a program fails, and find a repair that is verified by running it"

_PASTED = ("", ".txt", ".log", ".err", ".out")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a program, a notebook, or a traceback (.txt, .log or -)")
    add("--test", metavar="TESTFILE", help="tests that the repair must pass")
    add("-l", "--language", metavar="LANG", help="default: by the file's ending")
    add("--budget", type=float, default=60, metavar="SECONDS", help="for the search: 60")
    add("--no-model", action="store_true", help="ask no model, even if one is set")
    add("--write", dest="save", action="store_true", help="save the repair in FILE")
    add("--json", action="store_true", help="print the result as JSON")
    add_pool_flags(parser, writes=False, audit=True)


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool import Pool
    from kernel_pool.sdk import require_extra
    from kernel_pool.sdk.project import Place

    require_extra("extensions", "kpool debug", "ruff", "radon", "regex")
    from .. import texts
    from ..debugging import api
    from . import printing

    path = Path(arguments.file)
    if arguments.file == "-" or (path.suffix.lower() in _PASTED and not arguments.language):
        data = (
            sys.stdin.buffer.read(texts.MAX_SIZE + 1)
            if arguments.file == "-"
            else texts.read_bytes(path)
        )
        if arguments.file == "-" or not data.startswith(b"#!"):
            return _diagnose(arguments, data)
    options = pool_options(arguments, Place.of(path.resolve()), width=1, memory_mb=4096)
    options["hooks"] = [name for name in options["hooks"] if name != "debug"]
    with Pool(warm=0, **options) as pool:
        repair = api.debug(
            path,
            arguments.language,
            tests=arguments.test and Path(arguments.test),
            budget=arguments.budget,
            model=not arguments.no_model,
            write=arguments.save,
            on_progress=printing.remark if sys.stderr.isatty() else None,
            pool=pool,
        )
    saved = f"\n{path} is saved." if arguments.save else "\nNothing is changed; --write saves it."
    printing.either(arguments.json, repair.model_dump_json(), f"{repair}{saved * repair.fixed}")
    return 0 if repair.fixed or repair.diagnosis is None else 1


def _diagnose(arguments: argparse.Namespace, data: bytes) -> int:

    from kernel_pool.sdk.text import read_text

    from ..debugging.api import diagnose
    from . import printing

    if arguments.test or arguments.save:
        raise InvalidRequest("a traceback has nothing to test or write; give the program's file")
    found = diagnose(read_text(data, errors="replace"))
    document = {"fixed": False, "code": "", "diff": "", "diagnosis": found.model_dump()}
    printing.either(arguments.json, document, found)
    return 0
