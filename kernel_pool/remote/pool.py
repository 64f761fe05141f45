"""`AsyncRemotePool`: the pool of a gateway, with the methods of `AsyncPool`."""

import asyncio
import contextlib
import time
import weakref
from typing import Any, Self

from pydantic import TypeAdapter

from ..errors import Closed, InvalidRequest, PoolBusy, Unreachable
from ..policy import Policy
from ..pool.pool import _Opening
from ..session.monitor import Stats
from ..session.session import QUEUE_TIMEOUT
from .connection import Connection
from .session import AsyncRemoteSession

_GRANTS = {"network", "allow_hosts", "read", "write", "workdir", "env"}


class AsyncRemotePool:
    """The pool of a gateway. `hooks` names the server's hooks."""

    def __init__(self, url: str, token: str | None) -> None:
        self._http = Connection(url, token)
        try:
            about = self._http.call_now("GET", "/api")
            if not isinstance(about, dict) or "policy" not in about:
                raise Unreachable(f"{self._http.url} is another kind of server; check the address")
        except BaseException:
            self._http.close_unused()
            raise
        self.policy = policy_from(about["policy"])
        self.preload, self.hooks = tuple(about["preload"]), tuple(about["hooks"])
        self.warm: int = about["warm"]
        self.max_sessions: int = about["max_sessions"]
        self._rich: list[str] = about["rich"]
        self._known: weakref.WeakValueDictionary[str, AsyncRemoteSession] = (
            weakref.WeakValueDictionary()
        )
        self._unnamed: dict[str, AsyncRemoteSession] = {}  # that were opened here

    def session(
        self,
        language: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> _Opening:
        """As `AsyncPool.session`. A `policy` can only tighten the server's. It has the grants
        that it names, and the server's value of any other field that it leaves unset.
        """
        if not isinstance(policy, Policy | None):
            raise InvalidRequest(f"policy must be a Policy, not {type(policy).__name__}")
        fields = policy and policy.model_dump(
            mode="json", include=policy.model_fields_set | _GRANTS
        )
        body = {"language": language, "name": name, "policy": fields}
        opening: Any = self._open("/api/sessions", body, timeout)
        return _Opening(opening)

    async def wait_ready(self) -> None:
        """Return once the gateway answers, which it does only when its warm kernels are up."""
        await self._http.call("GET", "/api")

    def stats(self) -> Stats:
        """The figures of the whole server, not only of this client."""
        return TypeAdapter(Stats).validate_python(self._http.call_now("GET", "/api/stats"))

    async def close(self) -> None:
        """Close the unnamed sessions that were opened here. Named ones stay, to be found again."""
        with contextlib.suppress(Unreachable, Closed):
            for session in [*self._unnamed.values()]:
                await session.close()
        await self._http.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(
        self, path: str, body: dict[str, Any] | None, timeout: float | None
    ) -> AsyncRemoteSession:
        """Open a session. The server has no queue for sessions, so this retries while it
        is full.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout is {timeout!r}; give seconds to wait, or None")
        began, pause = time.monotonic(), 0.02
        while True:
            try:
                session = self._wrap(await self._http.call("POST", path, body))
            except PoolBusy:
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise
                await asyncio.sleep(pause := min(2 * pause, 0.5))
            else:
                if session.name is None:
                    self._unnamed[session.id] = session
                return session

    def _wrap(self, info: dict[str, Any]) -> AsyncRemoteSession:
        """The session for a server's description, which is the same object each time."""
        made = AsyncRemoteSession(self, info, policy_from(info["policy"]))
        return self._known.setdefault(made.id, made)


def policy_from(fields: dict[str, Any]) -> Policy:
    """A server's policy, less any fields that only a later version knows."""
    return Policy(**{name: value for name, value in fields.items() if name in Policy.model_fields})
