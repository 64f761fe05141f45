"""Puts the routes together, and serves them on the loopback."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..agents.server import mounted
from ..errors import InvalidRequest, KernelPoolError
from ..service.methods import Body
from ..service.service import Service
from . import cells, files, kernels, sessions, status
from .channels import ReceiptProtocol
from .guard import Guard, response_for

_TO_FLUSH = 3  # seconds, for the last answers when it stops
_ABOUT = (
    "Send the token as `Authorization: token TOKEN`, as `Authorization: Bearer TOKEN` or as "
    "`?token=TOKEN`. Jupyter's messages go over the WebSocket `/api/kernels/{id}/channels`, and "
    "the Model Context Protocol is at `/mcp`."
)


class Failure(Body):
    error: str
    """The name of the Python API's exception."""
    message: str


@dataclass(frozen=True)
class Access:
    """How clients reach the gateway."""

    port: int
    token: str
    origins: tuple[str, ...]
    max_request: int
    """The size in bytes of the largest request."""
    shows_token: bool
    """Whether to print the token. That is needed if the server made it up."""


def listen(port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise InvalidRequest(f"--port cannot be {port}: give a number from 0 to 65535")
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InvalidRequest(
            f"cannot listen on port {port}: {reason}; give another --port"
        ) from None
    # Connections inherit it. Without it, each answer's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def application(service: Service, mcp: ASGIApp) -> FastAPI:
    app = FastAPI(
        title="kpool",
        version=version("kernel-pool"),
        description=_ABOUT,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Failure}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service, app.state.kernels, app.state.questions = service, {}, {}
    for module in (cells, sessions, files, kernels, status):
        app.include_router(module.router)
    app.router.add_route("/mcp", mcp, include_in_schema=False)  # pyright: ignore[reportArgumentType]
    for kind in (KernelPoolError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    describe = app.openapi

    def with_the_token() -> dict[str, Any]:
        document: dict[str, Any] = describe() | {"security": [{"token": []}]}
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document

    app.openapi = with_the_token
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        said = f"{error.detail}; see /docs"
        body = {"error": InvalidRequest.__name__, "message": said}
        return JSONResponse(body, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        place = ".".join(str(part) for part in problem["loc"][1:] if isinstance(part, str))
        said = f"{place or 'the body'}: {problem['msg'].removeprefix('Value error, ')}"
        error = InvalidRequest(f"{said[:500]}; see /docs")
    if not isinstance(error, KernelPoolError):
        error = KernelPoolError(f"the gateway failed with {type(error).__name__}; see its log")
    return response_for(error)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `kpool serve`, which lets accepted cells finish."""
        yield


@contextlib.asynccontextmanager
async def serving(service: Service, listener: socket.socket, access: Access) -> AsyncIterator[None]:
    async with mounted(service, access.max_request) as mcp:
        config = uvicorn.Config(
            Guard(application(service, mcp), access.token, access.origins, access.max_request),
            ws=ReceiptProtocol,
            ws_max_size=access.max_request,
            ws_ping_timeout=None,  # a client may be too busy to read
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,  # it would hold tokens
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_TO_FLUSH,
        )
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            await service.sessions.close_all()
            await asyncio.sleep(0.05)  # for the WebSockets' last messages
            server.should_exit = True
            await task
