"""What each action of `kpool memory` does."""

import argparse
from typing import Any

from kernel_pool import InvalidRequest, Pool
from kernel_pool.sdk.cli import pool_options
from kernel_pool.sdk.text import log_line, one_line

from ..memory import Memory, Refused, Snippet
from ..memory.snippets import encoded
from . import inputs, printing


def run(arguments: argparse.Namespace) -> int:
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
        printing.remark(f"no snippets {'match' if arguments.action == 'search' else 'to list'}")
    return 0


def _add(memory: Memory, arguments: argparse.Namespace) -> int:
    options = pool_options(arguments)
    file = "-" if arguments.code == "-" else arguments.file
    code = arguments.code if file is None else inputs.read(file)
    how = {"language": inputs.language_of(file or "", arguments), **inputs.checks(arguments)}
    try:
        with Pool(warm=0, **options) as pool:
            stored = memory.add(code, arguments.description, tags=arguments.tag, pool=pool, **how)
    except Refused as refusal:
        _print(arguments, {"stored": None, "verdict": refusal.verdict, "evicted": []}, "")
        printing.remark(str(refusal))
        return 1
    evicted = [_as_data(each) for each in stored.evicted]
    data = {"stored": _as_data(stored), "verdict": stored.verdict, "evicted": evicted}
    _print(arguments, data, f"Stored {_heading(stored)}\n{one_line(stored.verdict.summary)}")
    return 0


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


def _heading(snippet: Snippet) -> str:
    facts = [snippet.language, "verified" if snippet.verdict.verified else "only run"]
    facts += [f"uses {snippet.uses}", *(f"#{tag}" for tag in snippet.tags)]
    facts += [] if snippet.score is None else [f"score {snippet.score:.2f}"]
    return one_line(f"{snippet.id}: {snippet.description} ({', '.join(facts)})")


def _in_full(snippet: Snippet) -> str:
    lines = (log_line(f"    {line}") for line in snippet.code.rstrip().split("\n"))
    return "\n".join([_heading(snippet), *lines])


def _as_data(snippet: Snippet) -> dict[str, Any]:
    return {name: value for name, value in vars(snippet).items() if name != "evicted"} | {
        "examples": encoded(snippet.examples),
        "created": snippet.created.isoformat(),
        "last_used": snippet.last_used.isoformat(),
    }


def _print(arguments: argparse.Namespace, data: dict[str, Any], text: str) -> None:
    if arguments.json:
        printing.document(data)
    elif text:
        printing.code(f"{text}\n")
