"""A checkout: its files, its branches, and the way from a change to a pull request."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kernel_pool import InvalidRequest, Policy
from kernel_pool.sdk.project import PathPatterns

from .. import worktree
from ..changes.modification import Level, Modification, Scope
from ..changes.workspace import Workspace
from ..verifier import with_verifier
from ..worktree import StrPath
from . import commits, describing
from .describing import Description
from .git import (
    Credential,
    Git,
    GitRefused,
    checked_secret,
    github_token,
    origin_of,
    split_credential,
)
from .github import GitHub, PullRequest, git_origin

if TYPE_CHECKING:
    from kernel_pool import Pool


class Repository:
    """The checkout that holds `path`. `policy` and `pool` are for its `workspace`. `token` is for
    GitHub alone, and is taken from `GITHUB_TOKEN` if it is not given.
    """

    def __init__(
        self,
        path: StrPath = ".",
        policy: Policy | None = None,
        *,
        pool: "Pool | None" = None,
        token: str | None = None,
    ) -> None:
        folder = worktree.folder(path)
        root = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
        if root is None:
            raise InvalidRequest(f"{folder} is in no git repository; clone one, or run git init")
        self.root, self.workspace = root, Workspace(root, policy, pool=pool)
        self._token = _token_from(token)
        self._credential: Credential | None = None
        if Path(self._git("rev-parse", "--show-toplevel")).resolve() != root:
            raise InvalidRequest(f"git's settings put the files of {root} elsewhere; clone it anew")

    @classmethod
    def clone(
        cls,
        url: StrPath,
        to: StrPath | None = None,
        policy: Policy | None = None,
        *,
        branch: str | None = None,
        depth: int | None = None,
        pool: "Pool | None" = None,
        token: str | None = None,
    ) -> Self:
        """Clone a repository, without submodules. A password in the address is not saved."""
        if not isinstance(url, str | os.PathLike) or not re.fullmatch(r"[^-].*", str(url)):
            raise InvalidRequest(
                "url is not a repository's address or path; give one with no leading -"
            )
        if not (depth is None or (type(depth) is int and depth > 0)):
            raise InvalidRequest(f"depth is {depth!r:.80}; give a whole number above 0")
        address, credential = split_credential(str(url))
        folder = Path(os.path.expanduser(folder_for(address) if to is None else to)).absolute()
        secret = _token_from(token)
        flags = [f"--branch={branch}"] * bool(branch) + [f"--depth={depth}"] * bool(depth)
        flags += ["--quiet", "--no-local", "--template=", "--no-recurse-submodules"]
        git = Git(Path.cwd(), credential or _for_github(address, secret))
        git("clone", *flags, "--", address, str(folder))
        made = cls(folder, policy, pool=pool, token=token)
        made._credential = credential
        return made

    def describe(self) -> Description:
        commit = self._git.maybe("rev-parse", "--verify", "--quiet", "HEAD")
        return describing.describe(self.root, self.files(), self._branch, commit)

    def files(self, *patterns: str) -> list[str]:
        """The files that git tracks or does not ignore. Patterns are as in a .gitignore."""
        found = self._git.listed("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        wanted = PathPatterns(patterns)
        there = {each for each in found if os.path.lexists(self.root / each)}
        return sorted(each for each in there if not patterns or wanted.covers(Path(each)))

    def read(self, path: StrPath) -> str:
        """A file's text, with LF for every line end."""
        draft = self.workspace._draft()
        return draft.text(draft.name(path))

    def add(self, path: StrPath, content: str | bytes) -> None:
        """Add a new file. As with `edit`, nothing is checked, and `workspace.rollback`
        undoes it.
        """
        draft = self.workspace._draft()
        if draft.file(name := draft.name(path)):
            raise InvalidRequest(f"{name} exists; edit it, or choose another name")
        draft.put_files({name: content})
        self.workspace._write(draft.changes(), f"Add {name}")

    def edit(self, path: StrPath, content: str, *, old: str | None = None) -> None:
        """`content` replaces the file's text, or the one place where it has the text `old`."""
        draft = self.workspace._draft()
        text = draft.text(name := draft.name(path))
        if not (isinstance(content, str) and isinstance(old, str | None)):
            raise InvalidRequest("edit(path, content, old=): content and old must be str")
        if old is not None and (count := text.count(old)) != 1:
            raise InvalidRequest(f"{name} has that text {count} times; give text that occurs once")
        draft.put_text(name, content if old is None else text.replace(old, content))
        self.workspace._write(draft.changes(), f"Edit {name}")

    def branch(self, name: str | None = None) -> str | None:
        """Switch to a branch, which is made if it exists nowhere. Returns the current branch."""
        if name is not None:
            git = self._git
            refs = (f"refs/heads/{commits.branch_name(git, name)}", f"refs/remotes/*/{name}")
            found = git("for-each-ref", "--format=%(refname)", *refs).split()
            exists = any(each.endswith(f"/{name}") for each in found)
            git("switch", "--quiet", *["--create"] * (not exists), name)
        return self._branch

    def diff(self, against: str = "HEAD") -> str:
        """The diff from a commit to the files as they are, new files included."""
        return commits.diff(self._git, against)

    def commit(self, message: str, paths: Sequence[StrPath] = ()) -> str:
        """Commit every change, or those to the paths. Returns the commit's hash."""
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        return commits.commit(self._git, message, [worktree.name_in(self.root, e) for e in listed])

    def push(self, branch: str | None = None, remote: str = "origin") -> str:
        """Push the current branch, or another, and return its name. It never forces."""
        name = commits.branch_name(self._git, branch or self._current)
        address = self._address(remote)
        git = Git(self.root, self._credential or _for_github(address, self._token))
        whole = f"refs/heads/{name}"
        flags = ("--quiet", "--no-verify", "--no-force", "--set-upstream")
        commits.upload_large_files(git, remote, address, whole)
        try:
            git("push", *flags, "--", remote, f"{whole}:{whole}")
        except GitRefused as error:
            if re.search(r"non-fast-forward|fetch first", str(error)):
                raise InvalidRequest(
                    f"{name} on {remote} has commits that this one lacks, and kpool never forces; "
                    "merge them, or push another branch"
                ) from None
            raise
        return name

    def pull_request(
        self,
        title: str,
        body: str = "",
        *,
        branch: str | None = None,
        base: str | None = None,
        draft: bool = False,
        remote: str = "origin",
        github: str | None = None,
    ) -> PullRequest:
        """Open a pull request for a pushed branch. `github` is OWNER/NAME, if not the remote's."""
        return self._github(remote, github).open(title, body, branch or self._current, base, draft)

    def depend(
        self,
        requirement: str,
        *,
        group: str | None = None,
        level: Level | None = None,
        tests: Sequence[StrPath] | StrPath | None = None,
        test_command: str | None = None,
    ) -> Modification:
        """Propose to add or upgrade a Python package. A bare name asks for its newest version.
        It is validated with the project's declared packages installed, and needs a test to pass.
        """
        from . import depending

        wanted, space, version = depending.checked(requirement), self.workspace, None
        if not wanted.specifier:
            version = with_verifier(
                lambda verifier: depending.newest(wanted.name, verifier), space._policy, space._pool
            )
        edited = depending.edit(draft := space._draft(), wanted, version, group)
        changes = draft.changes()
        scope = Scope(paths=[f"/{each.path}" for each in changes])
        checks = {"level": level, "tests": tests, "test_command": test_command}
        terms = space._terms(scope=scope, packages=edited.packages, **checks)
        return space._add(edited.description, changes, terms)

    @property
    def _git(self) -> Git:
        (git := Git(self.root)).check_settings()
        return git

    @property
    def _branch(self) -> str | None:
        return self._git("branch", "--show-current") or None

    @property
    def _current(self) -> str:
        if not (name := self._branch):
            raise InvalidRequest("no branch is checked out; make one with `kpool repo branch NAME`")
        return name

    def _address(self, remote: str) -> str:
        if remote not in self._git("remote").split("\n") or not remote:
            raise InvalidRequest(f"there is no remote {remote!r:.80}; add it with git remote add")
        addresses = self._git("remote", "get-url", "--push", "--all", "--", remote).split("\n")
        for path in (self.root / each.removeprefix("file://") for each in addresses):
            is_local = os.path.exists(path) or os.path.exists(f"{path}.git")
            if is_local and path.resolve().is_relative_to(self.root):
                raise InvalidRequest(
                    f"{remote} is inside the checkout, so its hooks are untrusted; use another"
                )
        return addresses[0]

    def _github(self, remote: str, repository: str | None) -> GitHub:
        ours = self._credential and self._credential.origin == git_origin()
        token = self._token or (self._credential.password if ours and self._credential else None)
        return GitHub(self._address(remote), repository, token)

    def __repr__(self) -> str:
        return f"Repository({str(self.root)!r})"


def folder_for(address: str) -> str:
    """The name that a clone gets by default."""
    return re.split(r"[/:\\]", address.rstrip("/").removesuffix(".git").rstrip("/"))[-1]


def _token_from(given: str | None) -> str | None:
    return github_token() if given is None else checked_secret(given)


def _for_github(address: str, token: str | None) -> Credential | None:
    origin = origin_of(address)
    if token and origin and origin == git_origin():
        return Credential(origin, "x-access-token", token)
    return None
