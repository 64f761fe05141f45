"""Checks around each cell, for what its sandbox cannot prevent and its kernel would call ok."""

import shlex
from collections.abc import Awaitable, Callable

from ..kernels.kernel import Kernel
from ..kernels.observed import observe
from ..local_run import LocalRun, commands
from ..policy import Policy
from ..result import Finding
from ..sandboxes import git_tokens, protected
from ..sandboxes.denials import Denial
from ..sandboxes.grants import sandbox_path
from .cell_flow import CellFlow

Faults = list[tuple[str, Denial]]
"""Why a cell may not pass. Each has the name of an error, and what it says."""

_LEAVE_ALL_WRITABLE = {"files", "read_only_inside_writable"}
_UNWATCHED = "this kernel cannot tell of withheld variables, or of failures in threads and commands"


class Safeguards:
    """Those of one engine."""

    def __init__(self, policy: Policy, dialect: str, as_notebook: bool) -> None:
        self.local_run: LocalRun | None = None
        """Set if it stands in for one. A cell then fails if its sandbox made it go otherwise."""
        self.failed_last = False
        """They failed the last cell, so that no leave to raise an error excuses it."""
        self._policy, self._dialect, self._as_notebook = policy, dialect, as_notebook
        self._protected: _Protected | None = None

    def extend_to(self, companion: "Safeguards") -> None:
        """A companion stands in for a local run if its session does."""
        if self.local_run and not companion.local_run:
            companion.local_run = self.local_run.for_a_companion()

    async def before(self, cell: CellFlow, kernel: Kernel) -> bool:
        """Whether the cell may run."""
        self.failed_last = bool(why := _exposed_token(kernel))
        if why:
            await cell.fail("TokenExposed", why)
        elif not (self._protected and self._as_notebook):  # or else the user has had a turn
            self._protected = _Protected(kernel, self._policy)
        return not why

    async def set_up(
        self, cell: CellFlow, kernel: Kernel, run: Callable[[str], Awaitable[str]]
    ) -> dict[str, str]:
        """Have a new kernel take notes. `run` runs our code. Returns metadata for the cell."""
        if not self.local_run:
            return {}
        code, metadata = await self.local_run.set_up(kernel, self._dialect)
        if (status := await run(code) if code else "ok") == "interrupted":
            cell.interrupted = True
            self.local_run.forget_set_up()
        elif status != "ok":
            cell.chain.findings.append(Finding(rule="unwatched", message=_UNWATCHED))
        return metadata

    async def after(self, cell: CellFlow, kernel: Kernel, is_quiet: bool) -> Faults:
        """If it `is_quiet`, the supervisor has no notes and no new files to tell of."""
        if cell.request.ours:
            return []
        has_news = not is_quiet or kernel.supervisor.basis.order.links_out
        found = await self.look(kernel, at_notes=bool(has_news) and not cell.request.silent)
        if self.local_run and not found and kernel.sandbox.name != "none":
            said = "\n".join(cell.outcome.stream(name)[-2000:] for name in ("stdout", "stderr"))
            about = self._policy, kernel.supervisor.grants
            if any(each.rule == "command-failed" for each in cell.chain.findings):
                denial = commands.by_failure(said, cell.chain.cell.code, *about)
            else:
                denial = cell.outcome.fields["status"] == "ok" and commands.by_complaint(
                    said, *about
                )
            if denial:
                sentence = f"A command failed because of the sandbox. {denial.sentence}"
                found.append(("Withheld", Denial(sentence, denial.flags)))
        return found

    async def look(self, kernel: Kernel, at_notes: bool = True) -> Faults:
        """For all that has run since the last look."""
        found = []
        if why := kernel.supervisor.why_outdated():
            found.append(("Outdated", Denial(why)))
        if self._protected and (change := await self._protected.change(kernel)):
            found.append(("Protected", change))
        if self.local_run and at_notes:
            found += await self.local_run.differences(kernel)
        return found

    async def last_look(self, kernel: Kernel) -> str:
        """Copy out what threads and exit handlers saved. It says what no cell is left to show."""
        found = await self.look(kernel)
        copied = await self.local_run.saved.copy_out(kernel, found) if self.local_run else ""
        return " ".join(filter(None, (*(denial.sentence for _, denial in found), copied)))

    async def fail(self, cell: CellFlow, kernel: Kernel, found: Faults) -> None:
        """Fail the cell for what was `found`, if anything. A front end's files are copied first."""
        copied = ""
        if self.local_run and self.local_run.interactive and not cell.request.ours:
            copied = await self.local_run.saved.copy_out(kernel, found)
        if found:
            self.failed_last, said = True, " ".join(denial.sentence for _, denial in found)
            if cell.outcome.fields["status"] == "ok":
                await cell.fail(found[0][0], said)
            else:
                cell.outcome.note(said)
            if watch := cell.request.watch:
                watch.denied += tuple(flag for _, denial in found for flag in denial.flags)
        cell.outcome.note(copied)


def _exposed_token(kernel: Kernel) -> str | None:
    """Why no cell may run. git replaces its settings as it changes them, and Linux then drops the
    mount that covered them.
    """
    if kernel.sandbox.name != "none":
        for file, stamp in kernel.supervisor.grants.searched.items():
            if git_tokens.stamp(file) != stamp and git_tokens.cleaned(file) is not None:
                return (
                    f"{file} has changed since this sandbox started, so cells could now read the "
                    "token in it. Move the token to a credential helper, and this session goes on. "
                    "A new session, or in Jupyter a restart, hides it again."
                )
    return None


class _Protected:
    """The files that the host runs unasked, as they were at the last look."""

    def __init__(self, kernel: Kernel, policy: Policy) -> None:
        grants = kernel.supervisor.grants
        self._mounts_hold = _LEAVE_ALL_WRITABLE.isdisjoint(kernel.sandbox.unenforced)
        # Editors replace the others, after which they are mounted no more.
        self._paths = [
            str(path)
            for path in grants.protected
            if not (self._mounts_hold and path.name == ".git")
            or grants.access(sandbox_path(path)) is not False
        ]
        self._granted = {str(path.resolve()) for path in policy.write} if self._paths else set()
        self._marks = protected.marks(self._paths, self._granted)

    async def change(self, kernel: Kernel) -> Denial | None:
        """One since the last look, that a cell may have made."""
        before, self._marks = self._marks, protected.marks(self._paths, self._granted)
        if before == self._marks:
            return None
        changed = sorted({path for path, _ in before.items() ^ self._marks.items()})
        tops = {path: protected.holder(path, self._paths) for path in changed}
        if tops and self._mounts_hold:
            asked = {sandbox_path(top): top for top in tops.values()}
            writable = (await observe(kernel, writable=[*asked])).writable
            closed = [] if writable is None else [asked[p] for p in asked if p not in writable]
            changed = [path for path in changed if tops[path] not in closed]
        if not changed:
            return None
        path, top = changed[0], str(tops[changed[0]])
        how = "removed" if path not in self._marks else "changed" if path in before else "made"
        return Denial(
            f"{path} was {how} while the cell ran, and programs outside the sandbox run such files "
            "unasked. Check it now, unless that was your own doing. To let cells change it, grant "
            f"it by name with --write {shlex.quote(top)}."
        )
