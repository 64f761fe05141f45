"""Runs one notebook in papermill's way."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ..errors import InvalidRequest, KernelStartError, PapermillExecutionError
from ..formats import notebook_file, requirements
from ..formats.notebook_file import Notebook
from ..formats.safe_files import Destination
from ..formats.terminal import log_line
from ..kernels import languages, project_indexes
from ..kernels.family import Preload
from ..kernels.languages import Language
from ..local_run import Caller, folder_for_copies
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import settings
from ..project.projects import defaults_for, policy_for
from ..result import Output
from . import conventions, papermill_record
from .conventions import Plan, Step
from .notebook import NotebookRun, Observer
from .options import Rules
from .parameters import binding
from .progress import Progress
from .reports import text
from .secrets import Secrets

log = logging.getLogger("kernel_pool.papermill")

_TICK = 0.5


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
    """By stream."""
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
    """A name that is of no kernel here falls back by language, as the notebook's own does."""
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
        self._language = language_for(self.notebook, call.kernel_name, self._policy._in_image)
        self._progress = Progress()
        self._unsaved = False
        self._prepare()

    async def run(self) -> None:
        """Raises PapermillExecutionError if the notebook fails. It is saved whatever happens."""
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
        papermill_record.prepare(notebook)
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
        self._record = papermill_record.Record(self.notebook)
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
        papermill_record.point_to(self.notebook, index)
        return PapermillExecutionError(
            "\n".join(text.failure(problem)),
            problem.kind,
            index,
            cell["execution_count"],
            cell["source"],
            *(shown[name] for name in ("ename", "evalue", "traceback")),
        )

    async def _save_as_it_goes(self, run: NotebookRun) -> None:
        """At most twice a second, and for no more than a tenth of the time."""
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
    """It starts in the caller's folder. That folder's project is granted, and the notebook's."""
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
