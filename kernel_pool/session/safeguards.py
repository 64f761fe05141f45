"""Checks around each cell: what its sandbox denied, and faults that its kernel calls ok."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..inside.protocol import Finished, Observe
from ..kernels.kernel import Kernel
from ..kernels.languages import Language
from ..local_run import LocalRun, withheld
from ..policy import Policy
from ..result import CellError, Finding, Status
from ..sandboxes import denials, git_tokens, protected
from ..sandboxes.denials import Denial, Flag
from ..sandboxes.grants import sandbox_path
from ..state.state import Slot

Faults = list[tuple[str, Denial]]
"""Reasons to fail a cell. Each has an error's name and its message."""

_LEAVE_ALL_WRITABLE = {"files", "read_only_inside_writable"}
_DENIALS_KEPT = 64


class Ended(NamedTuple):
    """A cell as its kernel left it."""

    code: str
    status: Status
    error: CellError | None
    stdout: str
    stderr: str
    findings: Sequence[Finding]


class Verdict(NamedTuple):
    explanation: str
    """What the policy denied, to add to the message of a cell that failed."""
    fault_name: str
    fault: str
    """Why the cell must fail, if it must."""
    copied: str
    """Where the files that the cell saved outside the project have been copied."""
    flags: tuple[Flag, ...]
    """The flags that would have granted what the cell was refused."""


class Safeguards:
    """The checks for one session."""

    def __init__(self, policy: Policy, as_notebook: bool) -> None:
        self.local_run: LocalRun | None = None
        """Set if the session stands in for a run outside a sandbox, as a notebook's does. A cell
        then fails if its sandbox made it go differently."""
        self.failed_last = False
        """The checks failed the last cell, so a tag that allows errors does not excuse it."""
        self.denied: dict[Flag, None] = {}
        """The flags that would have granted what the session's cells were refused."""
        self._policy, self._as_notebook = policy, as_notebook
        self._local_runs: dict[Language, LocalRun] = {}
        self._protected: dict[Language, _Protected] = {}

    def local_run_of(self, slot: Slot) -> LocalRun | None:
        """Each kernel of the session is followed apart, as each has a sandbox of its own."""
        if self.local_run and slot.language not in self._local_runs:
            self._local_runs[slot.language] = self.local_run.for_another_kernel()
        return self._local_runs.get(slot.language)

    def note_denied(self, flags: Iterable[Flag]) -> None:
        if len(self.denied) < _DENIALS_KEPT:
            self.denied |= dict.fromkeys(flags)

    def before(self, slot: Slot) -> str | None:
        """Why no cell may run on this kernel, if none may."""
        why = exposed_token(slot.kernel)
        self.failed_last = bool(why)
        # Between the cells of a session, though not of a notebook's run, the user may edit files.
        files = self._protected.get(slot.language)
        if not why and not (self._as_notebook and files):
            if files and files.grants is slot.kernel.supervisor.grants:
                files.look_again()
            else:
                self._protected[slot.language] = _Protected(slot.kernel, self._policy)
        return why

    async def after(
        self, slot: Slot, cell: Ended, summary: Finished, *, silent: bool, internal: bool
    ) -> Verdict:
        kernel, faults, copied = slot.kernel, [], ""
        if not internal:
            has_notes = not summary.quiet or kernel.supervisor.basis.blueprint.links_out
            faults = await self.look(slot, at_notes=bool(has_notes) and not silent)
        if not internal and (local_run := self.local_run_of(slot)):
            faults = faults or self._failed_commands(kernel, cell)
            if local_run.interactive:
                copied = await local_run.saved.copy_out(kernel, faults)
        flags = tuple(flag for _, denial in faults for flag in denial.flags)
        denial = None if flags else self._denial(kernel, cell, summary)
        flags = denial.flags if denial else flags
        self.note_denied(flags)
        self.failed_last |= bool(faults)
        name, fault = faults[0][0] if faults else "", " ".join(d.sentence for _, d in faults)
        return Verdict(denial.sentence if denial else "", name, fault, copied, flags)

    async def look(self, slot: Slot, at_notes: bool = True) -> Faults:
        """Check all that the kernel has run since the last look."""
        found, kernel = [], slot.kernel
        if why := kernel.supervisor.why_outdated():
            found.append(("Outdated", Denial(why)))
        if (files := self._protected.get(slot.language)) and (change := await files.change(kernel)):
            found.append(("Protected", change))
        if at_notes and (local_run := self.local_run_of(slot)):
            found += await local_run.differences(kernel)
        return found

    async def last_look(self, slot: Slot) -> str:
        """Copy out what threads and exit handlers saved. Returns a message about it for the log."""
        found, local_run = await self.look(slot), self.local_run_of(slot)
        copied = await local_run.saved.copy_out(slot.kernel, found) if local_run else ""
        return " ".join(filter(None, (*(denial.sentence for _, denial in found), copied)))

    def _failed_commands(self, kernel: Kernel, cell: Ended) -> Faults:
        """A fault if the output shows that a shell command failed because of the sandbox."""
        if kernel.sandbox.name == "none":
            return []
        said = f"{cell.stdout[-2000:]}\n{cell.stderr[-2000:]}"
        about = self._policy, kernel.supervisor.grants
        if any(each.rule == "command-failed" for each in cell.findings):
            denial = withheld.by_failure(said, cell.code, *about)
        else:
            denial = cell.status == "ok" and withheld.by_complaint(said, *about)
        if not denial:
            return []
        sentence = f"A command failed because of the sandbox. {denial.sentence}"
        return [("Withheld", Denial(sentence, denial.flags))]

    def _denial(self, kernel: Kernel, cell: Ended, summary: Finished) -> Denial | None:
        """What the policy denied. A cell that goes on regardless may make a later one fail."""
        supervisor, error = kernel.supervisor, cell.status == "error" and cell.error
        if supervisor.proxy and supervisor.proxy.refused:
            return denials.by_proxy(supervisor.proxy.refused)
        read_only = bool(kernel.read_only_area)
        is_confined = read_only or kernel.trial
        if error and is_confined and (why := denials.by_branch(error, cell.stderr, read_only)):
            return Denial(why)
        if summary.fork_refused:
            return denials.too_many_processes(self._policy)
        if error:
            about = self._policy, supervisor.grants, kernel.sandbox.name
            return denials.explain(error, cell.code, cell.stderr, *about)
        return Denial(flags=denials.wanted_packages(cell.stderr)) if cell.stderr else None


