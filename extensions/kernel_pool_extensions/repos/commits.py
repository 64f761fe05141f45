"""Diffs, commits and checkouts. All but `commit` leave git's index and the user's files alone."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernel_pool import InvalidRequest

from ..changes.modification import Change, git_mode
from .git import Git

_NOBODY = {"NAME": "kernel-pool", "EMAIL": "kpool@localhost"}


def branch_name(git: Git, name: object) -> str:
    is_plain = isinstance(name, str) and name[:1] not in "-+" and name not in ("HEAD", "@")
    if not is_plain or git.maybe("check-ref-format", f"refs/heads/{name}") is None:
        raise InvalidRequest(f"{name!r:.80} cannot name a branch; use letters, digits, - and /")
    return str(name)


def resolved(git: Git, revision: str) -> str:
    found = git.maybe(
        "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"
    )
    if not found:
        raise InvalidRequest(
            f"{revision!s:.80} is no commit of {git.folder}; name one, or make one"
        )
    return found


def diff(git: Git, against: str) -> str:
    is_unborn = against == "HEAD" and not git.maybe("rev-parse", "--verify", "--quiet", "HEAD")
    start = git("hash-object", "-t", "tree", "--stdin") if is_unborn else resolved(git, against)
    with _indexed(git) as aside:
        with contextlib.suppress(FileNotFoundError):
            own = git.folder / git("rev-parse", "--git-path", "index")
            shutil.copy2(own, *aside.variables.values())
        aside("add", "--all", "--intent-to-add")
        found = aside.raw("diff", "--no-ext-diff", "--no-textconv", "--no-color", start, "--")
    return found.decode(errors="replace")


def commit(git: Git, message: str, names: Sequence[str]) -> str:
    text = _checked(message)
    if not git("status", "--porcelain", "--untracked-files=all", "--", *names):
        raise InvalidRequest("there is nothing to commit; change a file first")
    git("add", "--all", "--", *names)
    flags = ("--quiet", "--no-verify", "--cleanup=whitespace", "--file=-")
    _named(git)("commit", *flags, "--", *names, data=text)
    return resolved(git, "HEAD")


@contextlib.contextmanager
def checked_out(git: Git, commit: str) -> Iterator[tuple[Path, list[str]]]:
    """A folder with just the commit's files, and their names."""
    with _indexed(git) as aside, tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
        top = Path(temporary).resolve()
        aside("read-tree", "--no-sparse-checkout", commit)
        aside("checkout-index", "--all", f"--prefix={top.as_posix()}/")
        names = aside.listed("ls-files", "-z")
        yield top, [each for each in names if (top / each).is_file() or (top / each).is_symlink()]


def commit_on(git: Git, parent: str, changes: Sequence[Change], message: str, branch: str) -> str:
    """On a new branch. One that holds just this change already is used as it is."""
    with _indexed(git) as aside:
        aside("read-tree", parent)
        entries = []
        for each in changes:
            mode, blob = "0", "0" * len(parent)
            if each.after:
                mode = git_mode(each.after)
                blob = git(
                    "hash-object", "-w", "--stdin", f"--path={each.path}", data=each.after.data
                )
            entries.append(f"{mode} {blob}\t{each.path}\0")
        aside("update-index", "-z", "--index-info", data=os.fsencode("".join(entries)))
        tree = aside("write-tree")
    ref = f"refs/heads/{branch}"
    if git.maybe("rev-parse", f"{ref}^{{tree}}", f"{ref}^") == f"{tree}\n{parent}":
        return resolved(git, ref)
    signed = ["--gpg-sign"] * (git.maybe("config", "--type=bool", "commit.gpgSign") == "true")
    made = _named(git)("commit-tree", *signed, "-p", parent, tree, data=_checked(message))
    git("branch", "--no-track", "--", branch, made)
    return made


@contextlib.contextmanager
def _indexed(git: Git) -> Iterator[Git]:
    """With an index of its own."""
    with tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
        yield replace(git, variables={"GIT_INDEX_FILE": os.path.join(temporary, "index")})


def _checked(message: object) -> bytes:
    if not isinstance(message, str) or not message.strip():
        raise InvalidRequest("a commit needs a message; give one")
    return message.encode(errors="replace")


def _named(git: Git) -> Git:
    """With a name for commits, where git knows of nobody, as on a CI runner."""
    unknown = [
        role for role in ("AUTHOR", "COMMITTER") if not git.maybe("var", f"GIT_{role}_IDENT")
    ]
    names = {f"GIT_{role}_{key}": value for role in unknown for key, value in _NOBODY.items()}
    return replace(git, variables=names)
