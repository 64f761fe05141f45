"""The user's settings for package indexes, with and without their passwords.

They are pip's and uv's, both written as pip names them. Variables come before files, and among
those uv's come before pip's. The first to choose a main index decides it, and the lists add up.
"""

import contextlib
import os
import re
import socket
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import InvalidRequest
from ...formats import hosts, requirements
from ...formats.text_file import read_text
from ...inside.packages import pip_settings
from ...inside.packages.installer import normal
from ...inside.packages.pip_settings import LISTS, MAIN, local_path
from ...policy import Policy
from ...sandboxes.docker.images import SETTINGS

Settings = dict[str, str]

PLACES = ("index-url", "extra-index-url", "find-links")
_FOR_UV = re.compile(
    r"UV_(DEFAULT_INDEX|INDEX_URL|INDEX|EXTRA_INDEX_URL|FIND_LINKS|INSECURE_HOST|INDEX_STRATEGY|"
    r"EXCLUDE_NEWER|PRERELEASE|NATIVE_TLS|SYSTEM_CERTS|HTTP_TIMEOUT|TORCH_BACKEND)"
)
_LOGINS = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)")
_PROXIES = re.compile(r"(?i)(https?|all|no)_proxy")
_PRIVATE = ("client-cert", "proxy")
_TOKEN = re.compile(r"\?|/(?=[\w-]*[\dA-Z])[\w-]{16,}(/|$)")


@dataclass(frozen=True)
class Indexes:
    settings: Settings
    """The settings of pip and of uv together."""
    variables: dict[str, str]
    """The variables for `inside/packages/installer.py`, which also gets `config`."""
    config: Path | None
    public_config: str

    @property
    def public_variables(self) -> dict[str, str]:
        """The variables without secrets. With `public_config`, they decide what is installed."""
        hidden = {*map(pip_settings.variable, _PRIVATE)}
        names = (name for name in sorted(self.variables) if name not in hidden)
        return {name: without_passwords(self.variables[name]) for name in names}

    @property
    def public(self) -> Settings:
        pairs = self.settings.items()
        return {key: without_passwords(text) for key, text in pairs if key not in _PRIVATE}

    def places(self) -> list[str]:
        return [place for key in PLACES for place in self.settings.get(key, "").split()]

    def readable(self) -> list[Path]:
        """The folders of packages, and the certificate."""
        paths = (*map(local_path, self.places()), self.settings.get("cert"))
        return [Path(path) for path in paths if path and os.path.exists(path)]

    def logins(self) -> tuple[dict[str, str], list[Path]]:
        """The variables and the files for a fetch that runs no package's code."""
        host = os.environ
        found = proxies() | {name: host[name] for name in host if _LOGINS.fullmatch(name)}
        found["NETRC"] = str(_netrc())
        if self.config:
            found["UV_CONFIG_FILE"] = str(self.config)
        paths = (self.config, _netrc(), self.settings.get("client-cert"))
        return found, [Path(path) for path in paths if path and os.path.exists(path)]

    def addresses(self) -> list[str]:
        """The indexes' addresses for an allow-list, since they may be private. This blocks."""
        found = []
        for url in map(urlsplit, self.places()):
            with contextlib.suppress(ValueError, OSError):
                port = url.port or (443 if url.scheme == "https" else 80)
                for *_, address in socket.getaddrinfo(url.hostname, port) if url.hostname else ():
                    found.append(hosts.join(str(address[0]), port))
        return list(dict.fromkeys(found))

    def needs_login(self) -> bool:
        """Whether a package index needs a login. Without it, pip would go on to the next index."""
        import netrc

        known = {}
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            known = netrc.netrc(_netrc()).hosts
        urls = [urlsplit(place) for place in self.places() if not local_path(place)]
        return (
            self.has_token()
            or any("@" in url.netloc or url.hostname in known for url in urls)
            or bool(urls and any(map(_LOGINS.fullmatch, os.environ)))
        )

    def has_token(self) -> bool:
        """Whether an address may hold a secret that cannot be taken out of it."""
        remote = (place for place in self.places() if not local_path(place))
        return any(_TOKEN.search(place.split("/", 2)[-1]) for place in remote)

    def local_names(self) -> list[str]:
        """The names of the packages in the folders of `find-links`."""
        folders = filter(None, map(local_path, self.settings.get("find-links", "").split()))
        files = (path.name for folder in folders for path in Path(folder).glob("*-*"))
        found = (re.match(r"([\w.-]+?)-\d.*\.(whl|tar\.gz|zip)$", name) for name in files)
        return sorted({normal(each[1]) for each in found if each})


