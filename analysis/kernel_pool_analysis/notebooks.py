"""What only a whole notebook shows: the order of its cells, and what it was saved with."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kernel_pool.result import Finding

from . import names, secrets
from .documents import Document
from .source import finding

_NAME = re.compile(r"`([^`]+)`")
_HISTORY = re.compile(r"_i?\d+")


def name_in(found: Finding) -> str:
    """The one that a message of ruff's is about."""
    quoted = _NAME.search(found.message)
    return quoted[1] if quoted else ""


def is_of_ipython(name: str) -> bool:
    return name in names.OF_IPYTHON or bool(_HISTORY.fullmatch(name))


def used_above(found: Finding, where: str) -> Finding:
    message = f"`{name_in(found)}` is used above {where}, which defines it"
    at = found.model_dump(include={"file", "cell", "line", "column"})
    return finding("notebook", "used-before-defined", "error", message, "move that cell up", **at)


def with_names_explained(document: Document, findings: Iterable[Finding]) -> Iterator[Finding]:
    """ruff calls a name undefined. The other cells, and the saved outputs, say why."""
    defined: dict[str, list[int]] = {}
    hidden: set[str] = set()  # in cells that cannot be read
    open_from = float("inf")
    for cell, parts in document.parts.items():
        source = parts.sources[0]
        for name in names.defined(source).keys() | names.deleted(source):
            defined.setdefault(name, []).append(cell or 0)
        if source.tree is None:
            hidden.update(re.findall(r"\w+", source.code))
        elif parts.defines_anything or names.defines_anything(source):
            open_from = min(open_from, cell or 0)
    for found in findings:
        name, cell = name_in(found), found.cell or 0
        if found.rule == "F401" and hidden.intersection(
            [*re.findall(r"\w+", document.line(found))[-1:], name.rpartition(".")[2]]
        ):
            continue
        if found.rule != "F821":
            yield found
        elif not (name in hidden or cell >= open_from or is_of_ipython(name)):
            yield _explained(document, found, defined.get(name, []))


def _explained(document: Document, found: Finding, cells: list[int]) -> Finding:
    if cells and cells[0] > (found.cell or 0):
        return used_above(found, f"cell {cells[0]}")
    if cells or not document.notebook or not found.cell:
        return found
    saved, source = (
        document.notebook["cells"][found.cell - 1],
        document.parts[found.cell].sources[0],
    )
    failed = any(output.get("output_type") == "error" for output in saved["outputs"])
    if saved["execution_count"] is None or failed or names.is_deferred(source, found.line or 0):
        return found
    message = f"no cell defines `{name_in(found)}`, yet this ran: it is left from a deleted cell"
    at = found.model_dump(include={"file", "cell", "line", "column"})
    return finding("notebook", "leftover-name", "error", message, "define it again above", **at)


def check(document: Document) -> Iterator[Finding]:
    cells = (document.notebook or {}).get("cells", ())
    code = [(n, cell) for n, cell in enumerate(cells, 1) if cell["cell_type"] == "code"]
    counts = [(n, count) for n, cell in code if type(count := cell["execution_count"]) is int]
    early = [(a, b) for a, b in itertools.pairwise(counts) if b[1] <= a[1]]
    for (above, then), (number, count) in early[:1]:
        message = f"it was run out of order: it is [{count}], below [{then}] in cell {above}"
        message += f", and so were {len(early) - 1} more" if early[1:] else ""
        advice = "restart the kernel, and run all cells"
        yield finding(
            "notebook", "out-of-order", "warning", message, advice, file=document.file, cell=number
        )
    for number, cell in code:
        yield from _secrets(cell["outputs"], "its saved output", file=document.file, cell=number)
    widgets = (document.notebook or {}).get("metadata", {}).get("widgets")
    yield from _secrets([{"text": json.dumps(widgets)}], "a saved widget", file=document.file)


def _secrets(outputs: list[dict[str, Any]], where: str, **place: Any) -> Iterator[Finding]:
    streams = (
        "".join(_text(o.get("text")) for o in outputs if o.get("name") == name)
        for name in ("stdout", "stderr")
    )
    others = (
        text
        for output in outputs
        if output.get("name") not in ("stdout", "stderr")
        for text in _texts(output)
    )
    for secret in (found for text in (*streams, *others) for found in secrets.find(text)):
        message = f"{where} {'holds' if secret.is_sure else 'seems to hold'} {secret.kind}"
        advice = "clear the output, and replace the secret if this has been shared"
        severity = "error" if secret.is_sure else "warning"
        yield finding("security", "secret-in-output", severity, message, advice, **place)


def _texts(output: dict[str, Any]) -> Iterator[str]:
    yield from (_text(output.get(key)) for key in ("text", "evalue", "traceback"))
    data = output.get("data")
    for mime, value in data.items() if isinstance(data, dict) else ():
        if mime.startswith("text/") or mime.endswith("json"):
            yield _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "".join(value)
    return value if isinstance(value, str) else json.dumps(value)
