"""Reads the code, tests, examples and specs that a command is given."""

import argparse
import json
import tomllib
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import read_code
from kernel_pool.sdk.project import ENDINGS


def read(name: str) -> str:
    """Read a file of code, or the standard input if the name is `-`."""
    if name.lower().endswith(".ipynb"):
        raise InvalidRequest(f"{name} is a notebook; give a file that holds only code")
    return read_code(name)


def language_of(name: str, arguments: argparse.Namespace) -> str:
    return arguments.language or ENDINGS.get(Path(name).suffix.lower(), "python")


def data(text: str, what: str, like: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{what} is not JSON; write it like {like}") from None


def table(name: str) -> dict[str, Any]:
    """Read a file of JSON or TOML."""
    text = read(name)
    try:
        return json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot read {name} ({error}); write it in TOML or JSON") from None


def examples(arguments: argparse.Namespace) -> list[Any]:
    given = arguments.example or ()
    return [data(each, f"--example {each!r:.80}", "[[2, 3], 5]") for each in given]


def checks(arguments: argparse.Namespace) -> dict[str, Any]:
    """Turn `--function`, `--example` and `--test` into keyword arguments."""
    tests = None if arguments.test is None else read(arguments.test)
    return {"function": arguments.function, "examples": examples(arguments), "tests": tests}
