"""A proposed change to some files: what it may touch, how it is checked, and where it is kept."""

import os
import re
import sqlite3
import time
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from kernel_pool import InvalidRequest
from kernel_pool.sdk import File, first_problem
from kernel_pool.sdk.project import PathPatterns
from kernel_pool.sdk.text import read_text

from ..database import Damaged, Database
from ..diffs import unified
from ..texts import Saved
from ..verifier import Evidence, Verdict
from ..versions import schema

Kind = Literal["edit", "add", "delete", "chmod"]
Level = Literal["low", "medium", "high"]

_TEST = re.compile(
    r"(^|/)(tests?/|__tests__/|(tests?|conftest|test_[^/]*|[^/]*_tests?)\.\w+$|[^/]*\.test\.\w+$)"
)
# They decide what a run of the tests does, or could stand in for its runner.
_AROUND_TESTS = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|tox\.ini|(site|user)customize\.py|[^/]*\.pth)$"
    r"|^(src/)?(_?pytest|pluggy|unittest)(/|\.py$)"
)

_READ_BY = {
    "make": "Makefile makefile GNUmakefile",
    "just": "justfile Justfile",
    "nox": "noxfile.py",
    "npm": "package.json",
    "deno": "deno.json deno.jsonc",
}

_KEPT_PROPOSALS = 50


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            name, value, remedy = first_problem(error)
            raise InvalidRequest(f"{name} cannot be {value!r:.80}: {remedy}") from None

    @field_validator("paths", "kinds", "ignore", "tests", mode="before", check_fields=False)
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        many = [value] if isinstance(value, str | os.PathLike) else value
        if not isinstance(many, list | tuple):
            return many
        return tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in many)


class Scope(_Options):
    """What a modification may do."""

    paths: Sequence[str] = ()
    """Patterns as in a .gitignore. With none, any file of the project."""
    kinds: Sequence[Kind] = get_args(Kind)
    allow_tests: bool = False
    """Whether it may change the tests that judge it."""
    ignore: Sequence[str] = ()
    """Analysis rules whose findings do not count against the modification."""

    def allows(self, name: str) -> bool:
        return not self.paths or PathPatterns(self.paths).covers(Path(name))


class Terms(_Options):
    """How a modification is judged."""

    scope: Scope = Scope()
    level: Level = "high"
    tests: Sequence[str] = ()
    """pytest's arguments."""
    test_command: str | None = None
    protected: dict[str, str] = {}
    """The digests of files that it must not change, such as the evaluator that scored it."""
    packages: tuple[str, ...] = ()
    """Packages to install for the tests. If there are any, at least one test must pass."""

    def but(self, **given: Any) -> Self:
        return type(self)(**dict(self) | {k: v for k, v in given.items() if v is not None})


@dataclass(frozen=True)
class Change:
    path: str
    before: File | None
    after: File | None

    @property
    def kinds(self) -> list[Kind]:
        old, new = self.before, self.after
        if not (old and new):
            return ["add" if new else "delete"]
        found: dict[Kind, bool] = {"edit": old.data != new.data, "chmod": old.mode != new.mode}
        return [kind for kind, applies in found.items() if applies]

    @property
    def texts(self) -> tuple[str, str]:
        """The text before and after. Raises InvalidRequest if either is not text."""
        old, new = (
            Saved.of(f.data, self.path).text if f else "" for f in (self.before, self.after)
        )
        return old, new

    @property
    def diff(self) -> str:
        old, new, name = self.before, self.after, self.path
        lines = [f"diff --git a/{name} b/{name}\n"]
        if not (old and new):
            lines.append(f"{'new' if new else 'deleted'} file mode {git_mode(old or new)}\n")
        elif old.mode != new.mode:
            lines.append(f"old mode {git_mode(old)}\nnew mode {git_mode(new)}\n")
        try:
            ends = {"old": "/dev/null" * (old is None), "new": "/dev/null" * (new is None)}
            return "".join([*lines, unified(*self.texts, name, **ends)])
        except InvalidRequest:
            return "".join([*lines, f"Binary files a/{name} and b/{name} differ\n"])


@dataclass(frozen=True)
class Modification:
    """Made by `Workspace.propose`. It changes nothing until it is applied."""

    id: int
    description: str
    _changes: tuple[Change, ...]
    _terms: Terms
    _evidence: tuple[Evidence, ...] = ()
    """Evidence from whatever proposed it, such as the scores of a search."""
    verdict: Verdict | None = None
    """The verdict of its last validation, if it came from `Workspace.proposal`."""

    @property
    def files(self) -> list[str]:
        return [each.path for each in self._changes]

    @property
    def diff(self) -> str:
        return "".join(each.diff for each in self._changes)

    @property
    def scope(self) -> Scope:
        return self._terms.scope

    @property
    def level(self) -> Level:
        return self._terms.level

    @property
    def _new_files(self) -> dict[str, File | None]:
        return {each.path: each.after for each in self._changes}

    def __repr__(self) -> str:
        return f"<Modification {self.id}: {self.description!r}>"


