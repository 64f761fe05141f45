"""Diffs, commits, checkouts and Git LFS. Only `commit` changes the checkout's index."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernel_pool import InvalidRequest

from ..changes.modification import Change, git_mode
from .git import Git, GitRefused

_NOBODY = {"NAME": "kernel-pool", "EMAIL": "kpool@localhost"}

_LONGEST_POINTER = 1024
_POINTER = re.compile(rb"(?m)^\w+ blob \d+\nversion \S+/spec/v1\n(ext-.*\n)*oid sha256:\w{64}\n")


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
            f"{revision!s:.80} is not a commit of {git.folder}; name one, or commit first"
        )
    return found


def diff(git: Git, against: str) -> str:
    is_unborn = against == "HEAD" and not git.maybe("rev-parse", "--verify", "--quiet", "HEAD")
    start = git("hash-object", "-t", "tree", "--stdin") if is_unborn else resolved(git, against)
    with _with_own_index(git) as indexed:
        with contextlib.suppress(FileNotFoundError):
            own = git.folder / git("rev-parse", "--git-path", "index")
            shutil.copy2(own, *indexed.variables.values())
        indexed("add", "--all", "--intent-to-add")
        found = indexed.raw("diff", "--no-ext-diff", "--no-textconv", "--no-color", start, "--")
    return found.decode(errors="replace")


def commit(git: Git, message: str, names: Sequence[str]) -> str:
    text = _encoded(message)
    if not git("status", "--porcelain", "--untracked-files=all", "--", *names):
        raise InvalidRequest("there is nothing to commit; change a file first")
    git("add", "--all", "--", *names)
    flags = ("--quiet", "--no-verify", "--cleanup=whitespace", "--file=-")
    _with_author(git)("commit", *flags, "--", *names, data=text)
    return resolved(git, "HEAD")


@contextlib.contextmanager
def checked_out(git: Git, commit: str) -> Iterator[tuple[Path, list[str]]]:
    """Check a commit out into a temporary folder, and give that with the files' names."""
    with _with_own_index(git) as indexed, tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
        top = Path(temporary).resolve()
        indexed("read-tree", "--no-sparse-checkout", commit)
        indexed("checkout-index", "--all", f"--prefix={top.as_posix()}/")
        names = indexed.listed("ls-files", "-z")
        yield top, [each for each in names if (top / each).is_file() or (top / each).is_symlink()]


def commit_on(git: Git, parent: str, changes: Sequence[Change], message: str, branch: str) -> str:
    """Commit the changes to a new branch. A branch that has just this change already is reused."""
    with _with_own_index(git) as indexed:
        indexed("read-tree", parent)
        entries = []
        for each in changes:
            mode, blob = "0", "0" * len(parent)
            if each.after:
                mode = git_mode(each.after)
                blob = git(
                    "hash-object", "-w", "--stdin", f"--path={each.path}", data=each.after.data
                )
            entries.append(f"{mode} {blob}\t{each.path}\0")
        indexed("update-index", "-z", "--index-info", data=os.fsencode("".join(entries)))
        tree = indexed("write-tree")
    ref = f"refs/heads/{branch}"
    if git.maybe("rev-parse", f"{ref}^{{tree}}", f"{ref}^") == f"{tree}\n{parent}":
        return resolved(git, ref)
    signed = ["--gpg-sign"] * (git.maybe("config", "--type=bool", "commit.gpgSign") == "true")
    made = _with_author(git)("commit-tree", *signed, "-p", parent, tree, data=_encoded(message))
    git("branch", "--no-track", "--", branch, made)
    return made


@contextlib.contextmanager
def _with_own_index(git: Git) -> Iterator[Git]:
    """A git that uses a temporary index, and so leaves the user's alone."""
    with tempfile.TemporaryDirectory(prefix="kpool-") as temporary:
        yield replace(git, variables={"GIT_INDEX_FILE": os.path.join(temporary, "index")})


def _encoded(message: object) -> bytes:
    if not isinstance(message, str) or not message.strip():
        raise InvalidRequest("a commit needs a message; give one")
    return message.encode(errors="replace")


def _with_author(git: Git) -> Git:
    """A git with a default author if the user has set none, as on a CI runner."""
    unknown = [
        role for role in ("AUTHOR", "COMMITTER") if not git.maybe("var", f"GIT_{role}_IDENT")
    ]
    names = {f"GIT_{role}_{key}": value for role in unknown for key, value in _NOBODY.items()}
    return replace(git, variables=names)


def upload_large_files(git: Git, remote: str, address: str, ref: str) -> None:
    """Upload the Git LFS files that a push needs, or raise. LFS's own hook does not run here."""
    if not _has_pointers(git, address, ref):
        return
    # Without the program, `git lfs` could be an alias in the checkout's settings.
    if not shutil.which("git-lfs", path=os.pathsep.join([git("--exec-path"), *os.get_exec_path()])):
        raise InvalidRequest(
            "these commits point to files of Git LFS, which only git-lfs can upload, so nothing "
            "was pushed; install git-lfs"
        )
    try:
        git("lfs", "push", "--", remote, ref)
    except GitRefused as error:
        raise InvalidRequest(
            f"the files of Git LFS could not be uploaded, so nothing was pushed ({error}); if some "
            "are missing here, get them with git lfs fetch --all"
        ) from None


def _has_pointers(git: Git, address: str, ref: str) -> bool:
    theirs = {line.partition("\t")[0] for line in git("ls-remote", "--", address).splitlines()}
    known = git("cat-file", "--batch-check=%(objectname)", data=_lines(theirs)).splitlines()
    wanted = [ref, *(f"^{each}" for each in known if " " not in each)]
    small = ("--objects", "--no-object-names", f"--filter=blob:limit={_LONGEST_POINTER}")
    new = git.raw("rev-list", *small, "--stdin", data=_lines(wanted))
    kinds = git("cat-file", "--batch-check=%(objecttype) %(objectname)", data=new).splitlines()
    blobs = [each.removeprefix("blob ") for each in kinds if each.startswith("blob ")]
    return bool(_POINTER.search(git.raw("cat-file", "--batch", data=_lines(blobs))))


def _lines(words: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{word}\n" for word in words))
