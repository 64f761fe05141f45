"""Copies out the files that cells saved in the private folders, which end with the sandbox."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..formats import safe_files
from ..inside.protocol import MIB, Observed
from ..inside.supervisor.observing import MAX_SAVED
from ..kernels.kernel import Kernel
from ..policy import Policy
from ..sandboxes import denials
from ..sandboxes.denials import Denial
from ..workdir import transfer
from .caller import Caller, is_within


class Saved:
    def __init__(self, caller: Caller, policy: Policy) -> None:
        self._caller, self._policy = caller, policy
        self._named = caller.named_paths()
        self._seen = Observed()
        self._copied: dict[str, str] = {}

    @property
    def exist(self) -> bool:
        return bool(self._seen.saved)

    def named_in_sandbox(self, root: str) -> list[str]:
        """The paths that the notebook's parameters name, and their forms in the private home."""
        home = str(Path.home())
        below = [path[len(home) :] for path in self._named if is_within(path, home)]
        return [*self._named, *(f"{root}/home{rest}" for rest in below)]

    def lost(self, seen: Observed) -> Iterator[Denial]:
        """A denial for each grant that would have put new files where the user expects them."""
        before, self._seen = self._seen.saved, seen
        told: set[Denial] = set()
        for inside, mark in seen.saved.items():
            if before.get(inside) == mark or not self._is_expected(path := self._on_host(inside)):
                continue
            if (advice := denials.for_writing(path)) not in told:
                told.add(advice)
                yield Denial(
                    f"{path} was saved only in the sandbox, since it is outside the project. "
                    f"Its copy is {self._copy_of(path)}. {advice.sentence}",
                    advice.flags,
                )

    async def copy_out(self, kernel: Kernel, failures: list[tuple[str, Denial]]) -> str:
        """Copy out the files that the last look found, and say where to. A failure is added to
        `failures`.
        """
        try:
            return await self._copy_all(kernel)
        except OSError as error:
            said = (
                f"Files were saved only in the sandbox, and some cannot be copied to "
                f"{self._caller.copies}: {error.strerror}. Save them in the project, or in a "
                "folder that tempfile makes if they are not to be kept."
            )
            failures.insert(0, ("SavedOutside", Denial(said)))
            return ""

    async def _copy_all(self, kernel: Kernel) -> str:
        saved = self._seen.saved
        new = [inside for inside, mark in saved.items() if self._copied.get(inside) != mark]
        room = self._policy.disk_mb * MIB
        problems = [f"there are over {MAX_SAVED:,}"] * (len(new) > MAX_SAVED)
        for inside in new[:MAX_SAVED]:
            self._copied[inside] = saved[inside]
            try:
                room -= await self._copy(kernel, inside, room)
            except OSError as error:  # the others may still be saved
                problems.append(f"{self._on_host(inside)}: {error.strerror}")
                room //= 2  # which bounds the time that sparse files can take
        if problems:
            raise OSError(0, problems[0])
        untold = [path for path in map(self._on_host, new) if not self._is_expected(path)]
        if len(untold) > 1:
            which, place = f"{untold[0]} and {len(untold) - 1:,} more were", self._caller.copies
        elif untold:
            which, place = f"{untold[0]} was", self._copy_of(untold[0])
        else:
            return ""
        return f"{which} saved only in the sandbox, and copied to {place}"

    async def _copy(self, kernel: Kernel, inside: str, room: int) -> int:
        """Copy one file to the host, and return its size."""
        target = self._copy_of(self._on_host(inside))
        self._caller.copies.mkdir(0o700, parents=True, exist_ok=True)
        safe_files.make_folder(target.parent)
        partial = target.with_name(f".kpool-{os.urandom(6).hex()}")
        try:
            with partial.open("xb") as file:
                await transfer.fetch(kernel, inside, file, room)
                size = file.tell()
            partial.replace(target)
        except OSError as error:
            if error.errno or error.strerror != "No such file or directory":
                raise
            return 0  # a thread or a child process has removed it
        finally:
            partial.unlink(missing_ok=True)
        return size

    def _is_expected(self, path: str) -> bool:
        """Whether the user would look for a file at this path after a local run.

        A parameter may name the file, its folder, or the start of its name.
        """
        folders = [Path.home(), *([] if self._policy.workdir else [self._caller.folder])]
        return path.startswith(tuple(self._named)) or any(is_within(path, f) for f in folders)

    def _on_host(self, inside: str) -> str:
        return self._caller.on_host(inside, self._seen.root)

    def _copy_of(self, path: str) -> Path:
        return self._caller.copies.joinpath(*Path(path).parts[1:])
