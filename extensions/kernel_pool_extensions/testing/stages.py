"""Runs a stage of test generation in the sandbox, and checks its answer, which is untrusted."""

import logging
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kernel_pool import AsyncSession, sdk
from kernel_pool.sdk.text import inert

from .subject import Subject

_Text = Annotated[str, Field(max_length=20_000)]
_Line = Annotated[int, Field(ge=-(1 << 24), le=1 << 24)]
_MANY = Field(max_length=20_000)

_log = logging.getLogger("kernel_pool")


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
    """The exception's class, or the nearest base that a test can import."""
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
    """The values that the call changed, by place: 0 is the receiver, then arguments and
    keywords.
    """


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


A = TypeVar("A", bound=Answer)


class Stages:
    def __init__(self, session: AsyncSession, subject: Subject) -> None:
        self._session, self._subject = session, subject

    async def run(
        self, stage: str, shape: type[A], hash_seed: int, seconds: float, **more: Any
    ) -> A:
        """Run one stage. Importing the module may take a cell's time on top of `seconds`."""
        subject, policy = self._subject, self._session.policy
        order = {
            "stage": stage,
            "seconds": seconds,
            "module": subject.module,
            "file": subject.path,
            "source": None if subject.path else subject.text,
            "paths": subject.folders,
            "memory_mb": min(400, policy.memory_mb // 3),
            **more,
        }
        patience = seconds + (policy.timeout or 600)
        inside = await sdk.load(self._session, f"{__package__}.inside")
        try:
            answer = await inside.call(
                "stages.run", order, hash_seed, patience, shape=shape, timeout=patience + 30
            )
        except sdk.NoAnswer as error:
            return shape(failure=str(error))
        if answer.log:
            log = sdk.mask(answer.log, sdk.secrets_of(self._session))
            _log.debug("test generation, %s: %s", stage, inert(log))
        return answer
