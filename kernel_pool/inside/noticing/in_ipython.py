"""What the host calls in an IPython kernel, ours or not, before a notebook's first cell."""

from __future__ import annotations

from typing import Any

from . import lookups
from .commands import Commands
from .incidents import Incidents


async def _leave_them_to_the_supervisor() -> None: ...


def watch(shell: Any, plan: str, with_incidents: bool) -> None:
    """Start taking notes as `plan` says. A fork calls this again, with a plan of its own."""
    is_first = lookups.current is None
    found = lookups.watch(plan)
    if is_first:
        commands = Commands(shell, found)
        shell.events.register("pre_run_cell", lambda _: found.notes.forget())
        # As it shuts down, ipykernel kills its children for as long as a pool makes new ones.
        shell.kernel._progressively_terminate_all_children = _leave_them_to_the_supervisor
        if with_incidents:
            commands.on_failure = Incidents(shell, found).command_failed
