"""`kpool exec`."""

import argparse
import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import InvalidRequest
from ..formats import requirements
from ..kernels import languages
from ..kernels.packages import project_indexes
from ..pool.pool import AsyncPool
from ..project import settings
from ..result import Output, Result
from . import console
from .main import FAILED, OK, output_error


def main(arguments: argparse.Namespace) -> int:
    chosen = settings.load_settings(arguments, settings.find_project(Path.cwd()))
    code = _code(arguments)
    language = arguments.language or languages.of_file(arguments.file or "")
    policy = chosen.policy()
    dialect = languages.resolve(language or "python", policy.in_image).dialect
    with _about(arguments.file):
        declared = requirements.declared([code], dialect)
        policy = policy._with_declared(declared)
        project_indexes.check_block(policy, declared)

    async def execute() -> Result:
        async with (
            AsyncPool(policy, warm=0, hooks=chosen.hooks, audit=arguments.audit) as pool,
            pool.session(language) as session,
        ):
            with _about(arguments.file):
                declared.check_python(session._state.main.kernel.language_info.get("version"))
            show = None if arguments.json else _show
            result = await session.run(code, stdin=arguments.stdin, on_output=show)
        return session._with_its_end(result)

    try:
        result = asyncio.run(execute())
    except _Unread:
        return OK  # the lost output decides the code
    if arguments.json:
        console.print_json(result.model_dump_json())
    else:
        console.print_outcome(result, result.ok)
    return OK if result.ok else FAILED


class _Unread(Exception):
    """Standard output has been closed, which would end an ordinary program too."""


def _show(output: Output) -> None:
    console.print_output(output)
    if output_error():
        raise _Unread


@contextlib.contextmanager
def _about(file: str | None) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"cannot run {file or 'the code'}: {error}") from None


def _code(arguments: argparse.Namespace) -> str:
    if arguments.file is None and arguments.code != "-":
        return arguments.code
    name = "-" if arguments.file is None else arguments.file
    if name.lower().endswith(".ipynb"):
        raise InvalidRequest(f"{name} is a notebook; use `kpool run {name}`")
    return console.read_code(name, "give -f a file of code")
