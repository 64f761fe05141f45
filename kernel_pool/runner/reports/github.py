"""Annotations, which GitHub Actions shows beside the lines of a pull request."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ...formats import notebook_file, safe_files
from ...formats.terminal import one_line
from ..job import Job, Problem
from . import text

_MOST = 10  # of each level, for one notebook


def is_listening() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def annotations(job: Job) -> Iterator[str]:
    progress = job.progress
    if job.error:
        yield _command("error", job, None, job.name, [one_line(str(job.error))])
    warnings = [each for each in progress.warnings if each.severity != "info"]
    for level, problems in (("error", progress.failures), ("warning", warnings)):
        for problem in problems[:_MOST] if job.status != "interrupted" else ():
            title = ", ".join(filter(None, (job.name, problem.place)))
            yield _command(level, job, _line_in_file(job, problem), title, text.failure(problem))


def _command(level: str, job: Job, line: int | None, title: str, lines: list[str]) -> str:
    root = Path(os.environ.get("GITHUB_WORKSPACE") or job.project or ".").resolve()
    path = job.target.path
    shown = path.relative_to(root).as_posix() if path.is_relative_to(root) else job.target.shown
    values = {"file": shown, "line": line, "title": title}
    properties = ",".join(
        f"{name}={_data(one_line(str(value))).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in values.items()
        if value
    )
    return f"::{level} {properties}::{'%0A'.join(map(_data, lines))}"


def _data(words: str) -> str:
    return words.replace("%", "%25")


def _line_in_file(job: Job, problem: Problem) -> int | None:
    """A problem's line in the notebook's file. Jupyter saves each line of a cell on its own."""
    if not problem.cell or not problem.source:
        return None
    with contextlib.suppress(OSError):
        data = safe_files.read(job.target.source, notebook_file.MAX_SIZE)
        lines = data.decode(errors="replace").split("\n")
        if notebook_file.is_text(job.target.source):
            return next((n for n, line in enumerate(lines, 1) if problem.source in line), None)
        starts = [n for n, line in enumerate(lines, 1) if line.startswith('   "source": ')]
        if problem.cell <= len(starts):
            start = starts[problem.cell - 1]
            return start + (problem.line or 1) * lines[start - 1].rstrip().endswith("[")
        spelled = json.dumps(problem.source, ensure_ascii=False)[1:-1]
        return next((n for n, line in enumerate(lines, 1) if spelled in line), None)
    return None
