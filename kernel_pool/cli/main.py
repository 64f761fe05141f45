"""Runs a command, turns an error into one line and an exit code, and outlasts a closed output."""

import contextlib
import gc
import importlib
import io
import os
import select
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InvalidRequest, KernelPoolError
from ..formats.terminal import one_line
from .parser import parse

OK, FAILED, BAD_CALL, PLATFORM_FAILED = 0, 1, 2, 3
READER_LEFT = 141  # as a shell reports SIGPIPE
# Every other command is the `main` of the module that has its name.
_SHARED_MODULES = {"uninstall": "install", "serve": "servers", "mcp": "servers"}


def main(argv: Sequence[str] | None = None) -> int:
    with lasting():
        code = _run(argv)
        if isinstance(error := output_error(), BrokenPipeError):  # as in `kpool ... | head`
            return code or READER_LEFT
        if error:
            print(f"kpool: cannot print: {error.strerror}; send it elsewhere", file=sys.stderr)
            return max(code, PLATFORM_FAILED)
        return code


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        if arguments.version:
            from importlib.metadata import version

            print(f"kpool {version('kernel-pool')}")
            return OK
        if arguments.command is None:
            raise InvalidRequest("name a command: exec, run, doctor or another of `kpool --help`")
        arguments.argv = list(sys.argv[1:] if argv is None else argv)
        _set_up_logging(getattr(arguments, "verbose", 0))
        _defer_iri_grammar()
        return (getattr(arguments, "main", None) or _load(arguments.command))(arguments)
    except KernelPoolError as error:
        print(f"kpool: {one_line(str(error))}", file=sys.stderr)
        return BAD_CALL if isinstance(error, InvalidRequest) else PLATFORM_FAILED
    except KeyboardInterrupt:
        print("kpool: interrupted", file=sys.stderr)
        return 130
    except OSError as error:  # such as a full disk, or no descriptors left
        print(f"kpool: {one_line(str(error))}", file=sys.stderr)
        return PLATFORM_FAILED


def _load(command: str) -> Any:
    """Import the function that runs a command, with garbage collection off for speed."""
    module = _SHARED_MODULES.get(command, command)
    name = "main" if module == command else command
    gc.disable()
    try:
        return getattr(importlib.import_module(f".{module}", __package__), name)
    finally:
        gc.freeze()
        gc.enable()


def _defer_iri_grammar() -> None:
    """Put off importing `rfc3987_syntax` until it is used.

    jsonschema, and so nbformat, imports it if it is there, as it is with JupyterLab. It then builds
    parsers for over a second, for a format that no notebook uses.
    """
    from importlib.util import find_spec, module_from_spec

    name = "rfc3987_syntax"
    if name in sys.modules or not (spec := find_spec(name)):
        return
    stand_in: Any = module_from_spec(spec)

    def load(attribute: str) -> Any:
        if attribute.startswith("__"):  # tools ask every module for some of these
            raise AttributeError(attribute)
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
        return getattr(importlib.import_module(name), attribute)

    stand_in.is_valid_syntax = lambda *given, **named: load("is_valid_syntax")(*given, **named)
    stand_in.__getattr__ = load
    sys.modules[name] = stand_in


def _set_up_logging(verbosity: int) -> None:
    import logging

    class Inert(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return one_line(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Inert("%(relativeCreated)6d ms %(message)s" if verbosity else None))
    log = logging.getLogger("kernel_pool")
    log.handlers[:] = [handler]
    log.setLevel((logging.WARNING, logging.INFO, logging.DEBUG)[min(verbosity, 2)])


class Outlet(io.RawIOBase):
    """A standard stream. After a write has failed, the rest is dropped and `error` says why."""

    def __init__(self, raw: Any) -> None:
        self.error: OSError | None = None
        self._raw = raw

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def isatty(self) -> bool:
        return self._raw.isatty()

    def write(self, data: Any) -> int:
        try:
            while (count := self._raw.write(data)) is None:  # its reader made it non-blocking
                select.select([], [self._raw], [])
        except OSError as error:
            self.error = self.error or error
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            return len(data)
        return count


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Keep printing from ever raising. Streams that a caller has redirected are left alone."""
    with contextlib.ExitStack() as stack:
        for name, redirect in (
            ("stdout", contextlib.redirect_stdout),
            ("stderr", contextlib.redirect_stderr),
        ):
            if (stream := getattr(sys, name)) is None:  # it was closed
                setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
            elif stream is getattr(sys, f"__{name}__"):
                stream.flush()
                outlet = Outlet(getattr(stream.buffer, "raw", stream.buffer))
                by_line = stream.line_buffering or stream.write_through
                ours = io.TextIOWrapper(
                    io.BufferedWriter(outlet), stream.encoding, stream.errors, None, by_line
                )
                stack.callback(stack.enter_context(redirect(ours)).flush)
        yield


def output_error() -> OSError | None:
    """Why some of standard output was dropped, if some was."""
    sys.stdout.flush()
    outlet = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return outlet.error if isinstance(outlet, Outlet) else None
