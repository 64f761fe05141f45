"""The flags that the commands which change a project share, and the workspace that they name."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk.cli import add_monitoring_flags, add_policy_flags

if TYPE_CHECKING:
    from kernel_pool import Pool

NEEDS = ("httpx2", "radon", "regex", "rope", "ruff", "tomlkit", "unidiff")


def actions_of(parser: argparse.ArgumentParser) -> Callable[..., Callable[..., Any]]:
    """Gives a function that adds an action, and that gives its `add_argument`."""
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
    add_monitoring_flags(parser, audit=False)
    add_policy_flags(parser, writes=False)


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
    """From the folder of -C, as for git, or else from the current one."""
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


@contextlib.contextmanager
def pool_for(arguments: argparse.Namespace, root: Path, width: int = 1) -> Iterator["Pool"]:
    """It starts no process until it is used."""
    from kernel_pool import Pool
    from kernel_pool.sdk.cli import load_settings
    from kernel_pool.sdk.project import defaults_for

    chosen = load_settings(arguments, root)
    with Pool(chosen.policy(**defaults_for(width)), warm=0, hooks=chosen.hooks) as pool:
        yield pool
