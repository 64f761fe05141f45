"""`kpool run`."""

import argparse
import functools
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from .. import cluster
from ..errors import InvalidRequest, KernelPoolError
from ..formats.notebook_file import is_text
from ..formats.safe_files import Destination
from ..formats.terminal import one_line
from ..runner.batch import Batch, Watcher
from ..runner.discovery import Target, discover
from ..runner.job import Job
from ..runner.options import Options
from ..runner.reports import github, text
from ..runner.reports.text import Summary
from .main import BAD_CALL, PLATFORM_FAILED
from .run_options import options_from
from .signals import run_until_signal

if TYPE_CHECKING:
    from ..cluster.batch import ClusterBatch


def main(arguments: argparse.Namespace) -> int:
    began = time.perf_counter()
    if arguments.watch:
        from . import watch

        watch.check(arguments)
    options = options_from(arguments)
    targets = discover(arguments.paths, arguments.output, arguments.inplace, arguments.exclude)
    junit, page = (_destination(name) for name in (arguments.junit, arguments.report))
    taken = arguments.json or any(each and each.to_stdout for each in (junit, page))
    if taken and options.debugger:
        raise InvalidRequest("--pdb and the report both need standard output; save it in a file")
    out = sys.stderr if taken else sys.stdout
    out.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    if arguments.watch:
        return _watch(targets, options, junit, page, out)
    display = Display(out)
    batch = _batch(arguments, targets, options, display)
    try:
        number = run_until_signal(batch.run())
        stop = "interrupted" if number == signal.SIGINT else "terminated"
        ending = number and (128 + number, stop)
    except KernelPoolError as error:
        if not display.began and isinstance(error, InvalidRequest):
            raise InvalidRequest(options.secrets.mask(str(error))) from None
        code = BAD_CALL if isinstance(error, InvalidRequest) else PLATFORM_FAILED
        ending = code, options.secrets.mask(str(error))
    finally:
        display.clear()

    summary = Summary(batch.jobs, time.perf_counter() - began, ending or None)
    _write_reports(junit, page, summary)
    _conclude(arguments, options, summary, out)
    return summary.exit_code


def _watch(
    targets: list[Target],
    options: Options,
    junit: Destination | None,
    page: Destination | None,
    out: TextIO,
) -> int:
    from ..runner.watching import Watch
    from .watch import WatchDisplay

    display = WatchDisplay(out, options.secrets, functools.partial(_write_reports, junit, page))
    reports = [each.path for each in (junit, page) if each and each.path]
    try:
        return 128 + (run_until_signal(Watch(targets, options, display, reports).run()) or 0)
    except KernelPoolError as error:
        error.args = (options.secrets.mask(str(error)),)
        raise


def _write_reports(junit: Destination | None, page: Destination | None, summary: Summary) -> None:
    if junit:
        from ..runner.reports.junit import render

        junit.write(render(summary))
    if page:
        from ..runner.reports.page import render

        page.write(render(summary))


def _conclude(
    arguments: argparse.Namespace, options: Options, summary: Summary, out: TextIO
) -> None:
    ending, ran = summary.ending, any(job.ran for job in summary.jobs)
    if arguments.json:
        print(summary.as_json())
    if ending:
        print(f"kpool: {one_line(ending[1])}", file=sys.stderr)
    if not ending or ran:
        print(text.totals(summary), file=out)
    if options.coverage and ran:
        unused = ", so the cache was not used" if arguments.cache or arguments.cache_dir else ""
        print(one_line(_saved_coverage(options.coverage) + unused), file=out)
    if flags := _grants(summary.jobs):
        at = arguments.argv.index("--") if "--" in arguments.argv else len(arguments.argv)
        words = ["kpool", *arguments.argv[:at], *flags, *arguments.argv[at:]]
        print("If you trust them, this grants what the notebooks were denied:", file=out)
        print(one_line(shlex.join(options.secrets.mask(words))), file=out)


def _batch(
    arguments: argparse.Namespace, targets: list[Target], options: Options, display: Watcher
) -> "Batch | ClusterBatch":
    if (address := arguments.scheduler) is None:
        return Batch(targets, options, display)
    cluster.require()
    from ..cluster.batch import ClusterBatch

    return ClusterBatch(targets, options, display, address, arguments.exclude)


def _saved_coverage(file: Any) -> str:
    count = file.save()
    files = f"{count} file{'s' * (count != 1)}" if count else "no module of the project"
    return f"Coverage of {files} is in {file.name}"


def _destination(name: str | None) -> Destination | None:
    if name is None:
        return None
    found = Destination(name)
    if found.path and (found.path.suffix.lower() == ".ipynb" or is_text(found.path)):
        raise InvalidRequest(
            f"{name} is a notebook's name; give the report one that ends in .xml or .html"
        )
    return found


def _grants(jobs: Sequence[Job]) -> list[str]:
    """Flags that would grant what was denied, for paths that exist and variables that are set."""
    exists = {"--read": os.path.exists, "--write": os.path.exists, "--env": os.environ.__contains__}
    denied = dict.fromkeys(flag for job in jobs if job.status == "failed" for flag in job.denied)
    return [
        word
        for flag in denied
        if flag[0] not in exists or exists[flag[0]](flag[1])
        if all(word.isprintable() for word in flag)
        for word in flag
    ]


class Display(Watcher):
    """Prints a line for each notebook as it ends. A terminal also shows the running ones."""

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
