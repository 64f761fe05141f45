"""A run as one HTML page that needs no other file and has no script.

Nothing that a notebook made is put in it as markup. Its text is escaped, and its pictures are
images, in which a browser runs no script.
"""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...formats.page import html_page, html_table, html_text
from ...formats.text_file import read_text
from ..job import CellRecord, Job
from . import text
from .text import Summary

_ROWS, _SEGMENTS = 10, 200


def render(summary: Summary) -> bytes:
    jobs = summary.jobs
    verdict = "Stopped" if summary.ending else "Failed" if summary.exit_code else "Passed"
    ending = f" ({html_text(summary.ending[1])})" if summary.ending else ""
    sections = {
        "Failures": _failures(job for job in jobs if job.error or job.progress.failures),
        "Timeline": _timeline(summary),
        "Slowest cells": _slowest(jobs),
        "Peak memory": _memory(jobs),
        "Warnings and notes": _notes(jobs),
        "Plots": _plots(jobs),
    }
    header = f"<h1>{verdict}</h1><p>{text.totals(summary)}{ending}</p>"
    body = [f'<header class="{verdict.lower()}">{header}</header>']
    for title, parts in sections.items():
        if content := "\n".join(parts):
            body.append(f"<section><h2>{title}</h2>\n{content}</section>")
    style = read_text(Path(__file__).with_suffix(".css"))
    return html_page(f"{verdict}: kpool run", body, style).encode()


def _failures(jobs: Iterable[Job]) -> Iterator[str]:
    for job in jobs:
        lines = [*filter(None, [job.error]), *text.failures(job)]
        yield f"<article><h3>{html_text(job.name)}</h3><pre>{_lines(map(str, lines))}</pre>"
        for trace in filter(None, (each.traceback for each in job.progress.failures)):
            yield f"<details><summary>Traceback</summary><pre>{html_text(trace)}</pre></details>"
        if variables := html_text("\n".join(text.variables(job))):
            yield f"<details open><summary>Variables</summary><pre>{variables}</pre></details>"
        yield "</article>"


def _lines(lines: Iterable[str]) -> str:
    kinds = {"+ ": "added", "- ": "removed"}
    return "\n".join(
        f'<span class="{kinds.get(line[:2], "")}">{html_text(line)}</span>' for line in lines
    )


def _timeline(summary: Summary) -> Iterator[str]:
    jobs = sorted(summary.jobs, key=lambda job: (not job.ran, job.start))
    end = max((job.start + job.seconds for job in jobs), default=0) or 1
    rows = []
    for job in jobs:
        bar = _bar(job.start / end, job.seconds / end, job.status, _cells(job)) if job.ran else ""
        status = f'<span class="{job.status}">{job.status.replace("_", " ")}</span>'
        rows.append((html_text(job.name), status, _seconds(job.seconds) if job.ran else "", bar))
    axis = f'<div class="axis"><span>0 s</span><span>{_seconds(end)}</span></div>'
    yield html_table(("Notebook", "Status", "Time", axis), rows)


def _cells(job: Job) -> str:
    """The cells' segments of a notebook's bar. The gaps are the kernel's start and end."""
    longest = sorted(job.progress.cells, key=lambda cell: -cell.seconds)[:_SEGMENTS]
    total = job.seconds or 1
    return "".join(
        f'<i style="left:{(job.setup + cell.start) / total:.2%};width:{cell.seconds / total:.2%}" '
        f'title="cell {cell.cell}: {_seconds(cell.seconds)}"></i>'
        for cell in longest
    )


def _slowest(jobs: Iterable[Job]) -> Iterator[str]:
    times = [(cell.seconds, cell, job) for job in jobs for cell in job.progress.cells]
    return _ranking("Time", times, _seconds)


def _memory(jobs: Iterable[Job]) -> Iterator[str]:
    """The table of peak memory, with one row for each notebook's largest cell."""
    peaks = [
        (cell.peak_memory_mb, cell, job)
        for job in jobs
        for cell in heapq.nlargest(1, job.progress.cells, lambda each: each.peak_memory_mb)
    ]
    return _ranking("Peak", peaks, "{:,.0f} MB".format)


def _ranking(
    heading: str, measured: list[tuple[float, CellRecord, Job]], spell: Callable[[float], str]
) -> Iterator[str]:
    top = heapq.nlargest(_ROWS, measured, lambda each: each[0])
    rows = [
        (
            _place(job, cell.cell),
            f"<code>{html_text(cell.source)}</code>",
            spell(amount),
            _bar(0, amount / (top[0][0] or 1), "plain"),
        )
        for amount, cell, job in top
    ]
    yield html_table(("Cell", "Starts with", heading, ""), rows)


def _notes(jobs: Iterable[Job]) -> Iterator[str]:
    for job in jobs:
        if lines := text.notes(job):
            yield f"<h3>{html_text(job.name)}</h3><pre>{_lines(lines)}</pre>"


def _plots(jobs: Iterable[Job]) -> Iterator[str]:
    for job in jobs:
        for plot in job.plots:
            data, caption = re.sub("[^A-Za-z0-9+/=]", "", plot.base64), _place(job, plot.cell)
            yield (
                f'<figure><img src="data:{plot.mime};base64,{data}" alt="A plot">'
                f"<figcaption>{caption}</figcaption></figure>"
            )


def _bar(left: float, width: float, kind: str, inside: str = "") -> str:
    return f'<div class="bar {kind}" style="left:{left:.2%};width:{width:.2%}">{inside}</div>'


def _place(job: Job, cell: int) -> str:
    return (
        f"{html_text(job.name)}, {f'cell {cell}' if cell else 'parameters'}"
        + " (cached)" * job.cached
    )


def _seconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"
