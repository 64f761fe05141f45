"""Compares a cell's outputs with those that it was saved with."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InvalidRequest
from ..formats.terminal import without_colour
from .parameters.values import read_file

Sanitizer = tuple[re.Pattern[str], str]

_SHOWN, _WIDTH, _DIFFED = 24, 160, 400
_NUMBER = r"(?<![\w.])\d+(?:[.,]\d+)?(?:e[+-]?\d+)?"
_DURATION = rf"{_NUMBER} ?(?:[nµμum]?s|secs?|(?:milli|micro)?seconds?|min(?:ute)?s?)\b"
_TIMED = (
    r"(?:^time|\b(?:took|elapsed|(?:run|wall|cpu|execution|elapsed|total|training|fit) ?time|"
    r"time taken|(?:done|ran \d+ tests?|passed|finished|completed?|computed|loaded|trained) in))"
)
_CHANGEABLE = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"(?<=\bat )0x[0-9a-fA-F]+|\b0x[0-9a-fA-F]{12}\b", "0x…"),
        (r"^(CPU times|Wall time): .*", r"\1: …"),
        (r"^.* per loop \(mean ± std\. dev\. of .*", "… per loop"),
        (r"^The slowest run took .*\n", ""),
        (r"\[[\d:]+(<[\d:?]+)?, *[\d.?]+\w*/\w+", "[…"),  # tqdm
        (rf"(?:{_DURATION} )?{_DURATION}/(step|epoch|it|sample)\b", r"… s/\1"),
        (rf"(?i)({_TIMED}[:=]? *){_DURATION}", r"\1… s"),
        (rf"(?i)(\belapsed(?: time)?[:=]? *)(?:\d+:)*{_NUMBER}", r"\1…"),
        (r"(/[\w.-]+)*/ipykernel_\d+/\d+\.py|<ipython-input-\d+-\w+>", "<cell>"),
        (r"\bT_[0-9a-f]{5}", "T_…"),  # pandas' styled tables
        (r"\bsk-(container|estimator)-id-\d+", r"sk-\1-id"),
    )
]


def read_sanitizers(path: str) -> list[Sanitizer]:
    """Read nbval's rules: pairs of a `regex:` line and a `replace:` line, among any others."""
    lines, found = [*read_file(path).split("\n"), ""], []
    for index, line in enumerate(lines):
        if not line.startswith("regex:"):
            continue
        try:
            if not lines[index + 1].startswith("replace:"):
                raise re.error("the next line must start with `replace:`")
            pattern = re.compile(line.removeprefix("regex:").removeprefix(" "))
            replacement = lines[index + 1].removeprefix("replace:").removeprefix(" ")
            pattern.sub(replacement, "")
        except (re.error, IndexError) as error:
            raise InvalidRequest(f"{path}, line {index + 1}: {error}; correct it") from None
        found.append((pattern, replacement))
    if not found:
        raise InvalidRequest(f"{path} has no rule; write lines of `regex: …` and `replace: …`")
    return found


def difference(
    saved: Sequence[dict[str, Any]], new: Sequence[dict[str, Any]], rules: Sequence[Sanitizer]
) -> list[str]:
    """The lines of a short diff between saved and new outputs, or none if they agree."""
    for plain_only in (True, False):  # a table's HTML would only repeat its text, at length
        before, after = (list(_lines(each, rules, plain_only)) for each in (saved, new))
        if before != after:
            return _diff(before, after)
    return []


def _diff(before: list[str], after: list[str]) -> list[str]:
    pairs = zip(before, after, strict=False)
    same = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(before), len(after)))
    window = slice(max(0, same - 2), same + _DIFFED)  # difflib is quadratic
    found = list(difflib.unified_diff(before[window], after[window], n=2, lineterm=""))[3:]
    start = 0
    if same < min(len(before), len(after)):  # show the part of a long line that differs
        pairs = zip(before[same], after[same], strict=False)
        column = next((i for i, (a, b) in enumerate(pairs) if a != b), len(before[same]))
        start = max(0, min(column, len(after[same])) - _WIDTH // 2) if column > _WIDTH - 20 else 0
    lines = ["…" if line[0] == "@" else _cut(line, start) for line in found[:_SHOWN]]
    return lines + ([f"… and {len(found) - _SHOWN} more lines"] if found[_SHOWN:] else [])


def _cut(line: str, start: int) -> str:
    start = start if len(line) > _WIDTH else 0
    text = line[1:][start : start + _WIDTH]
    text = re.sub(r" +$", lambda spaces: "·" * len(spaces[0]), text) if line[0] != " " else text
    return f"{line[0]} {'…' * bool(start)}{text}{'…' * (len(line) > start + _WIDTH + 1)}"


def _lines(
    outputs: Sequence[dict[str, Any]], rules: Sequence[Sanitizer], plain_only: bool
) -> Iterator[str]:
    for label, text in _parts(outputs, plain_only):
        text = without_colour(text).replace("\r\n", "\n")
        for pattern, replacement in (*rules, *_CHANGEABLE):
            text = pattern.sub(replacement, text)
        yield f"[{label}]"
        yield from text.removesuffix("\n").split("\n")


def _parts(outputs: Sequence[dict[str, Any]], plain_only: bool) -> Iterator[tuple[str, str]]:
    """The label and text of each output. A stream counts as one, since timing decides its cuts."""
    for name in ("stdout", "stderr"):
        if text := "".join(_text(o.get("text", "")) for o in outputs if o.get("name") == name):
            yield name, _as_shown(text)
    for output in outputs:
        if output.get("output_type") == "error":
            yield "error", f"{output.get('ename')}: {output.get('evalue')}"
        data = output.get("data")
        for mime, value in sorted(data.items()) if isinstance(data, dict) else ():
            if mime == "text/plain":
                yield "output", _text(value)
            elif not plain_only and not mime.startswith(("image/", "application/vnd.jupyter.")):
                as_json = mime.endswith("json")
                yield mime, json.dumps(value, indent=1, sort_keys=True) if as_json else _text(value)


def _text(value: Any) -> str:
    return "".join(map(str, value)) if isinstance(value, list) else str(value)


def _as_shown(text: str) -> str:
    """The text as a terminal shows it, after backspaces and carriage returns."""
    if "\b" in text:
        kept: list[str] = []
        for character in text:
            if character != "\b":
                kept.append(character)
            elif kept and kept[-1] != "\n":
                kept.pop()
        text = "".join(kept)
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
