"""The hook `redact`."""

from collections.abc import Iterable

from kernel_pool.sdk import MaskingHook

from .base import words


class Redact(MaskingHook):
    """Masks what looks like a secret, these `values`, and granted variables named like secrets."""

    name = "redact"
    timeout = 60

    def __init__(self, values: Iterable[str] = ()) -> None:
        super().__init__(words(values, "values"))
