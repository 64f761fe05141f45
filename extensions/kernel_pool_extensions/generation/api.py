"""The public functions of generation. Each checks its arguments, then waits for the work."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from kernel_pool import InvalidRequest, Policy, Pool

from ..memory import Memory
from ..model import Model, required
from ..verifier import Claim, dialect_of, examples_of, with_verifier
from . import arguments, catalogue, changing, explaining, proposing, specs, translating
from .catalogue import Folder
from .proposing import Request
from .results import Explanation, Generated

Mode = Literal["template", "model", "hybrid"]


def generate(
    prompt: str,
    language: str = "python",
    context: str | Mapping[str, Any] | None = None,
    requirements: str | Iterable[str] | None = None,
    *,
    mode: Mode = "hybrid",
    function: str | None = None,
    examples: Iterable[Any] = (),
    tests: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    templates: Folder = None,
    memory: Memory | None = None,
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Generate code for a request in words. Only `examples` and `tests` can verify it.

    A model reads `context` and `requirements`. A context that is code also runs before each
    candidate. A prompt that is the name of a template renders it, with `parameters`.
    """
    prompt, language = arguments.text(prompt, "the prompt"), dialect_of(language)
    sources = _sources(mode, model, templates, memory, parameters)
    named = (each for each in sources.templates if each.name == prompt.strip())
    if template := None if mode == "model" else next(named, None):
        language = template.language
    claim = arguments.claim_of(language, function or proposing.function_in(prompt), examples, tests)
    if isinstance(context, Mapping):
        context = json.dumps({str(key): value for key, value in context.items()}, default=repr)
    notes = "" if context in (None, "") else arguments.text(context, "the context")
    if notes and proposing.is_code(notes, language):
        claim, notes = Claim(claim.function, claim.examples, claim.tests, setup=notes), ""
    wanted = tuple(arguments.texts(requirements, "a requirement"))
    request = Request(prompt, language, claim, notes and f"Context: {notes}", wanted)
    if template:
        return with_verifier(
            lambda v: proposing.from_template(v, request, template, sources.parameters),
            policy,
            pool,
        )
    return with_verifier(lambda v: proposing.generate(v, request, sources), policy, pool)


def from_spec(
    inputs: Mapping[str, Any] | Iterable[str],
    outputs: Any,
    behavior: str,
    examples: Iterable[Any] = (),
    *,
    name: str = "f",
    language: str = "python",
    tests: str | None = None,
    mode: Mode = "hybrid",
    templates: Folder = None,
    memory: Memory | None = None,
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Generate the function `name`. `inputs` are its parameters, with or without their types."""
    spec = {"inputs": inputs, "outputs": outputs, "behavior": behavior}
    spec |= {"examples": examples, "tests": tests}
    request = specs.request_of(name, spec, dialect_of(language))
    sources = _sources(mode, model, templates, memory)
    return with_verifier(lambda v: proposing.generate(v, request, sources), policy, pool)


def from_parts(
    parts: Mapping[str, Mapping[str, Any]],
    language: str = "python",
    *,
    mode: Mode = "hybrid",
    templates: Folder = None,
    memory: Memory | None = None,
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Generate a function for each spec, after those that it `needs`. All share one budget."""
    language = dialect_of(language)
    graph, sources = specs.graph_of(parts, language), _sources(mode, model, templates, memory)
    return with_verifier(lambda v: specs.build(v, graph, language, sources), policy, pool)


def modify(
    code: str,
    request: str,
    language: str = "python",
    *,
    function: str | None = None,
    examples: Iterable[Any] = (),
    tests: str | None = None,
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Have a model change the code. `examples` and `tests` say what it must do afterwards."""
    code, request = arguments.text(code, "the code"), arguments.text(request, "the request")
    language = dialect_of(language)
    claim = arguments.claim_of(language, function, examples, tests)
    chosen = required(model, "modifying code")
    return with_verifier(
        lambda v: changing.modify(v, code, request, language, claim, chosen), policy, pool
    )


def fix(
    code: str,
    findings: Any = None,
    language: str = "python",
    *,
    mode: Mode = "hybrid",
    function: str | None = None,
    examples: Iterable[Any] = (),
    tests: str | None = None,
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Fix findings of `analyze`, which are given as such or by the names of their rules.

    By default they are all the code's errors and warnings, and whatever else a tool can fix.
    """
    code, language = arguments.text(code, "the code"), dialect_of(language)
    wanted = changing.findings_of(findings)
    claim = arguments.claim_of(language, function, examples, tests)
    chosen = arguments.model_for(mode, model)
    return with_verifier(
        lambda v: changing.fix(v, code, wanted, language, claim, chosen, mode), policy, pool
    )


def explain(
    code: str, language: str = "python", *, mode: Mode = "hybrid", model: Model | None = None
) -> Explanation:
    """Explain code from its structure, and in a model's prose if there is one. Nothing is run."""
    code, language = arguments.text(code, "the code"), dialect_of(language)
    chosen = arguments.model_for(mode, model)
    return with_verifier(lambda _: explaining.explain(code, language, chosen))


def translate(
    code: str,
    to: str,
    language: str = "python",
    *,
    function: str | None = None,
    inputs: Iterable[Any] = (),
    model: Model | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Generated:
    """Have a model translate the code, with its comments, into the language `to`.

    Each of `inputs` is the arguments for one call of `function`, which both sides must agree on.
    """
    code, language = arguments.text(code, "the code"), dialect_of(language)
    translating.target_named(to)
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise InvalidRequest("inputs must be a list of calls' arguments, as in [(2, 3), (0, 1)]")
    calls = [each.arguments for each in examples_of((each, None) for each in inputs)]
    chosen = required(model, "translating code")
    return with_verifier(
        lambda v: translating.translate(v, code, language, to, chosen, function, calls),
        policy,
        pool,
    )


def _sources(
    mode: str, model: Model | None, folder: Folder, memory: Memory | None, parameters: Any = None
) -> proposing.Sources:
    chosen = arguments.model_for(mode, model)
    if not isinstance(parameters, Mapping | None):
        raise InvalidRequest("parameters must map names to values, as in {'table': 'orders'}")
    if not isinstance(memory, Memory | None):
        raise InvalidRequest(f"memory must be a Memory, not {type(memory).__name__}")
    known = catalogue.list_templates(folder)
    for name in parameters or ():
        if not any(name in each.parameters for each in known):
            raise InvalidRequest(
                f"no template has the parameter {name!r:.80}; see `kpool generate templates`"
            )
    budget = chosen.budget() if chosen else None
    return proposing.Sources(mode, chosen, budget, known, parameters or {}, memory or Memory())
