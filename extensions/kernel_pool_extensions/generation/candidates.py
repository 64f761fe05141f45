"""Fits a template, a snippet or a searched function to a request, and has it judged."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import in_thread

from ..memory import Snippet
from ..verifier import Claim, Evidence, Verdict, Verifier
from ..verifier.verifying import last_function
from . import samples
from .arguments import has_checks
from .catalogue import Template
from .results import Attempt, attributed, refusal

SEARCH_SECONDS = 10


@dataclass(frozen=True)
class Request:
    """What is wanted. All of it has been checked."""

    prompt: str
    language: str
    claim: Claim = Claim()  # noqa: RUF009  (it is frozen)
    notes: str = ""
    """More for a model to read."""
    requirements: tuple[str, ...] = ()
    inputs: tuple[str, ...] | None = None
    """The names of the function's parameters, if a spec gives them."""


async def try_template(
    verifier: Verifier,
    request: Request,
    template: Template,
    parameters: Mapping[str, Any],
    left: list[str] | None,
) -> Attempt:
    """`left` are the prompt's words that it does not account for, or None if it was named."""
    if request.claim.function and "name" in template.parameters:
        parameters = {**parameters, "name": request.claim.function}
    code, own = await in_thread(template._render, parameters)
    source, whose = f"template:{template.name}", f"the template {template.name}"
    return await _ready_made(verifier, request, Attempt(source=source, code=code), own, whose, left)


async def try_snippet(verifier: Verifier, request: Request, snippet: Snippet) -> Attempt:
    own = Claim(snippet.function, snippet.examples, snippet.tests, snippet.setup)
    proposal = Attempt(source=f"memory:{snippet.id}", code=snippet.code)
    return await _ready_made(verifier, request, proposal, own, f"snippet {snippet.id}", [])


async def _ready_made(
    verifier: Verifier,
    request: Request,
    proposal: Attempt,
    own: Claim,
    whose: str,
    left: list[str] | None,
) -> Attempt:
    """Its own checks show that it does what it says. Only the caller's show that it is wanted."""
    language, claim = request.language, request.claim
    function = own.function or last_function(proposal.code, language)
    try:
        code = await in_thread(_fitted, proposal.code, function, request)
    except InvalidRequest as error:
        return proposal.model_copy(update={"verdict": refusal("signature", str(error))})
    if has_checks(claim):
        claim = dataclasses.replace(claim, function=claim.function or function)
        theirs = await judge(verifier, dataclasses.replace(request, claim=claim), code)
        verdict = theirs.model_copy(update={"evidence": attributed(theirs, "yours", counts=True)})
        if verdict.ok and proposal.source.startswith("template") and has_checks(own):
            ours = await verifier.verify(proposal.code, language, own)
            found = attributed(ours, f"those of {whose}", counts=False)
            verdict = verdict.plus(*(each for each in found if each.kind.startswith("own-")))
        return Attempt(source=proposal.source, code=code, verdict=verdict)
    # Tests call it by its old names. Examples can follow a new one.
    renamed = dataclasses.replace(own, function=claim.function or function)
    as_it_was = bool(own.tests) and code != proposal.code
    ours = await verifier.verify(
        proposal.code if as_it_was else code, language, own if as_it_was else renamed
    )
    evidence = attributed(ours, f"those of {whose}", counts=left is None)
    if ours.ok and left is not None:
        evidence.append(Evidence("request", None, _by_words(whose, ours.verified, left)))
    verdict = ours.model_copy(update={"evidence": evidence})
    return Attempt(source=proposal.source, code=code, verdict=verdict)


def _by_words(whose: str, has_own: bool, left: list[str]) -> str:
    did = "passes its own examples or tests" if has_own else "runs"
    ignored = f", and knows nothing of {', '.join(map(repr, left[:8]))}" if left else ""
    return (
        f"{whose} {did}, but was chosen only by words of the request{ignored}; "
        "give examples to check that it does what you asked"
    )


def _fitted(code: str, function: str | None, request: Request) -> str:
    """With the name and the parameters that the request gives."""
    from ..rewriting.rewrites import adapted

    name, inputs = request.claim.function or function, None
    if request.inputs is not None and request.language in ("python", "deno"):
        old = samples.parameters(code, request.language).get(function or "")
        if old is None or len(old) != len(request.inputs):
            raise InvalidRequest(f"it does not take {len(request.inputs)} inputs")
        inputs = {a: b for a, b in zip(old, request.inputs, strict=True) if a != b} or None
    if name == function and inputs is None:
        return code
    if not (function and name):
        raise InvalidRequest(f"it has no function to be named {name}")
    return adapted(code, request.language, function, name, inputs).code


async def try_search(verifier: Verifier, request: Request) -> Attempt | None:
    from ..synthesis import synthesize

    try:
        found = await synthesize(verifier, request.claim.examples, SEARCH_SECONDS)
        if not found.ok:
            return None
        code = await in_thread(_fitted, found.code, "f", request)
    except InvalidRequest:  # its grammar has no such values
        return None
    doubt = ", and others as simple fit too" if found.ambiguous else ""
    note = Evidence("request", None, f"it was fitted to the examples, not to the words{doubt}")
    return Attempt(
        source="search", code=code, verdict=(await judge(verifier, request, code)).plus(note)
    )


async def judge(verifier: Verifier, request: Request, code: str) -> Verdict:
    verdict = await verifier.verify(code, request.language, request.claim)
    name, language = request.claim.function, request.language
    if not (verdict.ok and name and language != "sql"):
        return verdict
    defined = await in_thread(samples.parameters, code, language)
    if request.inputs is None:
        is_there = re.search(rf"\b{re.escape(name)}\b", code)
        return (
            verdict
            if is_there
            else verdict.plus(Evidence("signature", False, f"{name} is missing"))
        )
    if name not in defined or (language != "bash" and tuple(defined[name]) != request.inputs):
        why = f"it does not define {name}({', '.join(request.inputs)})"
        return verdict.plus(Evidence("signature", False, why))
    if again := defined.keys() & samples.parameters(request.claim.setup or "", language):
        why = f"it defines {', '.join(sorted(again))} again, which is there already"
        return verdict.plus(Evidence("signature", False, why))
    return verdict
