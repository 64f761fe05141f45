"""The shapes of what may come back from the sandbox, none of which is trusted."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

_Text = Annotated[str, Field(max_length=20_000)]
_Line = Annotated[int, Field(ge=-(1 << 24), le=1 << 24)]
_MANY = Field(max_length=20_000)


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Form(_Model):
    """A value, as `inside/recipes.py` and `inside/observing.py` describe it."""

    kind: Literal[
        "literal", "float", "list", "tuple", "dict", "name", "call", "keyword", "lambda",
        "object", "large", "huge", "array",
    ]  # fmt: skip
    text: _Text = ""
    parts: Annotated[tuple["Form", ...], _MANY] = ()


class Case(_Model):
    function: _Text
    style: Literal["function", "constructor", "method", "property"]
    label: Literal["normal", "edge", "boundary", "branch", "wrong_type", "random"]
    receiver: Form | None
    arguments: Annotated[list[Form], _MANY]
    keywords: Annotated[dict[_Text, Form], _MANY]


class Error(_Model):
    kind: Form
    """Its class, or the nearest base that a test can import."""
    name: _Text
    message: _Text


class Seen(_Model):
    """What one call did."""

    how: Literal["returned", "awaited", "listed", "begun"]
    reads_clock: bool
    result: Form | None = None
    error: Error | None = None
    printed: _Text = ""
    changed: dict[int, Form] = {}
    """By place: the receiver is 0, and the arguments and the keywords follow."""


class Answer(_Model):
    failure: _Text | None = None
    """Why the stage's process gave no answer."""
    log: _Text = ""
    """The end of its standard error."""


class Searched(Answer):
    cannot_start: bool = False
    import_error: _Text | None = None
    lacking: list[Literal["pytest", "coverage", "hypothesis", "crosshair-tool"]] = []
    cases: Annotated[list[Case], _MANY] = []
    left_out: dict[_Text, _Text] = {}
    refusals: dict[_Text, Annotated[list[_Text], Field(max_length=20)]] = {}
    """For each function that was searched, why some calls were of no use."""
    finished: bool = False


class Observations(Answer):
    seen: Annotated[list[Annotated[list[Seen], Field(max_length=4)]], _MANY] = []
    paths: list[int] = []


class Measured(Answer):
    passed: list[_Text] = []
    failed: list[_Text] = []
    executed_lines: list[_Line] = []
    missing_lines: list[_Line] = []
    executed_branches: list[tuple[_Line, _Line]] = []
    missing_branches: list[tuple[_Line, _Line]] = []
