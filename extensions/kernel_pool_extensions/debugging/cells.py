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
from .runners import CellRunner, OnProgress


@dataclass(frozen=True)
class CellRepair:
    repair: Repair
    to_run: str = ""
    """The code that applies the repair to the session as it is now."""
    redefined: tuple[tuple[str, str], ...] = ()
    """The old and the new text of each definition that it changes in an earlier cell."""
    cell: str = ""
    """The repaired cell, without those definitions."""


async def debug_cell(
    session: AsyncSession,
    code: str,
    result: Result | None,
    budget: float,
    model: Model | None,
    *,
    offline: bool = True,
) -> CellRepair:
    """Diagnose and repair a cell. Without the `result` of its run, it is run on a fork first."""
    runner, deadline = CellRunner(session, offline=offline), time.monotonic() + budget
    code = plain(code)
    failure = result and failure_of(result, runner.language)
    if result and failure:
        runner.done = "" if result.rolled_back else _already_run(code, failure)
        failure = await _with_state_from_fork(runner, code, failure)
    if failure is None or not (
        failure.state.error or failure.is_syntax or runner.language != "python"
    ):
        again = await _failure_on_fork(runner, code, budget / 2, required=failure is None)
        if not (failure := again or failure):
            return CellRepair(nothing_fails(code, Verdict(evidence=[])))
    whole, first, definitions = code, failure, failure.state.definitions
    if definitions and not code.lstrip().startswith("%%"):
        joined = "\n\n".join([*definitions, code])
        again = await _failure_on_fork(runner, joined, budget / 2)
        if again and again.kind == failure.kind:
            whole, failure = joined, again
    repair = await repair_code(runner, whole, failure, deadline, model, "cell")
    if whole == code:
        return CellRepair(repair, runner.rest_of(repair.code), cell=repair.code)
    assert repair.diagnosis
    own = diagnosis_of(code, first, secrets_of(session))
    cause = repair.diagnosis.cause + f" (in {first.state.place})" * bool(first.state.place)
    diagnosis = own.model_copy(update={"values": own.values | failure.state.values, "cause": cause})
    return _split_off_definitions(
        repair.model_copy(update={"diagnosis": diagnosis}), definitions, code
    )


async def repair_code(
    runner: CellRunner,
    code: str,
    failure: Failure,
    deadline: float,
    model: Model | None,
    name: str,
    on_progress: OnProgress = None,
    **place: Any,
) -> Repair:
    secrets = secrets_of(runner.session)
    diagnosis = await in_thread(lambda: diagnosis_of(code, failure, secrets, **place))
    repairer = Repairer(runner, code, deadline, model, on_progress)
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
    notes = repairer.notes + ["the time budget ran out; raise it"] * (repairer.left < 5)
    if not runner.tests and "assert" not in code:
        notes.append("give tests, so that errors of logic can be searched for")
    notes += ["set KPOOL_MODEL to let a model propose more"] * (model is None)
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


def nothing_fails(code: str, verdict: Verdict) -> Repair:
    said = "; ".join(each.detail for each in verdict.evidence) or "it runs without error"
    return Repair(
        fixed=False, code=code, diagnosis=None, verdict=verdict, message=f"Nothing fails: {said}"
    )


async def _with_state_from_fork(runner: CellRunner, code: str, failure: Failure) -> Failure:
    try:
        async with runner.branch() as branch:
            return await failures.with_state(branch, code, failure)
    except CannotFork:  # the verifier reports that later
        return failure


async def _failure_on_fork(
    runner: CellRunner, code: str, seconds: float, required: bool = False
) -> Failure | None:
    timeout = min(seconds, runner.session.policy.timeout or seconds)
    try:
        return (await runner.attempt(code, timeout)).failure
    except CannotFork:
        if required:
            raise
        return None


def _already_run(code: str, failure: Failure) -> str:
    """The SQL statements before the one that failed. They must not run a second time."""
    if failure.language != "sql" or failure.is_syntax or not failure.line:
        return ""
    statements = syntax.sql_statements(syntax.cell_source(code, "sql"))
    own = [tokens for tokens in statements if tokens[0].line <= failure.line <= tokens[-1].line]
    # Of several statements on that line, take the first with the word that the error names.
    named = (
        tokens
        for tokens in own
        if any(
            f'"{t.text}"' in failure.headline or f"name {t.text} " in failure.headline
            for t in tokens
        )
    )
    return code[: next(named, own[-1])[0].start] if own else ""


def _split_off_definitions(repair: Repair, definitions: list[str], cell: str) -> CellRepair:
    """Split repaired code into the cell and the earlier definitions that the repair changed."""
    if not repair.fixed:
        return CellRepair(repair.model_copy(update={"code": cell}))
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
    return CellRepair(changed, after, tuple(redefined), rest)


def _first_change(before: str, after: str) -> int | None:
    pairs = enumerate(zip(before.split("\n"), after.split("\n"), strict=False), 1)
    return next((number for number, (old, new) in pairs if old != new), None)


def _diff(before: str, after: str, name: str) -> str:
    """Make a diff that does not remark on a missing last line end, which is usual in a cell."""
    end = "" if before.endswith("\n") else "\n"
    return unified(before + end, after + end, name)
