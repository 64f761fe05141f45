"""Uploads the files of Git LFS before a push. Its own hook would, but no hook runs here."""

import os
import re
import shutil
from collections.abc import Iterable

from kernel_pool import InvalidRequest

from .git import Git, GitRefused

_LONGEST_POINTER = 1024
_POINTER = re.compile(rb"(?m)^\w+ blob \d+\nversion \S+/spec/v1\n(ext-.*\n)*oid sha256:\w{64}\n")


def upload(git: Git, remote: str, address: str, ref: str) -> None:
    """Raises if the commits that the remote lacks would reach it without their large files."""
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
