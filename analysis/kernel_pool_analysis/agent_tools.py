"""The MCP tools `code_review_file` and `code_review_project`.

An agent may be able to write the files and settings that are reviewed, so it runs in a sandbox.
"""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from kernel_pool import InvalidRequest, Policy
from kernel_pool.sdk import in_thread, require_extra

from .commands.review import NEEDS

if TYPE_CHECKING:
    from kernel_pool.sdk import Toolbox

_MAX_TEXT = 16_000


def register(tools: "Toolbox") -> None:
    offer = tools.tool(read_only=True, idempotent=True)

    @offer
    async def code_review_file(path: str) -> str:
        """Check a .py, .ipynb, .js, .ts, .sh or .sql file without running it: syntax, lint, types,
        security and complexity. It must be in a folder that the server was given.
        """
        return await _review(tools.pool.policy, path, is_folder=False)

    @offer
    async def code_review_project(path: str = ".") -> str:
        """Review a folder that the server was given, or one inside it, without running its code:
        the most serious findings, metrics, dead code, duplicates, import cycles and quality gates.
        """
        return await _review(tools.pool.policy, path, is_folder=True)


async def _review(policy: Policy, name: str, is_folder: bool) -> str:
    require_extra("analysis", "a review", *NEEDS)
    from . import review, review_in_sandbox

    folders = [each.resolve() for each in (policy.workdir, *policy.write, *policy.read) if each]
    path, top = _within(name, folders)
    if path.is_dir() != is_folder:
        other = "code_review_file" if is_folder else "code_review_project"
        raise InvalidRequest(f"{name} is {'not ' * is_folder}a folder; use {other}")
    note = ""
    if policy.in_image:  # The image lacks our tools, so they run here and follow nothing.
        found = await in_thread(functools.partial(review, path, isolated=True, types=False))
        note = "Types and the project's settings are left out on this server.\n"
    else:
        found = await review_in_sandbox([str(path)], [*dict.fromkeys([top, *folders])], policy)
    if is_folder or len(report := found.to_text(everything=True)) > _MAX_TEXT:
        report = found.to_text(more="review one file at a time to see them")
    return report + note


def _within(name: str, folders: list[Path]) -> tuple[Path, Path]:
    """Return the real path and the granted folder that holds it.

    A path outside the folders is refused in the same way whether or not it exists.
    """
    if not folders:
        raise InvalidRequest("the server was given no folder; start it with --read FOLDER")
    if "\0" in name:
        raise InvalidRequest("a path cannot hold a null character")
    candidates = [Path(os.path.realpath(each / name)) for each in (*folders, Path.cwd())]
    inside = [(path, top) for path in candidates for top in folders if path.is_relative_to(top)]
    if found := next((each for each in inside if os.path.exists(each[0])), None):
        return found
    problem = "does not exist in" if inside else "is outside"
    raise InvalidRequest(
        f"{name:.200} {problem} the server's folders: {', '.join(map(str, folders))}"
    )
