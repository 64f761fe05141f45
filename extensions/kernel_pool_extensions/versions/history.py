"""The tree of a project's versions, with rollback and redo.

A version lists the files that differ from the original. The original gains a file when a change
first touches it.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kernel_pool import InvalidRequest
from kernel_pool.sdk import File

from .. import worktree
from ..database import Damaged
from . import schema
from .journal import Changed, Journal, Writes
from .schema import ABSENT, Mark

KEEP = 100
_ORIGINAL = 1
Manifest = dict[str, Mark]


class Version(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: int
    parent: int | None
    kind: Literal["original", "change", "edits"]
    """`edits` are the user's own, which were saved before they were overwritten."""
    label: str
    created: float
    digest: str
    """The SHA-256 of the version's list of files, each with its own SHA-256 and mode."""
    files: list[str]
    """The files in which it differs from its parent."""
    current: bool


class History:
    def __init__(self, root: Path, keep: int = KEEP) -> None:
        if type(keep) is not int or keep < 3:
            raise InvalidRequest(f"keep is {keep!r}; give a whole number of 3 or more")
        self.root, self.database, self._keep = root, schema.database_for(root), keep
        self.journal = Journal(root, self.database)

    def versions(self) -> list[Version]:
        self.journal.recover()
        with self.database.reading() as connection:
            tree = _Tree(connection)
            return [tree.version(number) for number in tree.rows]

    def apply(self, writes: Writes, label: str) -> Version:
        with self.journal.locked():
            for name, (old, _) in writes.items():
                if worktree.read(self.root, name) != old:
                    raise Changed(name)
            self._save_edits({name: old for name, (old, _) in writes.items()})
            with self.journal.writing(writes) as connection:
                tree = _Tree(connection)
                marks = {name: schema.mark_of(new) for name, (_, new) in writes.items()}
                tree.add("change", label, marks)
                return tree.evict(self._keep)

    def rollback(self, to: int | None = None) -> Version:
        """Undo the current version's files, or restore all tracked files `to` any version."""
        return self._move(to, forward=False)

    def redo(self) -> Version:
        """Move to the child version that was current most recently."""
        return self._move(None, forward=True)

    def _move(self, to: int | None, forward: bool) -> Version:
        if not self.database.path.exists():
            raise InvalidRequest(f"nothing has been applied in {self.root}; name another project")
        with self.journal.locked():
            with self.database.reading() as connection:
                tree = _Tree(connection)
                target = tree.target(to, forward)
                names = tree.between(tree.head, target) if to is None else tree.state(target)
                marks = tree.state(target)
                wanted = {name: schema.load(connection, name, marks[name]) for name in names}
            found = {name: worktree.read(self.root, name) for name in wanted}
            writes = {n: (found[n], new) for n, new in wanted.items() if found[n] != new}
            self._save_edits({name: found[name] for name in writes})
            with self.journal.writing(writes) as connection:
                tree = _Tree(connection)
                tree.visit(target)
                return tree.evict(self._keep)

    def _save_edits(self, found: Mapping[str, File | None]) -> None:
        """Save these files as a version of the user's edits, if the current one lacks them."""
        with self.database.writing() as connection:
            tree = _Tree(connection)
            marks = {name: schema.store(connection, file) for name, file in found.items()}
            tree.track(marks)
            state = tree.state(tree.head)
            if edited := {name: mark for name, mark in marks.items() if mark != state[name]}:
                tree.add("edits", "your edits, as they were found", edited)


