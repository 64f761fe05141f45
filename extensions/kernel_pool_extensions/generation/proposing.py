"""Tries each source of code in turn: templates, remembered snippets, the search, then a model."""

import dataclasses
import functools
import logging
import re
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest, KernelPoolError
from kernel_pool.sdk import in_thread
from kernel_pool_analysis.syntax import Source

from ..memory import Memory, Snippet
from ..model import Budget, Model
from ..verifier import Claim, Evidence, Verdict, Verifier
from ..verifier.verifying import last_function
from . import catalogue, samples
from .arguments import has_checks, how_to_get_a_model
from .catalogue import Template
from .from_model import ask
from .results import Attempt, Generated, attributed, refusal

SEARCH_SECONDS = 10


@dataclass(frozen=True)
class Request:
    """A request for code, whose arguments have been checked."""

    prompt: str
    language: str
    claim: Claim = Claim()  # noqa: RUF009  (it is frozen)
    notes: str = ""
    """More text for a model to read, such as the context."""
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
    """Render and judge a template. `left` are the prompt's words that it does not match.

    `left` is None if the caller chose the template by name.
    """
    if request.claim.function and "name" in template.parameters:
        parameters = {**parameters, "name": request.claim.function}
    code, own = await in_thread(template._render, parameters)
    source, whose = f"template:{template.name}", f"the template {template.name}"
    return await _judge_existing(
        verifier, request, Attempt(source=source, code=code), own, whose, left
    )


async def try_snippet(verifier: Verifier, request: Request, snippet: Snippet) -> Attempt:
    own = Claim(snippet.function, snippet.examples, snippet.tests, snippet.setup)
    proposal = Attempt(source=f"memory:{snippet.id}", code=snippet.code)
    return await _judge_existing(verifier, request, proposal, own, f"snippet {snippet.id}", [])


async def _judge_existing(
    verifier: Verifier,
    request: Request,
    proposal: Attempt,
    own: Claim,
    whose: str,
    left: list[str] | None,
) -> Attempt:
    """Judge a template or a snippet. Only the caller's checks show that it fits the request."""
    language, claim = request.language, request.claim
    function = own.function or last_function(proposal.code, language)
    try:
        code = await in_thread(_adapted_to_request, proposal.code, function, request)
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
        evidence.append(Evidence("request", None, _word_match_note(whose, ours.verified, left)))
    verdict = ours.model_copy(update={"evidence": evidence})
    return Attempt(source=proposal.source, code=code, verdict=verdict)


def _word_match_note(whose: str, has_own: bool, left: list[str]) -> str:
    did = "passes its own examples or tests" if has_own else "runs"
    ignored = f", and knows nothing of {', '.join(map(repr, left[:8]))}" if left else ""
    return (
        f"{whose} {did}, but was chosen only by words of the request{ignored}; "
        "give examples to check that it does what you asked"
    )


def _adapted_to_request(code: str, function: str | None, request: Request) -> str:
    """Give the function the name and the parameters that the request asks for."""
    from ..rewriting.api import adapted

    name, inputs = request.claim.function or function, None
    if request.inputs is not None and request.language in ("python", "deno"):
        old = samples.parameters(code, request.language).get(function or "")
        if old is None or len(old) != len(request.inputs):
            raise InvalidRequest(f"the function does not take {len(request.inputs)} inputs")
        inputs = {a: b for a, b in zip(old, request.inputs, strict=True) if a != b} or None
    if name == function and inputs is None:
        return code
    if not (function and name):
        raise InvalidRequest(f"the code has no function to rename to {name}")
    return adapted(code, request.language, function, name, inputs).code


async def try_search(verifier: Verifier, request: Request) -> Attempt | None:
    from ..synthesis import synthesize

    try:
        found = await synthesize(verifier, request.claim.examples, SEARCH_SECONDS)
        if not found.ok:
            return None
        code = await in_thread(_adapted_to_request, found.code, "f", request)
    except InvalidRequest:  # the search cannot handle these examples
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


log = logging.getLogger("kernel_pool")

_MAX_TRIED = 3


@dataclass(frozen=True)
class Sources:
    """Where code may come from."""

    mode: str
    model: Model | None
    budget: Budget | None
    templates: list[Template]
    parameters: Mapping[str, Any]
    memory: Memory


