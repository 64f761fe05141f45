"""`kpool kernel`, for clients that launch a kernelspec's `argv` themselves."""

import argparse
import asyncio
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from ..errors import InvalidRequest
from ..jupyter.local import LocalKernel, Pools, SpecOptions
from ..jupyter.sockets import Sockets
from ..kernels import languages
from ..project import settings
from .main import OK
from .parser import parse

_LOOK_EVERY = 1  # seconds


def main(arguments: argparse.Namespace) -> int:
    asyncio.run(_serve(options_of(arguments, arguments.language), _connection(arguments.file)))
    return OK


def options_of(arguments: argparse.Namespace, language: str) -> SpecOptions:
    flags = settings.given(arguments)
    resolved = languages.resolve(language, "image" in flags)
    return SpecOptions(
        resolved, flags, arguments.read_only, tuple(arguments.preload), arguments.audit
    )


def options_of_spec(argv: Sequence[str]) -> SpecOptions:
    if "kernel" not in argv:
        raise InvalidRequest("this kernelspec does not run `kpool kernel`; run `kpool install`")
    arguments = parse(argv[argv.index("kernel") :])
    return options_of(arguments, arguments.language)


def _connection(name: str) -> dict[str, Any]:
    try:
        info = json.loads(Path(name).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or "it is not JSON"
        raise InvalidRequest(f"cannot read {name}: {reason}; give -f a connection file") from None
    if not isinstance(info, dict):
        raise InvalidRequest(f"{name} is not a connection file; let Jupyter make it")
    return info


async def _serve(options: SpecOptions, info: dict[str, Any]) -> None:
    loop, sockets, pools = asyncio.get_running_loop(), Sockets(info), Pools(warm=0)
    kernel = LocalKernel(options, Path.cwd(), os.environ, sockets, pools)
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(kernel.interrupt))
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(kernel.shut_down))
    watching = asyncio.create_task(_follow_client(kernel))
    try:
        await kernel.stopped.wait()
    finally:
        watching.cancel()
        await kernel.end()
        await asyncio.gather(pools.close(), sockets.close())


async def _follow_client(kernel: LocalKernel) -> None:
    """Shut the kernel down when the process that launched it ends, as Jupyter's kernels do."""
    pid = os.environ.get("JPY_PARENT_PID", "")
    if os.name != "posix" or not pid.isdecimal() or not psutil.pid_exists(int(pid)):
        return
    try:
        client = psutil.Process(int(pid))
        while client.is_running() and client.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(_LOOK_EVERY)
    except psutil.NoSuchProcess:
        pass
    kernel.shut_down()