class _Tree:
    """The tree of versions, as one transaction sees it."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._read()

    def version(self, number: int) -> Version:
        row = self.rows[number]
        files = self.between(row["parent"], number) if row["parent"] else sorted(self._own[number])
        shown = {name: row[name] for name in ("id", "parent", "kind", "label", "created", "digest")}
        return Version(**shown, files=files, current=number == self.head)

    def state(self, number: int) -> Manifest:
        for each in (_ORIGINAL, number):
            if _digest(self._own[each]) != self.rows[each]["digest"]:
                raise Damaged(f"version {each} does not match its SHA-256")
        return self._own[_ORIGINAL] | self._own[number]

    def between(self, one: int, other: int) -> list[str]:
        original, a, b = (self._own[each] for each in (_ORIGINAL, one, other))
        base = {name: original.get(name, ABSENT) for name in (*a, *b)}
        return sorted(name for name, mark in base.items() if a.get(name, mark) != b.get(name, mark))

    def target(self, to: int | None, forward: bool) -> int:
        if to is not None:
            if type(to) is not int or to not in self.rows:
                raise InvalidRequest(
                    f"there is no version {to!r}; `kpool evolve versions` lists them"
                )
            return to
        if forward:
            children = [row for row in self.rows.values() if row["parent"] == self.head]
            if not children:
                raise InvalidRequest("there is nothing to redo; see `kpool evolve versions`")
            return max(children, key=lambda row: row["visited"])["id"]
        if not (self.rows and (parent := self.rows[self.head]["parent"])):
            raise InvalidRequest("there is nothing to roll back; see `kpool evolve versions`")
        return parent

    def track(self, marks: Manifest) -> None:
        if not self.rows:
            row = (_ORIGINAL, "original", "before any change", time.time(), _digest({}))
            self._run("INSERT INTO versions VALUES (?, NULL, ?, ?, ?, ?, 0)", row)
            self._run("INSERT INTO head VALUES (?)", (_ORIGINAL,))
            self._read()
        original = self.state(_ORIGINAL)
        self._list(_ORIGINAL, marks | original)

    def add(self, kind: str, label: str, marks: Manifest) -> None:
        """Add a child of the current version, and make it current."""
        state, original = self.state(self.head) | marks, self._own[_ORIGINAL]
        row = (self.head, kind, label, time.time())
        number = self._run("INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, '', 0)", row).lastrowid
        assert number
        self._list(number, {name: mark for name, mark in state.items() if mark != original[name]})
        self.visit(number)

    def visit(self, number: int) -> None:
        """Make a version current. Its ancestors count as visited, so `redo` leads back to it."""
        self._run("UPDATE head SET version = ?", (number,))
        stamp, line = 1 + max(row["visited"] for row in self.rows.values()), [number]
        while (parent := self.rows[line[-1]]["parent"]) and parent < line[-1]:
            line.append(parent)
        for each in line:
            self._run("UPDATE versions SET visited = ? WHERE id = ?", (stamp, each))
        self._read()

    def evict(self, keep: int) -> Version:
        """Remove the oldest versions beyond `keep`, and return the current one.

        The original, the current one and its parent stay. So does the newest, which may hold edits
        that were just overwritten.
        """
        spared = (_ORIGINAL, self.head, self.rows[self.head]["parent"], max(self.rows))
        due = [each for each in self.rows if each not in spared][: max(len(self.rows) - keep, 0)]
        for number in due:
            self._run(
                "UPDATE versions SET parent = (SELECT parent FROM versions WHERE id = :id) "
                "WHERE parent = :id",
                {"id": number},
            )
            self._run("DELETE FROM versions WHERE id = ?", (number,))
        if due:
            schema.drop_unused(self._connection)
            self._read()
        return self.version(self.head)

    def _list(self, number: int, own: Manifest) -> None:
        rows = [(number, name, *mark) for name, mark in own.items()]
        self._connection.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", rows)
        self._run("UPDATE versions SET digest = ? WHERE id = ?", (_digest(own), number))
        self._read()

    def _read(self) -> None:
        self.rows = {row["id"]: row for row in self._run("SELECT * FROM versions ORDER BY id")}
        self._own: dict[int, Manifest] = {number: {} for number in self.rows}
        for number, name, digest, mode in self._run("SELECT * FROM files"):
            self._own.get(number, {})[name] = digest, mode
        self.head: int = (self._run("SELECT * FROM head").fetchone() or [0])[0]
        named = {self.head, _ORIGINAL, *(row["parent"] for row in self.rows.values())} - {None}
        if self.rows and not named <= self.rows.keys():
            raise Damaged("a version is missing")

    def _run(self, statement: str, values: Iterable | Mapping = ()) -> sqlite3.Cursor:
        given = values if isinstance(values, Mapping) else tuple(values)
        return self._connection.execute(statement, given)


def _digest(own: Manifest) -> str:
    return hashlib.sha256(json.dumps(sorted(own.items()), default=repr).encode()).hexdigest()
