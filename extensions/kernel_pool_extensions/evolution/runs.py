"""Keeps a search's attempts, so that it can be looked into and resumed."""

import time
from collections.abc import Sequence

from pydantic import ValidationError

from kernel_pool import InvalidRequest

from ..database import Damaged, Database
from .attempts import Attempt
from .baseline import Baseline

KEEP = 20


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, problem: str, baseline: Baseline) -> int:
        with self._database.writing() as connection:
            row = (time.time(), problem, baseline.model_dump_json())
            number = connection.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?)", row).lastrowid
            assert number
            connection.execute("DELETE FROM runs WHERE id <= ?", (number - KEEP,))
        return number

    def latest(self, problem: str) -> tuple[int, Baseline, list[Attempt]]:
        """With its attempts as the search left them, up to the first that did not end."""
        with self._database.reading() as connection:
            query = "SELECT id, baseline FROM runs WHERE problem = ? ORDER BY id DESC"
            if not (row := connection.execute(query, (problem,)).fetchone()):
                raise InvalidRequest(
                    "no search has had these same files, this seed and this strategy; "
                    "leave out --resume"
                )
            query = "SELECT record FROM attempts WHERE run = ? ORDER BY number"
            try:
                baseline = Baseline.model_validate_json(row[1])
                found = [
                    Attempt.model_validate_json(e) for (e,) in connection.execute(query, row[:1])
                ]
            except ValidationError:
                raise Damaged(f"search {row[0]} cannot be read") from None
        ended = []
        for each in found:
            if each.state == "cancelled" or each.number != len(ended) + 1:
                break
            if "finalist" in each.trail:
                del each.trail[each.trail.index("finalist") :]
            ended.append(each)
        return row[0], baseline, ended

    def record(self, run: int, attempts: Sequence[Attempt]) -> None:
        """Unless so many other searches have begun meanwhile that this one is no longer kept."""
        rows = [(each.number, each.model_dump_json(exclude={"state"}), run) for each in attempts]
        with self._database.writing() as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO attempts SELECT id, ?, ? FROM runs WHERE id = ?", rows
            )
