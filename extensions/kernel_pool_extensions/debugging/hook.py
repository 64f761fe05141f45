"""The hook `debug`, which also answers `%fix`."""

from kernel_pool import AsyncSession, InvalidRequest, Output, Result, sdk
from kernel_pool.hooks import Answer, Cell, Finding, Fix, Reject, Rewrite

from ..cell_magics import (
    Approve,
    answer_or_reject,
    flags_of,
    is_approved,
    shown,
)
from ..model import Model
from .api import BUDGET, checked_budget, chosen_model
from .cells import CellRepair, debug_cell
from .results import Repair

_BUDGET_AFTER_A_CELL = 10
_DEBUGGED_STATUSES = ("error", "timeout", "out_of_memory", "crashed")


class Debugger:
    """A hook that shows a diagnosis, and a repair that has run on a fork, under a failed cell.

    It searches for `budget` seconds. `%fix` runs the repair if `approve` says so, or with `--yes`.
    """

    name = "debug"
    timeout = None  # the budget bounds it, and the model has limits of its own

    def __init__(
        self,
        *,
        budget: float | None = None,
        model: Model | bool = True,
        approve: Approve | None = None,
    ) -> None:
        self._budget = budget if budget is None else checked_budget(budget)
        self._model, self._approve = model, approve

    async def before_cell(self, cell: Cell) -> Answer | Rewrite | Reject | None:
        return (
            await answer_or_reject(cell, "%fix", self._fix(cell)) if cell.magic == "fix" else None
        )

    async def after_cell(self, cell: Cell, result: Result) -> list[Finding | Output] | None:
        is_fix = cell.magic == "fix"
        if is_fix or result.status not in _DEBUGGED_STATUSES or not _is_supported(cell.session):
            return None
        try:
            work = self._repair_cell(cell, cell.code, result, self._budget or _BUDGET_AFTER_A_CELL)
            repaired = await sdk.unless_interrupted(cell.session, work)
        except sdk.Interrupted:
            return None
        return _report_under_cell(repaired.repair, cell)

    async def _fix(self, cell: Cell) -> Answer | Rewrite:
        session: AsyncSession = cell.session
        flags = flags_of(cell.code.split()[1:], "%fix", ["--yes"])
        details = sdk.Details(session)
        if details.last_failure is None:
            raise InvalidRequest("no cell has failed, so %fix has nothing to repair")
        code, result = details.last_failure
        # What was shown is what runs, unless a cell has changed the state since.
        kept = cell.memory.get(self.name)
        is_current = kept and kept[:2] == (code, cell.number - 1) and kept[2].repair.fixed
        repaired = (
            kept[2]
            if kept and is_current
            else await self._repair_cell(cell, code, result, self._budget or BUDGET)
        )
        cell.memory[self.name] = code, cell.number, repaired
        said = shown(str(repaired.repair), session)
        if not repaired.repair.fixed:
            if "--yes" in flags and repaired.repair.diagnosis:
                raise InvalidRequest(said["text"].rstrip())
            return Answer(outputs=[said])
        if "--yes" in flags or await is_approved(self._approve, said["text"]):
            details.forget_failure()
            return Rewrite(repaired.to_run, outputs=[] if is_current else [said])
        return Answer(
            outputs=[shown(f"{repaired.repair}\nNothing has run. %fix --yes runs it.", session)]
        )

    async def _repair_cell(
        self, cell: Cell, code: str, result: Result, budget: float
    ) -> CellRepair:
        repaired = await debug_cell(cell.session, code, result, budget, chosen_model(self._model))
        cell.memory[self.name] = code, cell.number, repaired
        return repaired


def _is_supported(session: AsyncSession) -> bool:
    return sdk.Details(session).dialect in ("python", "deno", "bash", "sql")


def _report_under_cell(repair: Repair, cell: Cell) -> list[Finding | Output]:
    """Report the cause as a finding, and the values and the repair as output."""
    if (diagnosis := repair.diagnosis) is None:
        return []
    said = shown(repair.message, cell.session)["text"].strip()
    found = Finding(
        rule="debug",
        category="correctness",
        message=f"likely cause: {diagnosis.cause}",
        line=diagnosis.line,
        fix=Fix(message=said) if repair.fixed else None,
    )
    lines = [f"  {name} = {value}" for name, value in diagnosis.values.items()]
    lines.append(str(repair.model_copy(update={"diagnosis": None})))
    lines += ["%fix --yes runs it."] * (
        repair.fixed and sdk.Details(cell.session).notebook_cell is None
    )
    return [found, shown("\n".join(lines), cell.session)]
