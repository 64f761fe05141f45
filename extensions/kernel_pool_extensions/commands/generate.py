"""`kpool generate`: its actions and flags. It imports little, so that `--help` is quick."""

import argparse
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import add_pool_flags

SUMMARY = "write, change, explain or translate code, and check it by running it"

_CHECKS = "function example test"
# Each action's operands, what it does, and the flags that it takes besides --json.
ACTIONS = {
    "": (
        "PROMPT",
        "code for a request, or the template of that name",
        f"language mode context require set templates {_CHECKS}",
    ),
    "spec": (
        "FILE",
        "a function or a graph of parts, from TOML or JSON",
        "language mode templates",
    ),
    "modify": ("FILE REQUEST", "change code, by a model", f"language {_CHECKS}"),
    "fix": ("FILE", "make findings go away", f"language mode rule findings {_CHECKS}"),
    "explain": ("FILE", "its purpose, behavior and patterns", "language mode"),
    "translate": ("FILE", "into the language --to, by a model", "language to function input"),
    "adapt": (
        "FILE",
        "a new --name or --parameter list",
        "language name parameter function example",
    ),
    "add": ("FILE WHAT...", "logging, docstrings or error-handling", "language function example"),
    "examples": ("", "a Python function from each --example, by search", "example seconds"),
    "tests": ("FILE", "a pytest file for a Python module", "function seconds"),
    "templates": ("", "list the templates", "language templates"),
}
_FLAGS = {flag for _, _, flags in ACTIONS.values() for flag in flags.split()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rows = (
        f"  {f'{name} {operands}'.strip():<22}{does}"
        for name, (operands, does, _) in ACTIONS.items()
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "kpool generate PROMPT [flags]\n       kpool generate ACTION [FILE] [flags]"
    parser.description = "\n".join([SUMMARY, "", *rows])
    many: dict[str, Any] = {"action": "append"}
    add = parser.add_argument
    add("paths", nargs="*", help=argparse.SUPPRESS)  # `paths` may come between flags
    add("-l", "--language", metavar="LANG", help="default: by the file's ending, else python")
    add("--mode", metavar="MODE", help="template, model or hybrid (the default)")
    add("--json", action="store_true", help="print the result as JSON")
    add("-o", "--output", metavar="FILE", help="write the code to a new file")
    add("--force", action="store_true", help="let --output replace a file")
    add = parser.add_argument_group("what verifies it").add_argument
    add("--example", metavar="JSON", **many, help="[[arguments], result], as in [[2, 3], 5]")
    add("--test", metavar="FILE", help="code that runs after it, and fails if it is wrong")
    add("--function", metavar="NAME", help="the function that is meant")
    add = parser.add_argument_group("for a prompt").add_argument
    add("--context", metavar="FILE", help="text for the model, or code that runs first")
    add("--require", metavar="TEXT", **many, help="a requirement, for the model to read")
    add("--set", metavar="NAME=VALUE", **many, help="a parameter of a template")
    add("--templates", metavar="DIR", help="a folder of your own templates")
    add = parser.add_argument_group("for some actions").add_argument
    add("--rule", metavar="RULE", **many, help="fix: the findings of this rule")
    add("--findings", metavar="FILE", help="fix: those in this JSON, as `kpool review` gives it")
    add("--to", metavar="LANG", help="translate: the target")
    add("--input", metavar="JSON", **many, help="translate: one call's arguments, as in [2, 3]")
    add("--name", help="adapt: the function's new name")
    add("--parameter", **many, help="adapt: each in order, as NAME, 'OLD as NAME' or NAME=DEFAULT")
    add("--seconds", type=float, metavar="N", help="examples, tests: the time for the search")
    add_pool_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra

    action, words = _action(arguments.paths)
    called = f"kpool generate {action or 'PROMPT'}"
    taken = [*ACTIONS[action][2].split(), *["output"] * (action not in ("explain", "templates"))]
    for flag in sorted({*_FLAGS, "output"}.difference(taken)):
        if getattr(arguments, flag) is not None:
            raise InvalidRequest(f"--{flag} does not apply to `{called}`; leave it out")
    require_extra("extensions", "kpool generate", "jinja2", "libcst", "tree_sitter")
    from . import generate_actions

    return generate_actions.run(action, words, arguments)


def _action(words: list[str]) -> tuple[str, list[str]]:
    action = words[0] if words and words[0] and words[0] in ACTIONS else ""
    given, operands = words[bool(action) :], ACTIONS[action][0]
    count = len(operands.split())
    if len(given) == count or (operands.endswith("...") and len(given) > count):
        return action, given
    if action:
        raise InvalidRequest(
            f"`kpool generate {action}` takes {operands or 'only flags'}; "
            "if this is a prompt, put it in quotes"
        )
    raise InvalidRequest("give one prompt, in quotes, or an action of `kpool generate --help`")
