"""papermill's `execute_notebook`, for local files, in a sandbox."""

import asyncio
import contextlib
import os
import threading
import uuid
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TextIO

from .errors import InvalidRequest, PapermillExecutionError
from .policy import Policy
from .runner.papermill_run import Call, PapermillRun

if TYPE_CHECKING:
    from nbformat import NotebookNode

__all__ = ["PapermillExecutionError", "execute_notebook"]

StrPath = str | os.PathLike[str]


def execute_notebook(
    input_path: StrPath | Mapping[str, Any],
    output_path: StrPath | None,
    parameters: Mapping[str, Any] | None = None,
    engine_name: str | None = None,
    request_save_on_cell_execute: bool = True,
    prepare_only: bool = False,
    kernel_name: str | None = None,
    language: str | None = None,
    progress_bar: object = True,
    log_output: bool = False,
    stdout_file: TextIO | None = None,
    stderr_file: TextIO | None = None,
    start_timeout: float | None = None,
    report_mode: bool = False,
    cwd: StrPath | None = None,
    *,
    execution_timeout: float | None = None,
    autosave_cell_every: float = 30,
    policy: Policy | None = None,
    hooks: Iterable[Any] = (),
    **others: object,
) -> "NotebookNode":
    """Run a notebook with parameters, save it, and return it.

    The arguments are papermill's. What `policy` sets is added to the defaults of `kpool papermill`.
    Raises PapermillExecutionError if a cell fails.
    """
    import nbformat

    if others:
        raise InvalidRequest(f"execute_notebook has no argument {min(others)!r}; leave it out")
    if not isinstance(parameters or {}, Mapping) or not isinstance(policy or Policy(), Policy):
        raise InvalidRequest("parameters must be a mapping, and policy a Policy")
    check_engine(engine_name)
    flags = {name: getattr(policy, name) for name in policy.model_fields_set} if policy else {}
    source, output = with_names_filled_in(input_path, output_path, parameters or {})
    call = Call(
        source=source,
        output_path=output,
        parameters=dict(parameters or {}),
        kernel_name=kernel_name,
        language=language,
        cwd=None if cwd is None else os.fspath(cwd),
        prepare_only=prepare_only,
        report_mode=report_mode,
        save_as_it_goes=request_save_on_cell_execute,
        autosave_every=autosave_cell_every,
        start_timeout=start_timeout,
        progress_bar=bool(progress_bar),
        log_output=log_output,
        files={"stdout": stdout_file, "stderr": stderr_file},
        flags=with_timeout(flags, execution_timeout),
        hooks=[hooks] if isinstance(hooks, str) else list(hooks),
    )
    run = PapermillRun(call)
    _wait_for(run.run())
    return nbformat.v4.to_notebook_json(run.notebook)


def check_engine(name: str | None) -> None:
    if name not in (None, "nbclient"):
        raise InvalidRequest(f"there is no engine {name!r}; leave --engine (engine_name=) out")


def with_timeout(flags: Mapping[str, Any], seconds: float | None) -> dict[str, Any]:
    return {**flags, "timeout": seconds if seconds > 0 else None} if seconds else dict(flags)


def with_names_filled_in(
    source: Any, output: Any, parameters: Mapping[str, Any]
) -> tuple[Any, Any]:
    """Fill in both paths: `{name}` is a parameter, and `{pm[run_uuid]}` and the like are ours."""
    ours = {
        "run_uuid": str(uuid.uuid4()),
        "current_datetime_local": datetime.now(),
        "current_datetime_utc": datetime.now(UTC),
    }

    def fill(path: Any) -> Any:
        if path is None or isinstance(path, Mapping):
            return path
        if "://" in (path := os.fspath(path)):
            raise InvalidRequest(f"{path} is not a local file; copy it in and out yourself")
        try:
            return path.format_map({"pm": ours, **parameters})
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            remedy = "pass that parameter, or double the braces"
            raise InvalidRequest(f"cannot fill in {path} ({error}); {remedy}") from None

    return fill(source), fill(output)


def _wait_for(work: Coroutine[Any, Any, None]) -> None:
    """Run the work on a thread, as the caller may be in a loop. Ctrl-C waits for the save."""
    loop, outcome = asyncio.new_event_loop(), Future[None]()
    task = loop.create_task(work)

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_until_complete(task)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=serve, name="kpool", daemon=True).start()
    try:
        outcome.exception()
    except KeyboardInterrupt:
        with contextlib.suppress(RuntimeError):  # it has just ended
            loop.call_soon_threadsafe(task.cancel)
        outcome.exception()
        raise
    outcome.result()
