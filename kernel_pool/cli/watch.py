"""`kpool run --watch`."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from ..errors import InvalidRequest
from ..formats.output_text import Page
from ..formats.terminal import log_line
from ..result import Output
from ..runner import judge
from ..runner.conventions import Step
from ..runner.discovery import Target
from ..runner.job import Job
from ..runner.notebook import Observer
from ..runner.reports import text
from ..runner.reports.text import Summary
from ..runner.resuming import Resumption
from ..runner.secrets import Secrets
from ..runner.watching import Viewer

_LINES, _WIDTH = 12, 200
_NOT_WITH = {
    "scheduler": "keeps its states on this machine",
    "cache": "skips cells by itself",
    "cache_dir": "skips cells by itself",
    "coverage": "does not run every cell",
    "matrix": "runs one set of parameters, given with -p",
    "share": "runs one set of parameters, given with -p",
    "shard": "runs all the notebooks that you name",
    "fail_fast": "goes on after a failure",
    "pdb": "does not wait for input; --show-locals works with it",
    "json": "has no last result; --junit and --report are saved after each run",
}


def check(arguments: argparse.Namespace) -> None:
    for name, why in _NOT_WITH.items():
        if vars(arguments).get(name):
            raise InvalidRequest(f"leave out --{name.replace('_', '-')}, since --watch {why}")
    if (arguments.jobs or 1) > 1:
        raise InvalidRequest("leave out -j, since --watch runs one notebook at a time")


class _Cells(Observer):
    """Prints a line as each cell begins, and the last lines of its output as it ends."""

    def __init__(self, job: Job, secrets: Secrets, show: Callable[[str], None]) -> None:
        self._progress, self._secrets, self._show = job.progress, secrets, show
        self._page = Page()

    def before_cell(self, step: Step) -> None:
        place = f"[{len(self._progress.cells) + 1}/{self._progress.total}]"
        name = f"cell {step.number}" if step.number else "parameters"
        heading = judge.source_line(self._secrets.mask(step.source), None)
        self._show(f"    {place} {name}: {heading[:70]}")
        self._page = Page()

    def on_output(self, output: Output) -> None:
        if output["output_type"] != "error":  # the outcome has it
            self._page.add(output)

    def after_cell(self, step: Step, failed: bool, times: dict[str, Any]) -> None:
        lines = self._secrets.mask(self._page.text).splitlines()
        for line in ["..."] * (len(lines) > _LINES) + lines[-_LINES:]:
            self._show(f"        {line[:_WIDTH]}")


class WatchDisplay(Viewer):
    """Prints which cells each run keeps, the others as they run, and the outcome."""

    def __init__(self, out: TextIO, secrets: Secrets, save: Callable[[Summary], None]) -> None:
        """`save` writes the reports."""
        self._out, self._secrets, self._save = out, secrets, save

    def resumed(self, job: Job, resumption: Resumption) -> None:
        numbers = [each.cell for each in (resumption.head.cells if resumption.head else ())]
        did = "running from the top"
        if numbers := [*filter(None, numbers)]:
            cells = f"cells {numbers[0]} to {numbers[-1]}" if numbers[1:] else f"cell {numbers[0]}"
            did = f"kept {cells}, saving {resumption.seconds_saved:.1f} s"
        self.say(job.target, f"{did} ({resumption.reason})")

    def observer(self, job: Job) -> Observer:
        return _Cells(job, self._secrets, self._print)

    def say(self, target: Target, line: str) -> None:
        self._print(f"{target.shown}: {line}")

    def finished(self, job: Job) -> None:
        lines = [text.headline(job), *(f"    {line}" for line in text.details(job))]
        print("\n".join(lines), file=self._out, flush=True)

    def idle(self, jobs: Sequence[Job]) -> None:
        try:
            self._save(Summary(jobs, sum(job.seconds for job in jobs)))
        except InvalidRequest as error:
            self._print(f"kpool: {error}")
        self._print("Watching for changes. Ctrl-C stops.")

    def _print(self, line: str) -> None:
        print(log_line(self._secrets.mask(line)), file=self._out, flush=True)