def for_python(prefix: Path | str) -> Indexes:
    """The settings for the environment at `prefix`, which may have a pip.conf."""
    host = os.environ
    own = {name: host[name] for name in host if _FOR_UV.fullmatch(name) and host[name]}
    try:
        pips = pip_settings.in_files(str(prefix))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    pips = _absolute(pips | (given := pip_settings.in_variables(host)))
    if host.get("UV_NO_INDEX", "0").lower() not in ("", "0", "false"):
        pips["no-index"] = given["no-index"] = "1"
    configs = [_read_uv_config(path) for path in _uv_configs() if path.is_file()]
    layers = [from_uv(_as_uv_config(own), Path.cwd()), *(each[2] for each in configs)]
    layers.insert(1 if given.keys() & MAIN else len(layers), pips)
    # uv reads its own variables and one file itself.
    itself = [layers[0], *(each[2] for each in configs[:1])]
    rest = _merged([layer for layer in layers if not any(layer is each for each in itself)])
    if any(_deciding(layers) is each for each in itself):
        rest = {key: text for key, text in rest.items() if key not in MAIN}
    variables = own | {pip_settings.variable(key): text for key, text in rest.items()}
    variables["PIP_CONFIG_FILE"] = os.devnull
    config, text, _ = configs[0] if configs else (None, "", {})
    return Indexes(_merged(layers), variables, config, text)


def for_session(
    policy: Policy, prefix: Path | None, is_deno: bool
) -> tuple[dict[str, str], list[Path]]:
    """The variables and the files that a session needs to fetch for itself, with no password.

    `prefix` is that of its environment, or None in an image.
    """
    reaches_out = policy.network or bool(policy.allow_hosts)
    has_own = "PIP_CONFIG_FILE" in policy.env
    variables, paths = _for_pip(prefix) if reaches_out and not has_own else ({}, [])
    if is_deno and (reaches_out or policy.packages):
        variables |= for_deno()
    if policy.env.keys() & {"PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        variables.pop("PIP_NO_INDEX", None)
    return {name: text for name, text in variables.items() if name not in policy.env}, paths


def _for_pip(prefix: Path | None) -> tuple[dict[str, str], list[Path]]:
    start = "PIP_" if prefix else pip_settings.DEFAULTS
    try:
        found = for_python(prefix or sys.prefix)
    except InvalidRequest:  # which `--with` will explain
        found = None
    if found is None or found.has_token():
        return {pip_settings.variable("no-index", start): "1"}, []
    settings = found.public
    if not (prefix and os.path.exists(settings.get("cert", ""))):
        settings.pop("cert", None)
    variables = {pip_settings.variable(key, start): text for key, text in settings.items()}
    if names := found.local_names():
        variables["KPOOL_LOCAL_PACKAGES"] = " ".join(names)
    return variables, [Path(settings["cert"])] if "cert" in settings else []


def for_image(wanted: Iterable[str] | None) -> dict[str, bytes]:
    """The settings files that tell an image's build where to find the `wanted` packages.

    None means the kernels' own packages, which are public. The files hold no password, since the
    image keeps them and a package's code may read them.
    """
    files = {".npmrc": as_npmrc(_registries()).encode()}
    python = [each for each in wanted or () if not requirements.for_deno(each)]
    if wanted is not None and not python:
        return files
    found = for_python(sys.prefix)
    if found.needs_login():
        if wanted is None:
            return files
        raise InvalidRequest(
            "your package index wants a password, which kpool puts in no image; install the "
            "packages in a Dockerfile of your own, and give that image to --image"
        )
    names = {normal(re.split(r"[^\w.-]", each)[0]) for each in python}
    if local := sorted(names.intersection(found.local_names())):
        raise InvalidRequest(
            f"{local[0]} is in a find-links folder, which an image's build cannot see; put it on "
            "an index, or install it in a Dockerfile of your own"
        )
    settings = found.public
    if os.path.isfile(cert := settings.pop("cert", "")):
        files["cert.pem"], settings["cert"] = Path(cert).read_bytes(), f"{SETTINGS}/cert.pem"
    lines = (f"{key} = {text}\n" for key, text in sorted(settings.items()))
    return files | {"pip/pip.conf": f"[global]\n{''.join(lines)}".encode()}


def files(prefix: Path | str) -> list[Path]:
    """All the files that may hold these settings."""
    return [*map(Path, pip_settings.files(str(prefix))), *_uv_configs(), *_npmrcs()]


def for_deno() -> dict[str, str]:
    """The variables that name Deno's registries. Deno files its cache under those names."""
    settings = _registries()
    found = {"JSR_URL": without_passwords(url)} if (url := os.environ.get("JSR_URL")) else {}
    if "registry" in settings:
        found["NPM_CONFIG_REGISTRY"] = settings["registry"]
    if scopes := {key: text for key, text in settings.items() if key.startswith("@")}:
        found["KPOOL_NPMRC"] = as_npmrc(scopes)
    return found


def _registries() -> Settings:
    pairs = npm_settings().items()
    return {key: without_passwords(text) for key, text in pairs if key.endswith("registry")}


def npm_settings(*projects: Path) -> Settings:
    """npm's registries, logins and certificate, from the user's settings and `projects`' files."""
    found: Settings = {}
    for path in filter(Path.is_file, (*_npmrcs(), *projects)):
        text = re.sub(r"\$\{(\w+)\??\}", lambda name: os.environ.get(name[1], ""), text_of(path))
        for key, _, value in (line.partition("=") for line in text.splitlines()):
            found[key.strip()] = value.strip().strip("\"'")
    for name in sorted(os.environ, reverse=True):
        if name.lower().startswith("npm_config_"):
            found[name[11:] if "/" in name else name[11:].lower()] = os.environ[name]
    wanted = re.compile(r"(@[^:\s]+:)?registry|cafile|//\S+:(_authToken|_auth|username|_password)")
    return {key: value for key, value in found.items() if value and wanted.fullmatch(key)}


def as_npmrc(settings: Settings) -> str:
    return "".join(f"{key}={value}\n" for key, value in settings.items())


def proxies() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PROXIES.fullmatch(name)}


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _merged(layers: list[Settings]) -> Settings:
    main = _deciding(layers)
    found = {key: text for layer in reversed(layers) for key, text in layer.items()}
    found |= {key: main.get(key, "") for key in MAIN}
    for key in LISTS:
        words = (word for layer in layers for word in layer.get(key, "").split())
        found[key] = " ".join(dict.fromkeys(words))
    if pip_settings.has_no_index(found):
        found |= {"index-url": "", "extra-index-url": ""}
    return {key: text for key, text in found.items() if text}


