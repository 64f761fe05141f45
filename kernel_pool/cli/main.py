"""Runs a command, and turns errors into one line and an exit code."""

import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import InvalidRequest, KernelPoolError
from ..formats.terminal import one_line
from . import streams
from .parser import parse

OK, FAILED, BAD_CALL, PLATFORM_FAILED = 0, 1, 2, 3
READER_LEFT = 141  # as a shell reports SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    with streams.lasting():
        code = _run(argv)
        if isinstance(error := streams.output_error(), BrokenPipeError):  # as in `kpool ... | head`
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
        return (getattr(arguments, "main", None) or _load(arguments.command).main)(arguments)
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
    """Its imports are paid only when it runs. They leave no garbage, so none is looked for."""
    gc.disable()
    try:
        return importlib.import_module(f".{command}", __package__)
    finally:
        gc.freeze()
        gc.enable()


def _defer_iri_grammar() -> None:
    """jsonschema, and so nbformat, imports this package if it is there, as it is with JupyterLab.
    It then builds parsers for over a second, for a format that no notebook uses.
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
