"""A run in plain words. Every line is safe to print."""

from ...formats.terminal import log_line, one_line
from ..job import Job
from ..progress import Problem
from .summary import Summary

_LABELS = {
    "passed": "ok",
    "cached": "cached",
    "failed": "FAILED",
    "error": "NOT RUN",
    "interrupted": "STOPPED",
}
_FAILURES_SHOWN, _WARNINGS_SHOWN = 5, 20


def headline(job: Job) -> str:
    label = "UNSAVED" if job.error and (job.ran or job.cached) else _LABELS[job.status]
    detail = f": {job.error}" if job.error else "" if job.cached else f" ({job.seconds:.1f} s)"
    return f"{label:7} {one_line(job.name + detail)}"


def details(job: Job) -> list[str]:
    return notes(job) + failures(job)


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
        (warnings, "warning" if warnings == 1 else "warnings"),
    )
    parts += [f"{count} {what}" for count, what in others if count]
    return f"{', '.join(parts)} in {summary.seconds:.1f} s"


def _first(items: list[str], most: int) -> list[str]:
    return items[:most] + ([f"and {len(items) - most} more"] if items[most:] else [])
