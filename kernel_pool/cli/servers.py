"""`kpool serve` and `kpool mcp`: one pool behind the gateway, the MCP server, or both."""

import argparse
import asyncio
import contextlib
import math
import os
import secrets
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from .. import plugins
from ..agents import CELL_TIMEOUT
from ..errors import InvalidRequest
from ..pool.pool import AsyncPool
from ..project import settings
from ..service.service import Service, running
from . import servers
from .console import reach
from .main import OK
from .signals import handled

if TYPE_CHECKING:
    from ..gateway.server import Access

DEFAULT_PORT = 8877
_GATEWAY_MODULES = ("fastapi", "uvicorn", "websockets", "prometheus_client", "mcp")
_DESCRIPTORS = 16384


def serve(arguments: argparse.Namespace) -> int:
    plugins.require_extra("gateway", "`kpool serve`", *servers._GATEWAY_MODULES)
    port = DEFAULT_PORT if arguments.port is None else arguments.port
    servers._run(arguments, port, timeout=None, over_stdio=False)
    return OK


def mcp(arguments: argparse.Namespace) -> int:
    plugins.require_extra("mcp", "`kpool mcp`", "mcp")
    if arguments.port is not None:
        plugins.require_extra("gateway", "`kpool mcp --port`", *servers._GATEWAY_MODULES)
    elif arguments.token is not None or arguments.origin:
        raise InvalidRequest("--token and --origin are for the gateway; add --port")
    servers._run(arguments, arguments.port, timeout=CELL_TIMEOUT, over_stdio=True)
    return OK


def _run(
    arguments: argparse.Namespace, port: int | None, *, timeout: float | None, over_stdio: bool
) -> None:
    """Serve until a signal comes. `timeout` limits each cell, unless the settings give a limit."""
    chosen = settings.load_settings(arguments, settings.find_project(Path.cwd()))
    idle = None if arguments.idle_timeout.lower() == "none" else _number(arguments, "idle_timeout")
    drain = _number(arguments, "drain", least=0)
    access = None if port is None else _access(arguments, port)
    for name, least in (("max_sessions", 1), ("warm", 0), ("undo", 0)):
        _number(arguments, name, least)
    pool = AsyncPool(
        chosen.policy(timeout=timeout),
        preload=arguments.preload,
        warm=arguments.warm,
        max_sessions=arguments.max_sessions,
        hooks=chosen.hooks,
        audit=arguments.audit,
        undo=arguments.undo,
    )
    _allow_descriptors()

    async def run_servers() -> None:
        async with contextlib.AsyncExitStack() as stack:
            signals = stack.enter_context(_signals())
            service = await stack.enter_async_context(
                running(pool, idle, arguments.allow_packages, port)
            )
            if access:
                stream = sys.stderr if over_stdio else sys.stdout
                await stack.enter_async_context(_gateway(service, access, chosen.hooks, stream))
            waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(signals.get())]
            if over_stdio:
                from ..agents.server import serve_stdio

                waits.append(asyncio.ensure_future(serve_stdio(service)))
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if waits[0].done():  # a second signal does not wait for the cells
                ends = [*map(asyncio.ensure_future, (service.drain(drain), signals.get()))]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                waits += ends
            for each in waits:
                each.cancel()
            await asyncio.wait(waits)
            for each in (each for each in waits if not each.cancelled()):
                each.result()

    asyncio.run(run_servers())


def _number(arguments: argparse.Namespace, name: str, least: float | None = None) -> float:
    given = getattr(arguments, name)
    with contextlib.suppress(ValueError):
        value = float(given)
        if math.isfinite(value) and (value > 0 if least is None else value >= least):
            return value
    wanted = "above 0" if least is None else f"of {least} or more"
    raise InvalidRequest(f"--{name.replace('_', '-')} cannot be {given!r}: give a number {wanted}")


def _access(arguments: argparse.Namespace, port: int) -> "Access":
    from ..gateway.guard import checked_origin
    from ..gateway.server import Access

    token = os.environ.get("KPOOL_TOKEN") or None if arguments.token is None else arguments.token
    if token is not None and not (
        token.isascii() and token.isprintable() and token.split() == [token]
    ):
        raise InvalidRequest("a token is one word of ASCII; leave it out to have one made")
    origins = tuple(map(checked_origin, arguments.origin))
    size = int(_number(arguments, "max_request") * (1 << 20))
    return Access(port, token or secrets.token_hex(24), origins, size, shows_token=token is None)


@contextlib.asynccontextmanager
async def _gateway(
    service: Service, access: "Access", hooks: list[str], stream: TextIO
) -> AsyncIterator[None]:
    from ..gateway.server import listen, serving

    pool = service.sessions.pool
    with listen(access.port) as listener:
        port = service.sessions.names.port = listener.getsockname()[1]
        await pool.wait_ready()
        async with serving(service, listener, access):
            url = f"http://127.0.0.1:{port}/"
            url += f"?token={access.token}" if access.shows_token else ""
            lines = reach(pool.policy, hooks, "a private folder for each session")
            print(f"kpool is serving at {url}", *lines, sep="\n", file=stream, flush=True)
            yield


@contextlib.contextmanager
def _signals() -> Iterator[asyncio.Queue[int]]:
    loop = asyncio.get_running_loop()
    received: asyncio.Queue[int] = asyncio.Queue()
    with handled(lambda number: loop.call_soon_threadsafe(received.put_nowait, number)):
        yield received


def _allow_descriptors() -> None:
    """Raise the limit on open files, as each session and client has some and 1,024 is usual."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