def _deciding(layers: list[Settings]) -> Settings:
    """The first layer that chooses a main index, or chooses to have none."""
    return next((e for e in layers if "index-url" in e or pip_settings.has_no_index(e)), {})


def _absolute(settings: Settings, folder: Path = Path()) -> Settings:
    """The settings with absolute paths, which mean the same in a sandbox."""

    def whole(place: str) -> str:
        return place if "://" in place else os.path.abspath(folder / os.path.expanduser(place))

    places = {key: " ".join(map(whole, settings[key].split())) for key in settings.keys() & PLACES}
    files = {key: whole(settings[key]) for key in settings.keys() & {"cert", "client-cert"}}
    return settings | places | files


def _uv_configs() -> list[Path]:
    """uv's settings files. The first to have a setting decides it."""
    host = os.environ
    if chosen := host.get("UV_CONFIG_FILE"):
        return [Path(chosen).absolute()]
    folders = [host.get("XDG_CONFIG_HOME") or Path.home() / ".config"]
    folders += [*(host.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep), "/etc"]
    return [Path(folder, "uv", "uv.toml").absolute() for folder in folders]


def _read_uv_config(path: Path) -> tuple[Path, str, Settings]:
    """The path, its text without passwords and comments, and its settings."""
    text = text_of(path)
    try:
        table = tomllib.loads(text)
        settings = from_uv(table | table.get("pip", {}), path.parent)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidRequest(f"cannot read {path} ({error}); correct it") from None
    return path, re.sub(r"(?m)^\s*#.*", "", without_passwords(text)), settings


def _as_uv_config(own: dict[str, str]) -> dict[str, Any]:
    def urls(*names: str) -> list[str]:
        words = (word for name in names for word in re.split(r"[\s,]+", own.get(name, "")))
        return [re.sub(r"^[\w.-]+=", "", word) for word in words if word]

    return {
        "index-url": next(iter(urls("UV_DEFAULT_INDEX", "UV_INDEX_URL")), None),
        "extra-index-url": urls("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        "find-links": urls("UV_FIND_LINKS"),
        "allow-insecure-host": urls("UV_INSECURE_HOST"),
    }


def from_uv(table: dict[str, Any], folder: Path) -> Settings:
    main, extra, flat = [], [], []
    for index in table.get("index", ()):
        is_flat = index.get("format") == "flat"
        if index.get("default") or not index.get("explicit"):
            (flat if is_flat else main if index.get("default") else extra).append(index["url"])
    found = {
        "index-url": next(iter(main), table.get("index-url")),
        "no-index": "1" if table.get("no-index") else None,
        "extra-index-url": " ".join([*extra, *table.get("extra-index-url", ())]),
        "find-links": " ".join([*flat, *table.get("find-links", ())]),
        "trusted-host": " ".join(table.get("allow-insecure-host", ())),
    }
    return _absolute({key: text for key, text in found.items() if text}, folder)


def _npmrcs() -> list[Path]:
    """npm's settings files. The last to have a setting decides it."""
    host = {name.upper(): value for name, value in os.environ.items()}
    shared = [f"{prefix}/etc/npmrc" for prefix in ("", "/usr", "/usr/local")]
    if chosen := host.get("NPM_CONFIG_GLOBALCONFIG"):
        shared = [chosen]
    return [*map(Path, shared), Path(host.get("NPM_CONFIG_USERCONFIG") or Path.home() / ".npmrc")]


def _netrc() -> Path:
    return Path(os.environ.get("NETRC") or Path.home() / ".netrc").absolute()


def text_of(path: Path) -> str:
    try:
        return read_text(path, errors="replace")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path} ({error.strerror}); correct it") from None
