"""`kpool evolve`: its actions and flags. It imports little, so that `--help` is quick."""

import argparse
from typing import Any

from .projects import NEEDS, actions_of, approval, checks, sandboxes

SUMMARY = "change a project's code safely, search for a better program, and roll back"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = actions_of(parser)
    number: dict[str, Any] = {"nargs": "?", "type": int, "metavar": "N"}

    add = action("propose", "record a modification, and show it", _ways, checks, sandboxes)
    add("description", nargs="?", default="", help="by itself, it is given to the model")
    add = action("validate", "check a modification on a copy", checks, sandboxes)
    add("number", **number, help="default: the latest")
    add = action("run", "search for a fitter program", _search, approval, checks, sandboxes)
    add("program", help="the file to improve")
    add = action("apply", "validate a modification, and write it", approval, checks, sandboxes)
    add("number", **number, help="default: the latest")
    add = action("rollback", "undo the current version, or go to another")
    add("number", **number, help="a version; default: the parent of the current one")
    action("redo", "undo a rollback")
    action("versions", "show the tree of versions")
    action("strategies", "list the strategies of a search")


def _ways(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--diff", metavar="FILE", help="a unified diff, or - for standard input")
    lines = ("FILE", "FIRST-LAST", "TEXT")
    add("--lines", nargs=3, action="append", metavar=lines, help="put the text in their place")
    add("--rename", nargs=3, metavar=("FILE", "OLD", "NEW"), help="a function, wherever it is used")
    add("--extract", nargs=3, metavar=(*lines[:2], "NAME"), help="lines, into a new function")
    add("--move", nargs=3, metavar=("FILE", "NAME", "TO"), help="a function, to another module")
    add = parser.add_argument_group("what it may do").add_argument
    add("--scope", action="append", default=[], metavar="PATTERN", help="as in .gitignore")
    add("--kind", action="append", choices=("edit", "add", "delete", "chmod"), help="default: all")
    add("--allow-tests", action="store_true", help="it may change the tests that judge it")
    add("--ignore", action="append", default=[], metavar="RULE", help="a finding that is excused")


def _search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("fitness: one of these, or else --test").add_argument
    add("--evaluator", metavar="FILE", help="with evaluate(program_path), as for OpenEvolve")
    add("--benchmark", metavar="FILE", help="a script to make faster, which prints its results")
    add = parser.add_argument_group("the search").add_argument
    add("--holdout", metavar="FILE", help="another of that kind, which only judges the winner")
    add("--strategy", default="auto", metavar="NAME", help="default: auto")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add("--budget", type=float, metavar="SECONDS", help="default: 60")
    add("--attempts", type=int, metavar="N", help="stop after so many")
    add("--resume", action="store_true", help="go on with the last search of these files")
    add("--scheduler", metavar="ADDRESS", help="run candidates on this Dask scheduler's workers")
    add("--no-model", action="store_true", help="ask no model, even if one is set")
    add("--report", metavar="FILE", help="write an HTML report")
    add("--apply", action="store_true", help="validate the winner, and write it")


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra

    require_extra("extensions", "kpool evolve", *NEEDS)
    from . import evolve_actions

    return evolve_actions.run(arguments)
