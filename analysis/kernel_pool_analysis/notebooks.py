"""What a notebook was saved with: the order in which it was run, and secrets in its outputs."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from kernel_pool import Finding
from kernel_pool.sdk import find_secrets

from .documents import Document
from .source import finding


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
