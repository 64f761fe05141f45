"""The MCP server on the standard streams."""

import os
from typing import Any

from mcp.server.stdio import stdio_server

from ..service.running import Service
from ..tasks import in_thread
from . import server


async def serve(service: Service) -> None:
    """Until the client closes its end."""
    lowlevel = server.build(service)._lowlevel_server
    async with stdio_server(stdin=_lines()) as (reading, writing):
        await lowlevel.run(reading, writing, lowlevel.create_initialization_options())


def _lines() -> Any:
    """The SDK's own reader cannot be cancelled, so the server could not end at a signal."""
    source = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115  (a thread may be left reading it)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # no hook or child may take the client's messages

    async def lines() -> Any:
        pending = bytearray()
        while chunk := await in_thread(source.read, 1 << 20):
            pending += chunk
            if b"\n" in chunk:
                *whole, pending = pending.split(b"\n")
                for line in filter(bytearray.strip, whole):
                    yield line.decode(errors="replace")
        source.close()

    return lines()
