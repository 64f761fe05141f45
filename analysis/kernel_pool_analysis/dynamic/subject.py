"""What is to be measured: code, a script or a notebook, and the sandbox that it runs in."""

import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernel_pool import (
    AsyncPool,
    AsyncSession,
    InvalidRequest,
    Output,
    Policy,
    Pool,
    Result,
    Usage,
    sdk,
)
from kernel_pool.sdk import check_cell, run_async
from kernel_pool.sdk.project import Place, Program, read_notebook
from kernel_pool.sdk.text import read_text

from ..documents import ENDINGS

T = TypeVar("T")
Show = Callable[[Output], object]

_KEPT_TEXT = 16 << 20
_MAX_SCRIPT = 2 << 20


@dataclass(frozen=True)
class Piece:
    number: int
    code: str
    may_raise: bool = False


@dataclass(frozen=True)
class Subject:
    program: Program
    pieces: Sequence[Piece]
    path: Path | None = None
    root: Path | None = None

    @property
    def is_python(self) -> bool:
        return self.program.dialect == "python"

    @property
    def is_notebook(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".ipynb"

    @property
    def script(self) -> Path | None:
        return self.path if self.is_python and not self.is_notebook else None

    async def open(self, pool: AsyncPool) -> AsyncSession:
        session = await pool.session(self.program.language)
        self.program.check_python(sdk.Details(session).version)
        return session

    async def run_cells(
        self,
        session: AsyncSession,
        stdin: str | None,
        show: Show | None,
        before: Callable[[Piece], Awaitable[None]] | None = None,
    ) -> Result:
        """Run the cells until one fails that may not, and join their results into one."""
        results: list[Result] = []
        failure: dict[str, Any] = {"status": "ok", "message": "", "error": None, "exit_code": 0}
        for piece in self.pieces:
            if before:
                await before(piece)
            results.append(result := await session.run(piece.code, stdin=stdin, on_output=show))
            if not result.ok and not (piece.may_raise and result.status == "error"):
                where = f"cell {piece.number}: " if self.is_notebook else ""
                failure = {"message": where + result.message}
                break
            if result.state_lost:
                if piece is not self.pieces[-1]:
                    said = f"cell {piece.number}: the kernel ended here, so no cell below it ran"
                    failure = {"status": "crashed", "message": said, "exit_code": 1}
                break
        usages = [result.usage for result in results]
        joined = {
            "stdout": "".join(result.stdout for result in results)[:_KEPT_TEXT],
            "stderr": "".join(result.stderr for result in results)[:_KEPT_TEXT],
            "findings": [finding for result in results for finding in result.findings],
            "usage": Usage(
                wall_ms=round(sum(usage.wall_ms for usage in usages), 3),
                cpu_ms=round(sum(usage.cpu_ms for usage in usages), 3),
                peak_memory_mb=max(usage.peak_memory_mb for usage in usages),
            ),
        }
        return results[-1].model_copy(update=joined | failure)


def load(code: str | os.PathLike[str], language: str | None, policy: Policy | None) -> Subject:
    """Make a subject from code, or from the file at a path."""
    policy = checked_policy(policy)
    if not isinstance(code, os.PathLike):
        check_cell(code)
        root = policy.workdir and policy.workdir.resolve()
        return Subject(Program([code], policy, language), [Piece(1, code)], None, root)
    place = Place.of(path := Path(code).resolve())
    try:
        if path.suffix.lower() == ".ipynb":
            source = read_notebook(path)
        else:
            source, language = [_text(path)], language or ENDINGS.get(path.suffix.lower())
        program = Program(source, place.opened(policy), language)
        if not program.steps:
            raise InvalidRequest("it has no code to run; add a code cell")
    except InvalidRequest as error:
        raise InvalidRequest(f"cannot profile {os.fspath(code)}: {error}") from None
    pieces = [Piece(step.number, step.source, step.may_raise) for step in program.steps]
    return Subject(program, pieces, path, place.root)


def checked_policy(policy: Policy | None) -> Policy:
    if not isinstance(policy, Policy | None):
        raise InvalidRequest(f"policy must be a Policy, not {type(policy).__name__}")
    return policy or Policy()


def checked_words(arguments: Iterable[str]) -> list[str]:
    words = [] if isinstance(arguments, str) else list(arguments)
    if isinstance(arguments, str) or not all(isinstance(w, str) and "\0" not in w for w in words):
        raise InvalidRequest(f"arguments must be a list of strings, not {arguments!r}")
    return words


def in_pool(
    policy: Policy,
    hooks: Iterable[Any],
    audit: str | None,
    work: Callable[[AsyncPool, Show], Coroutine[Any, Any, T]],
    on_output: Show | None = None,
) -> T:
    """Run `work` with a pool of its own, and wait for it, also inside a running loop."""
    named = [hooks] if isinstance(hooks, str) else hooks
    hooks = [hook for hook in named if getattr(hook, "name", hook) != "profile"]  # one tracer only
    with Pool(policy, warm=0, hooks=hooks, audit=audit) as pool:
        return run_async(pool, work, on_output)


def shared(result: Result) -> dict[str, Any]:
    """The fields that a report copies from the result of its run."""
    names = "status message error exit_code stdout stderr usage findings sandbox"
    return {name: getattr(result, name) for name in names.split()}


def _text(path: Path) -> str:
    if not path.is_file():
        raise InvalidRequest("there is no such file; give a script or a notebook")
    try:
        if path.stat().st_size > _MAX_SCRIPT:
            raise InvalidRequest(f"it is over {_MAX_SCRIPT >> 20} MB; put its data in a file")
        return read_text(path, python=True)
    except OSError as error:
        raise InvalidRequest(f"{error.strerror}; give a file that can be read") from None
    except UnicodeError:
        raise InvalidRequest("it is not UTF-8; save it as UTF-8") from None
