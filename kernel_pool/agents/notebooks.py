"""`code_run_notebook`: runs a notebook of a session's working folder, and words the outcome."""

import asyncio
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from ..formats import notebook_file
from ..result import Output, Result
from ..runner.conventions import Step
from ..runner.in_session import Run, run_notebook
from ..runner.notebook import Observer
from ..runner.resuming import Place
from ..session.control import Control
from ..session.run import OnOutput
from ..session.session import AsyncSession
from ..tasks import in_thread
from ..workdir import transfer


@dataclass(frozen=True)
class Call:
    path: str
    until: str | None
    parameters: Mapping[str, Any]
    output: str

    async def run(self, session: AsyncSession, timeout: float | None, show: OnOutput) -> Result:
        """`timeout` is for each cell. The file is read in the sandbox, which bounds its path."""
        path, control = _relative(self.path, session), Control(session)
        output = self.output and _relative(self.output, session)
        if output and not output.endswith(".ipynb"):
            raise InvalidRequest(f"output is {output!r:.80}; give a name that ends in .ipynb")
        ending = Path(path).suffix if notebook_file.is_text(Path(path)) else None
        limit = notebook_file.MAX_TEXT_SIZE if ending else notebook_file.MAX_SIZE
        # In a task of its own, so that a stop cancels this one: no cell is there to interrupt.
        data = await asyncio.create_task(control.download(path, limit, "clear its outputs"))
        try:
            notebook = await in_thread(notebook_file.parse, data, ending)
        except InvalidRequest as error:
            raise InvalidRequest(f"cannot run {path}: {error}") from None
        place = Place(path, posixpath.dirname(path))
        how = self.until, self.parameters, place, _Headings(show), timeout
        run = await run_notebook(session, notebook, *how)
        if output:
            if output == path and data != await control.download(path, limit, "save it elsewhere"):
                raise InvalidRequest(f"{path} was edited while it ran, and is left as it is")
            await session.upload(notebook_file.serialize(run.notebook), output)
        status, sandbox = "ok" if run.ok else "error", control.kernel.sandbox
        return Result(status=status, message=_told(run), exit_code=not run.ok, sandbox=sandbox)


class _Headings(Observer):
    """Passes on each output, below the number of its cell."""

    def __init__(self, show: OnOutput) -> None:
        self._show, self._heading = show, ""

    def before_cell(self, step: Step) -> None:
        self._heading = f"[cell {step.number}]" if step.number else "[parameters]"

    def on_output(self, output: Output) -> None:
        if self._heading:
            self._show({"output_type": "display_data", "data": {"text/plain": self._heading}})
        self._heading = ""
        self._show(output)


def _relative(name: str, session: AsyncSession) -> str:
    path, folder = Path(name), session.policy.workdir
    is_inside = folder and path.is_relative_to(folder)
    return transfer.checked(path.relative_to(folder).as_posix() if folder and is_inside else name)


def _told(run: Run) -> str:
    kept = f"Kept the first {run.kept} and ran {run.ran}" if run.kept else f"Ran {run.ran}"
    saved = f", saving {run.seconds_saved:.1f} s" if run.kept else ""
    did = f"{kept} of its code cells{saved} ({run.reason})"
    return "\n".join(filter(None, (run.message, did, *run.warnings)))
