"""`kpool run`."""

import argparse
import asyncio
import os
import shlex
import shutil
import sys
import time
from collections import Counter

from .. import settings
from ..errors import InvalidRequest
from ..kernels import languages
from ..runner.batch import Batch, Job
from ..runner.discovery import discover
from ..runner.notebook import Failure
from .main import BAD_CALL, FAILED, OK, PLATFORM_FAILED
from .terminal import one_line

_LABELS = {OK: "ok", FAILED: "FAILED", BAD_CALL: "NOT RUN", PLATFORM_FAILED: "NOT RUN"}


def main(arguments: argparse.Namespace) -> int:
    began = time.perf_counter()
    if arguments.jobs is not None and arguments.jobs < 1:
        raise InvalidRequest(f"-j cannot be {arguments.jobs}: it should be 1 or more")
    flags = {name: value for name, value in vars(arguments).items() if name in settings.FLAGS}
    language = languages.resolve(arguments.kernel, "image" in flags) if arguments.kernel else None
    targets = discover(arguments.paths, arguments.output, arguments.inplace)
    batch = Batch(targets, flags, arguments.jobs, language, arguments.audit)
    sys.stdout.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    display = Display(len(targets))
    try:
        asyncio.run(batch.run(display))
    finally:
        display.clear()

    codes = Counter(map(_exit_code, batch.jobs))
    counts = [f"{codes[OK]} passed", f"{codes[FAILED]} failed"]
    if not_run := codes[BAD_CALL] + codes[PLATFORM_FAILED]:
        counts.append(f"{not_run} not run or not saved")
    print(f"{', '.join(counts)} in {time.perf_counter() - began:.1f} s")
    if flags := _grants(batch.jobs):
        at = arguments.argv.index("--") if "--" in arguments.argv else len(arguments.argv)
        words = ["kpool", *arguments.argv[:at], *flags, *arguments.argv[at:]]
        print("If you trust them, this grants what the notebooks were denied:")
        print(one_line(shlex.join(words)))
    return max(codes)


def _grants(jobs: list[Job]) -> list[str]:
    """Only what can be granted: a path that exists, and a variable that is set."""
    exists = {"--read": os.path.exists, "--write": os.path.exists, "--env": os.environ.__contains__}
    denied = dict.fromkeys(flag for job in jobs if job.progress.failure for flag in job.denied)
    return [
        word
        for flag in denied
        if flag[0] not in exists or exists[flag[0]](flag[1])
        if all(word.isprintable() for word in flag) and flag != ("--write", "/")
        for word in flag
    ]


def _exit_code(job: Job) -> int:
    if job.error:
        return BAD_CALL if isinstance(job.error, InvalidRequest) else PLATFORM_FAILED
    return FAILED if job.progress.failure else OK


class Display:
    """A line for each notebook as it ends. A terminal also shows those that are running."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._running: dict[Job, None] = {}
        self._live = sys.stdout.isatty()

    def running(self, job: Job) -> None:
        self._running[job] = None
        self._draw()

    def finished(self, job: Job) -> None:
        self._running.pop(job, None)
        self._done += 1
        self.clear()
        count = f"[{self._done:{len(str(self._total))}}/{self._total}]"
        label = "UNSAVED" if job.error and job.ran else _LABELS[_exit_code(job)]
        detail = f": {job.error}" if job.error else f" ({job.seconds:.1f} s)"
        lines = [f"{count} {label:7} {one_line(job.target.shown + detail)}"]
        lines += [f"    {one_line(line)}" for line in _details(job)]
        print("\n".join(lines), flush=True)
        self._draw()

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", flush=True)

    def _draw(self) -> None:
        if self._live:
            cells = (
                f"{job.target.path.name} {job.progress.done + 1}/{job.progress.total}"
                for job in self._running
            )
            line = one_line(", ".join(cells))[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", flush=True)


def _details(job: Job) -> list[str]:
    lines = [f"note: it {notice}" for notice in job.notices]
    lines += [
        f"note: cell {n}'s output was cut; raise --max-output" for n in job.progress.truncated
    ]
    for number, finding in job.progress.findings:
        where = f"cell {number}" + (f", line {finding.line}" if finding.line else "")
        lines.append(f"{finding.severity}: {where}: {finding.message} [{finding.rule}]")
    return lines + (_failure(job.progress.failure) if job.progress.failure else [])


def _failure(failure: Failure) -> list[str]:
    result, source = failure.result, failure.source.split("\n")
    line = result.error.line if result.error else None
    if line and 1 <= line <= len(source):
        lines = [f"cell {failure.cell}, line {line}: {source[line - 1].strip()[:200]}"]
    else:
        lines = [f"cell {failure.cell}: {failure.source.strip().splitlines()[0][:200]}"]
    if result.error and result.error.name == "ExitStatus":  # the command has said why
        lines += [text[:200] for text in result.stderr.strip().splitlines()[-2:]]
    return [
        *lines,
        result.message if result.status == "error" else f"{result.status}: {result.message}",
    ]
