"""The outcome of a run, as JSON and as lines of text that are safe to print."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ...errors import InvalidRequest
from ...formats.terminal import inert_json, log_line, one_line
from ..job import Job, Problem

FORMAT = 1
STATUSES = ("passed", "cached", "failed", "error", "interrupted", "not_run")
_LABELS = {
    "passed": "ok",
    "cached": "cached",
    "failed": "FAILED",
    "error": "NOT RUN",
    "interrupted": "STOPPED",
}
_FAILURES_SHOWN, _WARNINGS_SHOWN = 5, 20


@dataclass(frozen=True)
class Summary:
    jobs: Sequence[Job]
    seconds: float
    ending: tuple[int, str] | None = None
    """The exit code and the reason, if the run was cut short."""

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(job.status for job in self.jobs)
        return {status: found[status] for status in STATUSES}

    @property
    def exit_code(self) -> int:
        return self.ending[0] if self.ending else max(map(_exit_code, self.jobs), default=0)

    def as_json(self) -> str:
        report = {
            "format": FORMAT,
            "ok": self.exit_code == 0,
            "exit_code": self.exit_code,
            "message": self.ending and self.ending[1],
            "seconds": round(self.seconds, 3),
            "counts": self.counts,
            "notebooks": [_of_job(job) for job in self.jobs],
        }
        # A CI runner would take `##[` for the start of a command.
        return inert_json(json.dumps(report, indent=1))


def _exit_code(job: Job) -> int:
    if job.error:
        return 2 if isinstance(job.error, InvalidRequest) else 3
    return int(bool(job.progress.failures))


def _of_job(job: Job) -> dict[str, Any]:
    progress, saved = job.progress, (job.ran or job.cached) and not job.error
    return {
        "name": job.name,
        "path": job.target.shown,
        "matrix": dict(job.variant),
        "status": job.status,
        "error": job.error and str(job.error),
        "language": job.language.name,
        "sandbox": job.sandbox,
        "start": round(job.start, 3),
        "seconds": round(job.seconds, 3),
        "peak_memory_mb": progress.peak_memory_mb,
        "saved_as": str(job.target.save_as) if saved and job.target.save_as else None,
        "left_out": [*job.left_out],
        "notes": [f"it {notice}" for notice in job.notices],
        "failures": [asdict(each) for each in progress.failures],
        "warnings": [asdict(each) for each in progress.warnings],
        "cells": [asdict(cell) for cell in progress.cells],
    }


def headline(job: Job) -> str:
    label = "UNSAVED" if job.error and (job.ran or job.cached) else _LABELS[job.status]
    detail = f": {job.error}" if job.error else "" if job.cached else f" ({job.seconds:.1f} s)"
    return f"{label:7} {one_line(job.name + detail)}"


def details(job: Job) -> list[str]:
    return notes(job) + failures(job) + variables(job)


def notes(job: Job) -> list[str]:
    warnings = [warning(each) for each in job.progress.warnings]
    lines = [f"note: it {notice}" for notice in job.notices] + _first(warnings, _WARNINGS_SHOWN)
    return [log_line(one_line(line)) for line in lines]


def failures(job: Job) -> list[str]:
    shown = _first(["\n".join(failure(each)) for each in job.progress.failures], _FAILURES_SHOWN)
    return [line for text in shown for line in text.split("\n")]


def failure(problem: Problem) -> list[str]:
    where = [f"{problem.place}: {problem.source}"] if problem.place else []
    status = (
        f"{problem.kind}: "
        if problem.kind in ("timeout", "crashed", "rejected", "out_of_memory")
        else ""
    )
    message, more = one_line(status + problem.message), problem.details
    lines = (
        [*where, message, *more] if problem.kind == "output_differs" else [*where, *more, message]
    )
    return [log_line(line) for line in lines]


def variables(job: Job) -> list[str]:
    """The lines of `--show-locals`."""
    lines = []
    for frame in (frame for each in job.progress.failures for frame in each.frames):
        source = f": {frame.source}" if frame.source else ""
        lines.append(f"Variables in {frame.place}{source}")
        for name, value in frame.variables.items():
            rows = [f"    {row}" for row in value.split("\n")]
            lines += [f"  {name} =", *rows] if rows[1:] else [f"  {name} = {value}"]
        lines += ["  none"] * (not frame.variables)
        lines += [f"  and {frame.more_variables:,} more"] * bool(frame.more_variables)
        lines += [f"Frames left out: {frame.more_frames:,}"] * bool(frame.more_frames)
    return [*map(log_line, lines)]


def warning(problem: Problem) -> str:
    source = f" ({problem.source[:80]})" if problem.line else ""
    parts = (problem.severity, problem.place, f"{problem.message}{source} [{problem.kind}]")
    return ": ".join(filter(None, parts))


def totals(summary: Summary) -> str:
    counts = summary.counts
    warnings = sum(w.severity != "info" for job in summary.jobs for w in job.progress.warnings)
    parts = [f"{counts['passed'] + counts['cached']} passed", f"{counts['failed']} failed"]
    others = (
        (counts["error"] + counts["not_run"], "not run or not saved"),
        (counts["interrupted"], "stopped"),
        (counts["cached"], "cached"),
        (sum(bool(job.left_out) for job in summary.jobs if job.ran or job.cached), "run in part"),
        (warnings, "warning" if warnings == 1 else "warnings"),
    )
    parts += [f"{count} {what}" for count, what in others if count]
    return f"{', '.join(parts)} in {summary.seconds:.1f} s"


def _first(items: list[str], most: int) -> list[str]:
    return items[:most] + ([f"and {len(items) - most} more"] if items[most:] else [])
