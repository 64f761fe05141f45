"""Has a model translate code, and runs both sides on the same inputs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernel_pool import AsyncSession, InvalidRequest, Result
from kernel_pool.sdk.project import language_named

from .. import comments
from ..model import Model, fenced
from ..verifier import Claim, Evidence, Observed, Verdict, Verifier, running, same
from ..verifier.verifying import last_function
from . import samples
from .from_model import ask
from .results import Generated

Inputs = Sequence[tuple[Any, ...]]

_MAX_FUNCTIONS = 20
_SHOWN = 3


@dataclass
class _Behaviour:
    """What the original code printed and returned."""

    language: str
    output: Any = None
    """What it printed, or in SQL the rows of its last query."""
    calls: list[tuple[str, tuple[Any, ...], Observed]] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)


def target_named(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w+#. -]{0,29}", name)):
        raise InvalidRequest(f"{name!r:.80} is not the name of a language; write one like rust")
    return language_named(name) or name.strip().lower()


async def translate(
    verifier: Verifier,
    code: str,
    language: str,
    to: str,
    model: Model,
    function: str | None = None,
    inputs: Inputs = (),
) -> Generated:
    """Translate and compare. `function`, or else the last, gets `inputs`; others get samples."""
    target = target_named(to)
    runnable = language_named(target) is not None
    seen = await _observe(verifier, code, language, function, inputs) if runnable else None

    async def run(candidate: str) -> list[Evidence]:
        assert seen is not None
        async with verifier.session(target) as session:
            return await _compare(session, candidate, target, seen)

    async def judge(candidate: str) -> Verdict:
        gone = comments.lost(code, language, candidate, target)
        listed = "; ".join(f"{each:.200}" for each in gone[:10])
        kept = Evidence("comments", not gone, f"comments are lost: {listed}" if gone else "")
        if runnable:
            return (await verifier.verify(candidate, target, run=run)).plus(kept)
        return Verdict.unverified(f"{target} cannot be run here").plus(kept)

    task = (
        f"Translate this {language} code. Keep the functions' names and arguments, their results "
        f"and what it prints. Keep every comment and docstring word for word, as a comment.\n"
        f"{fenced(code, language)}"
    )
    if seen and seen.output and language == "sql":
        task += "\nPrint the last query's rows as a JSON list of objects."
    elif seen and seen.output and target == "sql":
        task += "\nEnd with a query that gives a row for each line that it prints."
    language_name = "JavaScript for Deno" if to.lower() in ("js", "javascript") else None
    return await ask(
        model, target, task, Claim(), judge, verifier.secrets, language_name=language_name
    )


async def _observe(
    verifier: Verifier, code: str, language: str, function: str | None, inputs: Inputs
) -> _Behaviour:
    signatures = samples.signatures(code, language)
    chosen = function or (last_function(code, language) if inputs else None)
    if (chosen or inputs) and chosen not in signatures:
        raise InvalidRequest(
            f"the code defines no function {chosen or 'for the inputs'}; name one at its top level"
        )
    names = sorted((n for n in signatures if n == chosen or n[0] != "_"), key=lambda n: n != chosen)
    seen = _Behaviour(language)
    async with verifier.session(language) as session:
        result = await session.run(code)
        if not result.ok:
            raise InvalidRequest(
                f"the original fails, so nothing can be compared with it: "
                f"{running.failure(result)}; correct it, or grant what it needs"
            )
        seen.output = _output(result, language)
        for name in names[:_MAX_FUNCTIONS]:
            if name == chosen and inputs:
                observed = await running.call_each(session, name, inputs)
                calls = list(zip(inputs, observed, strict=True))
            else:
                calls = await _on_samples(session, name, signatures[name])
            # A function that never returns anything would agree with any other that does not.
            if any(_is_a_result(each) for _, each in calls):
                seen.calls += [(name, *call) for call in calls]
            else:
                seen.gaps.append(name)
    seen.gaps += names[_MAX_FUNCTIONS:]
    return seen


def _is_a_result(call: Observed) -> bool:
    return call.value is not None and not (isinstance(call.value, str) and not call.value)


async def _on_samples(
    session: AsyncSession, name: str, types: list[str]
) -> list[tuple[tuple[Any, ...], Observed]]:
    """Call a function on sample inputs of one type after another, until some calls succeed."""
    for inputs in samples.inputs_for(types):
        observed = await running.call_each(session, name, inputs)
        if calls := [pair for pair in zip(inputs, observed, strict=True) if pair[1].error is None]:
            return calls
    return []


async def _compare(
    session: AsyncSession, code: str, target: str, seen: _Behaviour
) -> list[Evidence]:
    result = await session.run(code)
    if not result.ok:
        return [Evidence("runs", False, running.failure(result))]
    wrong, agreed = [], []
    if seen.output:
        output = _output(result, target)
        agreed.append("the same output")
        if not _same_output(seen.output, output):
            shown = running.brief(output), running.brief(seen.output)
            wrong.append("its output is {}, where the original's is {}".format(*shown))
    for name in dict.fromkeys(name for name, _, _ in seen.calls):
        calls = [call[1:] for call in seen.calls if call[0] == name]
        observed = await running.call_each(session, name, [given for given, _ in calls])
        agreed.append(f"the same results from {name} on {len(calls)} of {len(calls)} inputs")
        wrong += [
            f"{name}({', '.join(map(running.brief, given))}) {_described_call(new)}, "
            f"where the original {_described_call(old)}"
            for (given, old), new in zip(calls, observed, strict=True)
            if not _agree(old, seen.language, new, target)
        ]
    found = [Evidence("runs", True, "it runs without error in a sandbox")]
    if agreed:
        detail = "; ".join(wrong[:_SHOWN]) or f"both sides give {', '.join(agreed)}"
        found.append(Evidence("equivalence", not wrong, detail))
    if seen.gaps:
        why = f"not compared, as no input gave a result: {', '.join(seen.gaps)}"
        found.append(Evidence("equivalence", None, why))
    return found


def _output(result: Result, language: str) -> Any:
    if language == "sql":
        return result.value
    return "\n".join(line.rstrip() for line in result.stdout.rstrip().splitlines())


def _same_output(one: Any, other: Any) -> bool:
    if isinstance(one, str) == isinstance(other, str):
        return same(one, other)
    text, rows = (one, other) if isinstance(one, str) else (other, one)
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        return False
    cells = [cell for row in rows for cell in row.values()]
    return same(json.loads(json.dumps(rows, default=str)), text, "bash") or same(
        cells, text, "bash"
    )


def _agree(old: Observed, language: str, new: Observed, target: str) -> bool:
    """Whether two calls give the same value, or both fail. Their errors are not compared."""
    if old.error is not None or new.error is not None:
        return old.error is not None and new.error is not None
    if language == "bash":
        return same(new.value, old.value, "bash")
    if target == "python":
        return same(new.value, old.value, language)
    return same(old.value, new.value, target)


def _described_call(call: Observed) -> str:
    return f"gives {running.brief(call.value)}" if call.error is None else f"fails ({call.error})"
