"""The bodies of the gateway's own routes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..policy import Policy
from ..result import Output, Result

Seconds = Annotated[float, Field(gt=0)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class NewSession(_Body):
    language: str | None = None
    """Python, unless named."""
    name: str | None = None
    """If a session of this name is open, that is the answer."""
    policy: Policy | None = None
    """The fields of the server's policy to tighten."""


class Execute(_Body):
    code: str
    language: str | None = None
    """Python, unless named or the session has another."""
    session: str | None = None
    """An id, or a name, which opens that session if need be. Without one, no state is kept."""
    stdin: str | None = None
    timeout: Seconds | None = None
    """No more than the session's own."""
    atomic: bool = False
    """If the cell fails, put the variables back."""
    replay: bool = False
    policy: Policy | None = None
    """The fields of the server's policy to tighten."""


class NewCell(Execute):
    id: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] | None = None
    """Your own handle. Sent again, it finds that cell and runs nothing."""


class Failure(_Body):
    error: str
    """The name of the Python API's exception."""
    message: str


class CellState(_Body):
    id: str
    outputs: list[Output]
    """Those from `after` on."""
    next: int
    """The `after` for the next call."""
    result: Result | None
    """Null while it runs."""


class SessionInfo(_Body):
    id: str
    name: str | None
    language: str
    policy: Policy
    """Without its variables' values."""
    parent: str | None
    children: list[str]
    busy: bool
    pinned: bool
    read_only: bool
    left_behind: list[str]


class Replay(_Body):
    replay: bool = False
    """Let a kernel that cannot fork run its cells again."""


class Fork(Replay):
    name: str | None = None
    read_only: bool = False
    reseed: bool = False


class CheckpointInfo(_Body):
    number: int
    left_behind: list[str]


class Rollback(_Body):
    checkpoint: int | None = None
    """The latest, unless given."""


class Pin(_Body):
    pinned: bool = True


class Merge(_Body):
    other: str
    """The session to copy from."""
    names: list[str]
    overwrite: bool = True


class Value(_Body):
    value: Any
    """Plain data as itself, and other kinds as objects with a `$`."""
    buffers: list[str] = []
    """In base64, for arrays and tables."""


class Call(_Body):
    name: str
    arguments: Any = []
    keywords: Any = {}
    buffers: list[str] = []


class Race(Replay):
    paths: dict[str, str]
    select: str = "fastest"
    score: str | Literal[True] | None = None
    """An expression, or true to be asked for each path's score."""
    merge: bool | Literal["by_name"] = False
    adopt: bool = False
    timeout: Seconds | None = None


class Score(_Body):
    score: Any
