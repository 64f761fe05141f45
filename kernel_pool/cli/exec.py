"""`kpool exec`."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .. import requirements, settings
from ..arguments import MAX_INPUT
from ..errors import InvalidRequest
from ..kernels import languages
from ..pool import AsyncPool
from ..result import Output, Result
from ..terminal import inert, one_line, without_colour
from .main import FAILED, OK
from .text_files import encoding_of

_BY_ENDING = {
    ".js": "deno",
    ".mjs": "deno",
    ".ts": "deno",
    ".sh": "bash",
    ".bash": "bash",
    ".sql": "sql",
}


def main(arguments: argparse.Namespace) -> int:
    flags = settings.given(arguments)
    chosen = settings.load(flags, settings.find_project(Path.cwd()))
    code = _code(arguments)
    language = arguments.language or _BY_ENDING.get(Path(arguments.file or "").suffix.lower())
    policy = chosen.policy()
    dialect = languages.resolve(language or "python", policy._in_image).dialect
    with _about(arguments.file):
        declared = requirements.declared([code], dialect)
    policy = policy._with_declared(declared)

    async def execute() -> Result:
        async with (
            AsyncPool(policy, warm=0, hooks=chosen.hooks, audit=arguments.audit) as pool,
            pool.session(language) as session,
        ):
            with _about(arguments.file):
                declared.check_python(session._engine.kernel.language_info.get("version"))
            show = None if arguments.json else _show
            return await session.run(code, stdin=arguments.stdin, on_output=show)

    result = asyncio.run(execute())
    if arguments.json:
        sys.stdout.buffer.write(_escaped(result.model_dump_json()).encode() + b"\n")
        sys.stdout.flush()
    else:
        _summarise(result)
    return OK if result.ok else FAILED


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
    try:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
            data = file.read(4 * MAX_INPUT + 1)
        if len(data) > 4 * MAX_INPUT:
            raise InvalidRequest(f"{name} is over {MAX_INPUT:,} characters; put its data in a file")
        return data.decode(encoding_of(data)).replace("\r\n", "\n")
    except OSError as error:
        raise InvalidRequest(
            f"cannot read {name}: {error.strerror}; give -f a file of code"
        ) from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8"
        ) from None


def _show(output: Output) -> None:
    kind = output["output_type"]
    if kind == "stream":
        _write(getattr(sys, output["name"]), output["text"])
    elif kind == "error":
        if (output["ename"], output["evalue"]) in (("SystemExit", "0"), ("SystemExit", "")):
            return
        text = "\n".join(output["traceback"]).strip() or f"{output['ename']}: {output['evalue']}"
        _write(sys.stderr, f"{text if sys.stderr.isatty() else without_colour(text)}\n")
    else:
        text = output["data"].get("text/plain") or f"<{', '.join(output['data'])}>"
        _write(sys.stdout, f"{text}\n")


def _write(stream: TextIO, text: str) -> None:
    stream.buffer.write(inert(text).encode(stream.encoding, "replace"))
    stream.flush()


def _summarise(result: Result) -> None:
    for finding in result.findings:
        print(f"kpool: {one_line(finding._line)}", file=sys.stderr)
    if not result.ok:
        where = f" at line {result.error.line}" if result.error and result.error.line else ""
        print(f"kpool: {result.status}{where}: {one_line(result.message)}", file=sys.stderr)


def _escaped(document: str) -> str:
    """JSON leaves these controls bare, and a terminal may obey them."""
    return document.translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)})
