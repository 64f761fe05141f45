"""Compares the words of a prompt with those of templates and snippets. It knows no meanings."""

import re
from collections.abc import Iterable

from .catalogue import Template

_FILLER = """a an the of for to in into on from with by and that which it its is are as if whether
    i me my we you please want need write create make generate build implement give given get take
    return returns compute calculate function code script query snippet helper called named using
    python deno javascript typescript js ts bash shell sh sql duckdb""".split()


def unexplained(prompt: str, *descriptions: str) -> list[str]:
    """The words of the prompt that ask for something which the descriptions do not mention."""
    known = _stems(" ".join([*descriptions, *_FILLER]))
    return [word for word in dict.fromkeys(_words(prompt)) if _stem(word) not in known]


def close_templates(
    prompt: str, known: Iterable[Template], names: str = ""
) -> list[tuple[Template, list[str]]]:
    """Those whose keywords the prompt has, the closest first, each with the words that are left.

    `names` are those that the caller has chosen for the function and its inputs.
    """
    asked = _stems(prompt)
    found = [
        (each, unexplained(prompt, each.description, each.related, names, *each.keywords))
        for each in known
        if all(asked & _stems(group) for group in each.keywords or unexplained(each.description))
    ]
    return sorted(found, key=lambda pair: len(pair[1]))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _stems(text: str) -> set[str]:
    return set(map(_stem, _words(text)))


def _stem(word: str) -> str:
    """Crude, but the same for both sides: `retries`, `retried` and `retry` all give `retr`."""
    stem = re.sub(r"(?<=\w{3})(ies|ied|ing|ed|es|(?<!s)s|y|e)$", "", word)
    return re.sub(r"(?<=\w{2})(\w)\1$", r"\1", stem)
