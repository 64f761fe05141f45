"""`kpool review`."""

import argparse
import gc
import sys
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import require_extra

SUMMARY = "check files and projects without running them, and apply quality gates"

NEEDS = ("radon", "sqlglot", "tree_sitter", "vulture")
_SETTINGS = ("fail_on", "max_complexity", "baseline", "exclude", "ignore", "types", "sql_dialect")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file or a folder")
    add("--format", choices=("text", "json", "sarif", "html"), default="text")
    add("--json", dest="format", action="store_const", const="json", help="as --format json")
    add("-o", "--output", metavar="FILE", help="write the report there, and print the text")
    add("--all", action="store_true", help="list every finding, and not just the first to mend")
    add("--python", metavar="PATH", help="whose packages it imports (default: active, or .venv)")
    add("--isolated", action="store_true", help="follow none of the project's settings")
    add("--write-baseline", action="store_true", help="accept today's findings")
    add = parser.add_argument_group("settings, over those of [tool.kpool.review]").add_argument
    add("--fail-on", choices=("error", "warning", "info", "never"), help="default: error")
    add("--max-complexity", type=int, metavar="N", help="of a function, or of top-level code")
    add("--baseline", metavar="FILE", help="fail only on findings that it does not hold")
    add("--exclude", action="append", metavar="PATTERN", help="as in .gitignore")
    add("--ignore", action="append", metavar="RULE", help="or a category")
    add("--no-types", dest="types", action="store_const", const=False, help="leave out pyright")
    add("--sql-dialect", metavar="NAME", help="default: duckdb")


def main(arguments: argparse.Namespace) -> int:
    require_extra("analysis", "kpool review", *NEEDS)
    from kernel_pool.sdk.project import Destination

    from ..documents import ENDINGS
    from ..project.baseline import is_baseline
    from ..project.reviewing import review

    destination = Destination(arguments.output or "-")
    if destination.path and destination.path.suffix.lower() in ENDINGS:
        raise InvalidRequest(f"{arguments.output} is a source file's name; change --output")
    if destination.path and is_baseline(destination.path):
        raise InvalidRequest(f"{arguments.output} is a baseline; give the report another name")
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    how = {name: getattr(arguments, name) for name in ("python", "isolated", "write_baseline")}
    gc.disable()  # the trees are many, and all are kept
    try:
        found = review(arguments.paths, **how, **given)
    finally:
        gc.enable()
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(
            errors="xmlcharrefreplace"
            if arguments.format == "html" and destination.to_stdout
            else "backslashreplace"
        )
    destination.write(_render(found, arguments).encode(errors="backslashreplace"))
    if not destination.to_stdout:
        print(found.to_text(arguments.all), end="")
    return 0 if found.ok else 1 if found.complete else 3


def _render(found: Any, arguments: argparse.Namespace) -> str:
    import json

    from kernel_pool.sdk.text import inert_json

    from ..reports import page, sarif

    if arguments.format == "json":
        return inert_json(json.dumps(found.model_dump(), indent=1)) + "\n"
    if arguments.format == "text":
        return found.to_text(arguments.all)
    return inert_json(sarif.render(found)) if arguments.format == "sarif" else page.render(found)
