"""Starts the notes of each kernel of a session, and reads them after each cell."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..inside.noticing import notes
from ..inside.protocol import Key, Observe
from ..kernels.kernel import Kernel
from ..policy import Policy
from ..sandboxes.denials import Denial
from ..sandboxes.grants import INSIDE, sandbox_path
from . import withheld
from .caller import Caller
from .saved import Saved

Difference = tuple[str, Denial]
"""The name and the message of the error that a cell fails with."""

_SHOWN = 5
_WATCH = (
    "__import__('runpy').run_path({boot!r})['load']('noticing.in_ipython')"
    ".watch(__import__('IPython').get_ipython(), {plan!r}, {with_incidents})"
)


class LocalRun:
    def __init__(self, caller: Caller | None, policy: Policy, interactive: bool) -> None:
        """If `interactive`, files are copied out after each cell, and failures that a cell only
        prints are left to the person reading them. With no `caller`, only hidden failures are
        followed.
        """
        self.compares, caller = bool(caller), caller or Caller(frozenset(), Path(), Path())
        self.caller, self.interactive = caller, interactive
        self.lookups: dict[withheld.Lookup, None] = {}
        """The variables, paths, programs and hosts that cells looked for and did not find."""
        self.saved = Saved(caller, policy)
        self._policy = policy
        self._project = [sandbox_path(path.resolve()) for path in (*policy.read, *policy.write)]
        self._file = f"notes-{os.urandom(6).hex()}"
        self._root = ""
        self._folders: object = None  # those that `_root` holds
        self._told: tuple[object, int] | None = None

    def for_another_kernel(self) -> "LocalRun":
        """A follower for another kernel of the session, which adds to the same `lookups`."""
        made = LocalRun(self.caller if self.compares else None, self._policy, self.interactive)
        made.lookups = self.lookups
        return made

    async def set_up(self, kernel: Kernel, dialect: str) -> tuple[str, dict[str, str]]:
        """If the kernel is new, the code that starts its notes, and metadata for its next cell."""
        supervisor = kernel.supervisor
        if self._told == (supervisor, kernel.id):
            return "", {}
        if self._folders != (supervisor, kernel.folders):
            self._root = (await kernel.observe(Observe())).root
            self._folders = supervisor, kernel.folders
        self._told, file = (supervisor, kernel.id), f"{self._root}/{self._file}"
        plan = notes.plan(file, self._project, [path for path, _ in supervisor.grants.mounts])
        if dialect == "python":
            boot = supervisor.basis.blueprint.boot
            return _WATCH.format(boot=boot, plan=plan, with_incidents=not self.interactive), {}
        if dialect == "deno":
            source = (INSIDE / "noticing" / "variables.js").read_text()
            return f"({source})({json.dumps(file)});", {}
        return "", {Key.NOTES: plan}

    def forget_set_up(self) -> None:
        self._told = None

    async def differences(self, kernel: Kernel) -> list[Difference]:
        """How the cells since the last call went differently from a local run."""
        shares_tmp = kernel.sandbox.name in ("process", "none")
        question = Observe(
            notes=self._file,
            named=self.saved.named_in_sandbox(self._root),
            project=self._project,
            own_tmp=not (shares_tmp or kernel.supervisor.grants.covers("/tmp")),
            own_shm=not (shares_tmp or kernel.supervisor.grants.covers("/dev/shm")),
            work=self._policy.workdir is None,
        )
        seen = await kernel.observe(question)
        if not self.compares:
            return []
        links = [("link", self.caller.on_host(link, self._root)) for link, *_ in seen.links or ()]
        if seen.links is None and seen.root:
            links = [
                ("unwatched", str(link)) for link in kernel.supervisor.basis.blueprint.links_out
            ]
        lookups = [*links, *self._lookups(seen.notes, dict(kernel.supervisor.grants.env))]
        if len(self.lookups) < notes.MAX_NOTES:
            self.lookups |= dict.fromkeys(lookups)
        failed = (f"An exit handler failed: {note[1]}" for note in seen.notes if note[0] == "exit")
        found = itertools.chain(
            (("SavedOutside", each) for each in [*self.saved.lost(seen)]),
            (("Withheld", each) for each in withheld.among(lookups, self.caller, self._policy)),
            (("ExitHandlerFailed", Denial(sentence)) for sentence in failed),
        )
        return [*itertools.islice(found, _SHOWN)]

    def _lookups(
        self, found: Iterable[tuple[str, ...]], given: dict[str, str]
    ) -> Iterator[withheld.Lookup]:
        for kind, name, *more in found:
            if kind in ("host", "program") or (kind == "variable" and name not in given):
                yield kind, name, *more
            elif kind == "prefix" and len(name) > 2:
                yield kind, name, *(each for each in given if each.startswith(name))
            elif kind in ("read", "write", "append", "list"):
                yield kind, self.caller.on_host(name, self._root), *more
