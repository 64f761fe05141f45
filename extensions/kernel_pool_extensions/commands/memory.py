"""`kpool memory`: its actions and flags. It imports little, so that `--help` is quick."""

import argparse
from typing import Any

from kernel_pool.sdk.cli import add_pool_flags

SUMMARY = "keep code that has been run and checked, and search it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    many: dict[str, Any] = {"action": "append", "default": []}

    def action(name: str, summary: str, filters: bool = False) -> argparse.ArgumentParser:
        made = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        made.add_argument("--json", action="store_true", help="print the result as JSON")
        if filters:
            made.add_argument("-l", "--language", metavar="LANG", help="only in this language")
            made.add_argument("--tag", **many, help="only with this tag")
        return made

    adding = action("add", "run code in a sandbox, and store it if nothing fails")
    source = adding.add_mutually_exclusive_group(required=True)
    source.add_argument("code", nargs="?", metavar="CODE", help="the code, or - to read it")
    source.add_argument("-f", "--file", help="a file that holds the code")
    add = adding.add_argument
    add("-d", "--description", required=True, metavar="TEXT", help="what it does")
    add("-l", "--language", metavar="LANG", help="default: by the file's ending, else python")
    add("--tag", **many, help="a label to filter by")
    add("--function", metavar="NAME", help="the one that the examples call")
    add("--example", metavar="JSON", **many, help="[[arguments], result], as in [[2, 3], 5]")
    add("--test", metavar="FILE", help="code that runs after it, and fails if it is wrong")
    add_pool_flags(adding)

    add = action("search", "find snippets by words or by meaning", filters=True).add_argument
    add("paths", nargs="*", metavar="WORD")  # `paths` may come between flags
    add("--blend", nargs=2, metavar=("WORDS", "WEIGHT"), **many, help="as in: pandas -0.5")
    add("--meaning", action="store_true", help="by meaning, with a model that is downloaded once")
    add("--limit", type=int, default=5, metavar="N", help="default: 5")

    action("list", "list the snippets, the strongest first", filters=True)
    action("forget", "delete a snippet").add_argument("id", type=int, metavar="ID")


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra

    require_extra("extensions", "kpool memory", "regex", "radon", "tree_sitter")
    from . import memory_actions

    return memory_actions.run(arguments)
