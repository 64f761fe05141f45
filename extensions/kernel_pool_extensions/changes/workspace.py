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
from kernel_pool.sdk.project import default_policy, read_toml

from .. import worktree
from ..verifier import Evidence, Verdict, Verifier, with_verifier
from ..verifier.verifying import check_sources
from ..versions.history import KEEP, History, Version
from ..versions.journal import Changed
from ..worktree import Snapshot, StrPath
from .draft import Draft, LineEdit
from .modification import Change, Level, Modification, Proposals, Scope, Terms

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
    """A project in which modifications are proposed, validated, applied and undone.

    Paths start at `root`. Tests run under `policy`, on the `pool` if one is given. `keep` bounds
    the number of versions.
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
        self._given = policy  # `evolve` has other defaults
        self._policy = policy or (None if pool else default_policy())
        self._pool = pool
        self._checks: Mapping[str, Any] = {}
        """The level and the tests from a command's flags, which override any others."""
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
        """Record a modification, without checking or applying it.

        Give one of `diff`, `lines`, `files`, `rename`, `extract` and `move`. With none of them, a
        model makes the change from the `description`.
        """
        ways = {"diff": diff, "lines": lines, "files": files}
        structural = {"rename": rename, "extract": extract, "move": move}
        given = {way: value for way, value in (ways | structural).items() if value is not None}
        if len(given) > 1 or not isinstance(description, str) or not (given or description.strip()):
            raise InvalidRequest(f"give a description, or one of {', '.join(ways | structural)}")
        terms = self._terms(scope=scope, level=level, tests=tests, test_command=test_command)
        draft = self._draft()
        if not given:
            return self._ask_model(description, terms, model)
        [(way, value)] = given.items()
        said = _edit(draft, way, value, terms)
        if way in structural:  # tests must use the new name, but they check the same things
            terms = terms.but(scope=terms.scope.model_copy(update={"allow_tests": True}))
        return self._add(description or said, draft.changes(), terms)

    def proposal(self, number: int | None = None) -> Modification:
        """A modification that any process has proposed here. With no number, the latest."""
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
        return self._verdict(self._look_up(modification, **given), Snapshot(self.root), again=True)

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
        found = self._accepted(self._look_up(modification, **given), approve, Snapshot(self.root))
        return self._write(found._changes, found.description)

    def versions(self) -> list[Version]:
        """The project's versions, oldest first."""
        return self._history.versions()

    def rollback(self, to: int | None = None) -> Version:
        """Undo the current version, or go `to` any other. Returns the one that is now current."""
        return self._history.rollback(to)

    def redo(self) -> Version:
        return self._history.redo()

    def _open_pool(self) -> AbstractContextManager[Pool]:
        return contextlib.nullcontext(self._pool) if self._pool else Pool(self._policy, warm=0)

    def _draft(self) -> Draft:
        self._history.journal.recover()
        return Draft(self.root)

    def _write(self, changes: Iterable[Change], label: str) -> Version:
        """Write the changes as a new version, with no checks."""
        return self._history.apply({e.path: (e.before, e.after) for e in changes}, label)

    def _terms(self, **given: Any) -> Terms:
        """The `given` terms, with defaults from `[tool.kpool.evolve]`.

        That table names only the tests, so a project cannot lower the level or widen a scope.
        """
        table = read_toml(self.root / "pyproject.toml", "tool", "kpool").get("evolve", {})
        if not isinstance(table, dict):
            raise InvalidRequest("evolve in [tool.kpool] is not a table; write [tool.kpool.evolve]")
        table = {key.replace("-", "_"): value for key, value in table.items()}
        for key in (each for each in table if each not in _SETTINGS):
            hint = did_you_mean(key, _SETTINGS)
            raise InvalidRequest(f"unknown setting {key!r} in [tool.kpool.evolve]{hint}; remove it")
        return _overridden(_overridden(Terms(**table), given), self._checks)

    def _add(
        self, description: str, changes: tuple[Change, ...], terms: Terms, *evidence: Evidence
    ) -> Modification:
        description = mask(description.strip().encode(errors="replace").decode())
        return self._proposals.add(Modification(0, description, changes, terms, evidence))

    def _ask_model(self, description: str, terms: Terms, model: "Model | None") -> Modification:
        from ..model import required
        from .from_model import ask_for_change
        from .validating import validate

        chosen = required(model, "a change from a description")

        async def work(verifier: Verifier) -> tuple[tuple[Change, ...], Verdict]:
            async def judge(changes: tuple[Change, ...]) -> Verdict:
                return await validate(self.root, changes, terms, verifier)

            return await ask_for_change(
                self.root, description, terms, chosen, judge, verifier.secrets
            )

        changes, verdict = with_verifier(work, self._policy, self._pool)
        added = self._add(description, changes, terms)
        self._proposals.save_verdict(
            added.id, self._verdict_key(added, Snapshot(self.root)), verdict
        )
        return replace(added, verdict=verdict)

    def _look_up(self, modification: Modification | int | None, **given: Any) -> Modification:
        """Find the modification and apply the `given` terms. Raises if its files have changed."""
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
        return replace(modification, _terms=_overridden(modification._terms, given))

    def _verdict(self, found: Modification, original: Snapshot, again: bool = False) -> Verdict:
        """Validate a modification. Unless `again`, reuse a pass that was on the same files."""
        from .validating import check_on_a_copy, check_without_running

        key, verdict = "", check_without_running(found._changes, found._terms)
        for name, digest in found._terms.protected.items():
            if not (file := worktree.read(self.root, name)) or file.digest != digest:
                said = f"{name} has changed since it gave the scores; search again"
                return verdict.plus(Evidence("fitness", False, said))
        if verdict.ok and found.level != "low":
            key = self._verdict_key(found, original)
            if not again and (known := self._proposals.passing_verdict(found.id, key)):
                return known
            work = functools.partial(
                check_on_a_copy, original.with_files(found._new_files), found._terms
            )
            verdict = verdict.plus(*with_verifier(work, self._policy, self._pool))
        self._proposals.save_verdict(found.id, key, verdict := verdict.plus(*found._evidence))
        return verdict

    def _verdict_key(self, found: Modification, original: Snapshot) -> str:
        """A digest of all that a verdict depends on, except for the installed packages."""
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
            raise NotApplied(
                "Not approved: at the level high, answer yes, or pass --yes or approve=True",
                verdict,
            )
        return replace(found, verdict=verdict)


def is_approved(approve: Approve, text: str) -> bool:
    if not (approve is None or isinstance(approve, bool) or callable(approve)):
        raise InvalidRequest("approve is True, or a function of the text that it approves")
    return (approve(text) if callable(approve) else approve) is True


def _overridden(terms: Terms, given: Mapping[str, Any]) -> Terms:
    """The terms with the `given` ones in their place. Named tests also replace a command."""
    if given.get("tests") and not given.get("test_command"):
        terms = terms.model_copy(update={"test_command": None})
    return terms.but(**given)


def _edit(draft: Draft, way: str, value: Any, terms: Terms) -> str:
    """Make the edit in the draft, and return a description of it."""
    if way == "diff":
        from . import patches

        patches.apply(draft, value)
    elif way == "lines":
        draft.put_lines(value)
    elif way == "files":
        draft.put_files(value)
    else:
        from . import structure

        return structure.edit(draft, way, value, terms.scope.ignore)
    names = [each.path for each in draft.changes()]
    return f"Change {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1)
