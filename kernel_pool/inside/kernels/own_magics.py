"""Tells IPython of the magics that the host answers, for Tab, `?` and `%lsmagic`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

HELP = {
    "%undo": """Go back to the state before the last cell, even after a crash.

        %undo         before the last cell
        %undo 3       before the last three
        %undo NAME    to a checkpoint. One with no name is @1, @2 and so on

        Variables, threads and temporary files go back. Project files are left as they are.
        Where no states are kept between cells, %undo goes to the latest checkpoint.""",
    "%rewind": """Have a cell that is run again start from the state before its last run.

        %rewind on    `x += 1` then adds one, however often it is run
        %rewind off

        What later cells did goes back too, and they are named as out of date.""",
    "%checkpoint": """Save the state, so that %undo NAME can go back to it, even after a restart.

        %checkpoint [NAME] [--replay]

        With --replay, a kernel that cannot fork goes back by running its cells again.""",
    "%checkpoints": """List the states that %undo can go back to, with their cells, ages and sizes.

        %checkpoints
        %checkpoints --keep N    keep the states before the last N cells; 0 keeps none""",
    "%atomic": """Have each cell that fails leave the variables as they were before it.

        %atomic on [--replay]
        %atomic off""",
    "%%sql": """Run the cell in DuckDB, which can query Python's DataFrames by name.

        %%sql [-i NAME] [-o NAME]

        -i passes a variable in, and -o brings a table or the query's rows back.""",
    **dict.fromkeys(
        ("%%js", "%%ts"),
        """Run the cell as JavaScript or TypeScript, in Deno.

        %%js [-i NAME] [-o NAME]

        -i passes a variable in, and -o brings one back.""",
    ),
}
HELP = {name: inspect.cleandoc(text) for name, text in HELP.items()}

_IPYTHONS = "IPython.core.magics"  # a magic from elsewhere is the user's, and comes before ours


def register(shell: Any) -> None:
    shell.prefilter_manager.register_checker(_NoAutomagic(shell))
    for name, text in HELP.items():
        _add(shell, name.lstrip("%"), "cell" if name.startswith("%%") else "line", text)


def add_those_of_packages(shell: Any, names: Iterable[str]) -> None:
    for name in names:
        if not any(name in known for known in shell.magics_manager.magics.values()):
            _add(shell, name, "line_cell", f"A magic of kpool's. For its help, run %{name}?")


def _add(shell: Any, name: str, kind: str, text: str) -> None:
    from IPython.core.error import UsageError

    manager = shell.magics_manager
    if not manager.lazy_magics.get(name, _IPYTHONS).startswith(_IPYTHONS):
        return
    place = "at the top of a cell" + ", or on its last line" * (kind == "line")

    def magic(line: str, cell: str | None = None) -> None:
        raise UsageError(f"{'%%' if kind == 'cell' else '%'}{name} works only {place}")

    magic.__doc__, magic.__name__, magic.__module__ = text, name, _IPYTHONS
    magic.is_the_hosts = True  # pyright: ignore[reportFunctionMemberAccess]
    shell.register_magic_function(magic, kind, name)


class _NoAutomagic:
    """Keeps a line such as `checkpoint: str = "a"` from being taken for a magic without its `%`."""

    priority, enabled = 650, True  # just before IPython's own check

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def check(self, line: Any) -> Any:
        if hasattr(self._shell.magics_manager.magics["line"].get(line.ifun), "is_the_hosts"):
            return self._shell.prefilter_manager.get_handler_by_name("normal")
        return None
