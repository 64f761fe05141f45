"""Runs git so that no hook, and no program that a checkout's own settings name, is run."""

import logging
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernel_pool import InvalidRequest, KernelPoolError

from . import credentials
from .credentials import Credential

log = logging.getLogger("kernel_pool")

TIMEOUT = 1800
_SETTINGS = (
    f"core.hooksPath={os.devnull} core.fsmonitor=false protocol.ext.allow=never "
    "submodule.recurse=false push.recurseSubmodules=no push.followTags=false gc.auto=0 "
    "maintenance.auto=false core.quotePath=false color.ui=false diff.ignoreSubmodules=dirty "
    "diff.submodule=short diff.noprefix=false diff.mnemonicPrefix=false "
    "lfs.allowincompletepush=false"
).split()
# Those that choose another repository, as they are set inside a hook, or that log credentials.
_DROPPED = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|NAMESPACE|\w*OBJECT_DIRECTOR\w+|TRACE\w*"
    r"|LFS_SKIP_PUSH|CURL_VERBOSE|\w+_PATHSPECS)"
)
_NAMES_A_PROGRAM = re.compile(
    r"filter\..*\.(clean|smudge|process)|core\.(sshcommand|gitproxy|askpass|alternaterefscommand)"
    r"|credential\.(.*\.)?helper|gpg\.(.*\.)?(program|defaultkeycommand)|hook\..*\.command"
    r"|remote\..*\.(uploadpack|receivepack|vcs)"
    r"|lfs\.(customtransfer\..*\.path|extension\..*\.(clean|smudge))"
)
_HARMLESS = re.compile(
    r"|store|cache|manager(-core)?|osxkeychain|wincred|libsecret"
    r"|git-lfs (filter-process|(clean|smudge) -- %f)"
)
_PLATFORM = re.compile(r"Could not resolve|Failed to connect|timed out|Connection re|error: 5\d\d")


class GitRefused(InvalidRequest):
    """Its text is git's own."""


@dataclass(frozen=True)
class Git:
    folder: Path
    credential: Credential | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def __call__(self, *words: str, data: bytes = b"") -> str:
        return self.raw(*words, data=data).decode(errors="replace").removesuffix("\n")

    def raw(self, *words: str, data: bytes = b"") -> bytes:
        if not all(isinstance(each, str) and "\0" not in each for each in words):
            raise InvalidRequest(f"git {words[0]} takes text, with no null character; give that")
        chosen = self.credential
        settings = [*_SETTINGS, *(chosen.settings if chosen else ())]
        command = ["git", "--literal-pathspecs", *(w for s in settings for w in ("-c", s)), *words]
        log.info("kpool: git %s", self._masked(shlex.join(words)))
        try:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=_environment(self.variables | (chosen.variables if chosen else {})),
                input=data,
                capture_output=True,
                timeout=TIMEOUT,
            )
        except FileNotFoundError:
            raise KernelPoolError(f"git, or {self.folder}, is missing; install git") from None
        except subprocess.TimeoutExpired:
            raise KernelPoolError(f"git {words[0]} took over {TIMEOUT} s; try again") from None
        if done.returncode:
            lines = (done.stderr or done.stdout).decode(errors="replace").splitlines()
            said = self._masked(" ".join(each for each in lines if not each.startswith("hint:")))
            kind = KernelPoolError if _PLATFORM.search(said) else GitRefused
            raise kind(f"git {words[0]} failed: {' '.join(said.split()):.600}")
        return done.stdout

    def maybe(self, *words: str) -> str | None:
        """None where git says no."""
        try:
            return self(*words)
        except GitRefused:
            return None

    def listed(self, *words: str) -> list[str]:
        """What a command prints with `-z`."""
        return [os.fsdecode(each) for each in self.raw(*words).split(b"\0") if each]

    def check_settings(self) -> None:
        """A clone has none of its own, but a folder from an archive may."""
        fields = self.listed("config", "--list", "--show-scope", "--includes", "-z")
        for scope, entry in zip(fields[::2], fields[1::2], strict=False):
            name, _, value = entry.partition("\n")
            is_ours = scope in ("local", "worktree")
            if is_ours and _NAMES_A_PROGRAM.fullmatch(name) and not _HARMLESS.fullmatch(value):
                raise InvalidRequest(
                    f"{self._masked(name)} in the git settings of {self.folder} names a program, "
                    "which would run on the host; if it is yours, set it with git config --global"
                )

    def _masked(self, text: str) -> str:
        return credentials.masked(text, self.credential and self.credential.password)


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)}
    return kept | {"GIT_TERMINAL_PROMPT": "0", "LANGUAGE": "en", **variables}
