"""What `kpool run` shows while it runs."""

import shutil
from collections.abc import Sequence
from typing import TextIO

from ..formats.terminal import one_line
from ..runner.job import Job
from ..runner.reports import github, text


class Display:
    """A line for each notebook as it ends. A terminal also shows those that are running."""

    def __init__(self, out: TextIO) -> None:
        self.began = False
        self._out = out
        self._total = self._done = 0
        self._running: dict[Job, None] = {}
        self._live = out.isatty()

    def planned(self, jobs: Sequence[Job]) -> None:
        self.began, self._total = True, len(jobs)

    def running(self, job: Job) -> None:
        self._running[job] = None
        self._draw()

    def finished(self, job: Job) -> None:
        self._running.pop(job, None)
        self._done += 1
        self.clear()
        lines = [f"[{self._done:{len(str(self._total))}}/{self._total}] {text.headline(job)}"]
        lines += [f"    {line}" for line in text.details(job)]
        lines += github.annotations(job) if github.is_listening() else ()
        print("\n".join(lines), file=self._out, flush=True)
        self._draw()

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=self._out, flush=True)

    def _draw(self) -> None:
        if self._live:
            cells = (
                f"{job.target.path.name} {len(job.progress.cells) + 1}/{job.progress.total}"
                for job in self._running
            )
            line = one_line(", ".join(cells))[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", file=self._out, flush=True)
