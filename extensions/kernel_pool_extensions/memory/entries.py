"""Checks what is offered to the memory, before anything is run or written."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import find_secrets

from ..rewriting import api
from ..rewriting.parsing import checked
from ..verifier import Claim, Evidence, Verdict, examples_of
from ..verifier.verifying import last_function
from .snippets import Refused, claim_as_text

MAX_DESCRIPTION = 2000
MAX_TAGS = 32
MAX_TAG = 64
MAX_CLAIM = 1_000_000  # characters of examples and tests

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Entry:
    code: str
    language: str
    description: str
    tags: tuple[str, ...]
    claim: Claim

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.language}\n{self.code.strip()}".encode()).hexdigest()


def entry(
    code: str,
    language: str,
    description: str,
    tags: Iterable[str],
    claim: Claim,
    secrets: tuple[str, ...] = (),
) -> Entry:
    code, language = checked(code, language)
    if not (isinstance(description, str) and description.strip()) or _NOT_TEXT.search(description):
        raise InvalidRequest("the description must be text; say what the code does")
    if len(description) > MAX_DESCRIPTION:
        raise InvalidRequest(f"the description is over {MAX_DESCRIPTION:,} characters; shorten it")
    for name in ("function", "tests", "setup", "stdout"):
        if not isinstance(value := getattr(claim, name), str | None):
            raise InvalidRequest(f"{name} must be text, not {type(value).__name__}")
    function = _function(code, language, claim.function)
    claim = dataclasses.replace(claim, function=function, examples=examples_of(claim.examples))
    if len(claim_as_text(claim)) > MAX_CLAIM:
        raise InvalidRequest(f"the examples and tests are over {MAX_CLAIM:,} characters; give less")
    spelled = _listed(tags)
    made = Entry(code, language, description.strip(), tags_of(spelled), claim)
    _refuse_secrets(made, spelled, secrets)
    return made


def tags_of(given: Iterable[str]) -> tuple[str, ...]:
    """Check the tags, and return them in lower case without duplicates."""
    tags = _listed(given)
    if len(tags) > MAX_TAGS:
        raise InvalidRequest(f"there are over {MAX_TAGS} tags; give fewer")
    for tag in tags:
        if not (isinstance(tag, str) and 0 < len(tag.strip()) <= MAX_TAG and tag.isprintable()):
            raise InvalidRequest(
                f"{tag!r:.80} is not a tag; use 1 to {MAX_TAG} printable characters"
            )
    return tuple(dict.fromkeys(tag.strip().lower() for tag in tags))


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _function(code: str, language: str, named: str | None) -> str | None:
    """Choose the snippet's main function. Code that does not parse is left to the verifier."""
    if named is not None:
        if named.rpartition(".")[2].lower() not in code.lower() or not named.strip():
            raise InvalidRequest(f"the code has no function {named!r:.80}; correct its name")
        return named
    found = None
    with contextlib.suppress(InvalidRequest):
        found = api.main_function(api.top_level_functions(code, language))
    is_public = found and found != "main" and not found.startswith(("_", "test_"))
    return found if is_public else last_function(code, language)


def _refuse_secrets(made: Entry, tags: Iterable[str], secrets: tuple[str, ...]) -> None:
    claim, is_shell = made.claim, made.language == "bash"
    parts = {
        "the code": made.code,
        "the description": made.description,
        "a tag": " ".join(tags),
        "an example": json.dumps(json.loads(claim_as_text(claim))["examples"]),
        "the tests": claim.tests,
        "the setup": claim.setup,
        "the output": claim.stdout,
    }
    for where, text in parts.items():
        found = find_secrets(text or "", secrets, bare=is_shell)
        kinds = [f"{'' if each.is_sure else 'what looks like '}{each.kind}" for each in found]
        for kind in kinds:
            why = f"there is {kind} in {where}"
            verdict = Verdict(evidence=[Evidence("security", False, why)])
            raise Refused(f"not stored: {why}; read it from a variable instead", verdict)
