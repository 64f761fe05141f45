"""`kpool papermill`."""

import argparse
import base64
import contextlib
import logging
import os
import stat
import sys
from typing import Any, TextIO

from ..errors import InvalidRequest, KernelStartError, PapermillExecutionError
from ..formats.safe_files import Destination
from ..formats.terminal import log_line, one_line
from ..formats.text_file import read_text
from ..papermill import check_engine, with_names_filled_in, with_timeout
from ..project import settings
from ..runner import papermill_run
from ..runner.papermill_run import Call, PapermillRun, log
from ..runner.parameters import binding, values
from .main import FAILED, OK
from .signals import run_until_signal

DEAD_KERNEL = 138


def main(arguments: argparse.Namespace) -> int:
    check_engine(arguments.engine)
    source, output = _paths(arguments)
    _set_up_logging(arguments.log_level or ("ERROR" if output == "-" else "INFO"))
    try:
        parameters = _parameters(arguments, source, output)
        source, output = with_names_filled_in(source, output, parameters)
        if arguments.help_notebook:
            return _describe(source, arguments.kernel)
        log.info("Input Notebook:  %s", one_line(source))
        log.info("Output Notebook: %s", one_line(output))
        with contextlib.ExitStack() as stack:
            files = {
                name: _open(vars(arguments)[f"{name}_file"], stack) for name in ("stdout", "stderr")
            }
            run = PapermillRun(_call(arguments, source, output, parameters, files))
            number = run_until_signal(run.run())
    except PapermillExecutionError as error:
        details = "".join(f"\n    {line}" for line in str(error).split("\n"))
        print(f"kpool: {one_line(source)} failed{details}", file=sys.stderr)
        return DEAD_KERNEL if error.status in ("crashed", "out_of_memory") else FAILED
    except (InvalidRequest, KernelStartError) as error:  # papermill keeps 2 for its usage
        print(f"kpool: {one_line(str(error))}", file=sys.stderr)
        return FAILED
    return 128 + number if number else OK


def _call(
    arguments: argparse.Namespace,
    source: str,
    output: str,
    parameters: dict[str, Any],
    files: dict[str, TextIO | None],
) -> Call:
    flags = settings.given(arguments)
    bar = arguments.progress_bar
    return Call(
        source=source,
        output_path=output,
        parameters=parameters,
        kernel_name=arguments.kernel,
        language=arguments.language,
        cwd=arguments.cwd,
        prepare_only=arguments.prepare_only,
        report_mode=arguments.report_mode,
        save_as_it_goes=arguments.request_save_on_cell_execute,
        autosave_every=arguments.autosave_cell_every,
        start_timeout=arguments.start_timeout,
        progress_bar=not arguments.log_output and output != "-" if bar is None else bar,
        log_output=arguments.log_output,
        files=files,
        flags=with_timeout(flags, arguments.execution_timeout),
        read_only=arguments.read_only,
        audit=arguments.audit,
    )


def _paths(arguments: argparse.Namespace) -> tuple[str, str]:
    """The input's and the output's paths. A pipe stands in for one that is left out."""
    source, output = arguments.input_path, arguments.output_path
    piped = bool(sys.stdin) and stat.S_ISFIFO(os.fstat(0).st_mode)
    if not piped and (
        not source or not (output or arguments.help_notebook or not sys.stdout.isatty())
    ):
        raise InvalidRequest("name the notebook, and where to save it: kpool papermill IN OUT")
    if piped and source and not output and not arguments.help_notebook:
        return "-", source
    return source or "-", output or "-"


def _parameters(arguments: argparse.Namespace, source: str, output: str) -> dict[str, Any]:
    """The parameters from all flags, merged in papermill's order of precedence."""
    found: dict[str, Any] = {}
    if arguments.inject_input_path or arguments.inject_paths:
        found["PAPERMILL_INPUT_PATH"] = source
    if arguments.inject_output_path or arguments.inject_paths:
        found["PAPERMILL_OUTPUT_PATH"] = output
    for encoded in arguments.parameters_base64:
        try:
            text = read_text(base64.b64decode(encoded))
        except ValueError:
            raise InvalidRequest("-b is not UTF-8 text in base64; encode it again") from None
        found |= values.as_yaml_types(text, "-b")
    for path in arguments.parameters_file:
        found |= values.as_yaml_types(values.read_file(path), path)
    for text in arguments.parameters_yaml:
        found |= values.as_yaml_types(text, "-y")
    found |= {name: _guess(value) for name, value in arguments.parameters}
    return found | dict(arguments.parameters_raw)


def _guess(text: str) -> Any:
    for convert in ({"True": True, "False": False, "None": None}.__getitem__, int, float):
        with contextlib.suppress(KeyError, ValueError):
            return convert(text)
    return text


def _describe(source: str, kernel: str | None) -> int:
    notebook = papermill_run.read(source)
    print(f"Parameters inferred for notebook '{one_line(source)}':")
    if not any("parameters" in cell["metadata"].get("tags", ()) for cell in notebook["cells"]):
        print("  No cell tagged 'parameters'")
        return FAILED
    dialect = papermill_run.language_for(notebook, kernel, False).dialect
    for each in binding.declared(notebook, dialect).values():
        about = (
            f"{each.name}: {each.annotation or each.kind or 'Unknown type'} (default {each.text})"
        )
        print(log_line(f"  {one_line(about):32} {each.help}"))
    return OK


def _open(name: str | None, stack: contextlib.ExitStack) -> TextIO | None:
    """Open a log file. It is made anew, since an earlier run could have made the old one a link."""
    if name is None or name == "/dev/stderr":
        return sys.stderr if name else None
    place = Destination(name)
    if place.path is None:
        return sys.stdout if place.to_stdout else None
    place.write(b"")
    return stack.enter_context(place.path.open("w", encoding="utf-8", errors="replace"))


def _set_up_logging(level: str) -> None:
    log.handlers[:] = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(level if level != "NOTSET" else logging.DEBUG)
