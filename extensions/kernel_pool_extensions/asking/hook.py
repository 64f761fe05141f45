"""The hook behind `%%ask`. A model writes a cell, which is tried on a fork and then shown."""

import os
import re
from dataclasses import dataclass

from kernel_pool import AsyncSession, InvalidRequest, sdk
from kernel_pool.hooks import Answer, Cell, Reject, Rewrite
from kernel_pool.sdk import mask, secrets_of

from ..cell_magics import Approve, answer_or_reject, flags_of, is_approved, shown
from ..debugging.failures import Failure, failure_of
from ..model import Model, Reply, fenced, required
from ..verifier import Evidence, Verdict, Verifier, dialect_of
from . import inventory

_TRIAL_SECONDS, _PREVIEW, _LISTED = 60, 1500, 10
_NAMES = {"python": "Python", "deno": "TypeScript (Deno)", "bash": "bash", "sql": "SQL (DuckDB)"}
_CACHES = re.compile(r"/__pycache__/|deno[^/]*/\w+_cache_v\d+(?:-shm|-wal|-journal)?$")
_EXCUSED_RULES = ("destructive-sql",)  # the trial shows the changes, and the user decides
_SYSTEM = (
    "You write one notebook cell in {}. Use the session's names as they are listed, and do not "
    "define them again. Change nothing that exists unless you are asked to. Show the result. "
    "Reply with only the code, in one fenced block."
)


@dataclass(frozen=True)
class Draft:
    code: str
    verdict: Verdict
    output: str = ""
    """What the code printed on the fork."""
    changes: tuple[str, ...] = ()
    """The existing variables, tables and files that the code changed, or may have."""
    failure: Failure | None = None

    @property
    def is_harmless(self) -> bool:
        return self.verdict.ran and not self.changes

    def __str__(self) -> str:
        lines = [self.code.rstrip(), "", self.verdict.summary]
        lines += [f"On the fork it gave:\n{self.output}"] * bool(self.output)
        if self.verdict.ran:
            listed = ", ".join(self.changes[:_LISTED]) + " and more" * (len(self.changes) > _LISTED)
            lines.append(f"It changes {listed or 'no existing variable, table or file'}.")
        return "\n".join(lines).lstrip("\n")


async def draft(session: AsyncSession, request: str, model: Model, with_values: bool) -> Draft:
    """Ask the model for a cell. Return the first that runs on a fork, or else the last."""
    language, secrets = sdk.Details(session).dialect, secrets_of(session)
    async with sdk.trial(session) as branch:
        outline = await inventory.outline(branch, with_values)
    chat = model.chat(_SYSTEM.format(_NAMES[language]), secrets=secrets)
    question = f"The session has:\n{fenced(outline or 'nothing yet')}\n\n{request}"
    found = Draft("", Verdict(evidence=[Evidence("syntax", False, "the model wrote no code")]))

    async def objection(reply: Reply) -> str | None:
        nonlocal found
        if (code := reply.code(language)) is None:
            return reply.why_no_code
        if (found := await _try_on_fork(session, code, language)).verdict.ok:
            return None
        if found.failure and not with_values:
            return _without_data(found.failure, code)
        return found.verdict.feedback

    await chat.ask_until_accepted(question, objection)
    return found


async def _try_on_fork(session: AsyncSession, code: str, language: str) -> Draft:
    output, changes, failure = "", [], None

    async def run(code: str) -> list[Evidence]:
        nonlocal output, changes, failure
        async with sdk.trial(session) as branch:
            before = await inventory.fingerprints(branch, code)
            seconds = min(_TRIAL_SECONDS, session.policy.timeout or _TRIAL_SECONDS)
            result = await branch.run(code, timeout=seconds)
            if failure := failure_of(result, language):
                return [Evidence("runs", False, failure.headline)]
            output = mask(result.stdout + (result.text or ""), secrets_of(branch))
            after = None if result.state_lost else await inventory.fingerprints(branch, code)
            changes = _changed(before, after) + await _touched_files(branch)
            if sdk.Details(branch).has_companions and code.lstrip().startswith("%%"):
                changes.append("perhaps the state of another language's kernel")
        return [Evidence("runs", True, "it runs without error on a fork of the session")]

    verdict = await Verifier(None).verify(code, language, run=run, excused=_EXCUSED_RULES)
    shown = output.rstrip()[:_PREVIEW] + "…" * (len(output) > _PREVIEW)
    return Draft(code, verdict, shown, tuple(changes), failure)


def _changed(
    before: inventory.Fingerprints | None, after: inventory.Fingerprints | None
) -> list[str]:
    if before is None or after is None:
        return ["perhaps any variable, as they could not be compared"]
    return [
        f"`{name}`" if after.get(name, "") != fingerprint else f"perhaps `{name}`"
        for name, fingerprint in before.items()
        if fingerprint is None or after.get(name) != fingerprint
    ]


async def _touched_files(branch: AsyncSession) -> list[str]:
    """Name the files that the trial changed, or tried to change."""
    if (paths := await sdk.touched_files(branch)) is None:
        return ["perhaps any file"]
    return [f"the file {os.path.basename(each)}" for each in paths if not _CACHES.search(each)]


def _without_data(failure: Failure, code: str) -> str:
    """Describe an error without its message, which may quote data. Words of the code stay."""
    quoted = re.findall(r"""["'`]([^"'`\n]{1,80})["'`]|^(\w+) is not defined""", failure.message)
    about = [
        word
        for word in dict.fromkeys(map("".join, quoted))
        if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", code)
    ]
    where = f" at line {failure.line}" * bool(failure.line)
    kind = failure.kind if re.fullmatch(r"\w{1,60}", failure.kind) else "an error"
    return f"{kind}{where}" + f", about {', '.join(map(repr, about[:3]))}" * bool(about)


_MAX_REQUEST = 20_000


class Ask:
    """A hook that has a model write the cell for a request, tries it on a fork, and shows it.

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
        return await answer_or_reject(cell, "%%ask", self._answer(cell))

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
        if len(request) > _MAX_REQUEST:
            raise InvalidRequest(f"the request is over {_MAX_REQUEST:,} characters; shorten it")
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
