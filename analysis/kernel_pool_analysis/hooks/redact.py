"""The hook `redact`."""

from collections.abc import Iterable

from kernel_pool.errors import InvalidRequest
from kernel_pool.hooks import Cell
from kernel_pool.masking import SHORTEST, granted
from kernel_pool.masking.outputs import Masker

from .base import words

_GRANTED_KEPT = 256


class Redact(Masker):
    """Masks what looks like a secret, these `values`, and granted variables named like secrets."""

    name = "redact"
    timeout = 60

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._given = words(values, "values")
        if any(len(value.strip()) < SHORTEST for value in self._given):
            raise InvalidRequest(
                f"a value of under {SHORTEST} characters is too short to hide; leave it out"
            )
        super().__init__(self._given, by_shape=True)

    async def before_cell(self, cell: Cell) -> None:
        if new := [each for each in granted(cell.session.policy.env) if each not in self._secrets]:
            earlier = self._secrets[len(self._given) :][-_GRANTED_KEPT:]
            self._secrets = (*self._given, *earlier, *new)
