"""Lays out parameters or arguments in a new order, so that each keeps its comment."""

from collections.abc import Sequence
from typing import Any

import libcst as cst

_SPACE = cst.SimpleWhitespace(" ")


def laid_out(old: Sequence[Any], new: Sequence[Any], opening: Any) -> list[Any]:
    """Each place keeps its comma and line break. `opening` is what follows the bracket."""
    if not old:
        return list(new)
    is_stacked = isinstance(opening, cst.ParenthesizedWhitespace) and _has_comma(old[-1])
    is_stacked &= isinstance(_gap(old[-1]), cst.ParenthesizedWhitespace)
    gaps = [_gap(each) for each in old[:-1]]
    spare = gaps[-1] if gaps else opening if is_stacked else _SPACE
    gaps += [spare] * (len(new) - len(old)) + [_gap(old[-1])]
    found = []
    for item, gap in zip(new, gaps, strict=True):
        gap = _with_comments_of(_gap(item), gap)
        has_comma = len(found) < len(new) - 1 or _has_comma(old[-1])
        comma = cst.Comma(whitespace_after=gap) if has_comma else cst.MaybeSentinel.DEFAULT
        changes: dict[str, Any] = {"comma": comma}
        if field := _last_field(item):
            changes[field] = cst.SimpleWhitespace("") if has_comma else gap
        found.append(item.with_changes(**changes))
    return found


def _has_comma(item: Any) -> bool:
    return isinstance(item.comma, cst.Comma)


def _last_field(item: Any) -> str | None:
    fields = ("whitespace_after_param", "whitespace_after_arg")
    return next((field for field in fields if hasattr(item, field)), None)


def _gap(item: Any) -> Any:
    """The white space and comments that follow it."""
    field = _last_field(item)
    last = getattr(item, field) if field else cst.SimpleWhitespace("")
    if isinstance(last, cst.ParenthesizedWhitespace) or not _has_comma(item):
        return last
    return item.comma.whitespace_after


def _with_comments_of(own: Any, gap: Any) -> Any:
    is_broken = isinstance(own, cst.ParenthesizedWhitespace)
    if isinstance(gap, cst.ParenthesizedWhitespace):
        source = own if is_broken else cst.ParenthesizedWhitespace()
        return gap.with_changes(first_line=source.first_line, empty_lines=source.empty_lines)
    return own if is_broken and (own.first_line.comment or own.empty_lines) else gap
