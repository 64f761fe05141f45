"""The pool that `connect` returns, and its HTTP connection to the gateway."""

import contextlib
import json
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

import httpx2
from pydantic import TypeAdapter

from ..errors import Closed, InvalidRequest, KernelPoolError, PoolBusy, Unreachable
from ..policy import Policy
from ..service.refusals import error_of
from ..session.monitor import Stats
from ..session.session import QUEUE_TIMEOUT
from .session import RemoteSession

_GRANTS = {"network", "allow_hosts", "read", "write", "workdir", "env"}

RETRY_FOR = 30
_CONNECT_TIMEOUT = 10


class RemotePool:
    """The pool of a gateway. Several threads may use it. `hooks` names the server's hooks."""

    def __init__(self, url: str, token: str | None) -> None:
        self._http = Connection(url, token)
        try:
            about = self._http.call("GET", "/api")
            if not isinstance(about, dict) or "policy" not in about:
                raise Unreachable(f"{self._http.url} is another kind of server; check the address")
        except BaseException:
            self._http.close()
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
        """Return once the gateway answers, which it does only when its warm kernels are up."""
        self._http.call("GET", "/api")

    def stats(self) -> Stats:
        """The figures of the whole server, not only of this client."""
        return TypeAdapter(Stats).validate_python(self._http.call("GET", "/api/stats"))

    def close(self) -> None:
        """Close the unnamed sessions that were opened here. Named ones stay, to be found again."""
        with contextlib.suppress(Unreachable, Closed):
            for session in [*self._unnamed.values()]:
                session.close()
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, path: str, body: dict[str, Any] | None, timeout: float | None) -> RemoteSession:
        """Open a session. The server has no queue for sessions, so this retries while it
        is full.
        """
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidRequest(f"timeout is {timeout!r}; give seconds to wait, or None")
        began, pause = time.monotonic(), 0.02
        while True:
            try:
                session = self._wrap(self._http.call("POST", path, body))
            except PoolBusy:
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise
                time.sleep(pause := min(2 * pause, 0.5))
            else:
                if session.name is None:
                    self._unnamed[session.id] = session
                return session

    def _wrap(self, info: dict[str, Any]) -> RemoteSession:
        """The `RemoteSession` for a server's description, which is the same object each time."""
        made = RemoteSession(self, info, policy_from(info["policy"]))
        return self._known.setdefault(made.id, made)


def policy_from(fields: dict[str, Any]) -> Policy:
    """A server's policy, less any fields that only a later version knows."""
    return Policy(**{name: value for name, value in fields.items() if name in Policy.model_fields})


class Connection:
    """Sends requests to a gateway, and raises its errors as a local pool would."""

    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, _ = parts.hostname, parts.port
        except (ValueError, TypeError):
            parts, host = urlsplit(""), None
        if parts.scheme not in ("http", "https") or not host:
            raise InvalidRequest("the gateway's address must have the form http://127.0.0.1:8877")
        token = token or parse_qs(parts.query).get("token", [os.environ.get("KPOOL_TOKEN")])[0]
        token = token.strip() if isinstance(token, str) else ""
        if not (token and token.isascii() and token.isprintable()):
            raise InvalidRequest(
                "a gateway needs its token; pass the one that `kpool serve` printed"
            )
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._client = httpx2.Client(
            base_url=self.url,
            headers={"authorization": f"token {token}"},
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=30),
            trust_env=host not in ("localhost", "127.0.0.1", "::1"),  # no proxy gets that token
        )

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Send `body` as JSON, or as it is if it is bytes, and return the answer's JSON."""
        with self.stream(method, path, body, None, **query) as response:
            return json.loads(data) if (data := response.read()) else None

    def call_with_retries(
        self, method: str, path: str, body: Any, wait: float, **query: Any
    ) -> Any:
        """As `call`, for a request that is safe to repeat and is answered within `wait` seconds."""
        failing_since = None
        while True:
            try:
                with self.stream(method, path, body, wait + 40, wait=wait, **query) as response:
                    return json.loads(response.read())
            except Unreachable:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > RETRY_FOR:
                    raise
                time.sleep(0.2)

    @contextlib.contextmanager
    def stream(
        self, method: str, path: str, body: Any = None, limit: float | None = None, **query: Any
    ) -> Iterator[httpx2.Response]:
        if self._client.is_closed:
            raise Closed("the pool is closed; connect again")
        try:
            content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"an argument cannot be sent: {error}") from None
        params = {name: value for name, value in query.items() if value is not None}
        timeout = httpx2.Timeout(limit, connect=_CONNECT_TIMEOUT)
        try:
            with self._client.stream(
                method, path, content=content, params=params, timeout=timeout
            ) as response:
                if not response.is_success:
                    raise self._error(response)
                yield response
        except httpx2.TransportError as error:
            if self._client.is_closed:
                raise Closed("the pool was closed during this call") from None
            why = str(error) or type(error).__name__
            raise Unreachable(f"{self.url} does not answer ({why}); start `kpool serve`") from None
        except json.JSONDecodeError:
            raise self._not_a_gateway("no JSON") from None

    def close(self) -> None:
        self._client.close()

    def _error(self, response: httpx2.Response) -> KernelPoolError:
        try:
            return error_of(json.loads(response.read()))
        except (ValueError, KeyError, TypeError):
            return self._not_a_gateway(f"status {response.status_code}")

    def _not_a_gateway(self, sign: str) -> KernelPoolError:
        return Unreachable(
            f"{self.url} does not answer as a gateway does ({sign}); check the address"
        )
