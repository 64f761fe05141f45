"""What papermill writes in a notebook: its metadata, and its pointers to a failed cell."""

import functools
import os
from datetime import UTC, datetime
from typing import Any

from ..formats.notebook_file import Notebook

MARKER = "papermill-error-cell-tag"
_STYLE = "color:red; font-size:1.5em"


def prepare(notebook: Notebook) -> None:
    """Bring it to format 4.5, and take out the pointers of an earlier failure."""
    cells = notebook["cells"] = [
        cell for cell in notebook["cells"] if MARKER not in cell["metadata"].get("tags", ())
    ]
    if (minor := notebook.get("nbformat_minor", 0)) < 5:
        notebook["nbformat_minor"] = 5
        notebook["metadata"]["orig_nbformat_minor"] = minor
    if not isinstance(notebook["metadata"].get("papermill"), dict):
        empty = {name: {} for name in ("default_parameters", "parameters", "environment_variables")}
        notebook["metadata"]["papermill"] = {**empty, "version": _version()}
    for cell in cells:
        cell.setdefault("id", os.urandom(4).hex())
        cell["metadata"].setdefault("tags", [])
        cell["metadata"].setdefault("papermill", {})


class Record:
    """Keeps the metadata of a run up to date."""

    def __init__(self, notebook: Notebook) -> None:
        self._cells = notebook["cells"]
        self._whole = notebook["metadata"]["papermill"]
        self._whole |= {"start_time": _now(), "end_time": None, "duration": None, "exception": None}
        self._passed = 0
        for cell in self._cells:
            unknown = dict.fromkeys(("exception", "start_time", "end_time", "duration"))
            cell["metadata"]["papermill"] = {**unknown, "status": "pending"}
            if cell["cell_type"] == "code":
                cell.update(outputs=[], execution_count=None)

    def begin(self, cell: dict[str, Any]) -> None:
        self._pass_up_to(cell)
        self._passed += 1
        cell["metadata"]["papermill"] |= {
            "start_time": _now(),
            "status": "running",
            "exception": False,
        }

    def end(self, cell: dict[str, Any], failed: bool) -> None:
        _finish(cell["metadata"]["papermill"])
        cell["metadata"]["papermill"]["status"] = "completed"
        if failed:
            self.fail(cell)

    def fail(self, cell: dict[str, Any]) -> None:
        cell["metadata"]["papermill"] |= {"status": "failed", "exception": True}
        self._whole["exception"] = True

    def close(self, *, whole: bool) -> None:
        if whole and not self._whole["exception"]:
            self._pass_up_to(None)
        _finish(self._whole)

    def _pass_up_to(self, cell: dict[str, Any] | None) -> None:
        """Text cells count as done when the run has gone past them."""
        while self._passed < len(self._cells) and (text := self._cells[self._passed]) is not cell:
            self.begin(text)
            self.end(text, failed=False)


def point_to(notebook: Notebook, index: int) -> None:
    """Put a notice on top of the notebook, and another above the cell that failed."""
    cells, link = notebook["cells"], "papermill-error-cell"
    count = cells[index].get("execution_count")
    notices = (
        (index, f'<span id="{link}" style="{_STYLE}">The run stopped at the next cell:</span>'),
        (0, f'<span style="{_STYLE}">The run failed at <a href="#{link}">In [{count}]</a>.</span>'),
    )
    for place, source in notices:
        cell = {"cell_type": "markdown", "id": os.urandom(4).hex(), "metadata": {"tags": [MARKER]}}
        cells.insert(place, {**cell, "source": source})


def _finish(table: dict[str, Any]) -> None:
    table["end_time"] = _now()
    start, end = (datetime.fromisoformat(table[name]) for name in ("start_time", "end_time"))
    table["duration"] = (end - start).total_seconds()


def _now() -> str:
    return datetime.now(UTC).isoformat()


@functools.cache
def _version() -> str:
    from importlib.metadata import version

    return f"kernel-pool {version('kernel-pool')}"
