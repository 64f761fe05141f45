"""`kpool memory`."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_pool.cli.parser import add_policy_flags
from kernel_pool.errors import InvalidRequest

if TYPE_CHECKING:
    from ..memory import Memory, Snippet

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
    add_policy_flags(adding)

    add = action("search", "find snippets by words or by meaning", filters=True).add_argument
    add("paths", nargs="*", metavar="WORD")  # by this name, the parser takes them between flags
    add("--blend", nargs=2, metavar=("WORDS", "WEIGHT"), **many, help="as in: pandas -0.5")
    add("--meaning", action="store_true", help="by meaning, with a model that is downloaded once")
    add("--limit", type=int, default=5, metavar="N", help="default: 5")

    action("list", "list the snippets, the strongest first", filters=True)
    action("forget", "delete a snippet").add_argument("id", type=int, metavar="ID")


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool import plugins

    plugins.require_extra("extensions", "kpool memory", "regex", "radon", "tree_sitter")
    from ..memory import Memory

    memory = Memory()
    if arguments.action == "add":
        return _add(memory, arguments)
    if arguments.action == "forget":
        found = memory.forget(arguments.id)
        _print(arguments, {"forgotten": _as_data(found)}, f"Forgot {_heading(found)}")
        return 0
    filters = {"language": arguments.language, "tags": arguments.tag}
    if arguments.action == "list":
        snippets = memory.list(**filters)
        text = "\n".join(map(_heading, snippets))
    else:
        how = {"limit": arguments.limit, "meaning": arguments.meaning, **filters}
        snippets = memory.search(_query(arguments), **how)
        text = "\n\n".join(map(_in_full, snippets))
    _print(arguments, {"snippets": [_as_data(each) for each in snippets]}, text)
    if not (snippets or arguments.json):
        print(
            f"kpool: no snippets {'match' if arguments.action == 'search' else 'to list'}",
            file=sys.stderr,
        )
    return 0


def _add(memory: "Memory", arguments: argparse.Namespace) -> int:
    from kernel_pool import settings
    from kernel_pool.blocking import Pool
    from kernel_pool.cli import exec as one_cell
    from kernel_pool.terminal import one_line

    from ..memory import Refused

    chosen = settings.load(settings.given(arguments), settings.find_project(Path.cwd()))
    code, policy = one_cell._code(arguments), chosen.policy()
    by_ending = one_cell._BY_ENDING.get(Path(arguments.file or "").suffix.lower())
    tests = argparse.Namespace(file=arguments.test, code=None)
    try:
        with Pool(policy, warm=0, hooks=chosen.hooks) as pool:
            stored = memory.add(
                code,
                arguments.description,
                language=arguments.language or by_ending or "python",
                tags=arguments.tag,
                function=arguments.function,
                examples=[_example(each) for each in arguments.example],
                tests=one_cell._code(tests),
                pool=pool,
            )
    except Refused as refusal:
        verdict = refusal.verdict.model_dump(mode="json")
        _print(arguments, {"stored": None, "verdict": verdict, "evicted": []}, "")
        print(f"kpool: {one_line(str(refusal))}", file=sys.stderr)
        return 1
    data = _as_data(stored)
    evicted = [_as_data(each) for each in stored.evicted]
    text = f"Stored {_heading(stored)}\n{one_line(stored.verdict.summary)}"
    _print(arguments, {"stored": data, "verdict": data["verdict"], "evicted": evicted}, text)
    return 0


def _example(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidRequest(
            f"--example {text!r:.80} is not JSON; write [[arguments], result], as in [[2, 3], 5]"
        ) from None


def _query(arguments: argparse.Namespace) -> dict[str, float]:
    weights = {" ".join(arguments.paths): 1.0} if arguments.paths else {}
    for text, weight in arguments.blend:
        try:
            weights[text] = weights.get(text, 0) + float(weight)
        except ValueError:
            raise InvalidRequest(
                f"the weight of {text!r:.80} is {weight!r:.80}; give a number such as 1 or -0.5"
            ) from None
    if not weights:
        raise InvalidRequest("give some words to search for, or see `kpool memory list`")
    return weights


def _heading(snippet: "Snippet") -> str:
    from kernel_pool.terminal import one_line

    facts = [snippet.language, "verified" if snippet.verdict.verified else "only run"]
    facts += [f"uses {snippet.uses}", *(f"#{tag}" for tag in snippet.tags)]
    facts += [] if snippet.score is None else [f"score {snippet.score:.2f}"]
    return one_line(f"{snippet.id}: {snippet.description} ({', '.join(facts)})")


def _in_full(snippet: "Snippet") -> str:
    from kernel_pool.terminal import log_line

    lines = (log_line(f"    {line}") for line in snippet.code.rstrip().split("\n"))
    return "\n".join([_heading(snippet), *lines])


def _as_data(snippet: "Snippet") -> dict[str, Any]:
    from ..memory.snippets import encoded

    return {name: value for name, value in vars(snippet).items() if name != "evicted"} | {
        "examples": encoded(snippet.examples),
        "verdict": snippet.verdict.model_dump(mode="json"),
        "created": snippet.created.isoformat(),
        "last_used": snippet.last_used.isoformat(),
    }


def _print(arguments: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    from kernel_pool.cli import exec as one_cell

    if arguments.json:
        text = json.dumps(data).replace("##[", "#\\u0023[")
    if text:
        one_cell._write(sys.stdout, f"{text}\n")
