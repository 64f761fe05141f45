"""The outcome of a whole run."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ...errors import InvalidRequest
from ...formats.terminal import inert_json
from ..job import Job
from ..progress import Problem

FORMAT = 1
STATUSES = ("passed", "cached", "failed", "error", "interrupted", "not_run")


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
        "notes": [f"it {notice}" for notice in job.notices],
        "failures": [_of_problem(each) for each in progress.failures],
        "warnings": [_of_problem(each) for each in progress.warnings],
        "cells": [asdict(cell) for cell in progress.cells],
    }


def _of_problem(problem: Problem) -> dict[str, Any]:
    return {**asdict(problem), "details": list(problem.details)}
