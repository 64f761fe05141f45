"""`%pip install` and `!pip install`, in an environment that is read-only."""

from __future__ import annotations

import importlib
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

_PIP = re.compile(r"\s*(?:\S*python[\d.]* +-m +)?pip3? +(.*)")
# pip's own words, where its output goes, and what runs next. An unquoted `a>=2` stays a word.
_PARTS = re.compile(
    r"""((?:'[^']*'|"[^"]*"|[^'"$`])*?)((?:\s+\d?>(?!=)|\s*&>|\s*\|(?!\|)).*?)??(?:(&&|\|\||;)(.*))?"""
)
_FOR_THE_REAL_PIP = {"-h", "--help", "-t", "--target", "--prefix", "--root", "--dry-run"}
_WITH_A_VALUE = {
    *("-r", "--requirement", "-c", "--constraint", "-i", "--index-url", "--extra-index-url"),
    *("-f", "--find-links", "--trusted-host", "--only-binary", "--no-binary", "--progress-bar"),
    *("--root-user-action", "--timeout", "--retries", "--upgrade-strategy", "--log"),
}
_OF_NO_USE = {"--user", "--no-warn-script-location", "--no-warn-conflicts", "--prefer-binary"}
_OF_NO_USE |= {"--progress-bar", "--root-user-action", "--timeout", "--retries", "--no-input"}
_OF_NO_USE |= {"--upgrade-strategy", "--break-system-packages", "--log", "-I", "--ignore-installed"}


class NotInstalled(Exception):
    def _render_traceback_(self) -> list[str]:
        return [f"NotInstalled: {self}"]


def register(shell: Any) -> None:
    import ipykernel.zmqshell

    module: Any = ipykernel.zmqshell
    stock, run_in_shell = shell.find_line_magic("pip"), module.system

    def pip(line: str) -> None:
        """Run pip. `install` adds packages for this session alone."""
        if not (parsed := _parse(line)):
            stock(line)
            return
        words, joint, rest = parsed
        install(words)
        if joint in ("&&", ";"):
            system(rest)

    def system(command: str) -> int:
        """Run a `!` command, whose variables are filled in. As in a shell, it does not raise."""
        if not ((found := _PIP.fullmatch(command)) and (parsed := _parse(found[1]))):
            return run_in_shell(command)
        words, joint, rest = parsed
        status = 0
        try:
            install(words)
        except (NotInstalled, OSError, ValueError) as error:
            print(f"pip: {error}", file=sys.stderr)
            status = 1
        return system(rest) if joint in (";", "||" if status else "&&") else status

    shell.register_magic_function(pip, "line", "pip")
    module.system = system


def _parse(line: str) -> tuple[list[str], str | None, str] | None:
    """The words after `install`, and the shell's operator and command that follow them.

    None if the real pip should handle the line. Redirected output becomes `--quiet`.
    """
    if not (parts := _PARTS.fullmatch(line)):
        return None
    words = shlex.split(parts[1], comments=True)
    if "install" not in words[:2] or _FOR_THE_REAL_PIP & {w.partition("=")[0] for w in words}:
        return None
    words.remove("install")
    return [*words, *(["--quiet"] if parts[2] else [])], parts[3], parts[4] or ""


def activate() -> None:
    """Put the packages that this session installed on the import path, also for child processes."""
    folder = _folder()
    if os.path.isdir(folder) and folder not in sys.path:
        first = (n for n, path in enumerate(sys.path) if "packages" in path)
        sys.path.insert(next(first, len(sys.path)), folder)
        for name, path in (("PYTHONPATH", folder), ("PATH", f"{folder}/bin")):
            os.environ[name] = ":".join(filter(None, (path, os.environ.get(name))))
    if folder in sys.path:
        site.addsitedir(folder)
        importlib.invalidate_caches()


def install(words: list[str]) -> None:
    arguments = [word for pair in _options(words) if pair[0] not in _OF_NO_USE for word in pair]
    named = [*_with_files_read(arguments)]
    missing = [each for each in named if each[0] != "-" and not _is_satisfied(each, set())]
    uv = os.environ.get("KPOOL_UV")  # set only if the policy reaches any host
    if not missing and not (uv and {"-U", "--upgrade"} & set(arguments)):
        if not any(re.fullmatch(r"-q+|--quiet", word) for word in words):
            print("Requirement already satisfied")
        return
    remedy = _remedy(missing)
    if not uv:
        raise NotInstalled(f"the network is closed, so pip can reach no index; {remedy}")
    from ..packages import installer, pip_settings

    if shutil.which(uv):
        status = installer.install(uv, _folder(), arguments, bool({"-i", "--index-url"} & {*named}))
    else:
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", _folder()]
        env = {pip_settings.variable(key): text for key, text in pip_settings.in_force().items()}
        status = subprocess.call([*pip, *arguments], env={**os.environ, **env})
    if status and missing:
        raise NotInstalled(f"it could not be installed from this session; {remedy}")
    activate()


def _remedy(missing: list[str]) -> str:
    if any(each.startswith((".", "/")) and os.path.isdir(each) for each in missing):
        return "install a project's folder in the environment itself, outside kpool"
    return f"add {' '.join(f'--with {shlex.quote(each)}' for each in missing)} (packages=)"


def adopt(archive: str) -> None:
    """Unpack a tar file of packages that the host has fetched, and make them importable."""
    from ..unpacking import unpack

    unpack(archive, _folder())
    activate()


def _folder() -> str:
    return os.path.expanduser("~/.kpool/packages")


def _options(words: list[str]) -> Iterator[tuple[str, ...]]:
    """Split pip's arguments into tuples: a word alone, or an option and its value."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name in _WITH_A_VALUE:
            yield name, value if equals else next(rest, "")
        elif re.fullmatch(r"-[qUv]+r?", word) and len(word) > 2:
            yield from _options([*(f"-{c}" for c in word[1:]), *([next(rest, "")] * ("r" in word))])
        else:
            yield (word,)


def _with_files_read(words: list[str], folder: str = "", depth: int = 0) -> Iterator[str]:
    """The requirements and the options' names in `words`, and in the files that `-r` names."""
    for name, *value in _options(words):
        if name in ("-r", "--requirement"):
            if depth > 16:
                raise NotInstalled("its requirements files include one another in a circle")
            path = os.path.join(folder, value[0])
            with open(path, "rb") as file:
                data = file.read()
            text = data.decode(json.detect_encoding(data))  # as the host's read_text does
            for line in re.sub(r"\\\r?\n", " ", text).splitlines():
                line = re.sub(r"(^|\s)#.*|\s--hash\S*", "", line).strip()
                nested = shlex.split(line) if line.startswith("-") else [line] * bool(line)
                yield from _with_files_read(nested, os.path.dirname(path), depth + 1)
        elif name:
            yield name


def _is_satisfied(text: str, seen: set[str], extra: str = "") -> bool:
    from importlib.metadata import PackageNotFoundError, distribution

    from packaging.requirements import Requirement  # ipykernel needs it too

    try:
        wanted = Requirement(text)
        if text in seen or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
            return True
        found = distribution(wanted.name)
    except (ValueError, PackageNotFoundError):
        return False
    seen.add(text)
    needs = (need for need in found.requires or () if "extra" in need)
    return (
        not wanted.url
        and wanted.specifier.contains(found.version, prereleases=True)
        and all(_is_satisfied(need, seen, name) for need in needs for name in wanted.extras)
    )
