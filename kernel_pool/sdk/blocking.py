"""Lets blocking code run async work on the pool or session that it holds."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..pool.blocking import Pool
from ..session.blocking import Session

T = TypeVar("T")


def run_async(
    owner: Pool | Session,
    work: Callable[[Any, Callable[[Any], None]], Coroutine[Any, Any, T]],
    on_item: Callable[[Any], object] | None = None,
) -> T:
    """Run `work(async_owner, put)` on the pool's own thread, and wait for what it returns.

    `async_owner` is the `AsyncPool` behind a `Pool`, or the `AsyncSession` behind a `Session`.
    Each item that the work gives to `put` is passed to `on_item` on the calling thread. If that
    raises, or Ctrl-C comes, the work is cancelled.
    """
    inner = owner._pool if isinstance(owner, Pool) else owner._session
    return owner._portal.call(lambda put: work(inner, put), on_item)
