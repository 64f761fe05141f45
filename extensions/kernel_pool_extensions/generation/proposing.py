"""Tries each source of code in turn: templates, remembered snippets, the search, then a model."""

import functools
import logging
import re
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any

from kernel_pool import KernelPoolError
from kernel_pool.sdk import in_thread
from kernel_pool_analysis.syntax import Source

from ..memory import Memory, Snippet
from ..model import Budget, Model
from ..verifier import Evidence, Verifier
from . import matching
from .arguments import has_checks, without_model
from .asking import ask
from .candidates import Request, judge, try_search, try_snippet, try_template
from .catalogue import Template
from .results import Attempt, Generated, refusal

log = logging.getLogger("kernel_pool")

_TRIED = 3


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
                return _noted(Generated._of(attempts, request.language), request)
    if sources.model is None:
        tried = "nothing else" if attempts else "no template"
        tried += " or remembered snippet" * (not attempts and sources.mode == "hybrid")
        why = f"{tried} fits this request; {without_model(sources.mode)}"
        failed = Generated._of(attempts, request.language)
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
    return _noted(result, request)


async def from_template(
    verifier: Verifier, request: Request, template: Template, parameters: Mapping[str, Any]
) -> Generated:
    """The caller has named it, so its own examples are what was asked for."""
    attempt = await try_template(verifier, request, template, parameters, None)
    return _noted(Generated._of([attempt], request.language), request)


def function_in(prompt: str) -> str | None:
    found = re.search(r"\bfunction,? (?:called|named) [`'\"]?([^\W\d]\w*)", prompt, re.I)
    return found[1] if found else None


def is_code(context: str, language: str) -> bool:
    """Whether it defines something that later code could use. Most prose would parse as bash."""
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
    # With nothing of the caller's to run, a model is a better guess than a partial match.
    lenient = has_checks(request.claim) or sources.model is None
    asked = " ".join([request.prompt, *request.requirements])
    usable = [
        each
        for each in sources.templates
        if each.language == request.language and sources.parameters.keys() <= each.parameters.keys()
    ]
    own_words = " ".join([request.claim.function or "", *(request.inputs or ())])
    for template, left in matching.close_templates(asked, usable, own_words)[:_TRIED]:
        if lenient or not left:
            yield await try_template(verifier, request, template, sources.parameters, left)
    if sources.mode == "template":
        return
    for snippet in await _remembered(sources.memory, request):
        left = matching.unexplained(asked, snippet.description, snippet.function or "", own_words)
        if has_checks(request.claim) or not left:
            attempt = await try_snippet(verifier, request, snippet)
            if attempt.verdict.ok:
                await _quietly(sources.memory.used, snippet.id)
            yield attempt
    if _suits_the_search(request) and (found := await try_search(verifier, request)):
        yield found


def _suits_the_search(request: Request) -> bool:
    is_spec = request.inputs is not None and request.language == "python"
    return is_spec and len(request.claim.examples) > 2


async def _remembered(memory: Memory, request: Request) -> list[Snippet]:
    search = functools.partial(memory.search, language=request.language, limit=_TRIED)
    return await _quietly(search, request.prompt[:500]) or []


async def _quietly(function: Any, argument: Any) -> Any:
    """A memory that cannot be read or written is no reason to generate nothing."""
    try:
        return await in_thread(function, argument)
    except KernelPoolError as error:
        log.warning("kpool: going on without the memory: %s", error)
        return None


def _noted(result: Generated, request: Request) -> Generated:
    if not (result.ok and request.requirements):
        return result
    note = Evidence("requirements", None, "only examples and tests can check the requirements")
    return result.model_copy(update={"verdict": result.verdict.plus(note)})
