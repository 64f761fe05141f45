"""A project's folder, in which modifications are proposed, validated, applied and undone."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernel_pool import InvalidRequest, KernelPoolError, Policy, Pool
from kernel_pool.sdk import did_you_mean, mask
from kernel_pool.sdk.project import defaults_for

from .. import worktree
from ..verifier import Evidence, Verdict, Verifier, with_verifier
from ..verifier.verifying import check_sources
from ..versions.history import KEEP, History, Version
from ..versions.journal import Changed
from ..worktree import Snapshot, StrPath
from . import stale_names
from .draft import Draft, LineEdit
from .modification import Change, Level, Modification, Scope, Terms
from .proposals import Proposals

if TYPE_CHECKING:
    from ..model import Model

Approve = Callable[[str], bool] | bool | None
_SETTINGS = ("tests", "test_command")


class NotApplied(KernelPoolError):
    """A check failed, or nobody approved. Nothing was changed. `verdict` has the evidence."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message, verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return self.args[0]


class Workspace:
    """Paths are taken from `root`. Tests run under `policy`, on the `pool` if one is given.
    `keep` bounds the number of versions.
    """

    def __init__(
        self,
        root: StrPath = ".",
        policy: Policy | None = None,
        *,
        pool: Pool | None = None,
        keep: int = KEEP,
    ) -> None:
        self.root = worktree.folder(root)
        check_sources(policy, pool)
        self._given = policy  # a search has defaults of its own
        self._policy = policy or (None if pool else Policy(**defaults_for(1)))
        self._pool = pool
        self._checks: Mapping[str, Any] = {}
        """The level and the tests of a command's flags, for all that is proposed here."""
        self._history = History(self.root, keep)
        self._proposals = Proposals(self._history.database)

    def propose(
        self,
        description: str = "",
        *,
        diff: str | bytes | None = None,
        lines: Iterable[LineEdit] | None = None,
        files: Mapping[StrPath, str | bytes | None] | None = None,
        rename: tuple[StrPath, str, str] | None = None,
        extract: tuple[StrPath, int, int, str] | None = None,
        move: tuple[StrPath, str, StrPath] | None = None,
        scope: Scope | None = None,
        level: Level | None = None,
        tests: Sequence[StrPath] | StrPath | None = None,
        test_command: str | None = None,
        model: "Model | None" = None,
    ) -> Modification:
        """From one of `diff`, `lines`, `files`, `rename`, `extract` and `move`. With none of them,
        the model is given the `description`.
        """
        ways = {"diff": diff, "lines": lines, "files": files}
        structural = {"rename": rename, "extract": extract, "move": move}
        given = {way: value for way, value in (ways | structural).items() if value is not None}
        if len(given) > 1 or not isinstance(description, str) or not (given or description.strip()):
            raise InvalidRequest(f"give a description, or one of {', '.join(ways | structural)}")
        terms = self._terms(scope=scope, level=level, tests=tests, test_command=test_command)
        draft = self._draft()
        if not given:
            return self._described(description, terms, model)
        [(way, value)] = given.items()
        said = _drafted(draft, way, value)
        if way in ("rename", "move") and stale_names.RULE not in terms.scope.ignore:
            stale_names.refuse_any(draft, draft.name(value[0]), value[1])
        if way in structural:  # the tests must follow a name, and what they ask stays the same
            terms = terms.but(scope=terms.scope.model_copy(update={"allow_tests": True}))
        return self._add(description or said, draft.changes(), terms)

    def proposal(self, number: int | None = None) -> Modification:
        """One that was proposed before, by any process. With no number, the latest."""
        return self._proposals.get(number)

    def validate(
        self,
        modification: Modification | int | None = None,
        *,
        level: Level | None = None,
        tests: Sequence[StrPath] | StrPath | None = None,
        test_command: str | None = None,
    ) -> Verdict:
        """Make the checks of its level, on a copy. The keywords replace its own for this call."""
        given = {"level": level, "tests": tests, "test_command": test_command}
        return self._verdict(self._found(modification, **given), Snapshot(self.root), again=True)

    def apply(
        self,
        modification: Modification | int | None = None,
        *,
        approve: Approve = None,
        level: Level | None = None,
        tests: Sequence[StrPath] | StrPath | None = None,
        test_command: str | None = None,
    ) -> Version:
        """Validate it, unless it has passed on the files as they are now, and write all of it.

        At the level `high`, `approve` must be True, or a function that is given the diff and the
        verdict as text and returns True. Raises `NotApplied`.
        """
        given = {"level": level, "tests": tests, "test_command": test_command}
        found = self._accepted(self._found(modification, **given), approve, Snapshot(self.root))
        return self._write(found._changes, found.description)

    def versions(self) -> list[Version]:
        """Oldest first."""
        return self._history.versions()

    def rollback(self, to: int | None = None) -> Version:
        """Undo the current version, or go `to` any other. Gives the one that is now current."""
        return self._history.rollback(to)

    def redo(self) -> Version:
        return self._history.redo()

    def _opened(self) -> AbstractContextManager[Pool]:
        return contextlib.nullcontext(self._pool) if self._pool else Pool(self._policy, warm=0)

    def _draft(self) -> Draft:
        self._history.journal.settle()
        return Draft(self.root)

    def _write(self, changes: Iterable[Change], label: str) -> Version:
        """As a new version, with no checks."""
        return self._history.apply({e.path: (e.before, e.after) for e in changes}, label)

    def _terms(self, **given: Any) -> Terms:
        """Over `[tool.kpool.evolve]`. A project cannot lower the level, or widen a scope."""
        table = worktree.settings(self.root).get("evolve", {})
        if not isinstance(table, dict):
            raise InvalidRequest("evolve in [tool.kpool] is not a table; write [tool.kpool.evolve]")
        table = {key.replace("-", "_"): value for key, value in table.items()}
        for key in (each for each in table if each not in _SETTINGS):
            hint = did_you_mean(key, _SETTINGS)
            raise InvalidRequest(f"unknown setting {key!r} in [tool.kpool.evolve]{hint}; remove it")
        return _over(_over(Terms(**table), given), self._checks)

    def _add(
        self, description: str, changes: tuple[Change, ...], terms: Terms, *evidence: Evidence
    ) -> Modification:
        description = mask(description.strip().encode(errors="replace").decode())
        return self._proposals.add(Modification(0, description, changes, terms, evidence))

    def _described(self, description: str, terms: Terms, model: "Model | None") -> Modification:
        from ..model import required
        from .describing import described
        from .validating import validate

        chosen = required(model, "a change from a description")

        async def work(verifier: Verifier) -> tuple[tuple[Change, ...], Verdict]:
            async def judge(changes: tuple[Change, ...]) -> Verdict:
                return await validate(self.root, changes, terms, verifier)

            return await described(self.root, description, terms, chosen, judge, verifier.secrets)

        changes, verdict = with_verifier(work, self._policy, self._pool)
        added = self._add(description, changes, terms)
        self._proposals.judged(added.id, self._key(added, Snapshot(self.root)), verdict)
        return replace(added, verdict=verdict)

    def _found(self, modification: Modification | int | None, **given: Any) -> Modification:
        """With the `given` terms over its own. Raises if its files are no longer as it saw them."""
        if not isinstance(modification, Modification):
            modification = self._proposals.get(modification)
        draft = self._draft()
        for each in modification._changes:
            if draft.name(each.path) != each.path or draft.file(each.path) != each.before:
                if all(draft.file(one.path) == one.after for one in modification._changes):
                    raise InvalidRequest(
                        f"modification {modification.id} is applied already; propose another"
                    )
                raise Changed(each.path)
        return replace(modification, _terms=_over(modification._terms, given))

    def _verdict(self, found: Modification, original: Snapshot, again: bool = False) -> Verdict:
        """One that has passed on the same files is reused, unless it is to be made `again`."""
        from .validating import on_a_copy, without_running

        key, verdict = "", without_running(found._changes, found._terms)
        for name, digest in found._terms.protected.items():
            if not (file := worktree.read(self.root, name)) or file.digest != digest:
                said = f"{name} has changed since it gave the scores; search again"
                return verdict.plus(Evidence("fitness", False, said))
        if verdict.ok and found.level != "low":
            key = self._key(found, original)
            if not again and (known := self._proposals.verdict(found.id, key)):
                return known
            work = functools.partial(on_a_copy, original.with_files(found._new_files), found._terms)
            verdict = verdict.plus(*with_verifier(work, self._policy, self._pool))
        self._proposals.judged(found.id, key, verdict := verdict.plus(*found._evidence))
        return verdict

    def _key(self, found: Modification, original: Snapshot) -> str:
        """All that a verdict depends on, but for what is installed."""
        if found.level == "low":
            return ""
        policy = self._policy or (self._pool and self._pool.policy)
        terms = found._terms.but(level="high").model_dump_json()
        whole = (original.with_files(found._new_files).digest(), terms, policy and dict(policy))
        return hashlib.sha256(ascii(whole).encode()).hexdigest()

    def _accepted(self, found: Modification, approve: Approve, original: Snapshot) -> Modification:
        if not (verdict := self._verdict(found, original)).ok:
            raise NotApplied(verdict.summary, verdict)
        text = f"{found.description}\n{found.diff}{verdict.summary}"
        if found.level == "high" and not is_approved(approve, text):
            raise NotApplied("Not approved: the level high needs a yes, --yes or approve=", verdict)
        return replace(found, verdict=verdict)


def is_approved(approve: Approve, text: str) -> bool:
    if not (approve is None or isinstance(approve, bool) or callable(approve)):
        raise InvalidRequest("approve is True, or a function of the text that it approves")
    return (approve(text) if callable(approve) else approve) is True


def _over(terms: Terms, given: Mapping[str, Any]) -> Terms:
    """Tests that are named replace a command, as a command replaces them."""
    if given.get("tests") and not given.get("test_command"):
        terms = terms.model_copy(update={"test_command": None})
    return terms.but(**given)


def _drafted(draft: Draft, way: str, value: Any) -> str:
    """Makes the edit in the draft, and gives a description of it."""
    if way == "diff":
        from . import patches

        patches.apply(draft, value)
    elif way == "lines":
        draft.put_lines(value)
    elif way == "files":
        draft.put_files(value)
    else:
        from . import structure

        return structure.edit(draft, way, value)
    names = [each.path for each in draft.changes()]
    return f"Change {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1)
