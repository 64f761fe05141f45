"""Checks around each cell, for what a sandbox cannot keep from a cell by itself."""

import shlex

from .denials import Denial
from .kernels.kernel import Kernel
from .kernels.observed import observe
from .policy import Policy
from .sandboxes import git_tokens, protected
from .sandboxes.grants import sandbox_path

_LEAVE_ALL_WRITABLE = {"files", "read_only_inside_writable"}


def exposed_token(kernel: Kernel) -> str | None:
    """Why no cell may run. git replaces its settings as it changes them, and Linux then drops the
    mount that covered them.
    """
    if kernel.sandbox.name != "none":
        for file, stamp in kernel.supervisor.grants.git_settings.items():
            if git_tokens.stamp(file) != stamp and git_tokens.cleaned(file) is not None:
                return (
                    f"{file} has changed since this sandbox started, so cells could now read the "
                    "token in it. Move the token to a credential helper, and this session goes on. "
                    "A new session, or in Jupyter a restart, hides it again."
                )
    return None


class Protected:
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
