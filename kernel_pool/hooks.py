"""What a hook is given, and what it may return.

A hook is any object with one or more of these methods, each blocking or async:

- `before_cell(cell)` returns `Finding`s, a `Rewrite`, an `Answer` or a `Reject`.
- `on_output(cell, output)` returns the output to use in its place, or None to keep it.
- `flush_output(cell)` returns the stream outputs that `on_output` has held back.
- `after_cell(cell, result)` returns `Finding`s and outputs to add.

Where several things may be returned, return one, a list of them, or None. A hook may also have a
`name`, a `timeout` in seconds for each call, and `required = True`, which rejects the cell if the
hook breaks. Its `on_close()` is called when a pool that has it closes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .result import Edit, Finding, Fix, Output

__all__ = ["Answer", "Cell", "Edit", "Finding", "Fix", "Reject", "Rewrite"]


@dataclass(frozen=True)
class Cell:
    code: str
    """The cell's code, with the rewrites of any earlier hooks. For `Session.call` it is only a
    placeholder without the arguments, such as `f(...)`."""
    language: str
    number: int
    """The cell's place in the session, counted from 1."""
    session_id: str
    """The session's id. A hook can use it as a key for what it remembers about the session."""
    session: Any = None
    """In `before_cell` and `after_cell`, a `Session` for a blocking method and an `AsyncSession`
    for an async one. Cells run on it pass no hook and are not saved in the notebook."""
    memory: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """A place for hooks to keep what they know of the kernel's state. A fork or a checkpoint gets a
    shallow copy, a rollback puts that copy back, and a restart empties it.
    """
    later: Sequence[str] | None = field(default=None, compare=False, repr=False)
    """The code of the cells to come, if a notebook is being run."""
    magic: str | None = None
    """The magic that the cell began with, such as "fix", if a hook is registered to answer it."""


@dataclass(frozen=True)
class Rewrite:
    """Run this code instead, after showing these outputs."""

    code: str
    outputs: Sequence[Output] = ()


@dataclass(frozen=True)
class Answer:
    """Do not run the cell. It succeeds with this text as its result, after these outputs."""

    text: str | None = None
    outputs: Sequence[Output] = ()


@dataclass(frozen=True)
class Reject:
    """Do not run the cell. Its status is `rejected`."""

    message: str
