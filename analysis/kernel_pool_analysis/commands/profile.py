"""`kpool profile`."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import add_pool_flags, pool_options

if TYPE_CHECKING:
    from ..dynamic.models import Report

SUMMARY = "measure time, memory and coverage, growth with size, or a test suite"

_FILE_NAME = re.compile(r"[^\s;()'\"=|&<>]+\.(py|ipynb|m?js|ts|sh|bash|sql)|[\w.-]+/", re.I)
_ONLY_FOR = {
    "code": ("language", "stdin", "measure", "once"),
    "growth": ("call", "sizes", "input"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        metavar="WHAT",
        help="a script and its arguments (after --), a notebook, a folder of tests, code, or -",
    )
    add("-f", "--file", help="a file, whatever its name")
    add("-l", "--language", metavar="LANG", help="default: by the file's ending, else python")
    add("--stdin", metavar="TEXT", help="what the code reads as its input")
    add("--measure", metavar="LIST", help="default: time,memory,coverage")
    add("--once", action="store_true", help="trace memory in the same run, which inflates times")
    add("--tests", action="store_true", help="run it as a test suite (default: this folder)")
    add("--top", type=int, default=5, metavar="N", help="rows in each table: 5")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("growth").add_argument
    add("--call", metavar="CODE", help="a function that takes the input, or an expression")
    add("--sizes", metavar="N,N,N", help="the values of n")
    add("--input", metavar="CODE", help="an expression of n, known to --call as data (default: n)")
    add_pool_flags(parser, project=True, audit=True)


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra
    from kernel_pool.sdk.cli import print_outcome, print_text
    from kernel_pool.sdk.text import inert_json

    require_extra("analysis", "kpool profile", "coverage")
    from ..dynamic import text

    if arguments.top < 1:
        raise InvalidRequest(f"--top cannot be {arguments.top}: it should be 1 or more")
    report = _report(arguments)
    if arguments.json:
        sys.stdout.buffer.write(f"{inert_json(report.model_dump_json())}\n".encode())
    else:
        print_text(sys.stdout, f"{text.render(report, arguments.top)}\n")
        print_outcome(report, report.ok)
    return 0 if report.ok else 1


def _report(arguments: argparse.Namespace) -> "Report":
    from kernel_pool.sdk.cli import print_output

    from ..dynamic.growth import profile_growth
    from ..dynamic.profiling import MEASURES, profile
    from ..dynamic.suite import profile_tests, split_node

    target, words = _target(arguments)
    if isinstance(target, Path) and (arguments.tests or target.is_dir()):
        _refuse(arguments, "a test suite", *_ONLY_FOR["code"], *_ONLY_FOR["growth"])
        return profile_tests(target, arguments=words, **_sandbox(arguments, split_node(target)[0]))
    if any(getattr(arguments, name) is not None for name in _ONLY_FOR["growth"]):
        _refuse(arguments, "growth", *_ONLY_FOR["code"])
        if not (arguments.call and arguments.sizes) or words:
            raise InvalidRequest("growth takes --call and --sizes, and no arguments for the script")
        sizes = [_size(word) for word in arguments.sizes.split(",")]
        how = {"input": arguments.input or "n", **_sandbox(arguments, target)}
        return profile_growth(target, arguments.call, sizes, **how)
    return profile(
        target,
        arguments.language,
        arguments=words,
        stdin=arguments.stdin,
        measure=MEASURES if arguments.measure is None else arguments.measure.split(","),
        once=arguments.once,
        on_output=None if arguments.json else print_output,
        **_sandbox(arguments, target),
    )


def _target(arguments: argparse.Namespace) -> tuple[str | Path, list[str]]:
    """The code or the file to profile, and its arguments. An existing name is always a file."""
    from kernel_pool.sdk.cli import read_code

    words: list[str] = arguments.paths
    if arguments.file is not None:
        return Path(arguments.file), words
    if arguments.tests and (not words or words[0].startswith("-")):
        return Path(), words
    if not words and arguments.call:
        return "", []
    if not words:
        raise InvalidRequest("name a script, a notebook, a folder of tests or some code")
    first, *rest = words
    if first == "-":
        return read_code("-"), rest
    is_file = arguments.tests or os.path.exists(first) or _FILE_NAME.fullmatch(first)
    return Path(first) if is_file else first, rest


def _sandbox(arguments: argparse.Namespace, target: str | Path) -> dict[str, Any]:
    """The pool's options: the defaults of `kpool exec` for code, and of `kpool run` for a file."""
    from kernel_pool.sdk.project import Place

    if isinstance(target, str):
        return pool_options(arguments)
    if not os.path.exists(target):
        raise InvalidRequest(f"{target} does not exist; correct its name")
    return pool_options(arguments, Place.of(target.resolve()), width=1)


def _refuse(arguments: argparse.Namespace, what: str, *names: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise InvalidRequest(f"--{name} does not apply to {what}; leave it out")


def _size(word: str) -> int:
    if not (found := re.fullmatch(r"(\d[\d_]{0,28})(?:e(\d\d?))?", word.strip())):
        raise InvalidRequest(
            f"--sizes cannot hold {word!r}: write whole numbers, as in 100,1e3,1e4"
        )
    return int(found[1].replace("_", "")) * 10 ** int(found[2] or 0)
