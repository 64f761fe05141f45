"""The checks that need a whole notebook.

Its other cells and saved outputs explain why a linter finds a name undefined. The saved outputs
also show the order in which it was run, and may hold secrets.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kernel_pool import Finding
from kernel_pool.sdk import find_secrets

from . import names
from .documents import Document
from .source import Source, finding

_UNDEFINED = ("F821", "no-undef", "SC2154")
_NAME = re.compile(r"`([^`]+)`")
_HISTORY = re.compile(r"_i?\d+")
_OF_NODE = ("process", "Buffer", "global", "setImmediate", "clearImmediate", "_", "_error")
_FUNCTIONS = ("function", "method")


def name_in(found: Finding) -> str:
    """The name that a linter's message is about."""
    quoted = _NAME.search(found.message)
    return quoted[1] if quoted else found.message.partition(" ")[0]


def is_of_ipython(name: str) -> bool:
    return name in names.OF_IPYTHON or bool(_HISTORY.fullmatch(name))


def used_above(found: Finding, where: str) -> Finding:
    message = f"`{name_in(found)}` is used above {where}, which defines it"
    return _instead(found, "used-before-defined", message, "move that cell up")


def explained(document: Document, findings: Iterable[Finding]) -> Iterator[Finding]:
    cells = _Cells(document)
    for found in findings:
        if found.rule in _UNDEFINED and found.cell in document.parts:
            yield from filter(None, [cells.explain(found)])
        elif found.rule != "F401" or not cells.may_use(found):
            yield found


class _Cells:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._defining: dict[str, list[int]] = defaultdict(list)
        self._hidden: set[str] = set()  # the words of cells that cannot be read
        self._open_from = math.inf
        for cell, parts in document.parts.items():
            source = parts.sources[0]
            for name in names.left_by(source):
                self._defining[name].append(cell or 0)
            if source.tree is None:
                self._hidden.update(re.findall(r"\w+", source.code))
            elif parts.defines_anything or _defines_anything(source):
                self._open_from = min(self._open_from, cell or 0)

    def may_use(self, unused: Finding) -> bool:
        """Whether a SQL cell, or a cell that does not parse, may use this import."""
        alias = re.findall(r"\w+", self._document.line(unused))[-1:]
        words = [*alias, name_in(unused).rpartition(".")[2]]
        tables = (parts.tables for parts in self._document.parts.values())
        is_a_table = any(word.lower() in each for each in tables for word in words)
        return is_a_table or not self._hidden.isdisjoint(words)

    def explain(self, found: Finding) -> Finding | None:
        name, cell, language = name_in(found), found.cell or 0, self._document.language
        is_given = is_of_ipython(name) if language == "python" else name in _OF_NODE
        if is_given or name in self._hidden or cell >= self._open_from:
            return None
        cells, source = self._defining[name], self._document.parts[found.cell].sources[0]
        is_deferred = _is_deferred(source, found.line or 0, found.column or 1)
        if cells and cells[0] > cell and not is_deferred:
            return used_above(found, f"cell {cells[0]}")
        if cells:  # ruff has seen all the cells, and the others only this one
            return found if language == "python" else None
        if language == "bash" or is_deferred or not self._ran_well(cell):
            return found
        message = f"no cell defines `{name}`, yet this ran: it is left from a deleted cell"
        return _instead(found, "leftover-name", message, "define it again above")

    def _ran_well(self, number: int) -> bool:
        if not (self._document.notebook and number):
            return False
        saved = self._document.notebook["cells"][number - 1]
        failed = any(output.get("output_type") == "error" for output in saved["outputs"])
        return saved["execution_count"] is not None and not failed


def _instead(found: Finding, rule: str, message: str, advice: str) -> Finding:
    at = found.model_dump(include={"file", "cell", "line", "column"})
    return finding("notebook", rule, "error", message, advice, **at)


def _defines_anything(source: Source) -> bool:
    if source.language == "python":
        return names.defines_anything(source)
    return source.language == "deno" and "globalThis" in source.code


def _is_deferred(source: Source, line: int, column: int) -> bool:
    if source.language == "python":
        return names.is_deferred(source, line)
    bodies = (node for node in source._nodes if any(kind in node.type for kind in _FUNCTIONS))
    return any(each.start_point <= (line - 1, column - 1) <= each.end_point for each in bodies)


def check_saved(document: Document) -> Iterator[Finding]:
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
    for secret in (found for text in (*streams, *others) for found in find_secrets(text)):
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
