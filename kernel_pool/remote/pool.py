"""The pool that `connect` returns."""

import contextlib
import time
import weakref
from typing import Any, Self

from pydantic import TypeAdapter

from ..errors import Closed, InvalidRequest, PoolBusy, Unreachable
from ..policy import Policy
from ..session.monitor import Stats
from ..session.session import QUEUE_TIMEOUT
from .session import RemoteSession
from .wire import Wire

_GRANTS = {"network", "allow_hosts", "read", "write", "workdir", "env"}


class RemotePool:
    """Safe to use from several threads. `hooks` has the names of the server's."""

    def __init__(self, url: str, token: str | None) -> None:
        self._wire = Wire(url, token)
        try:
            about = self._wire.call("GET", "/api")
            if not isinstance(about, dict) or "policy" not in about:
                raise Unreachable(f"{self._wire.url} is another kind of server; check the address")
        except BaseException:
            self._wire.close()
            raise
        self.policy = policy_from(about["policy"])
        self.preload, self.hooks = tuple(about["preload"]), tuple(about["hooks"])
        self.warm: int = about["warm"]
        self.max_sessions: int = about["max_sessions"]
        self._rich: list[str] = about["rich"]
        self._known: weakref.WeakValueDictionary[str, RemoteSession] = weakref.WeakValueDictionary()
        self._unnamed: dict[str, RemoteSession] = {}  # that were opened here

    def session(
        self,
        language: str | None = None,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        timeout: float | None = QUEUE_TIMEOUT,
    ) -> RemoteSession:
        """As `Pool.session`. A `policy` can only tighten the server's. It has the grants that it
        names, and the server's value of any other field that it leaves unset.
        """
        if not isinstance(policy, Policy | None):
            raise InvalidRequest(f"policy must be a Policy, not {type(policy).__name__}")
        fields = policy and policy.model_dump(
            mode="json", include=policy.model_fields_set | _GRANTS
        )
        return self._open(
            "/api/sessions", {"language": language, "name": name, "policy": fields}, timeout
        )

    def wait_ready(self) -> None:
        """A gateway answers only once its warm kernels are up."""
        self._wire.call("GET", "/api")

    def stats(self) -> Stats:
        """Of the whole server."""
        return TypeAdapter(Stats).validate_python(self._wire.call("GET", "/api/stats"))

    def close(self) -> None:
        """Close the unnamed sessions that were opened here. Named ones stay, to be found again."""
        with contextlib.suppress(Unreachable, Closed):
            for session in [*self._unnamed.values()]:
                session.close()
        self._wire.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, path: str, body: dict[str, Any], timeout: float | None) -> RemoteSession:
        """The server has no queue for sessions, so the waiting is done here."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout is {timeout!r}; give seconds to wait, or None")
        began, pause = time.monotonic(), 0.02
        while True:
            try:
                session = self._wrap(self._wire.call("POST", path, body))
            except PoolBusy:
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise
                time.sleep(pause := min(2 * pause, 0.5))
            else:
                if body["name"] is None:
                    self._unnamed[session.id] = session
                return session

    def _wrap(self, info: dict[str, Any]) -> RemoteSession:
        """The same one each time."""
        made = RemoteSession(self, info, policy_from(info["policy"]))
        return self._known.setdefault(made.id, made)


def policy_from(fields: dict[str, Any]) -> Policy:
    """A later server may have more fields."""
    return Policy(**{name: value for name, value in fields.items() if name in Policy.model_fields})
