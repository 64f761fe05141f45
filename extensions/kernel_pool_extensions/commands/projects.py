"""What `kpool evolve`, `repo` and `pipeline` share: flags, the project, and how a change
is shown.
"""

import argparse
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import add_pool_flags, pool_options

if TYPE_CHECKING:
    from kernel_pool import Pool

    from ..changes.modification import Modification
    from ..changes.workspace import Approve, NotApplied, Workspace
    from ..verifier import Verdict

NEEDS = ("httpx2", "radon", "regex", "rope", "ruff", "tomlkit", "unidiff")

_MARKS = {True: "ok", False: "FAILED", None: "not checked"}


def actions_of(parser: argparse.ArgumentParser) -> Callable[..., Callable[..., Any]]:
    """Return a function that adds an action to the command, and returns its `add_argument`."""
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def action(name: str, summary: str, *groups: Callable[[Any], None]) -> Callable[..., Any]:
        added = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add_flags in (common, *groups):
            add_flags(added)
        return added.add_argument

    return action


def common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-C", "--project", metavar="DIR", help="default: the one that you are in")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def sandboxes(parser: argparse.ArgumentParser) -> None:
    add_pool_flags(parser, writes=False, verbose=True)


def approval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="approve it without a question")


def checks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how it is validated").add_argument
    add("--level", choices=("low", "medium", "high"), help="default: high")
    add("--test", action="append", metavar="PATH", help="for pytest; default: all that it finds")
    add("--test-command", metavar="COMMAND", help="a shell command, in place of pytest")


def steps(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", action="append", default=[], metavar="NAME", help="run only these steps")
    add("--dry-run", action="store_true", help="show the steps and their grants, and run nothing")


def root_of(arguments: argparse.Namespace) -> Path:
    from .. import worktree
    from ..versions.schema import root_for

    named = arguments.project
    return worktree.folder(named) if named is not None else root_for(Path.cwd())


def path_of(arguments: argparse.Namespace, named: str) -> Path:
    """An absolute path. A relative one starts at the folder of -C if given, as for git."""
    return Path(os.path.abspath(os.path.join(arguments.project or "", os.path.expanduser(named))))


def terms_of(arguments: argparse.Namespace, root: Path) -> dict[str, Any]:
    def from_root(word: str) -> list[str]:
        if word.startswith("-"):
            try:
                return shlex.split(word)
            except ValueError:
                raise InvalidRequest(f"--test {word!r:.80} leaves a quote open; close it") from None
        file, colons, test = word.partition("::")
        if not (path := path_of(arguments, file).resolve()).is_relative_to(root):
            raise InvalidRequest(f"{file} is outside {root}; name tests in the project")
        return [path.relative_to(root).as_posix() + colons + test]

    tests = arguments.test and [each for word in arguments.test for each in from_root(word)]
    return {"level": arguments.level, "tests": tests, "test_command": arguments.test_command}


def pool_for(arguments: argparse.Namespace, root: Path, width: int = 1) -> "Pool":
    """A pool with the flags' policy. It starts no process until it is used."""
    from kernel_pool import Pool
    from kernel_pool.sdk.project import Place

    return Pool(warm=0, **pool_options(arguments, Place(root, root), width=width))


def about(found: "Modification") -> dict[str, Any]:
    names = ("id", "description", "files", "diff", "level", "scope", "verdict")
    return {name: getattr(found, name) for name in names}


def checklist(verdict: "Verdict") -> str:
    lines = (
        f"{e.kind:9} {_MARKS[e.passed]}{f': {e.detail}' * bool(e.detail)}" for e in verdict.evidence
    )
    return "\n".join([*lines, verdict.summary if verdict.ok else "Refused."])


def refusal(error: "NotApplied") -> str:
    """Why a modification was not applied: its checks, and the missing approval if they passed."""
    return checklist(error.verdict) + f"\n{error}" * error.verdict.ok


def applied(
    space: "Workspace", found: "Modification", approve: "Approve", **terms: Any
) -> tuple[dict[str, Any], str]:
    """Try to apply a modification, and return what to print as JSON and as text."""
    from ..changes.workspace import NotApplied
    from ..verifier import Verdict

    try:
        version = space.apply(found, approve=approve, **terms)
    except NotApplied as error:
        result = {"applied": False, "version": None, "validation": error.verdict}
        return result | {"message": str(error)}, f"{refusal(error)}\nNothing is changed."
    verdict = space.proposal(found.id).verdict or Verdict()
    message = f"Applied as version {version.id}; `kpool evolve rollback` undoes it."
    result = {"applied": True, "version": version, "validation": verdict, "message": message}
    return result, f"{checklist(verdict)}\n{message}"
