"""Runs git safely: with no hook, no program that a checkout names, and no credential shown."""

import logging
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernel_pool import InvalidRequest, KernelPoolError
from kernel_pool.sdk import mask

log = logging.getLogger("kernel_pool")

TIMEOUT = 1800
_SETTINGS = (
    f"core.hooksPath={os.devnull} core.fsmonitor=false protocol.ext.allow=never "
    "submodule.recurse=false push.recurseSubmodules=no push.followTags=false gc.auto=0 "
    "maintenance.auto=false core.quotePath=false color.ui=false diff.ignoreSubmodules=dirty "
    "diff.submodule=short diff.noprefix=false diff.mnemonicPrefix=false "
    "lfs.allowincompletepush=false"
).split()
# Variables that choose another repository (a git hook has some set), or that log credentials.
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
_NETWORK_FAILURE = re.compile(
    r"Could not resolve|Failed to connect|timed out|Connection re|error: 5\d\d"
)

TOKEN_VARIABLES = ("GITHUB_TOKEN", "GH_TOKEN")
_IN_A_URL = re.compile(r"(?i)(https?://)[^/\s]*@")
_HELPER = (
    '!f() { test "$1" != get || printf "username=%s\\npassword=%s\\n" '
    '"$KPOOL_GIT_USER" "$KPOOL_GIT_PASSWORD"; }; f'
)


class GitRefused(InvalidRequest):
    """Git exited with an error. The message is git's own."""


@dataclass(frozen=True)
class Credential:
    origin: str
    """The scheme, host and port that the credential is for. No other server gets it."""
    user: str
    password: str = field(repr=False)

    @property
    def settings(self) -> list[str]:
        """Git settings that supply the credential. An empty helper keeps others from saving it."""
        return [f"credential.{self.origin}.helper={each}" for each in ("", _HELPER)]

    @property
    def variables(self) -> dict[str, str]:
        return {"KPOOL_GIT_USER": self.user, "KPOOL_GIT_PASSWORD": self.password}


@dataclass(frozen=True)
class Git:
    folder: Path
    credential: Credential | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def __call__(self, *words: str, data: bytes = b"") -> str:
        return self.raw(*words, data=data).decode(errors="replace").removesuffix("\n")

    def raw(self, *words: str, data: bytes = b"") -> bytes:
        if not all(isinstance(each, str) and "\0" not in each for each in words):
            raise InvalidRequest(
                f"the arguments of git {words[0]} must be text with no null character"
            )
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
            kind = KernelPoolError if _NETWORK_FAILURE.search(said) else GitRefused
            raise kind(f"git {words[0]} failed: {' '.join(said.split()):.600}")
        return done.stdout

    def maybe(self, *words: str) -> str | None:
        """The command's output, or None if git exits with an error."""
        try:
            return self(*words)
        except GitRefused:
            return None

    def listed(self, *words: str) -> list[str]:
        """The items that a command prints with `-z`."""
        return [os.fsdecode(each) for each in self.raw(*words).split(b"\0") if each]

    def check_settings(self) -> None:
        """Refuse a checkout whose own git settings name a program, as one from an archive may."""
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
        return without_credentials(text, self.credential and self.credential.password)


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)}
    return kept | {"GIT_TERMINAL_PROMPT": "0", "LANGUAGE": "en", **variables}


def origin_of(url: str) -> str | None:
    found = re.match(r"(?i)https?://[\w.:\[\]-]+(?=/|$)", _IN_A_URL.sub(r"\1", url))
    return found[0].lower() if found else None


def split_credential(url: str) -> tuple[str, Credential | None]:
    """Take the credential out of an address, since git would save and print it."""
    if not (_IN_A_URL.match(url) and (origin := origin_of(url))):
        return url, None
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InvalidRequest(f"{without_credentials(url)} is not an address; correct it") from None
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if not password and len(user) < 20:  # a name, for which git's own helpers have the password
        return url, None
    pair = (user, password) if password else ("x-access-token", user)
    return _IN_A_URL.sub(r"\1", url, count=1), Credential(origin, *map(checked_secret, pair))


def checked_secret(secret: object) -> str:
    if not isinstance(secret, str) or not secret.strip().isprintable():
        raise InvalidRequest("a token or a password is one line of text; copy it again")
    return secret.strip()


def github_token() -> str | None:
    return next(
        filter(None, (checked_secret(os.environ.get(name, "")) for name in TOKEN_VARIABLES)), None
    )


def without_credentials(text: str, *known: str | None) -> str:
    text = mask(text, [*filter(None, (*known, *map(os.environ.get, TOKEN_VARIABLES)))])
    return _IN_A_URL.sub(r"\1***@", text)
