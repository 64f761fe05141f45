"""The hook `ask`, which answers `%%ask` and `%ask`."""

from kernel_pool import AsyncSession, InvalidRequest, sdk
from kernel_pool.hooks import Answer, Cell, Reject, Rewrite

from ..cell_magics import Approve, answered, flags_of, is_approved, shown
from ..model import Model, required
from ..verifier import dialect_of
from .drafting import Draft, draft

_LONGEST = 20_000


class Ask:
    """Has a model write the cell that a request describes, tries it on a fork, and shows it.

    With `auto`, code whose trial changed nothing that exists is run. Other code is run if `approve`
    says so. With `values`, the model sees a sample of each variable's data.
    """

    name = "ask"
    timeout = None  # the model and the trials have limits of their own

    def __init__(
        self,
        model: Model | None = None,
        *,
        auto: bool = False,
        values: bool = False,
        approve: Approve | None = None,
    ) -> None:
        self._model, self._auto, self._values, self._approve = model, auto, values, approve

    async def before_cell(self, cell: Cell) -> Answer | Rewrite | Reject | None:
        if cell.magic != "ask":
            return None
        return await answered(cell, "%%ask", self._answer(cell))

    async def _answer(self, cell: Cell) -> Answer | Rewrite:
        session: AsyncSession = cell.session
        first, _, body = cell.code.strip().partition("\n")
        words = first.split()[1:]
        count = next((n for n, word in enumerate(words) if not word.startswith("--")), len(words))
        flags = flags_of(words[:count], "%%ask", ["--auto", "--values", "--yes"])
        request = f"{' '.join(words[count:])}\n{body}".strip()
        waiting: Draft | None = cell.memory.pop(self.name, None)
        if not request:
            if "--yes" in flags and waiting:
                return Rewrite(waiting.code)
            cell.memory[self.name] = waiting
            problem = (
                "no code is waiting for approval" if "--yes" in flags else "there is no request"
            )
            raise InvalidRequest(f"{problem}; write %%ask, and below it what you want done")
        if len(request) > _LONGEST:
            raise InvalidRequest(f"the request is over {_LONGEST:,} characters; shorten it")
        dialect_of(sdk.Details(session).dialect)
        model = required(self._model, "%%ask")
        found = await draft(session, request, model, self._values or "--values" in flags)
        said = shown(str(found), session)
        if found.verdict.ran and (
            "--yes" in flags
            or (found.is_harmless and (self._auto or "--auto" in flags))
            or await is_approved(self._approve, said["text"])
        ):
            return Rewrite(found.code, [shown(f"{found.code.rstrip()}\n", session)])
        if not found.verdict.ok:
            raise InvalidRequest(
                f"no code passed its trial. The last was:\n{said['text'].rstrip()}"
            )
        cell.memory[self.name] = found
        return Answer(outputs=[shown(f"{found}\nNothing has run. %ask --yes runs it.", session)])