def exposed_token(kernel: Kernel) -> str | None:
    """A reason to refuse cells if a git token has become readable.

    git replaces its settings file to change it, and Linux then drops the mount that hid it.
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
    """Watches the files that the host runs by itself, such as git's hooks."""

    def __init__(self, kernel: Kernel, policy: Policy) -> None:
        grants = self.grants = kernel.supervisor.grants
        self._mounts_hold = _LEAVE_ALL_WRITABLE.isdisjoint(kernel.sandbox.unenforced)
        # Editors replace the others, after which they are mounted no more.
        self._paths = [
            str(path)
            for path in grants.protected
            if not (self._mounts_hold and path.name == ".git")
            or grants.access(sandbox_path(path)) is not False
        ]
        self._granted = {str(path.resolve()) for path in policy.write} if self._paths else set()
        self._marks = self._look()

    def look_again(self) -> None:
        self._marks = self._look()

    def _look(self) -> dict[str, Any]:
        return protected.marks(self._paths, self._granted) if self._paths else {}

    async def change(self, kernel: Kernel) -> Denial | None:
        """A change to those files, since the last check, that a cell may have made."""
        before, self._marks = self._marks, self._look()
        if before == self._marks:
            return None
        changed = sorted({path for path, _ in before.items() ^ self._marks.items()})
        tops = {path: protected.holder(path, self._paths) for path in changed}
        if tops and self._mounts_hold:
            asked = {sandbox_path(top): top for top in tops.values()}
            writable = (await kernel.observe(Observe(writable=[*asked]))).writable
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
