"""`--until` and `--skip-tag`: chooses the cells of a notebook that run."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..errors import InvalidRequest, did_you_mean
from ..formats.notebook_file import Notebook
from .conventions import Step

_LISTED, _LONGEST_NAME = 12, 64


class Selection:
    """Make it before the parameters are injected, since cells are numbered as in the file."""

    def __init__(
        self, notebook: Notebook, until: int | str | None, skip_tags: Collection[str]
    ) -> None:
        """Raises InvalidRequest unless `until` is None or names exactly one cell."""
        self._notebook, self._cells = notebook, [*notebook["cells"]]
        self._skip_tags = frozenset(skip_tags)
        self.notices: list[str] = []
        self._last = len(self._cells) if until is None else self._find(until)

    def split(self, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """The steps to run, and those to leave out."""
        chosen, left_out = [], []
        for step in steps:
            (chosen if self._includes(step) else left_out).append(step)
        return chosen, left_out

    def _includes(self, step: Step) -> bool:
        if step.number:
            return step.number <= self._last and self._skip_tags.isdisjoint(_tags(step.cell))
        # The injected parameters go with the cell above them, even if that is skipped.
        cells = self._notebook["cells"]
        above = next(n for n, cell in enumerate(cells) if cell is step.cell)
        return not above or any(cell is cells[above - 1] for cell in self._cells[: self._last])

    def _find(self, until: int | str) -> int:
        cells = enumerate(self._cells, 1)
        named = [n for n, cell in cells if until in (cell.get("id"), *_tags(cell))]
        number = int(until) if re.fullmatch(r"[0-9]{1,9}", str(until)) else 0
        if 1 <= number <= len(self._cells):
            # The number has to win, since nbstripout gives every cell an id such as "3".
            if others := [each for each in named if each != number]:
                self.notices.append(
                    f"stops at cell number {number}, not at {cell_list(others)} "
                    f"with the id or tag {until!r}"
                )
            return number
        if len(named) > 1:
            raise InvalidRequest(
                f"{until!r:.80} names its {cell_list(named)}; give --until one of those numbers"
            )
        if not named:
            raise InvalidRequest(self._unknown(until))
        return named[0]

    def _unknown(self, until: int | str) -> str:
        tags = tags_in(self._notebook)
        ids = [cell["id"] for cell in self._cells if isinstance(cell.get("id"), str)]
        if not self._cells:
            return "it has no cells; leave out --until"
        choices = [f"a number from 1 to {len(self._cells)}"]
        choices += [f"a tag ({_some(tags)})"] if tags else []
        choices += [f"an id ({_some(ids)})"] if ids else []
        near = did_you_mean(str(until)[:_LONGEST_NAME], tags)
        return f"it has no cell {until!r:.80}{near}; give --until {' or '.join(choices)}"


def tags_in(notebook: Notebook) -> list[str]:
    return [*dict.fromkeys(tag for cell in notebook["cells"] for tag in _tags(cell))]


def check_tags(wanted: Iterable[str], known: Collection[str]) -> None:
    """Refuse a tag that is not `known`, which means that no notebook of the run has it."""
    for tag in wanted:
        if tag not in known:
            near = did_you_mean(tag[:_LONGEST_NAME], known)
            remedy = f"give --skip-tag one of {_some(sorted(known))}"
            remedy = remedy if known else "no cell has any, so tag one or leave out --skip-tag"
            raise InvalidRequest(f"unknown tag {tag!r:.80}{near}; {remedy}")


def cell_list(numbers: Sequence[int]) -> str:
    return f"cell{'s' * (len(numbers) > 1)} {_some([*map(str, numbers)])}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if names[_LISTED:] else ""
    return ", ".join(name[:_LONGEST_NAME] for name in names[:_LISTED]) + more


def _tags(cell: dict[str, Any]) -> list[str]:
    return [tag for tag in cell["metadata"].get("tags", ()) if isinstance(tag, str)]
