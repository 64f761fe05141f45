"""Runs one notebook as papermill does, and writes papermill's metadata in it."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from ..errors import InvalidRequest, KernelStartError, PapermillExecutionError
from ..formats import notebook_file, requirements
from ..formats.notebook_file import Notebook
from ..formats.safe_files import Destination
from ..formats.terminal import log_line
from ..kernels import languages
from ..kernels.family import Preload
from ..kernels.languages import Language
from ..kernels.packages import project_indexes
from ..local_run import Caller, folder_for_copies
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import settings
from ..project.projects import defaults_for, policy_for
from ..result import Output
from . import conventions
from .conventions import Plan, Step
from .job import Progress
from .notebook import NotebookRun, Observer
from .options import Rules
from .parameters import binding
from .reports import text
from .secrets import Secrets

log = logging.getLogger("kernel_pool.papermill")

_TICK = 0.5
MARKER = "papermill-error-cell-tag"
_STYLE = "color:red; font-size:1.5em"


@dataclass
class Call:
    """The arguments of `execute_notebook`, with the names in its paths filled in."""

    source: str | Mapping[str, Any]
    output_path: str | None
    parameters: Mapping[str, Any]
    kernel_name: str | None = None
    language: str | None = None
    cwd: str | None = None
    prepare_only: bool = False
    report_mode: bool = False
    save_as_it_goes: bool = True
    autosave_every: float = 30
    start_timeout: float | None = None
    progress_bar: bool = False
    log_output: bool = False
    files: Mapping[str, TextIO | None] = field(default_factory=dict)
    """The files that get the cells' text, under `stdout` and `stderr`."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    read_only: bool = False
    hooks: Sequence[Any] = ()
    audit: str | None = None


def read(source: str | Mapping[str, Any]) -> Notebook:
    try:
        if not isinstance(source, str):
            return notebook_file.parse(json.dumps(source).encode())
        if source == "-":
            return notebook_file.parse(sys.stdin.buffer.read(notebook_file.MAX_SIZE))
        return notebook_file.read(Path(source).resolve())
    except InvalidRequest as error:
        raise InvalidRequest(
            f"{source if isinstance(source, str) else 'the notebook'}: {error}"
        ) from None


def language_for(notebook: Notebook, name: str | None, in_image: bool) -> Language:
    """The language to run in. If `name` is no kernel here, the notebook's language decides."""
    if name:
        with contextlib.suppress(InvalidRequest):
            return languages.resolve(name, in_image)
        notebook = {"metadata": {**notebook["metadata"]}}
        spec = notebook["metadata"].get("kernelspec")
        notebook["metadata"]["kernelspec"] = {
            **(spec if isinstance(spec, dict) else {}),
            "name": name,
        }
    language, notice = conventions.language_of(notebook, in_image)
    if notice:
        log.warning("kpool: the notebook %s", log_line(notice))
    return language


