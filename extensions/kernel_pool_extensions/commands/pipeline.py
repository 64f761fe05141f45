"""`kpool pipeline`."""

import argparse
import sys
from typing import TYPE_CHECKING

from kernel_pool import InvalidRequest

from .projects import NEEDS, approval, common, pool_for, root_of, sandboxes, steps

if TYPE_CHECKING:
    from ..delivery.pipeline import PipelineResult, StepResult

SUMMARY = "run the project's steps from [tool.kpool.pipeline], each in a sandbox"

_GRANTS = ("network", "allow_hosts", "read", "env", "workdir")
_SHOWN = 40  # lines of a step that failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for add_flags in (common, steps, approval, sandboxes):
        add_flags(parser)
    parser.add_argument("-o", "--output", metavar="DIR", help="save the steps' outputs there")


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra

    for name in (each for each in _GRANTS if hasattr(arguments, each)):
        flag = "allow-host" if name == "allow_hosts" else name
        raise InvalidRequest(f"grants are set for each step; move --{flag} to pyproject.toml")
    require_extra("extensions", "kpool pipeline", *NEEDS)
    from ..changes.workspace import Workspace
    from ..delivery.pipeline import run_pipeline
    from . import printing

    with pool_for(arguments, root := root_of(arguments)) as pool:
        result = run_pipeline(
            Workspace(root, pool=pool),
            only=arguments.step,
            approve=printing.approval(arguments.yes, "Run them, with these grants?"),
            dry_run=arguments.dry_run,
            output=arguments.output,
            on_step=lambda step: show(step, arguments.json),
        )
    printing.either(arguments.json, result, ending(result))
    return int(not result.ok)


def show(step: "StepResult", as_json: bool) -> None:
    from . import printing

    lines = step.output.rstrip().splitlines()[-_SHOWN:] if step.status == "failed" else []
    said = "\n".join([str(step), *(f"    {each}" for each in lines)])
    printing.text(said, sys.stderr if as_json else None)


def ending(result: "PipelineResult") -> str:
    plan = result.steps if result.dry_run or not result.approved else []
    return "\n".join([*map(str, plan), result.summary])
