"""The last few cells of a server, for its status page."""

import itertools
import time
from collections import deque
from typing import Any

from ..formats.output_text import Page
from ..result import Result
from ..session.session import AsyncSession

_KEPT = 50
_TEXT = 2000
_IMAGE = 400_000


class Recent:
    """Each is cut short."""

    def __init__(self) -> None:
        self._cells: deque[dict[str, Any]] = deque(maxlen=_KEPT)
        self._numbers = itertools.count(1)

    def add(self, session: AsyncSession, code: str, result: Result) -> None:
        outputs = result.outputs
        page = Page(each_at_most=_TEXT)
        for output in outputs if len(outputs) <= 20 else [*outputs[:10], *outputs[-10:]]:
            page.add(output)
        small = (image for image in page.images if len(image.data) <= _IMAGE)
        cell = {
            "number": next(self._numbers),
            "time": time.time(),
            "session": session.id,
            "name": session.name,
            "language": session.language,
            "code": code[:_TEXT].encode(errors="replace").decode(),
            "status": result.status,
            "message": result.message[:_TEXT],
            "wall_ms": result.usage.wall_ms,
            "text": page.text[-_TEXT:],
            "images": [{"mime": each.mime, "data": each.data} for each in small][-1:],
        }
        self._cells.append(cell)

    def after(self, number: int) -> list[dict[str, Any]]:
        return [cell for cell in self._cells if cell["number"] > number]
