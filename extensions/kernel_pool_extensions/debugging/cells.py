"""Debugs a cell on forks of its session, which is left as it is."""

import time
from dataclasses import dataclass, replace
from typing import Any

from kernel_pool import AsyncSession, CannotFork, Result
from kernel_pool.sdk import in_thread, secrets_of
from kernel_pool_analysis import syntax

from ..diffs import unified
from ..model import Model
from ..texts import plain
from ..verifier import Verdict
from . import failures
from .diagnosing import diagnosis_of
from .failures import Failure, failure_of
from .repairing import Repairer
from .results import Repair
from .stages import Cell, Report


@dataclass(frozen=True)
class Mended:
    repair: Repair
    to_run: str = ""
    """What carries the fix out, in the session as it is now."""
    redefined: tuple[tuple[str, str], ...] = ()
    """The definitions from earlier cells that it changes, before and after."""
    cell: str = ""
    """The cell's own part of the fixed code."""


async def debug_cell(
    session: AsyncSession,
    code: str,
    result: Result | None,
    budget: float,
    model: Model | None,
    *,
    offline: bool = True,
) -> Mended:
    """`result` is that of the cell's run. Without one, it is run on a fork first."""
    stage, deadline = Cell(session, offline=offline), time.monotonic() + budget
    code = plain(code)
    failure = result and failure_of(result, stage.language)
    if result and failure:
        stage.done = "" if result.rolled_back else _carried_out(code, failure)
        failure = await _looked_at(stage, code, failure)
    if failure is None or not (
        failure.scene.error or failure.is_syntax or stage.language != "python"
    ):
        again = await _again(stage, code, budget / 2, required=failure is None)
        if not (failure := again or failure):
            return Mended(unbroken(code, Verdict(evidence=[])))
    whole, first, definitions = code, failure, failure.scene.definitions
    if definitions and not code.lstrip().startswith("%%"):
        joined = "\n\n".join([*definitions, code])
        if (again := await _again(stage, joined, budget / 2)) and again.kind == failure.kind:
            whole, failure = joined, again
    repair = await mend(stage, whole, failure, deadline, model, "cell")
    if whole == code:
        return Mended(repair, stage.rest_of(repair.code), cell=repair.code)
    assert repair.diagnosis
    own = diagnosis_of(code, first, secrets_of(session))
    cause = repair.diagnosis.cause + f" (in {first.scene.place})" * bool(first.scene.place)
    diagnosis = own.model_copy(update={"values": own.values | failure.scene.values, "cause": cause})
    return _apart(repair.model_copy(update={"diagnosis": diagnosis}), definitions, code)


async def mend(
    stage: Cell,
    code: str,
    failure: Failure,
    deadline: float,
    model: Model | None,
    name: str,
    report: Report = None,
    **place: Any,
) -> Repair:
    secrets = secrets_of(stage.session)
    diagnosis = await in_thread(lambda: diagnosis_of(code, failure, secrets, **place))
    repairer = Repairer(stage, code, deadline, model, report)
    if found := await repairer.repair(failure):
        if diagnosis.line is None and (line := _first_change(code, found.code)):
            located = diagnosis_of(code, replace(failure, line=line), secrets, **place)
            diagnosis = located.model_copy(
                update={"cause": f"{located.cause}; this line is at fault"}
            )
        return Repair(
            fixed=True,
            code=found.code,
            diff=_diff(code, found.code, name),
            diagnosis=diagnosis,
            verdict=found.verdict,
            message=f"Fixed: {'; '.join(found.steps)}",
            tried=repairer.tried,
        )
    notes = repairer.notes + ["the budget ran short; raise it"] * (repairer.left < 5)
    if not stage.tests and "assert" not in code:
        notes.append("a fault of logic can be searched for only with tests")
    notes += ["a model would propose more (KPOOL_MODEL)"] * (model is None)
    nearest = repairer.nearest
    return Repair(
        fixed=False,
        code=code,
        diagnosis=diagnosis,
        verdict=Verdict.unverified("no candidate passed"),
        message="No fix was found" + "".join(f"; {note}" for note in notes),
        suggestion=_diff(code, nearest.code, name) if nearest else "",
        tried=repairer.tried,
    )


def unbroken(code: str, verdict: Verdict) -> Repair:
    said = "; ".join(each.detail for each in verdict.evidence) or "it runs without error"
    return Repair(
        fixed=False, code=code, diagnosis=None, verdict=verdict, message=f"Nothing fails: {said}"
    )


async def _looked_at(stage: Cell, code: str, failure: Failure) -> Failure:
    try:
        async with stage.branch() as branch:
            return await failures.with_scene(branch, code, failure)
    except CannotFork:  # which the verifier will say
        return failure


async def _again(stage: Cell, code: str, seconds: float, required: bool = False) -> Failure | None:
    try:
        return (
            await stage.attempt(code, min(seconds, stage.session.policy.timeout or seconds))
        ).failure
    except CannotFork:
        if required:
            raise
        return None


def _carried_out(code: str, failure: Failure) -> str:
    """SQL runs a statement at a time, and those before the one that failed must not run twice."""
    if failure.language != "sql" or failure.is_syntax or not failure.line:
        return ""
    statements = syntax.sql_statements(syntax.cell_source(code, "sql"))
    own = [tokens for tokens in statements if tokens[0].line <= failure.line <= tokens[-1].line]
    # Of several on that line, it is the first that has the word which the error is about.
    named = (
        tokens
        for tokens in own
        if any(
            f'"{t.text}"' in failure.headline or f"name {t.text} " in failure.headline
            for t in tokens
        )
    )
    return code[: next(named, own[-1])[0].start] if own else ""


def _apart(repair: Repair, definitions: list[str], cell: str) -> Mended:
    """Leave out the earlier cells' definitions that the fix has not changed."""
    if not repair.fixed:
        return Mended(repair.model_copy(update={"code": cell}))
    rest, redefined = repair.code, []
    for text, following in zip(definitions, [*definitions[1:], None], strict=True):
        # A fix changes few lines, so what follows is found by its start, or by the count of lines.
        start = (following or cell).lstrip("\n").partition("\n")[0]
        lines, count = rest.split("\n"), text.count("\n") + 2
        near = (n for n in sorted(range(len(lines)), key=lambda n: abs(n - count))[:20] if n)
        end = next((n for n in near if lines[n] == start and not lines[n - 1]), count)
        new, rest = "\n".join(lines[: end - 1]), "\n".join(lines[end:])
        redefined += [(text, new)] * (new != text)
    before, after = (
        "\n\n".join([*(each[n] for each in redefined), own]) for n, own in enumerate((cell, rest))
    )
    changed = repair.model_copy(update={"code": after, "diff": _diff(before, after, "cell")})
    return Mended(changed, after, tuple(redefined), rest)


def _first_change(before: str, after: str) -> int | None:
    pairs = enumerate(zip(before.split("\n"), after.split("\n"), strict=False), 1)
    return next((number for number, (old, new) in pairs if old != new), None)


def _diff(before: str, after: str, name: str) -> str:
    """A cell has no end to its last line, which is not worth a remark."""
    end = "" if before.endswith("\n") else "\n"
    return unified(before + end, after + end, name)
