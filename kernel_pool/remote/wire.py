"""Requests to a gateway, with its errors raised as a local pool would raise them."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

import httpx2

from ..errors import Closed, InvalidRequest, KernelPoolError, Unreachable
from ..service.refusals import error_of

RETRY_FOR = 30
_CONNECT_TIMEOUT = 10


class Wire:
    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, _ = parts.hostname, parts.port
        except (ValueError, TypeError):
            parts, host = urlsplit(""), None
        if parts.scheme not in ("http", "https") or not host:
            raise InvalidRequest("the address must be like http://127.0.0.1:8877")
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
        """The JSON of the answer. Bytes go as they are."""
        with self.stream(method, path, body, None, **query) as response:
            return json.loads(data) if (data := response.read()) else None

    def insist(self, method: str, path: str, body: Any, wait: float, **query: Any) -> Any:
        """For a request that is safe to repeat, and is answered within `wait` seconds."""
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
        return Unreachable(f"{self.url} does not answer as a gateway does ({sign}); check it")
