"""Runs a command of our own in a bash kernel, with no session around it."""

from ..inside.protocol import Exited
from .kernel import Kernel, describe

_KEPT = 2000


async def run(kernel: Kernel, script: str) -> str | None:
    """None if it succeeds, and else the end of what it printed."""
    printed = ""
    with kernel.exchange("execute_request", {"code": script, "silent": False}) as inbox:
        while not isinstance(event := await inbox.queue.get(), Exited):
            if isinstance(event, dict) and event["msg_type"] == "stream":
                printed = (printed + event["content"]["text"])[-_KEPT:]
            elif isinstance(event, dict) and event["msg_type"] == "execute_reply":
                return None if event["content"].get("status") == "ok" else printed or "it failed"
    return describe(event)
