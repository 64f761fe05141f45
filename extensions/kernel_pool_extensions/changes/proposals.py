"""Keeps modifications and their verdicts, from `propose` until `apply`."""

import sqlite3
import time
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from kernel_pool import InvalidRequest

from ..database import Damaged, Database
from ..verifier import Evidence, Verdict
from ..versions import schema
from .modification import Change, Modification, Terms

KEEP = 50


class _About(BaseModel):
    description: str
    terms: Terms
    evidence: tuple[Evidence, ...]


class Proposals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, proposed: Modification) -> Modification:
        """It gets its number."""
        about = _About(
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
                    *schema.keep(connection, each.before),
                    *schema.keep(connection, each.after),
                )
                connection.execute(
                    "INSERT INTO proposed VALUES (?, ?, ?, ?, ?, ?)", (number, each.path, *marks)
                )
            if connection.execute("DELETE FROM proposals WHERE id <= ?", (number - KEEP,)).rowcount:
                schema.drop_unused(connection)
        return replace(proposed, id=number)

    def get(self, number: int | None) -> Modification:
        """The latest, with no number."""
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
                about = _About.model_validate_json(row["about"])
                verdict = row["verdict"] and Verdict.model_validate_json(row["verdict"])
            except ValidationError:
                raise Damaged(f"modification {row['id']} cannot be read") from None
            changes = _changes(connection, row["id"])
        return Modification(
            row["id"], about.description, changes, about.terms, about.evidence, verdict
        )

    def verdict(self, number: int, key: str) -> Verdict | None:
        """If it passed, on the same files and the same terms."""
        with self._database.reading() as connection:
            query = "SELECT verdict FROM proposals WHERE id = ? AND verdict_for = ?"
            is_known = connection.execute(query, (number, key)).fetchone()
        found = self.get(number).verdict if is_known else None
        return found if found and found.ok else None

    def judged(self, number: int, key: str, verdict: Verdict) -> None:
        with self._database.writing() as connection:
            connection.execute(
                "UPDATE proposals SET verdict = ?, verdict_for = ? WHERE id = ?",
                (verdict.model_dump_json(), key, number),
            )


def _changes(connection: sqlite3.Connection, number: int) -> tuple[Change, ...]:
    query = "SELECT * FROM proposed WHERE proposal = ? ORDER BY path"
    return tuple(
        Change(
            name,
            schema.kept(connection, name, (old, old_mode)),
            schema.kept(connection, name, (new, new_mode)),
        )
        for _, name, old, old_mode, new, new_mode in connection.execute(query, (number,)).fetchall()
    )
