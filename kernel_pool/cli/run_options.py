"""Checks the flags of `kpool run`, and makes its options."""

import argparse
import csv
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import plugins
from ..errors import InvalidRequest
from ..kernels import languages
from ..machine import cache_folder
from ..project import settings
from ..runner.comparison import read_sanitizers
from ..runner.options import Options, Rules
from ..runner.parameters.binding import MAX_COMBINATIONS
from ..runner.parameters.values import Plain, read_parameters
from ..runner.secrets import Secrets

if TYPE_CHECKING:
    from ..runner.coverage_data import CoverageFile
    from .debugger import DebuggerTerminal


def options_from(arguments: argparse.Namespace) -> Options:
    given = vars(arguments)
    flags = settings.given(arguments)
    if (jobs := given.get("jobs")) is not None and jobs < 1:
        raise InvalidRequest(f"-j cannot be {jobs}: it should be 1 or more")
    if (limit := arguments.notebook_timeout) is not None and not limit > 0:
        raise InvalidRequest(f"--notebook-timeout cannot be {limit:g}: give seconds above 0")
    debugger = _debugger(arguments) if given.get("pdb") else None
    parameters = _parameters(arguments)
    matrix, secrets = _matrix(arguments.matrix), Secrets(arguments.secret)
    for name in set(matrix).intersection(name for name, _ in arguments.parameter):
        raise InvalidRequest(f"{name} is given by both -p and --matrix; leave one out")
    for name in {*parameters, *matrix}.intersection(secrets.values):
        raise InvalidRequest(f"{name} is both a secret and a parameter; leave one out")
    if secrets.mask(matrix) != matrix:
        raise InvalidRequest("a value of --matrix holds a secret, and would name a file; remove it")
    if matrix and given.get("inplace"):
        raise InvalidRequest(
            "--matrix makes several notebooks of one; use -o in place of --inplace"
        )
    rules = Rules(
        allow_errors=arguments.allow_errors,
        expect_saved_errors=arguments.expect_saved_errors,
        strict=arguments.strict,
        check_outputs=arguments.check_outputs,
        sanitizers=[rule for path in arguments.sanitize_with for rule in read_sanitizers(path)],
        notebook_timeout=limit,
    )
    kernel = arguments.kernel
    coverage = _coverage() if given.get("coverage") else None
    cached = (arguments.cache or arguments.cache_dir) and not coverage  # a skipped run has no data
    return Options(
        flags=flags,
        rules=rules,
        language=languages.resolve(kernel, "image" in flags) if kernel else None,
        read_only=arguments.read_only,
        parameters=parameters,
        matrix=matrix,
        until=given.get("until"),
        skip_tags=given.get("skip_tag", ()),
        share=given.get("share", False),
        secrets=secrets,
        jobs=1 if debugger else jobs,
        shard=_shard(given.get("shard")),
        fail_fast=given.get("fail_fast", False),
        cache=_cache(arguments.cache_dir) if cached else None,
        audit=arguments.audit,
        keep_plots=bool(given.get("report")),
        coverage=coverage,
        show_locals=given.get("show_locals", False),
        debugger=debugger,
    )


def _parameters(arguments: argparse.Namespace) -> dict[str, Any]:
    parameters = {}
    for path in arguments.parameters_file:
        parameters |= read_parameters(path)
    return parameters | {name: Plain(value) for name, value in arguments.parameter}


def _debugger(arguments: argparse.Namespace) -> "DebuggerTerminal":
    from .debugger import DebuggerTerminal

    if (arguments.jobs or 1) > 1:
        raise InvalidRequest("--pdb debugs one notebook at a time; leave out -j")
    if arguments.scheduler is not None:
        raise InvalidRequest(
            "--pdb cannot reach a kernel on a worker; leave out --scheduler, or use --show-locals"
        )
    if arguments.json:
        raise InvalidRequest(
            "--pdb and --json both need standard output; leave out --json, or use --show-locals"
        )
    return DebuggerTerminal()


def _coverage() -> "CoverageFile":
    plugins.require_extra("analysis", "--coverage", "coverage")
    from ..runner.coverage_data import CoverageFile

    return CoverageFile()


def _matrix(assignments: list[str]) -> dict[str, list[str]]:
    matrix: dict[str, list[str]] = {}
    for text in assignments:
        name, _, listed = text.partition("=")
        try:
            values = next(csv.reader([listed], skipinitialspace=True, strict=True))
        except csv.Error:
            values = []
        if not name or not values:
            raise InvalidRequest(
                f'--matrix cannot be {text!r}: write NAME=a,b with "quotes" around a value '
                "that holds a comma"
            )
        matrix[name] = list(dict.fromkeys([*matrix.get(name, ()), *values]))
    if (count := math.prod(map(len, matrix.values()))) > MAX_COMBINATIONS:
        raise InvalidRequest(
            f"--matrix makes {count:,} combinations, over the limit of {MAX_COMBINATIONS:,}; "
            "split it into several runs"
        )
    return matrix


def _shard(text: str | None) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", "1/1" if text is None else text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InvalidRequest(f"--shard cannot be {text!r}: write I/N, with I from 1 to N")
    return int(found[1]), int(found[2])


def _cache(name: str | None) -> Path:
    named = Path(name).expanduser() if name else cache_folder() / "notebooks"
    try:
        named.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidRequest(
            f"cannot make {named}: {error.strerror}; correct --cache-dir"
        ) from None
    return Path(os.path.realpath(named))
