"""The HTTP connection to a gateway."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

import httpx2

from ..errors import Closed, InvalidRequest, KernelPoolError, Unreachable
from ..service.refusals import error_of

RETRY_FOR = 30
CONNECT_TIMEOUT = 10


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
        settings: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"authorization": f"token {token}"},
            "limits": httpx2.Limits(max_connections=None, keepalive_expiry=30),
            "trust_env": host not in ("localhost", "127.0.0.1", "::1"),  # no proxy gets that token
        }
        settings["verify"] = httpx2.create_ssl_context(trust_env=settings["trust_env"])
        self._client, self._blocking = httpx2.AsyncClient(**settings), httpx2.Client(**settings)

    async def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Send `body` as JSON, or as it is if it yields bytes, and return the answer's JSON."""
        async with self.stream(method, path, body, None, **query) as response:
            return json.loads(data) if (data := await response.aread()) else None

    def call_now(self, method: str, path: str) -> Any:
        """As `call`, for what a local pool tells with no `await`. The server answers at once."""
        with self._translating():
            response = self._blocking.request(method, path, timeout=_timeout(RETRY_FOR))
            if not response.is_success:
                raise self._error(response)
            return json.loads(response.content) if response.content else None

    async def call_with_retries(
        self, method: str, path: str, body: Any, wait: float, **query: Any
    ) -> Any:
        """As `call`, for a request that is safe to repeat and is answered within `wait` seconds."""
        failing_since = None
        while True:
            try:
                async with self.stream(method, path, body, wait + 40, wait=wait, **query) as answer:
                    return json.loads(await answer.aread())
            except Unreachable:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > RETRY_FOR:
                    raise
                await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, body: Any = None, limit: float | None = None, **query: Any
    ) -> AsyncIterator[httpx2.Response]:
        try:
            is_raw = body is None or isinstance(body, AsyncIterator)
            content = body if is_raw else json.dumps(body).encode()
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"an argument cannot be sent: {error}") from None
        params = {name: value for name, value in query.items() if value is not None}
        with self._translating():
            async with self._client.stream(
                method, path, content=content, params=params, timeout=_timeout(limit)
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._error(response)
                yield response

    async def close(self) -> None:
        self.close_unused()
        await self._client.aclose()

    def close_unused(self) -> None:
        """Close a connection on which nothing has been awaited."""
        self._blocking.close()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        if self._blocking.is_closed:
            raise Closed("the pool is closed; connect again")
        try:
            yield
        except httpx2.TransportError as error:
            if self._blocking.is_closed:
                raise Closed("the pool was closed during this call") from None
            why = str(error) or type(error).__name__
            raise Unreachable(f"{self.url} does not answer ({why}); start `kpool serve`") from None
        except json.JSONDecodeError:
            raise self._not_a_gateway("no JSON") from None

    def _error(self, response: httpx2.Response) -> KernelPoolError:
        try:
            return error_of(json.loads(response.content))
        except (ValueError, KeyError, TypeError):
            return self._not_a_gateway(f"status {response.status_code}")

    def _not_a_gateway(self, sign: str) -> KernelPoolError:
        return Unreachable(
            f"{self.url} does not answer as a gateway does ({sign}); check the address"
        )


def _timeout(limit: float | None) -> httpx2.Timeout:
    return httpx2.Timeout(limit, connect=CONNECT_TIMEOUT)
