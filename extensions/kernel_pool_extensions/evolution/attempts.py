"""A candidate's states during a search, and the stored attempts from which a search resumes."""

import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ValidationError, computed_field

from kernel_pool import InvalidRequest
from kernel_pool.sdk import mask

from ..database import Damaged, Database
from .measuring import Baseline

State = Literal[
    "proposed",
    "duplicate",
    "invalid",
    "running",
    "cancelled",
    "timed_out",
    "crashed",
    "failed",
    "scored",
    "finalist",
    "rejected",
    "confirmed",
]

NEXT: dict[State, tuple[State, ...]] = {
    "proposed": ("duplicate", "invalid", "running", "cancelled"),
    "running": ("timed_out", "crashed", "failed", "scored", "cancelled"),
    "scored": ("finalist",),
    "finalist": ("rejected", "confirmed"),
}
"""The states that may follow each state. One that is not listed is final."""

KEEP = 20


class Attempt(BaseModel):
    number: int
    strategy: str
    trail: list[State] = ["proposed"]
    digest: str = ""
    patch: list[tuple[int, int, str]] = []
    scores: list[float] = []
    """Its score with each of the search's seeds, until it fell behind the leader."""
    score: float | None = None
    detail: str = ""

    @computed_field
    @property
    def state(self) -> State:
        return self.trail[-1]

    def _become(self, state: State, detail: str = "") -> None:
        if state not in NEXT.get(self.state, ()):
            raise AssertionError(f"an attempt cannot go from {self.state} to {state}")
        self.trail.append(state)
        self.detail = mask(detail)[:500]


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
        """The last search of this problem, with its attempts before the first unfinished one."""
        with self._database.reading() as connection:
            query = "SELECT id, baseline FROM runs WHERE problem = ? ORDER BY id DESC"
            if not (row := connection.execute(query, (problem,)).fetchone()):
                raise InvalidRequest(
                    "no earlier search had the same files, seed and strategy; leave out --resume"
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
        """Save attempts, unless newer searches have meanwhile pushed this one out."""
        rows = [(each.number, each.model_dump_json(exclude={"state"}), run) for each in attempts]
        with self._database.writing() as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO attempts SELECT id, ?, ? FROM runs WHERE id = ?", rows
            )
