"""How long a notebook is likely to take, so that the longest can start first."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from ..formats import safe_files
from .conventions import Step
from .job import Job, digest

_KEPT = 20_000
_SLEEP = re.compile(r"\bsleep[( ]\s*(\d{1,5}(?:\.\d+)?)")
_HEAVY = re.compile(r"\b(?:import|from) (pandas|matplotlib|seaborn|scipy|sklearn|torch|tensorflow)")


def estimate(steps: Sequence[Step]) -> tuple[float, bool]:
    """Seconds, and whether they come from the times saved in it and not from its looks."""
    if saved := sum(seconds for step in steps for seconds in _saved_seconds(step)):
        return saved, True
    code = "\n".join(step.source for step in steps)
    asleep = sum(map(float, _SLEEP.findall(code)))
    return asleep + 0.5 * len(set(_HEAVY.findall(code))) + 0.02 * len(steps), False


def _saved_seconds(step: Step) -> Iterator[float]:
    """By papermill, nbclient or JupyterLab."""
    metadata = step.cell["metadata"]
    with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
        if "papermill" in metadata:
            seconds = float(metadata["papermill"]["duration"])
        else:
            times = (metadata["execution"][f"iopub.status.{state}"] for state in ("busy", "idle"))
            busy, idle = map(datetime.fromisoformat, times)
            seconds = (idle - busy).total_seconds()
        if 0 < seconds < math.inf:
            yield seconds


class History:
    """The times of earlier passes. It only orders a run, so any trouble with it is ignored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "durations.json"
        self._known = self._read()
        self._new: dict[str, float] = {}

    def apply(self, job: Job) -> None:
        for key in _keys(job):
            if key in self._known:
                job.expected_seconds, job.timed = self._known[key], True
                return

    def note(self, job: Job) -> None:
        """Its set-up is left out: whichever starts first waits for the template."""
        if job.status == "passed":
            self._new |= dict.fromkeys(_keys(job), round(max(job.seconds - job.setup, 0.001), 3))

    def save(self) -> None:
        if self._new:
            old = [pair for pair in self._read().items() if pair[0] not in self._new]
            latest = dict([*old, *self._new.items()][-_KEPT:])
            with contextlib.suppress(OSError):
                safe_files.replace(self._path, json.dumps(latest).encode())

    def _read(self) -> dict[str, float]:
        with (
            contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError),
            safe_files.open_regular(self._path) as file,
        ):
            return {key: float(value) for key, value in json.loads(file.read(4 << 20)).items()}
        return {}


def _keys(job: Job) -> list[str]:
    """By its code, and failing that by its name, for one that has been edited."""
    project = job.project.name if job.project else ""
    names = (f"{job.code_digest} {job.label}", f"{project}/{job.relative} {job.label}")
    return [digest(name) for name in names]
