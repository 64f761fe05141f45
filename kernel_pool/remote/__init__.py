"""A pool that a gateway runs, with the methods of a local one."""

from typing import TYPE_CHECKING

from .. import plugins

if TYPE_CHECKING:
    from .blocking import RemotePool


def connect(url: str, token: str | None = None) -> "RemotePool":
    """Use the pool of a `kpool serve`. The token may also be in the URL, or in `KPOOL_TOKEN`.

    With `async with`, the pool and its sessions are asynchronous.
    """
    plugins.require_extra("gateway", "connect()", "httpx2")
    from .blocking import RemotePool

    return RemotePool(url, token)
