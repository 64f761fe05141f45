"""The checks that every request must pass before any route sees it."""

import asyncio
import hmac
import json
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InvalidRequest, KernelPoolError, PoolBusy
from ..service import refusals
from ..service.refusals import Forbidden, TooLarge, Unauthorized

MAX_OPEN = 2048  # requests and WebSockets
_BODIES = 16  # times the largest, held at once
_BODY_TIMEOUT = 120
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?")
_UPLOAD = re.compile(r"/api/sessions/[^/]+/files/.*", re.DOTALL)
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


class AnyText(JSONResponse):
    """A JSON response that can hold half a surrogate pair, as a client's JSON can."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def response_for(error: KernelPoolError) -> JSONResponse:
    status = refusals.status_of(error)
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    return AnyText(refusals.body_of(error), status, headers)


def checked_origin(url: str) -> str:
    try:
        parts = urlsplit(url.lower())
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.path.strip("/"):
        raise InvalidRequest(f"--origin cannot be {url!r}: write it as https://HOST[:PORT]")
    return f"{parts.scheme}://{parts.netloc}"


class Guard:
    def __init__(self, app: ASGIApp, token: str, origins: Iterable[str], max_body: int) -> None:
        self._app, self._token, self._max_body = app, token.encode(), max_body
        self._origins = set(origins)
        self._hosts = {urlsplit(origin).netloc for origin in self._origins}
        self._open = self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *_HEADERS]}
            await send(message)

        chunks: list[bytes] = []
        is_read = scope["type"] == "http" and not _is_upload(scope)
        self._open += 1
        try:
            try:
                self._check(HTTPConnection(scope))
                if is_read and not await self._read(receive, chunks):
                    return
            except KernelPoolError as error:
                await response_for(error)(scope, receive, send_with_headers)
                return
            if is_read:
                scope, receive = _as_json(scope), _replaying(b"".join(chunks), receive)
            await self._app(scope, receive, send_with_headers)
        finally:
            self._open -= 1
            self._held -= sum(map(len, chunks))

    def _check(self, request: HTTPConnection) -> None:
        host = request.headers.get("host", "").lower()
        if not (_LOOPBACK.fullmatch(host) or host in self._hosts):
            raise Forbidden("this Host is not the server's; use localhost, or add it with --origin")
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", *self._origins):
            raise Forbidden(
                "a page of another origin may not call this server; allow it with --origin"
            )
        if request.scope["path"] != "/healthz" and not self._has_token(request):
            raise Unauthorized(
                "the token is missing or wrong; send the server's as `Authorization: token TOKEN`"
            )
        if self._open > MAX_OPEN:
            raise PoolBusy(f"{MAX_OPEN:,} requests are open; try again later")
        length = request.headers.get("content-length", "")
        if length.isdecimal() and not _is_upload(request.scope):
            self._check_size(int(length))

    def _has_token(self, request: HTTPConnection) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() not in ("token", "bearer"):
            given = request.query_params.get("token", "")
        return hmac.compare_digest(given.strip().encode(errors="replace"), self._token)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            limit = f"{self._max_body / (1 << 20):g} MB"
            raise TooLarge(f"the request is over {limit}; split it, or raise --max-request")

    async def _read(self, receive: Receive, chunks: list[bytes]) -> bool:
        """Read the request's body into `chunks`. Returns False if the client has gone."""
        size = 0
        try:
            async with asyncio.timeout(_BODY_TIMEOUT):
                while (message := await receive())["type"] == "http.request":
                    chunks.append(chunk := message.get("body", b""))
                    size, self._held = size + len(chunk), self._held + len(chunk)
                    self._check_size(size)
                    if self._held > _BODIES * self._max_body and size > 65536:
                        raise PoolBusy("too many large requests are open; try again later")
                    if not message.get("more_body"):
                        return True
        except TimeoutError as error:
            if isinstance(error, PoolBusy):
                raise
            raise InvalidRequest(f"the request took over {_BODY_TIMEOUT} s to arrive") from None
        return False


def _is_upload(scope: Scope) -> bool:
    """The route of an upload reads and bounds the body itself."""
    return scope.get("method") == "PUT" and bool(_UPLOAD.fullmatch(scope["path"]))


def _as_json(scope: Scope) -> Scope:
    """Label the body as JSON, since `curl -d` calls it a form. The token stops forged forms."""
    others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
    return {**scope, "headers": [*others, (b"content-type", b"application/json")]}


def _replaying(body: bytes, receive: Receive) -> Receive:
    pending = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay
