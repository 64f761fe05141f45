"""Asks a Python kernel that has run no cell which files its modules came from."""

import ast
import asyncio
import json
from typing import Any

from ..errors import KernelStartError
from ..inside import boot
from ..sandboxes.grants import host_path
from .kernel import START_TIMEOUT, Kernel

_ASK = f"__import__('importlib').import_module('{boot.NAME}.sources').listed()"


async def of(kernel: Kernel) -> list[str]:
    """Their paths on the host."""
    try:
        async with asyncio.timeout(START_TIMEOUT):
            reply = await _evaluate(kernel)
        found = json.loads(ast.literal_eval(reply["user_expressions"][""]["data"]["text/plain"]))
        return [host_path(path) for path in found if kernel.supervisor.grants.covers(path)]
    except Exception:  # it may have answered anything
        await kernel.started()  # raises if it has died
        raise KernelStartError(
            "the kernel did not list the files of its preloads, so a change to them would go "
            "unnoticed; preload fewer modules"
        ) from None


async def _evaluate(kernel: Kernel) -> Any:
    content = {"code": "pass", "silent": True, "user_expressions": {"": _ASK}}
    reply = None
    with kernel.exchange("execute_request", content) as inbox:
        while not (inbox.complete and inbox.queue.empty()):
            if isinstance(event := await inbox.queue.get(), dict) and event["channel"] == "shell":
                reply = event["content"]
    return reply