class PapermillRun(Observer):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._output = None if call.output_path is None else Destination(call.output_path)
        self.notebook = read(call.source)
        self._policy, self._hooks = _policy(call)
        self._language = language_for(self.notebook, call.kernel_name, self._policy.in_image)
        self._progress = Progress()
        self._unsaved = False
        self._prepare()

    async def run(self) -> None:
        """Run the notebook, and always save it. Raises PapermillExecutionError if it fails."""
        if self._call.prepare_only:
            self._save()
            return
        steps = conventions.steps(self.notebook, only_nbclient=True)
        declared = requirements.declared((step.source for step in steps), self._language.dialect)
        policy, call = self._policy._with_declared(declared), self._call
        project_indexes.check_block(policy, declared)
        async with AsyncPool(warm=0, hooks=self._hooks, audit=call.audit) as pool:
            try:
                async with asyncio.timeout(call.start_timeout):
                    session = await pool._open(
                        self._language, policy, None, notebook_preload=Preload()
                    )
            except TimeoutError:
                raise KernelStartError(
                    f"the kernel did not start in {call.start_timeout:g} s; raise --start-timeout"
                ) from None
            declared.check_python(session._state.main.kernel.language_info.get("version"))
            session._context.origin.notebook = self.notebook["metadata"]["papermill"]["input_path"]
            log.info("Executing notebook with kernel: %s", self._language.name)
            plan = Plan(self.notebook, steps, is_kept=True)
            name = Path(call.output_path or str(session._context.origin.notebook)).name
            folder = Path(call.cwd or ".").resolve()
            caller = Caller(
                frozenset(os.environ), folder, folder_for_copies(folder / name), call.parameters
            )
            rules = Rules(may_exit=True)
            await self._execute(
                NotebookRun(session, plan, rules, Secrets(), self._progress, self, caller)
            )

    def before_cell(self, step: Step) -> None:
        self._record.begin(step.cell)
        self._unsaved = True
        if self._call.log_output:
            log.info("Executing Cell %d", step.number)
        if self._call.progress_bar and sys.stderr.isatty():
            done = f"{len(self._progress.cells) + 1}/{self._progress.total}"
            print(f"\r\x1b[KExecuting: {done}", end="", file=sys.stderr, flush=True)

    def on_output(self, output: Output) -> None:
        name = output.get("name")
        if name and (file := self._call.files.get(name)):
            file.write(output["text"])
            file.flush()
        if self._call.log_output:
            words = output["text"] if name else output.get("data", {}).get("text/plain", "")
            for line in words.splitlines():
                log.log(logging.WARNING if name == "stderr" else logging.INFO, "%s", log_line(line))

    def after_cell(self, step: Step, failed: bool, times: dict[str, Any]) -> None:
        self._record.end(step.cell, failed)
        step.cell["metadata"]["execution"] = {k: v for k, v in times.items() if isinstance(v, str)}

    def _prepare(self) -> None:
        call, notebook = self._call, self.notebook
        _add_metadata(notebook)
        metadata = notebook["metadata"]["papermill"]
        if call.parameters:
            named = call.language and languages.built_in(call.language)
            dialect = (named or self._language).dialect
            known = binding.declared(notebook, dialect)
            for name in call.parameters:
                if name not in known:
                    log.warning("Passed unknown parameter: %s", log_line(str(name)))
            if dialect == "python":  # papermill leaves a value as it is given
                known = {name: dataclasses.replace(each, form="") for name, each in known.items()}
            binding.inject(notebook, binding.cell_source(call.parameters, known, dialect))
            metadata["parameters"] = json.loads(json.dumps(call.parameters, default=str))
        for cell in notebook["cells"]:
            if call.report_mode and cell["cell_type"] == "code":
                cell["metadata"]["jupyter"] = {"source_hidden": True}
        metadata["input_path"] = call.source if isinstance(call.source, str) else None
        metadata["output_path"] = call.output_path

    async def _execute(self, run: NotebookRun) -> None:
        self._record = Record(self.notebook)
        saving = asyncio.create_task(self._save_as_it_goes(run))
        error = None
        try:
            await run.run()
        finally:
            saving.cancel()
            if self._call.progress_bar and sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            error = self._failure()
            self._record.close(whole=not self._progress.interrupted)
            self._save()
        for problem in self._progress.warnings:
            log.warning("kpool: %s", log_line(text.warning(problem)))
        if error:
            raise error

    def _failure(self) -> PapermillExecutionError | None:
        if not self._progress.failures:
            return None
        problem, cells = self._progress.failures[0], self.notebook["cells"]
        index = next(each.cell for each in self._progress.cells if each.status != "ok") - 1
        cell = cells[index]
        shown = [output for output in cell["outputs"] if output["output_type"] == "error"][-1]
        self._record.fail(cell)
        _point_to(self.notebook, index)
        return PapermillExecutionError(
            "\n".join(text.failure(problem)),
            problem.kind,
            index,
            cell["execution_count"],
            cell["source"],
            *(shown[name] for name in ("ename", "evalue", "traceback")),
        )

    async def _save_as_it_goes(self, run: NotebookRun) -> None:
        """Keep saving, at most twice a second and for no more than a tenth of the time."""
        call, saved, cost = self._call, time.monotonic(), 0.0
        while call.save_as_it_goes and self._output and self._output.path:
            await asyncio.sleep(max(_TICK, 10 * cost))
            if self._unsaved or 0 < call.autosave_every <= time.monotonic() - saved:
                began, self._unsaved = time.monotonic(), False
                run.fold()
                with contextlib.suppress(InvalidRequest):  # the last save will say so
                    self._save()
                saved = time.monotonic()
                cost = saved - began

    def _save(self) -> None:
        if self._output:
            self._output.write(notebook_file.serialize(self.notebook))


