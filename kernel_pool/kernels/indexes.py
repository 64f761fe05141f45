"""The user's settings for package indexes, with and without their passwords."""

import contextlib
import os
import re
import socket
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .. import hosts
from ..errors import InvalidRequest

_PLACES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_CHOICES = re.compile(
    r"UV_(INDEX_STRATEGY|NO_INDEX|EXCLUDE_NEWER|PRERELEASE|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|"
    r"HTTP_TIMEOUT|TORCH_BACKEND)"
)
_LOGINS = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)")
_PROXIES = re.compile(r"(?i)(https?|all|no)_proxy")
_FROM_PIP = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}
_KEYS = ("index-url", "extra-index-url", "find-links", "url")


@dataclass(frozen=True)
class Indexes:
    variables: dict[str, str]
    config: Path | None
    public_variables: dict[str, str]
    public_config: str
    """With those, all that decides which packages are chosen."""
    places: list[str]
    """The addresses and folders that they name."""

    def folders(self) -> list[Path]:
        paths = (place.removeprefix("file://") for place in self.places)
        return [Path(path) for path in paths if os.path.isabs(path) and os.path.exists(path)]

    def addresses(self) -> list[str]:
        """For an allow-list, since they may well be private. It blocks."""
        found = []
        for url in map(urlsplit, self.places):
            with contextlib.suppress(ValueError, OSError):
                port = url.port or (443 if url.scheme == "https" else 80)
                for *_, address in socket.getaddrinfo(url.hostname, port) if url.hostname else ():
                    found.append(hosts.join(str(address[0]), port))
        return list(dict.fromkeys(found))


def for_uv() -> Indexes:
    host = os.environ
    chosen = {ours: host[pips] for pips, ours in _FROM_PIP.items() if pips in host}
    chosen |= {name: host[name] for name in host if name in _PLACES or _CHOICES.fullmatch(name)}
    public = {name: without_passwords(chosen[name]) for name in sorted(chosen)}
    places = [
        part for name in _PLACES for part in re.split(r"[\s,]+", public.get(name, "")) if part
    ]
    places = [re.sub(r"^[\w-]+=", "", place) for place in places]
    variables = chosen | proxies() | {name: host[name] for name in host if _LOGINS.fullmatch(name)}

    user = Path(host.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "uv" / "uv.toml"
    files = (host.get("UV_CONFIG_FILE"), user, "/etc/uv/uv.toml")
    config = next((Path(file).absolute() for file in files if file and os.path.isfile(file)), None)
    text = ""
    if config:
        variables["UV_CONFIG_FILE"] = str(config)
        try:
            text = without_passwords(config.read_text(encoding="utf-8-sig"))
            places += _places_in(tomllib.loads(text), "")
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"cannot read {config} ({error}); correct it") from None
        text = re.sub(r"(?m)^\s*#.*", "", text)
    return Indexes(variables, config, public, text, places)


def for_deno() -> dict[str, str]:
    """Deno files what it fetched under the registry's name, so a session must know that too."""
    address = os.environ.get("NPM_CONFIG_REGISTRY") or os.environ.get("npm_config_registry")  # noqa: SIM112
    return {"NPM_CONFIG_REGISTRY": without_passwords(address)} if address else {}


def proxies() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PROXIES.fullmatch(name)}


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _places_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (place for name, item in value.items() for place in _places_in(item, name))
    elif isinstance(value, list):
        yield from (place for item in value for place in _places_in(item, key))
    elif isinstance(value, str) and key in _KEYS:
        yield value
