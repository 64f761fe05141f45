"""Checks what callers give, before any sandbox starts or any request is sent."""

from collections.abc import Iterable
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean
from kernel_pool_analysis.syntax import normalize

from ..model import Model, required
from ..verifier import Claim, examples_of
from .literals import identifier

MAX_TEXT = 200_000
MODES = ("template", "model", "hybrid")


def text(value: Any, what: str) -> str:
    """Check a text argument. Return it with `\\n` line ends and no byte-order mark."""
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be text, not {type(value).__name__}")
    if len(value) > MAX_TEXT:
        raise InvalidRequest(f"{what} is over {MAX_TEXT:,} characters; give a part of it")
    if not (value := normalize(value)).strip():
        raise InvalidRequest(f"{what} is empty; give some text")
    return value


def texts(value: Any, what: str) -> list[str]:
    """Check an argument that is one text, several or None, and return a list."""
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
    return [text(each, what) for each in (value if many else [] if value is None else [value])]


def claim_of(language: str, function: Any, examples: Any, tests: Any) -> Claim:
    if function is not None:
        # SQL could quote any name, but a macro is called by a plain one.
        identifier(function, "python" if language == "sql" else language)
    return Claim(
        function, examples_of(examples), None if tests is None else text(tests, "the tests' code")
    )


def has_checks(claim: Claim) -> bool:
    return bool(claim.examples or claim.tests)


def model_for(mode: Any, model: Model | None) -> Model | None:
    """The model that this mode may ask."""
    if mode not in MODES:
        raise InvalidRequest(
            f"unknown mode {mode!r:.80}{did_you_mean(str(mode), MODES)}; "
            "use template, model or hybrid"
        )
    if mode == "template":
        return None
    is_needed = mode == "model" or model is not None
    return required(model, "the mode model") if is_needed else Model.configured()


def how_to_get_a_model(mode: str) -> str:
    """The remedy to give in a message about something that needs a model."""
    if mode == "template":
        return "the mode hybrid would ask a model"
    return "set KPOOL_MODEL and KPOOL_MODEL_URL to ask a model"
