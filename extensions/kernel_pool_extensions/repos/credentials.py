"""Passwords and tokens for git: where they come from, and keeping them out of what is shown."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from kernel_pool import InvalidRequest
from kernel_pool.sdk import MASK, mask

TOKENS = ("GITHUB_TOKEN", "GH_TOKEN")
_IN_A_URL = re.compile(r"(?i)(https?://)[^/\s]*@")
_HELPER = (
    '!f() { test "$1" != get || printf "username=%s\\npassword=%s\\n" '
    '"$KPOOL_GIT_USER" "$KPOOL_GIT_PASSWORD"; }; f'
)


@dataclass(frozen=True)
class Credential:
    origin: str
    """The scheme, host and port that it is for, and that alone are given it."""
    user: str
    password: str = field(repr=False)

    @property
    def settings(self) -> list[str]:
        """The empty one puts other helpers aside, which might store it."""
        return [f"credential.{self.origin}.helper={each}" for each in ("", _HELPER)]

    @property
    def variables(self) -> dict[str, str]:
        return {"KPOOL_GIT_USER": self.user, "KPOOL_GIT_PASSWORD": self.password}


def origin_of(url: str) -> str | None:
    found = re.match(r"(?i)https?://[\w.:\[\]-]+(?=/|$)", _IN_A_URL.sub(r"\1", url))
    return found[0].lower() if found else None


def split(url: str) -> tuple[str, Credential | None]:
    """The address without the credential in it, which git would save and print."""
    if not (_IN_A_URL.match(url) and (origin := origin_of(url))):
        return url, None
    try:
        parts = urlsplit(url)
    except ValueError:
        raise InvalidRequest(f"{masked(url)} is not an address; correct it") from None
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if not password and len(user) < 20:  # a name, for which git's own helpers have the password
        return url, None
    pair = (user, password) if password else ("x-access-token", user)
    return _IN_A_URL.sub(r"\1", url, count=1), Credential(origin, *map(checked, pair))


def checked(secret: object) -> str:
    if not isinstance(secret, str) or not secret.strip().isprintable():
        raise InvalidRequest("a token or a password is one line of text; copy it again")
    return secret.strip()


def token() -> str | None:
    return next(filter(None, (checked(os.environ.get(name, "")) for name in TOKENS)), None)


def masked(text: str, *known: str | None) -> str:
    text = mask(text, [*filter(None, (*known, *map(os.environ.get, TOKENS)))])
    return _IN_A_URL.sub(rf"\1{MASK}@", text)
