"""The hook `debug`, which also answers `%fix`."""

from kernel_pool import AsyncSession, InvalidRequest, Output, Result, sdk
from kernel_pool.hooks import Answer, Cell, Finding, Fix, Reject, Rewrite

from ..cell_magics import (
    Approve,
    answered,
    flags_of,
    is_approved,
    shown,
)
from ..model import Model
from .api import BUDGET, checked_budget, chosen_model
from .cells import Mended, debug_cell
from .results import Repair

_AFTER_A_CELL = 10
_WORTH_A_LOOK = ("error", "timeout", "out_of_memory", "crashed")


class Debugger:
    """Under each cell that fails, it shows the diagnosis and a repair that has run on a fork.

    It looks for `budget` seconds. `%fix` runs a repair if `approve` says so, or with `--yes`.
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
        return await answered(cell, "%fix", self._fix(cell)) if cell.magic == "fix" else None

    async def after_cell(self, cell: Cell, result: Result) -> list[Finding | Output] | None:
        is_fix = cell.magic == "fix"
        if is_fix or result.status not in _WORTH_A_LOOK or not _is_readable(cell.session):
            return None
        try:
            work = self._mended(cell, cell.code, result, self._budget or _AFTER_A_CELL)
            mended = await sdk.unless_interrupted(cell.session, work)
        except sdk.Interrupted:
            return None
        return _under_the_cell(mended.repair, cell)

    async def _fix(self, cell: Cell) -> Answer | Rewrite:
        session: AsyncSession = cell.session
        flags = flags_of(cell.code.split()[1:], "%fix", ["--yes"])
        details = sdk.Details(session)
        if details.last_failure is None:
            raise InvalidRequest("no cell has failed, so %fix has nothing to mend")
        code, result = details.last_failure
        # What was shown is what runs, unless a cell has changed the state since.
        kept = cell.memory.get(self.name)
        is_current = kept and kept[:2] == (code, cell.number - 1) and kept[2].repair.fixed
        mended = (
            kept[2]
            if kept and is_current
            else await self._mended(cell, code, result, self._budget or BUDGET)
        )
        cell.memory[self.name] = code, cell.number, mended
        said = shown(str(mended.repair), session)
        if not mended.repair.fixed:
            if "--yes" in flags and mended.repair.diagnosis:
                raise InvalidRequest(said["text"].rstrip())
            return Answer(outputs=[said])
        if "--yes" in flags or await is_approved(self._approve, said["text"]):
            details.forget_failure()
            return Rewrite(mended.to_run, outputs=[] if is_current else [said])
        return Answer(
            outputs=[shown(f"{mended.repair}\nNothing has run. %fix --yes runs it.", session)]
        )

    async def _mended(self, cell: Cell, code: str, result: Result, budget: float) -> Mended:
        mended = await debug_cell(cell.session, code, result, budget, chosen_model(self._model))
        cell.memory[self.name] = code, cell.number, mended
        return mended


def _is_readable(session: AsyncSession) -> bool:
    return sdk.Details(session).dialect in ("python", "deno", "bash", "sql")


def _under_the_cell(repair: Repair, cell: Cell) -> list[Finding | Output]:
    """The cause is a finding, and the rest is output. The error itself has been shown."""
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
