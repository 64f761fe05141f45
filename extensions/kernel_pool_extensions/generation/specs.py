"""Checks specs of functions, and builds a program from a graph of them, dependencies first."""

import dataclasses
import graphlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean

from ..verifier import Claim, Evidence, Verdict, Verifier, examples_of, running
from . import arguments
from .literals import identifier
from .proposing import Request, Sources, generate
from .results import Attempt, Generated, refusal

MAX_PARTS = 50
_FIELDS = ("inputs", "outputs", "behavior", "examples", "tests", "needs")


@dataclass(frozen=True)
class Part:
    request: Request
    needs: tuple[str, ...]
    """The parts that it depends on, also indirectly, in the order in which they are built."""


def request_of(name: Any, spec: Mapping[str, Any], language: str) -> Request:
    for key in (key for key in spec if key not in _FIELDS):
        raise InvalidRequest(
            f"unknown field {key!r:.80} in the spec of {name}{did_you_mean(str(key), _FIELDS)}; "
            f"use {', '.join(_FIELDS)}"
        )
    claim = arguments.claim_of(language, name, spec.get("examples"), spec.get("tests"))
    behavior = arguments.text(spec.get("behavior", ""), f"the behavior of {name}")
    inputs = _inputs(spec.get("inputs", ()), language)
    for number, example in enumerate(claim.examples, 1):
        if len(example.arguments) != len(inputs):
            raise InvalidRequest(
                f"example {number} of {name} has {len(example.arguments)} arguments, and the spec "
                f"{len(inputs)} inputs; write a list as the only argument like (([1, 2],), 3)"
            )
    listed = ", ".join(f"{each} ({kind})" if kind else each for each, kind in inputs.items())
    notes = f"Its parameters are exactly these, in this order: {listed or 'none'}."
    if outputs := _described(spec.get("outputs")):
        notes += f" It gives: {arguments.text(outputs, f'the outputs of {name}')}."
    return Request(behavior, language, claim, notes, inputs=tuple(inputs))


def graph_of(parts: Any, language: str) -> dict[str, Part]:
    """Check the specs, and order them so that each comes after those that it needs."""
    if not (isinstance(parts, Mapping) and all(isinstance(e, Mapping) for e in parts.values())):
        raise InvalidRequest("parts must map each name to its spec, as in {'area': {...}}")
    if not 0 < len(parts) <= MAX_PARTS:
        raise InvalidRequest(f"there are {len(parts)} parts; give from 1 to {MAX_PARTS}")
    requests = {name: request_of(name, spec, language) for name, spec in parts.items()}
    needs = {name: arguments.texts(spec.get("needs"), "a need") for name, spec in parts.items()}
    for name, wanted in needs.items():
        for need in (need for need in wanted if need not in needs):
            raise InvalidRequest(
                f"{name} needs {need!r:.80}, which is not a part{did_you_mean(need, needs)}; add it"
            )
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = " needs ".join(reversed(error.args[1]))
        raise InvalidRequest(
            f"the parts depend on each other: {circle}; remove one from `needs`"
        ) from None
    graph: dict[str, Part] = {}
    for name in order:
        below = {each for need in needs[name] for each in (need, *graph[need].needs)}
        graph[name] = Part(requests[name], tuple(each for each in order if each in below))
    return graph


async def build(
    verifier: Verifier, graph: Mapping[str, Part], language: str, sources: Sources
) -> Generated:
    """Generate each part, and stop at the first that fails. `parts` keeps those built so far."""
    built: dict[str, Generated] = {}
    for name, part in graph.items():
        claim = part.request.claim
        setup = _joined([built[each].code or "" for each in part.needs], language) or None
        request = dataclasses.replace(part.request, claim=dataclasses.replace(claim, setup=setup))
        built[name] = result = await generate(verifier, request, sources)
        if not result.ok:
            why = f"the part {name}: {result.verdict.summary.partition(': ')[2]}"
            verdict = refusal("parts", why)
            return Generated(code=None, language=language, verdict=verdict, parts=built)
    code = _joined([each.code or "" for each in built.values()], language)
    verdict = await _as_a_whole(verifier, code, language, graph, built)
    whole = Generated._from_attempts(
        [Attempt(source="parts", code=code, verdict=verdict)], language
    )
    return whole.model_copy(update={"parts": built})


async def _as_a_whole(
    verifier: Verifier,
    code: str,
    language: str,
    graph: Mapping[str, Part],
    built: Mapping[str, Generated],
) -> Verdict:
    """Verify the joined code again, since one part can redefine another's names."""
    unverified = [name for name, each in built.items() if not each.verdict.verified]

    async def run(candidate: str) -> list[Evidence]:
        async with verifier.session(language) as session:
            found = await running.load(session, candidate, Claim(), "in a sandbox")
            for name in (name for name in graph if found[0].passed and name not in unverified):
                claim, checks = graph[name].request.claim, []
                if examples := examples_of(claim.examples):
                    checks.append(await running.on_examples(session, language, name, examples))
                if claim.tests:
                    checks.append((await running.tested(session, language, claim.tests))[0])
                # The whole is verified only if every part is.
                found += [
                    Evidence("parts" if unverified else e.kind, e.passed, f"{name}: {e.detail}")
                    for e in checks
                ]
            return found

    verdict = await verifier.verify(code, language, run=run)
    notes = [f"no example or test of yours checks {', '.join(unverified)}"] if unverified else []
    notes += [
        f"{name}: {each.detail}"
        for name in (name for name in built if name not in unverified)
        for each in built[name].verdict.evidence
        if each.passed is None
    ]
    return verdict.plus(*(Evidence("parts", None, note) for note in notes))


def _joined(codes: list[str], language: str) -> str:
    ended = [each.strip() for each in codes]
    if language == "sql":  # on a line of its own, as the last may be a comment
        ended = [each if each.endswith(";") else f"{each}\n;" for each in ended]
    return ("\n\n\n" if language == "python" else "\n\n").join(ended) + "\n" * bool(ended)


def _inputs(given: Any, language: str) -> dict[str, str]:
    """Read a spec's inputs: a mapping of names to types, or names with an optional `: type`."""
    if isinstance(given, str):
        given = [each for each in re.split(r",(?![^\[<(]*[\]>)])", given) if each.strip()]
    if isinstance(given, Mapping):
        pairs = [(name, _described(kind)) for name, kind in given.items()]
    else:
        split = (each.partition(":") for each in arguments.texts(given, "an input"))
        pairs = [(name.strip(), kind.strip()) for name, _, kind in split]
    inputs = dict(pairs)
    for name in inputs:
        identifier(name, "python" if language == "sql" else language)
    if len(inputs) < len(pairs):
        raise InvalidRequest("two inputs have the same name; rename one")
    return inputs


def _described(kind: Any) -> str:
    if isinstance(kind, Mapping):
        return ", ".join(f"{name} ({_described(each)})" for name, each in kind.items())
    return "" if kind is None else kind.__name__ if type(kind) is type else str(kind)
