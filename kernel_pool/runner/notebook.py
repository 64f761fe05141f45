"""Runs one notebook's cells in a session, and puts the outputs in the notebook."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidRequest
from ..kernels import languages
from ..kernels.languages import PYTHON, Language
from ..result import Finding, Result
from ..session import AsyncSession

Notebook = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    cell: int
    """Its place among all the notebook's cells, from 1."""
    source: str
    result: Result


@dataclass
class Progress:
    total: int = 0
    done: int = 0
    failure: Failure | None = None
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)


def language_of(notebook: Notebook, in_image: bool) -> tuple[Language, str | None]:
    """The language to run it in, and a notice if that is not the kernel that it names."""
    spec, info = (_table(notebook["metadata"], key) for key in ("kernelspec", "language_info"))
    name = str(spec.get("name") or "")
    if language := languages.built_in(name):
        return language, None
    declared = str(spec.get("language") or info.get("name") or "")
    language = languages.built_in(declared)
    if language is None and name and (in_image or name.lower() in languages.kernelspecs()):
        return languages.resolve(name, in_image), None
    if language is None and declared:
        raise InvalidRequest(
            f"its kernel {name or declared!r} is not installed; install it, or use -k"
        )
    language = language or PYTHON
    named = f"names the kernel {name!r}" if name else "names no kernel"
    return language, f"{named}, so it runs on {language.name}"


def runnable(notebook: Notebook) -> list[tuple[int, dict[str, Any]]]:
    """(number, cell) of the cells that nbclient would run."""
    return [
        (number, cell)
        for number, cell in enumerate(notebook["cells"], 1)
        if cell["cell_type"] == "code"
        and cell["source"].strip()
        and not _tagged(cell, "skip-execution")
    ]


async def run_cells(
    session: AsyncSession, notebook: Notebook, progress: Progress, on_cell: Callable[[], None]
) -> None:
    """Stops at the first failure. The cells after it are left with no output."""
    cells = runnable(notebook)
    progress.total = len(cells)
    for _, cell in cells:
        cell.update(outputs=[], execution_count=None)
        cell["metadata"].pop("execution", None)  # the times of an earlier run
    for number, cell in cells:
        on_cell()
        session._engine.origin.cell = number
        result = await session.run(cell["source"])
        progress.done += 1
        progress.findings += [(number, finding) for finding in result.findings]
        progress.truncated += [number] if result.truncated else []
        if not result.ok and not (result.status == "error" and _tagged(cell, "raises-exception")):
            progress.failure = Failure(number, cell["source"], result)
            break
        if result.state_lost and progress.done < len(cells):
            message = "the kernel ended here, so the cells below would run without its state"
            ended = result.model_copy(update={"status": "crashed", "message": message})
            progress.failure = Failure(number, cell["source"], ended)
            break

    # Only now: a later cell can update what an earlier one displayed.
    transcript = session._transcript
    for index, (_, cell) in enumerate(cells[: progress.done]):
        cell.update(outputs=transcript.outputs(index), execution_count=index + 1)
    if (failure := progress.failure) and failure.result.status != "error":
        status, message = failure.result.status, failure.result.message
        error = {"ename": status, "evalue": message, "traceback": [f"{status}: {message}"]}
        notebook["cells"][failure.cell - 1]["outputs"].append({"output_type": "error", **error})
    notebook["metadata"].pop("widgets", None)
    notebook["metadata"].update(transcript.widget_metadata())
    if info := session._engine.kernel.language_info:
        notebook["metadata"]["language_info"] = info


def _tagged(cell: dict[str, Any], tag: str) -> bool:
    return tag in cell["metadata"].get("tags", ())


def _table(metadata: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := metadata.get(key), dict) else {}
