"""Reads where pip would look for packages, and translates those settings for uv.

pip has no public interface for this, and may not be installed.
"""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

LISTS = ("extra-index-url", "find-links", "trusted-host")
MAIN = ("index-url", "no-index")
"""The two settings that choose the main index."""
DEFAULTS = "KPOOL_PIP_"
_KEYS = (*MAIN, *LISTS, "cert", "client-cert", "proxy")
_NO = ("", "0", "n", "no", "f", "false", "off")


def files(prefix: str) -> list[str]:
    """The files that pip reads for an environment. The last to have a setting decides it."""
    host, chosen = os.environ, os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = (host.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system = [*(f"{folder}/pip" for folder in shared), "/etc"]
    user = ["~/.pip", f"{host.get('XDG_CONFIG_HOME') or '~/.config'}/pip"]
    name = "pip.conf"
    if sys.platform == "darwin":
        system = ["/Library/Application Support/pip"]
        if os.path.isdir(own := os.path.expanduser("~/Library/Application Support/pip")):
            user[1] = own
    elif sys.platform == "win32":
        system = [f"{host.get('ALLUSERSPROFILE')}/pip"]
        user, name = ["~/pip", f"{host.get('APPDATA')}/pip"], "pip.ini"
    folders = [*system, *([] if chosen and os.path.exists(chosen) else user), prefix]
    found = [os.path.expanduser(f"{folder}/{name}") for folder in folders]
    return [*found, *([os.path.abspath(chosen)] if chosen else [])]


def in_files(prefix: str) -> dict[str, str]:
    """The settings in pip's files. Raises ValueError for a file that cannot be read."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.exists, files(prefix)):
        parser = configparser.RawConfigParser()
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                parser.read_file(file)
        except PermissionError:  # as pip does
            continue
        except (OSError, configparser.Error) as error:  # whose text may quote a password
            reason = getattr(error, "strerror", None) or "pip could not parse it either"
            raise ValueError(f"cannot read {path} ({reason}); correct it") from None
        for section in filter(parser.has_section, sections):
            items = parser.items(section)
            sections[section].update((key.replace("_", "-").lstrip("-"), v) for key, v in items)
    pairs = (pair for section in sections.values() for pair in section.items())
    return {key: value for key, value in pairs if key in _KEYS and value}


def in_force() -> dict[str, str]:
    """The settings for this interpreter. In an image, the host's are only defaults."""
    defaults = in_variables(os.environ, DEFAULTS)
    return {**defaults, **in_files(sys.prefix), **in_variables(os.environ)}


def in_variables(variables: Mapping[str, str], start: str = "PIP_") -> dict[str, str]:
    found = {key: variables.get(variable(key, start)) for key in _KEYS}
    return {key: value for key, value in found.items() if value}


def variable(key: str, start: str = "PIP_") -> str:
    return start + key.upper().replace("-", "_")


def has_no_index(settings: Mapping[str, str]) -> bool:
    return settings.get("no-index", "").lower() not in _NO


def local_path(place: str) -> str | None:
    """The path that a place names, or None for an address on a network."""
    if place.startswith("file:"):
        return unquote(urlsplit(place).path)
    return None if "://" in place else os.path.abspath(os.path.expanduser(place))


def for_uv(
    settings: Mapping[str, str], own: Mapping[str, str], has_main: bool
) -> tuple[dict[str, str], list[str]]:
    """Translate pip's settings to variables and flags for uv. uv's `own` variables win.

    With `has_main`, the command names the main index itself.
    """
    found, flags = dict(own), []
    main, extra = _with_the_public_last(settings)
    if not (has_main or own.get("UV_DEFAULT_INDEX") or own.get("UV_INDEX_URL")):
        if has_no_index(settings):
            flags, extra = ["--no-index"], []
        elif main:
            found["UV_DEFAULT_INDEX"] = main
    links = [*own.get("UV_FIND_LINKS", "").split(","), *settings.get("find-links", "").split()]
    flags += [f"--find-links={place}" for place in links if place and _is_there(place)]
    trusted = settings.get("trusted-host", "").split()
    for name, more in (("UV_INDEX", extra), ("UV_INSECURE_HOST", trusted)):
        if more:
            found[name] = " ".join([*own.get(name, "").split(), *more])
    for key, names in (
        ("cert", ["SSL_CERT_DIR" if os.path.isdir(settings.get("cert", "")) else "SSL_CERT_FILE"]),
        ("client-cert", ["SSL_CLIENT_CERT"]),
        ("proxy", ["HTTP_PROXY", "HTTPS_PROXY"]),
    ):
        if key in settings:
            found.update(dict.fromkeys(names, settings[key]))
    return found, flags


def _with_the_public_last(settings: Mapping[str, str]) -> tuple[str | None, list[str]]:
    """The main index and the extra ones, with the public index made the main one.

    uv asks the main index last, and stops at the first match.
    """
    main, extra = settings.get("index-url"), settings.get("extra-index-url", "").split()
    if public := [each for each in extra if is_public(each)]:
        return main and public[0], [each for each in (*extra, main) if each and not is_public(each)]
    return main, extra


def is_public(address: str) -> bool:
    labels = (urlsplit(address).hostname or "").split(".")
    return "pypi" in labels and labels[-1] == "org"


def _is_there(place: str) -> bool:
    """Whether a place can be read. pip passes over one that cannot, and uv would stop."""
    if (path := local_path(place)) is None:
        return True
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True
