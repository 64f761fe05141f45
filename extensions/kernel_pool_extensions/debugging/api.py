"""`debug` and `diagnose`."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from kernel_pool import InvalidRequest, Policy, Pool, Session, sdk
from kernel_pool.sdk import check_cell, mask

from .. import texts
from ..model import Model
from ..verifier import Verifier, dialect_of, with_verifier
from . import diagnosing, programs
from .cells import debug_cell
from .diagnosing import diagnosis_of
from .results import Diagnosis, Repair

BUDGET = 60


def debug(
    code: str | os.PathLike[str],
    language: str | None = None,
    *,
    tests: str | os.PathLike[str] | None = None,
    session: Session | None = None,
    budget: float = BUDGET,
    model: Model | bool = True,
    write: bool = False,
    on_progress: Callable[[str], object] | None = None,
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Repair:
    """Say why code fails, and look for a repair for `budget` seconds.

    Text is code, and a path is a file or a notebook. `tests` is of the same kind. With a `session`,
    the text is a cell, and is tried on forks of it. `model` is the configured one, if there is one,
    unless it is `False`. Only `write` changes anything: it saves a fix in the file.
    """
    budget, chosen, began = checked_budget(budget), chosen_model(model), time.monotonic()
    is_file = isinstance(code, os.PathLike)
    if tests is not None and isinstance(tests, os.PathLike) != is_file:
        raise InvalidRequest("give the code and its tests both as paths, or both as text")
    if not is_file:
        check_cell(code)
        check_cell(tests or "")
    if write and not is_file:
        raise InvalidRequest("write=True needs a file to save; give the code as a Path")
    if session is not None:
        if is_file or tests is not None or not isinstance(session, Session):
            raise InvalidRequest(
                "session must be a local Session, and then the code must be text with no "
                "separate tests; put assertions in the code"
            )
        return sdk.run_async(
            session, lambda live, _: debug_cell(live, str(code), None, budget, chosen)
        ).repair

    async def work(verifier: Verifier) -> Repair:
        job = programs.Job(verifier, budget, chosen, on_progress, began)
        if isinstance(code, os.PathLike):
            return await programs.debug_file(
                job, Path(code), language, Path(tests) if tests else None, write
            )
        text = None if tests is None else str(tests)
        return await programs.debug_text(job, code, dialect_of(language or "python"), text)

    return with_verifier(work, policy, pool)


def diagnose(traceback: str, code: str = "") -> Diagnosis:
    """Read an error that was pasted, with the `code` that raised it if that is at hand. Nothing is
    run.
    """
    if not (isinstance(traceback, str) and isinstance(code, str)):
        raise InvalidRequest("give the traceback and the code as text")
    pasted = diagnosing.read(
        mask(traceback) if len(traceback) <= diagnosing.MAX_SIZE else traceback
    )
    found = diagnosis_of(texts.plain(code), pasted.failure, file=pasted.file)
    return found.model_copy(update={"source": pasted.source[:300] or found.source})


def checked_budget(budget: float) -> float:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise InvalidRequest(f"the budget cannot be {budget!r}; give a number of seconds above 0")
    return budget


def chosen_model(model: Model | bool | None) -> Model | None:
    if not isinstance(model, Model | bool | None):
        raise InvalidRequest(f"model cannot be a {type(model).__name__}; give a Model, or False")
    return model if isinstance(model, Model) else None if model is False else Model.configured()