async def generate(verifier: Verifier, request: Request, sources: Sources) -> Generated:
    attempts = []
    if sources.mode != "model":
        proposals = _without_a_model(verifier, request, sources)
        async for attempt in proposals:
            attempts.append(attempt)
            if attempt.verdict.ok:
                await proposals.aclose()
                return _with_requirements_note(
                    Generated._from_attempts(attempts, request.language), request
                )
    if sources.model is None:
        tried = "nothing else" if attempts else "no template"
        tried += " or remembered snippet" * (not attempts and sources.mode == "hybrid")
        why = f"{tried} fits this request; {how_to_get_a_model(sources.mode)}"
        failed = Generated._from_attempts(attempts, request.language)
        return failed.model_copy(update={"verdict": refusal("proposal", why)})
    task = [request.prompt, request.notes, *(f"It must hold: {r}" for r in request.requirements)]
    result = await ask(
        sources.model,
        request.language,
        "\n\n".join(filter(None, task)),
        request.claim,
        functools.partial(judge, verifier, request),
        verifier.secrets,
        budget=sources.budget,
        before=attempts,
    )
    return _with_requirements_note(result, request)


async def from_template(
    verifier: Verifier, request: Request, template: Template, parameters: Mapping[str, Any]
) -> Generated:
    """Render a template that the caller has named. Its own examples then verify it."""
    attempt = await try_template(verifier, request, template, parameters, None)
    return _with_requirements_note(Generated._from_attempts([attempt], request.language), request)


def function_in(prompt: str) -> str | None:
    found = re.search(r"\bfunction,? (?:called|named) [`'\"]?([^\W\d]\w*)", prompt, re.I)
    return found[1] if found else None


def is_code(context: str, language: str) -> bool:
    """Whether the context defines something for later code. Even prose may parse as bash."""
    if language == "sql":
        return bool(
            re.match(r"\s*(--.*\s+)*create\s+(or|temp\w*|table|view|macro)\b", context, re.I)
        )
    tree = Source(context, language).tree
    if language == "python":
        kinds = {type(node).__name__ for node in (tree.body if tree else ())}
        return bool(kinds - {"Expr", "AnnAssign"})
    defining = (
        "_definition",
        "_declaration",
        "_assignment",
        "import_statement",
        "export_statement",
    )
    return not tree.has_error and any(each.type.endswith(defining) for each in tree.named_children)


async def _without_a_model(
    verifier: Verifier, request: Request, sources: Sources
) -> AsyncGenerator[Attempt, None]:
    # Without examples or tests, a model is a better guess than a partial match.
    lenient = has_checks(request.claim) or sources.model is None
    asked = " ".join([request.prompt, *request.requirements])
    usable = [
        each
        for each in sources.templates
        if each.language == request.language and sources.parameters.keys() <= each.parameters.keys()
    ]
    own_words = " ".join([request.claim.function or "", *(request.inputs or ())])
    for template, left in catalogue.close_templates(asked, usable, own_words)[:_MAX_TRIED]:
        if lenient or not left:
            yield await try_template(verifier, request, template, sources.parameters, left)
    if sources.mode == "template":
        return
    for snippet in await _remembered(sources.memory, request):
        left = catalogue.unmatched_words(
            asked, snippet.description, snippet.function or "", own_words
        )
        if has_checks(request.claim) or not left:
            attempt = await try_snippet(verifier, request, snippet)
            if attempt.verdict.ok:
                await _unless_failing(sources.memory.used, snippet.id)
            yield attempt
    if _suits_the_search(request) and (found := await try_search(verifier, request)):
        yield found


def _suits_the_search(request: Request) -> bool:
    is_spec = request.inputs is not None and request.language == "python"
    return is_spec and len(request.claim.examples) > 2


async def _remembered(memory: Memory, request: Request) -> list[Snippet]:
    search = functools.partial(memory.search, language=request.language, limit=_MAX_TRIED)
    return await _unless_failing(search, request.prompt[:500]) or []


async def _unless_failing(function: Any, argument: Any) -> Any:
    """Call a method of the memory. If that fails, log it and go on without the memory."""
    try:
        return await in_thread(function, argument)
    except KernelPoolError as error:
        log.warning("kpool: going on without the memory: %s", error)
        return None


def _with_requirements_note(result: Generated, request: Request) -> Generated:
    if not (result.ok and request.requirements):
        return result
    note = Evidence("requirements", None, "only examples and tests can check the requirements")
    return result.model_copy(update={"verdict": result.verdict.plus(note)})
