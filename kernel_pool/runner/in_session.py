"""`Session.run_notebook`: runs a notebook in a session that goes on afterwards."""

import asyncio
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequest
from ..formats import notebook_file, requirements
from ..formats.notebook_file import Notebook
from ..kernels import languages
from ..policy import Policy
from ..project.settings import Settings
from ..session.session import AsyncSession
from ..workdir import transfer
from ..workdir.transfer import StrPath
from . import planning
from .conventions import Plan
from .discovery import Target
from .job import Job, digest
from .notebook import NotebookRun, Observer
from .options import Options
from .parameters import binding
from .reports import text
from .resuming import Place, Resumer, Resumption

if TYPE_CHECKING:
    from nbformat import NotebookNode


@dataclass(frozen=True)
class Run:
    """What `Session.run_notebook` did."""

    ok: bool
    notebook: "NotebookNode" = field(repr=False)
    """The executed notebook, with the outputs of the kept cells too."""
    kept: int
    """How many code cells, from the top, did not have to run again."""
    ran: int
    """How many code cells ran, a failed one included."""
    reason: str
    """Why no more cells were kept."""
    seconds_saved: float
    """How long the kept cells took when they ran."""
    message: str
    """Where and why it failed. It is empty if it passed."""
    warnings: list[str]


async def run_notebook(
    session: AsyncSession,
    source: StrPath | Mapping[str, Any],
    until: int | str | None,
    parameters: Mapping[str, Any] | None,
    place: Place | None = None,
    observer: Observer | None = None,
    timeout: float | None = None,
) -> Run:
    """A server gives the `place` of a notebook that it has read. `timeout` is for each cell, if
    the session has no limit.
    """
    if session._lender:
        raise InvalidRequest("a hook cannot run a notebook in the session that it was lent")
    job, options, plan = _planned(session, source, until, parameters)
    place = _checked(place, session.policy) if place else place_of(source, session.policy)
    # A notebook may shorten the session's limit, and never lift it.
    if limit := session.policy.timeout or timeout:
        own = min(plan.execution.timeout or limit, limit)
        is_usual = own == session.policy.timeout
        plan.execution = replace(plan.execution, timeout=None if is_usual else own)
    resumer = session._context.resumer = session._context.resumer or Resumer(session._state)
    async with resumer.resumed(session, plan, options.rules, None, place) as resumed:
        resumed.session._context.origin.notebook = job.name
        about = options.rules, options.secrets, job.progress, observer or Observer()
        run = NotebookRun(resumed.session, plan, *about, caller=None)
        job.progress.interrupted = resumer.was_interrupted
        try:
            await run.run(resumed.head, resumer.after_cell)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        run.mark()
    return _outcome(job, plan, resumed)


def read(source: StrPath | Mapping[str, Any]) -> Notebook:
    """A checked copy of a notebook, or the one in a file."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InvalidRequest(f"notebook must be a path or a notebook, not {type(source).__name__}")
    try:
        if isinstance(source, Mapping):
            return notebook_file.parse(json.dumps(source).encode())
        return notebook_file.read(Path(os.path.realpath(source)))
    except (InvalidRequest, TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"cannot run {_name(source)}: {error}") from None


def place_of(source: StrPath | Mapping[str, Any], policy: Policy) -> Place:
    if isinstance(source, Mapping):
        return Place()
    return Place(digest(os.path.realpath(source)), _subfolder(Path(source).parent, policy.workdir))


def _checked(place: Place, policy: Policy) -> Place:
    if workdir := policy.workdir:
        return place._replace(folder=_subfolder(workdir / place.folder, workdir))
    return place._replace(folder=place.folder and transfer.checked(place.folder))


def _subfolder(folder: Path, workdir: Path | None) -> str:
    """Where a notebook's cells start: in its own `folder`, if that is in the working folder."""
    folder, top = Path(os.path.realpath(folder)), workdir and workdir.resolve()
    is_inside = top and folder.is_relative_to(top) and folder.is_dir()
    return "/".join(folder.relative_to(top).parts) if top and is_inside else ""


def _planned(
    session: AsyncSession,
    source: StrPath | Mapping[str, Any],
    until: int | str | None,
    parameters: Mapping[str, Any] | None,
) -> tuple[Job, Options, Plan]:
    if isinstance(until, bool) or not isinstance(until, int | str | None):
        raise InvalidRequest(f"until is {until!r:.80}; give a cell's number, id or tag")
    try:
        values = {**(parameters or {})}
        json.dumps(values)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"parameters must map names to plain data ({error})") from None
    notebook, language = read(source), session._state.main.language
    path = Path() if isinstance(source, Mapping) else Path(source)
    target = Target(_name(source), path.parent.resolve() / path.name, path, None)
    job = Job(target, None, session.policy, Settings({}, []), {}, values, language=language)
    options = Options(until=until)
    options.secrets.follow(session._hooks)
    try:
        _check_fit(notebook, session)
        known = binding.taken(notebook, language.dialect, names := [*map(str, values)])
        binding.check_names(names, known, binding.declared(notebook, language.dialect))
        plan = planning.plan_of(notebook, job, options)
    except InvalidRequest as error:
        said = str(error).replace("--until", "`until`")
        raise InvalidRequest(f"cannot run {job.name}: {said}") from None
    plan.is_kept = True
    return job, options, plan


def _check_fit(notebook: Notebook, session: AsyncSession) -> None:
    """Refuse a notebook that asks for another language, Python or packages than the session has."""
    main = session._state.main
    spec, info = (notebook["metadata"].get(key) for key in ("kernelspec", "language_info"))
    tables = ((spec, "name"), (spec, "language"), (info, "name"))
    names = (str(table.get(key)) for table, key in tables if isinstance(table, dict))
    named = next(filter(None, map(languages.built_in, names)), None)
    if named and main.language.dialect in binding.COMMENTS.keys() - {named.dialect}:
        raise InvalidRequest(
            f"it is in {named.name}, and the session in {session.language}; open a {named.name} one"
        )
    sources = [cell["source"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    declared = requirements.declared(sources, main.language.dialect)
    declared.check_python(main.kernel.language_info.get("version"))
    have = session.policy.packages
    if lacking := session.policy._with_declared(declared).packages[len(have) :]:
        raise InvalidRequest(
            f"it declares packages that the session was not given; add {list(lacking)!r:.500} to "
            "the policy's packages"
        )


def _outcome(job: Job, plan: Plan, resumed: Resumption) -> Run:
    import nbformat

    progress = job.progress
    failures = text.failures(job) or ["it was interrupted"] * progress.interrupted
    return Run(
        ok=not failures,
        notebook=nbformat.from_dict(plan.notebook),  # pyright: ignore[reportArgumentType]
        kept=resumed.kept,
        ran=len(progress.cells) - resumed.kept,
        reason=resumed.reason,
        seconds_saved=round(resumed.seconds_saved, 3),
        message="\n".join(failures),
        warnings=text.notes(job),
    )


def _name(source: StrPath | Mapping[str, Any]) -> str:
    return "the notebook" if isinstance(source, Mapping) else os.fspath(source)