def _policy(call: Call) -> tuple[Policy, list[Any]]:
    """The policy and hooks for a run in the caller's folder.

    That folder's project is granted, and so is the notebook's.
    """
    folder = Path(call.cwd or ".").resolve()
    if not folder.is_dir():
        raise InvalidRequest(f"{call.cwd} is not a folder; create it or correct --cwd")
    project = settings.find_project(folder)
    chosen = settings.load(call.flags, project)
    policy = policy_for(
        folder, project, chosen, {**defaults_for(1), "timeout": None}, call.read_only
    )
    if policy.workdir is None:
        log.warning(
            "kpool: a whole home is never granted, so the notebook starts in a private folder"
        )
    if isinstance(call.source, str) and call.source != "-":
        own = settings.find_project(Path(call.source).parent.resolve())
        if own and not (project and own.is_relative_to(project)):
            grant = "read" if call.read_only else "write"
            policy = policy.model_copy(update={grant: (*getattr(policy, grant), own)})
    return policy, [*chosen.hooks, *call.hooks]


def _add_metadata(notebook: Notebook) -> None:
    """Bring the notebook to format 4.5, and remove the notices of an earlier failure."""
    cells = notebook["cells"] = [
        cell for cell in notebook["cells"] if MARKER not in cell["metadata"].get("tags", ())
    ]
    if (minor := notebook.get("nbformat_minor", 0)) < 5:
        notebook["nbformat_minor"] = 5
        notebook["metadata"]["orig_nbformat_minor"] = minor
    if not isinstance(notebook["metadata"].get("papermill"), dict):
        empty = {name: {} for name in ("default_parameters", "parameters", "environment_variables")}
        notebook["metadata"]["papermill"] = {**empty, "version": _version()}
    for cell in cells:
        cell.setdefault("id", os.urandom(4).hex())
        cell["metadata"].setdefault("tags", [])
        cell["metadata"].setdefault("papermill", {})


class Record:
    """Keeps the metadata of a run up to date."""

    def __init__(self, notebook: Notebook) -> None:
        self._cells = notebook["cells"]
        self._whole = notebook["metadata"]["papermill"]
        self._whole |= {"start_time": _now(), "end_time": None, "duration": None, "exception": None}
        self._passed = 0
        for cell in self._cells:
            unknown = dict.fromkeys(("exception", "start_time", "end_time", "duration"))
            cell["metadata"]["papermill"] = {**unknown, "status": "pending"}
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)

    def begin(self, cell: dict[str, Any]) -> None:
        self._pass_up_to(cell)
        self._passed += 1
        cell["metadata"]["papermill"] |= {
            "start_time": _now(),
            "status": "running",
            "exception": False,
        }

    def end(self, cell: dict[str, Any], failed: bool) -> None:
        _finish(cell["metadata"]["papermill"])
        cell["metadata"]["papermill"]["status"] = "completed"
        if failed:
            self.fail(cell)

    def fail(self, cell: dict[str, Any]) -> None:
        cell["metadata"]["papermill"] |= {"status": "failed", "exception": True}
        self._whole["exception"] = True

    def close(self, *, whole: bool) -> None:
        if whole and not self._whole["exception"]:
            self._pass_up_to(None)
        _finish(self._whole)

    def _pass_up_to(self, cell: dict[str, Any] | None) -> None:
        """Mark the text cells above this cell as done."""
        while self._passed < len(self._cells) and (text := self._cells[self._passed]) is not cell:
            self.begin(text)
            self.end(text, failed=False)


def _point_to(notebook: Notebook, index: int) -> None:
    """Put a notice on top of the notebook, and another above the cell that failed."""
    cells, link = notebook["cells"], "papermill-error-cell"
    count = cells[index].get("execution_count")
    notices = (
        (index, f'<span id="{link}" style="{_STYLE}">The run stopped at the next cell:</span>'),
        (0, f'<span style="{_STYLE}">The run failed at <a href="#{link}">In [{count}]</a>.</span>'),
    )
    for place, source in notices:
        cell = {"cell_type": "markdown", "id": os.urandom(4).hex(), "metadata": {"tags": [MARKER]}}
        cells.insert(place, {**cell, "source": source})


def _finish(table: dict[str, Any]) -> None:
    table["end_time"] = _now()
    start, end = (datetime.fromisoformat(table[name]) for name in ("start_time", "end_time"))
    table["duration"] = (end - start).total_seconds()


def _now() -> str:
    return datetime.now(UTC).isoformat()


@functools.cache
def _version() -> str:
    from importlib.metadata import version

    return f"kernel-pool {version('kernel-pool')}"
