"""Finds the folders that a Python interpreter needs, by reading its files.

Starting the interpreter would run the user's `.pth` files and `sitecustomize` outside a sandbox.
"""

import ast
import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..errors import InvalidRequest
from ..formats.text_file import read_text
from . import shortages

_SITE_FOLDERS = ("lib/python3*/site-packages", "lib/python3*/dist-packages")


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    """The path as the user gave it, since following its link would leave a virtual environment."""
    prefix: Path
    installed: tuple[Path, ...]
    """The interpreter's prefixes and its user site folder."""
    variables: tuple[tuple[str, str], ...]
    """The variables that activating the environment would set."""
    sites: tuple[Path, ...]
    """The folders of its packages."""

    @functools.cached_property
    def editable(self) -> tuple[Path, ...]:
        """Source that `.pth` files and editable installs point to."""
        return tuple(dict.fromkeys(path for site in self.sites for path in _editable_paths(site)))


def inspect(name: str) -> Interpreter:
    """Describe an interpreter, given its path, its command, or its environment's folder."""
    executable = _locate(name)
    real = executable.resolve()
    base = real.parent.parent
    settings = _venv_settings(executable.parent.parent)
    variables = {}
    if settings is None:
        prefix = base
        if (prefix / "conda-meta").is_dir():
            variables["CONDA_PREFIX"] = str(prefix)
    else:
        prefix = executable.parent.parent
        base = Path(settings["home"]).parent if "home" in settings else base
        variables["VIRTUAL_ENV"] = str(prefix)
    installed = [prefix, base, real.parent.parent]
    sites = _site_folders(prefix)
    if settings is None or settings.get("include-system-site-packages", "").lower() == "true":
        user_base = Path(os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local"))
        version = re.match(r"python3\.\d+", real.name)
        user_site = user_base / "lib" / (version[0] if version else "python3") / "site-packages"
        sites += _site_folders(base) + (_site_folders(base / "local"))
        if user_site.is_dir():
            variables["PYTHONUSERBASE"] = str(user_base)
            installed.append(user_site)
            sites.append(user_site)
    return Interpreter(
        executable,
        prefix,
        tuple(dict.fromkeys(installed)),
        tuple(variables.items()),
        tuple(dict.fromkeys(sites)),
    )


def distributions(interpreter: Interpreter) -> list[str]:
    """The names and versions of what is installed, as their folders spell them."""
    sites = [site for top in interpreter.installed for site in (top, *_site_folders(top))]
    return sorted({path.name for site in sites for path in site.glob("*.*-info")})


def _locate(name: str) -> Path:
    found = shutil.which(os.path.join(name, "bin", "python") if os.path.isdir(name) else name)
    if found is None or not re.search(
        "python|pypy", f"{Path(found).name} {Path(found).resolve().name}"
    ):
        raise InvalidRequest(
            f"no Python interpreter at {name}; "
            "give --python an interpreter or an environment's folder"
        )
    path = Path(os.path.abspath(found))
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(2) == b"#!":
            return _behind_shim(path)
    return path


def _behind_shim(shim: Path) -> Path:
    """Ask pyenv, which runs no Python, what one of its shims stands for."""
    pyenv = shutil.which("pyenv") or shutil.which(shim.parent.parent / "bin" / "pyenv")
    if shim.parent.name == "shims" and pyenv:
        answer = subprocess.run([pyenv, "which", shim.name], capture_output=True, text=True)
        if answer.returncode == 0:
            return Path(answer.stdout.strip())
    raise InvalidRequest(
        f"{shim} is a wrapper script; give --python the interpreter that it starts (sys.executable)"
    )


def _read(path: Path) -> str:
    with shortages.suppressed(), contextlib.suppress(UnicodeError):
        return read_text(path, errors="surrogateescape")
    return ""


def _venv_settings(prefix: Path) -> dict[str, str] | None:
    if not (prefix / "pyvenv.cfg").is_file():
        return None
    lines = (line.partition("=") for line in _read(prefix / "pyvenv.cfg").splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in lines}


def _site_folders(prefix: Path) -> list[Path]:
    return [folder for pattern in _SITE_FOLDERS for folder in sorted(prefix.glob(pattern))]


def _editable_paths(site: Path) -> list[Path]:
    names = sorted(os.listdir(site))
    found = [Path(os.path.normpath(site / path)) for path in _named_paths(site, names)]
    # Other import hooks cannot be read, so their whole project is needed.
    for name in names:
        if name.endswith(".dist-info") and (text := _read(site / name / "direct_url.json")):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(text)
                root = Path(unquote(urlsplit(record["url"]).path))
                if record["dir_info"]["editable"] and not any(
                    p.is_relative_to(root) for p in found
                ):
                    found.append(root)
    return found


def _named_paths(site: Path, names: list[str]) -> Iterator[str]:
    for name in names:
        if name.endswith(".pth"):
            lines = map(str.rstrip, _read(site / name).splitlines())
            yield from (line for line in lines if not re.match(r"$|#|import[ \t]", line))
        elif name.startswith("__editable__") and name.endswith("_finder.py"):  # setuptools
            mapping = re.search(r"^MAPPING\b.*?= (\{.*\})$", _read(site / name), re.MULTILINE)
            with contextlib.suppress(ValueError, SyntaxError):
                for path in ast.literal_eval(mapping[1]).values() if mapping else ():
                    yield from (path, f"{path}.py")
