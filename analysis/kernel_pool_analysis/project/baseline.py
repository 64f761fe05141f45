"""The findings that a project already had, so that it fails only on new ones.

A finding is known by its file, its rule and the text of its line, so it survives being moved.
"""

import contextlib
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk.project import Destination, open_regular

from ..documents import Document
from ..tools.programs import ToolFailed

VERSION = 1
_MAX_SIZE = 64 << 20
_REMEDY = "write it again with --write-baseline"


class _Entry(BaseModel):
    file: str
    rule: str
    id: str
    size: float = 0
    """The value of a measure, such as complexity, which may not get worse."""


class Baseline(BaseModel):
    version: int
    findings: list[_Entry]
    duplicated: float | None = None
    documented: float | None = None

    def new(self, entries: Iterable[tuple[Finding, _Entry]]) -> list[Finding]:
        room = defaultdict(list)
        for each in sorted(self.findings, key=lambda each: each.size):
            room[each.file, each.rule, each.id].append(each.size)
        found = []
        for finding, entry in entries:
            sizes = room[entry.file, entry.rule, entry.id]
            fit = next((size for size in sizes if size >= entry.size), None)
            if fit is None or finding.category == "tool":
                found.append(finding)
            else:
                sizes.remove(fit)
        return found


def entries(
    findings: Iterable[Finding], documents: Mapping[str | None, Document], path: Path
) -> list[tuple[Finding, _Entry]]:
    """Pair each finding with its entry, which names the file from the baseline's folder."""
    made = []
    for each in findings:
        document = documents.get(each.file)
        file = os.path.relpath(document.path, path.parent) if document and document.path else ""
        entry = _Entry(
            file=file.replace(os.sep, "/"),
            rule=each.rule,
            id=fingerprint(each, document),
            size=_size(each),
        )
        made.append((each, entry))
    return made


def fingerprint(finding: Finding, document: Document | None) -> str:
    """A hash that identifies a finding. It covers no secret, as a short one could be guessed."""
    line = document.line(finding) if document else ""
    if finding.rule == "too-complex":
        line = finding.message.partition(" has ")[0]
    elif finding.rule in ("F401", "import-cycle") or not line:  # several names may share a line
        line = re.sub(r"\d+(\.\d+)?|, and so were.*|, in a knot.*|, under.*", "", finding.message)
    return hashlib.sha256("".join(line.split()).encode(errors="replace")).hexdigest()[:16]


def read(path: Path) -> Baseline:
    try:
        with open_regular(Path(os.path.realpath(path))) as file:
            data = json.loads(file.read(_MAX_SIZE))
        if not (isinstance(data, dict) and data.get("version", 0) > VERSION):
            return Baseline.model_validate(data)
    except OSError as error:
        problem = f"cannot read the baseline {path}: {error.strerror}"
    except (ValueError, TypeError, RecursionError):
        problem = f"{path} is not a baseline, or has a merge conflict"
    else:
        problem = f"the baseline {path} is from a later kpool"
    raise InvalidRequest(f"{problem}; {_REMEDY}")


def is_baseline(path: Path) -> bool:
    """Whether the file starts as a baseline does, even with a merge conflict further down."""
    with contextlib.suppress(OSError), open_regular(path.resolve()) as file:
        return bool(re.match(rb'\W*"version": \d+,.*"findings"', file.read(4096), re.DOTALL))
    return False


def save(
    path: Path,
    found: Sequence[tuple[Finding, _Entry]],
    reviewed: Sequence[Path],
    duplicated: float,
    documented: float | None,
) -> Baseline:
    """Write the baseline, and keep its entries for files outside the `reviewed` paths."""
    if failed := [finding for finding, _ in found if finding.category == "tool"]:
        raise ToolFailed(f"the baseline is not written, as {failed[0].message}")
    places = ((each, Path(os.path.normpath(path.parent / each.file))) for each in _saved(path))
    kept = [
        each for each, at in places if at.exists() and not any(map(at.is_relative_to, reviewed))
    ]
    findings = [*kept, *(entry for _, entry in found)]
    made = Baseline(
        version=VERSION, findings=findings, duplicated=duplicated, documented=documented
    )
    _write(path, made)
    return made


def _saved(path: Path) -> list[_Entry]:
    """The entries saved so far. A damaged baseline may be overwritten, but no other file."""
    if not (os.path.exists(path) and os.path.getsize(path)):
        return []
    try:
        return read(path).findings
    except InvalidRequest:
        if is_baseline(path):
            return []
    raise InvalidRequest(f"{path} is not a baseline, and is left as it is; name another file")


def _write(path: Path, baseline: Baseline) -> None:
    """Write one finding on each line, so that the file merges well."""
    ordered = sorted(baseline.findings, key=lambda each: (each.file, each.rule, each.id, each.size))
    lines = ",\n".join(
        f"  {json.dumps(each.model_dump(exclude_defaults=True))}" for each in ordered
    )
    head = json.dumps(baseline.model_dump(exclude={"findings"}))[:-1]
    Destination(str(path)).write(f'{head}, "findings": [\n{lines}\n]}}\n'.encode())


def _size(finding: Finding) -> float:
    measure = re.search(r"(complexity of|index is) (\d+(?:\.\d+)?)", finding.message)
    sign = {"too-complex": 1, "hard-to-maintain": -1}.get(finding.rule)
    return sign * float(measure[2]) if measure and sign else 0
