"""One candidate's way through a search, as a state machine."""

from typing import Literal

from pydantic import BaseModel, computed_field

from kernel_pool.sdk import mask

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
"""A state that is not listed is final. Only `scored` leads on to a win."""


class Attempt(BaseModel):
    number: int
    strategy: str
    trail: list[State] = ["proposed"]
    digest: str = ""
    patch: list[tuple[int, int, str]] = []
    scores: list[float] = []
    """For each of the search's seeds, until it fell behind."""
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