def is_test(name: str, terms: Terms | None = None) -> bool:
    """Whether a file is part of the tests: by its name, or because the terms mention it."""
    command = re.findall(r"""[^\s;&|<>()'"=]+""", terms.test_command or "") if terms else []
    words = [*(terms.tests if terms else ()), *command]
    words += [each for word in command for each in _READ_BY.get(word, "").split()]
    given = {os.path.normpath(each.partition("::")[0]).replace(os.sep, "/") for each in words}
    return bool(_TEST.search(name.lower())) or name in given


def within_scope(changes: tuple[Change, ...], terms: Terms) -> Evidence:
    faults = [fault for change in changes for fault in _faults(change, terms)]
    return Evidence("scope", not faults, "; ".join(faults[:3]))


def _faults(change: Change, terms: Terms) -> Iterator[str]:
    name, scope = change.path, terms.scope
    if not scope.allows(name):
        yield f"{name} is outside its scope, {', '.join(scope.paths)} (--scope)"
    for kind in (each for each in change.kinds if each not in scope.kinds):
        yield f"it may not {kind} {name}, only {' or '.join(scope.kinds)} (--kind)"
    if name in terms.protected:
        yield f"{name} judges it, and cannot be changed by it"
    elif not scope.allow_tests:
        if is_test(name, terms) or _AROUND_TESTS.search(name.lower()):
            yield f"{name} is part of the tests that judge it (--allow-tests)"
        elif _judging_settings(name, change.before) != _judging_settings(name, change.after):
            yield f"it changes the settings in {name} that judge it (--allow-tests)"


def _judging_settings(name: str, file: File | None) -> object:
    text = read_text(file.data, errors="replace", keep_ends=True) if file else ""
    if Path(name).name == "setup.cfg":
        return re.findall(r"(?ms)^\[tool:pytest\].*?(?=^\[|\Z)", text)
    if Path(name).name == "pyrightconfig.json":
        return text
    try:
        tools = tomllib.loads(text).get("tool", {}) if Path(name).name == "pyproject.toml" else {}
        return [tools.get(each) for each in ("kpool", "pytest", "pyright")]
    except (ValueError, AttributeError, RecursionError):
        return text


def git_mode(file: File | None) -> str:
    return "100755" if file and file.mode & 0o100 else "100644"


class _Stored(BaseModel):
    description: str
    terms: Terms
    evidence: tuple[Evidence, ...]


class Proposals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, proposed: Modification) -> Modification:
        """Store a new modification, and return it with its number."""
        about = _Stored(
            description=proposed.description, terms=proposed._terms, evidence=proposed._evidence
        )
        with self._database.writing() as connection:
            row = (time.time(), about.model_dump_json())
            number = connection.execute(
                "INSERT INTO proposals (created, about) VALUES (?, ?)", row
            ).lastrowid
            assert number
            for each in proposed._changes:
                marks = (
                    *schema.store(connection, each.before),
                    *schema.store(connection, each.after),
                )
                connection.execute(
                    "INSERT INTO proposed VALUES (?, ?, ?, ?, ?, ?)", (number, each.path, *marks)
                )
            if connection.execute(
                "DELETE FROM proposals WHERE id <= ?", (number - _KEPT_PROPOSALS,)
            ).rowcount:
                schema.drop_unused(connection)
        return replace(proposed, id=number)

    def get(self, number: int | None) -> Modification:
        """The modification with this number, or the latest if that is None."""
        if not (number is None or (type(number) is int and 0 < number < 1 << 62)):
            raise InvalidRequest(f"{number!r:.80} is not a modification; give one, or its number")
        with self._database.reading() as connection:
            row = connection.execute(
                "SELECT * FROM proposals WHERE :id IS NULL OR id = :id ORDER BY id DESC",
                {"id": number},
            ).fetchone()
            if row is None:
                raise InvalidRequest(
                    f"there is no modification {number or 'yet'} in this project; propose one"
                )
            try:
                about = _Stored.model_validate_json(row["about"])
                verdict = row["verdict"] and Verdict.model_validate_json(row["verdict"])
            except ValidationError:
                raise Damaged(f"modification {row['id']} cannot be read") from None
            changes = _stored_changes(connection, row["id"])
        return Modification(
            row["id"], about.description, changes, about.terms, about.evidence, verdict
        )

    def passing_verdict(self, number: int, key: str) -> Verdict | None:
        """The stored verdict, if it passed and was made on the files and terms of this `key`."""
        with self._database.reading() as connection:
            query = "SELECT verdict FROM proposals WHERE id = ? AND verdict_for = ?"
            is_known = connection.execute(query, (number, key)).fetchone()
        found = self.get(number).verdict if is_known else None
        return found if found and found.ok else None

    def save_verdict(self, number: int, key: str, verdict: Verdict) -> None:
        with self._database.writing() as connection:
            connection.execute(
                "UPDATE proposals SET verdict = ?, verdict_for = ? WHERE id = ?",
                (verdict.model_dump_json(), key, number),
            )


def _stored_changes(connection: sqlite3.Connection, number: int) -> tuple[Change, ...]:
    query = "SELECT * FROM proposed WHERE proposal = ? ORDER BY path"
    return tuple(
        Change(
            name,
            schema.load(connection, name, (old, old_mode)),
            schema.load(connection, name, (new, new_mode)),
        )
        for _, name, old, old_mode, new, new_mode in connection.execute(query, (number,)).fetchall()
    )
