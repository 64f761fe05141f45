"""`kpool stats`: sums up an audit file, and groups its failures."""

import argparse
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequest
from ..formats.terminal import inert_json, one_line
from ..formats.text_file import encoding_of
from ..session.audit import FORMAT
from .main import OK

_MAX_LINE = 1 << 20
_MAX_GROUPS = 10_000
_SHOWN, _PLACES = 20, 3
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\b0x[0-9a-f]+|\d+(\.\d+)?|(?<!\w)/[^\s;,]+""")


def main(arguments: argparse.Namespace) -> int:
    summary = _summarise(arguments.file)
    if summary["skipped_lines"]:
        count = summary["skipped_lines"]
        print(f"kpool: left out {count} line(s) that are not records", file=sys.stderr)
    if arguments.json:
        print(inert_json(json.dumps(summary, indent=2)))
        return OK
    sys.stdout.reconfigure(errors="backslashreplace")  # pyright: ignore[reportAttributeAccessIssue]
    counts = ", ".join(f"{count} {status}" for status, count in summary["statuses"].items())
    print(one_line(f"{summary['cells']} cells" + (f": {counts}" if counts else "")))
    print(
        f"{summary['wall_ms'] / 1000:.1f} s in cells, {summary['cpu_ms'] / 1000:.1f} s of CPU, "
        f"at most {summary['peak_memory_mb']:.0f} MB"
    )
    for group in summary["failures"][:_SHOWN]:
        print(f"\n{group['count']:5}  {one_line(group['status'] + ': ' + group['message'])[:300]}")
        more = ", ..." if group["count"] > len(group["where"]) else ""
        print(f"       {one_line(', '.join(group['where']))[:300]}{more}")
    if (rest := len(summary["failures"]) - _SHOWN) > 0:
        print(f"\n{rest} more kinds; --json lists them all")
    return OK


def _summarise(path: str) -> dict[str, Any]:
    statuses: Counter[str] = Counter()
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    totals = {"wall_ms": 0.0, "cpu_ms": 0.0, "peak_memory_mb": 0.0}
    skipped = 0
    for record in _records(path):
        if record is None:
            skipped += 1
            continue
        status, message = record["status"][:40], str(record.get("message") or "")[:2000]
        statuses[status] += 1
        for name, total in totals.items():
            if isinstance(value := record.get(name), int | float) and 0 <= value < 1e15:
                totals[name] = max(total, value) if name == "peak_memory_mb" else total + value
        if status != "ok":
            # Failures that differ only in a name, a number or a path are of one kind.
            key = status, _PARTICULARS.sub("_", message.partition(". ")[0])
            if key not in groups and len(groups) >= _MAX_GROUPS:
                key, message = (status, ""), "(other kinds)"
            first = {"status": status, "error": record.get("error"), "message": message}
            group = groups.setdefault(key, {**first, "count": 0, "where": []})
            group["count"] += 1
            source = record.get("notebook") or record.get("name") or record.get("session")
            if len(group["where"]) < _PLACES:
                group["where"].append(f"{source} cell {record.get('cell')}"[:300])
    if skipped and not statuses:
        raise InvalidRequest(f"{path} holds no records; name a file that --audit wrote")
    return {
        "cells": statuses.total(),
        "statuses": dict(statuses.most_common()),
        **{name: round(total, 3) for name, total in totals.items()},
        "failures": sorted(groups.values(), key=lambda group: -group["count"]),
        "skipped_lines": skipped,
    }


def _records(path: str) -> Iterator[dict[str, Any] | None]:
    """The audit file's records. Any other line, such as one that a kill cut off, gives None."""
    try:
        with (
            open(path, "rb") as raw,
            io.TextIOWrapper(raw, encoding_of(raw.peek(4)), "replace") as text,
        ):
            while line := text.readline(_MAX_LINE):
                if len(line) == _MAX_LINE:
                    raise InvalidRequest(
                        f"{path} has a line of over 1 MB; name a file that --audit wrote"
                    )
                if line.strip():
                    yield _record(line.lstrip("\ufeff"), path)
    except OSError as error:
        raise InvalidRequest(
            f"cannot read {path}: {error.strerror}; name a file that --audit wrote"
        ) from None


def _record(line: str, path: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        return None
    if record["format"] > FORMAT:
        raise InvalidRequest(f"{path} is from a newer kpool; upgrade this one")
    return record if isinstance(record.get("status"), str) else None
