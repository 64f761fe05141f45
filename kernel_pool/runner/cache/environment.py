"""A digest of what is installed for an interpreter, wherever that is."""

import base64
import contextlib
import csv
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ...formats import safe_files
from ...sandboxes.interpreter import Interpreter
from .states import States

_NEVER_RUN = (".pyi", ".h", ".hpp", ".pxd", ".pyx", ".pyc", ".map")


def of_interpreter(interpreter: Interpreter, states: States) -> Iterator[str]:
    program = interpreter.executable.resolve()
    base = program.parent.parent
    for path in (program, *sorted(base.glob("lib/libpython3*.so.*")), Path("/etc/os-release")):
        yield states.of(os.path.realpath(path))
    yield from sorted(path.name for path in interpreter.prefix.glob("conda-meta/*.json"))


def of_site(site: Path, states: States, portable: Callable[[str], str]) -> Iterator[str]:
    """Installers record a digest of each file, so only those that were edited since are read."""
    owned = {"__pycache__", "bin"}  # scripts name their interpreter's path
    names = sorted(os.listdir(site))
    for name in names:
        if name.endswith(".dist-info"):
            with contextlib.suppress(OSError, csv.Error):
                yield from _of_distribution(site, name, owned, states, portable)
    for name in names:
        if name not in owned:
            for path in files_below(site / name):
                yield f"{path.relative_to(site)} {_content(path, states, portable)}"


def importable(folder: Path) -> list[str]:
    """The names in a folder on `sys.path` that could replace a module, or add one."""
    with contextlib.suppress(OSError):
        return [
            name
            for name in sorted(os.listdir(folder))
            if name.endswith((".py", ".so", "-info"))
            or os.path.exists(f"{folder}/{name}/__init__.py")
        ]
    return []


def files_below(top: Path) -> Iterator[Path]:
    if not top.is_dir():
        yield top
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (Path(folder, name) for name in sorted(files))


def _of_distribution(
    site: Path, name: str, owned: set[str], states: States, portable: Callable[[str], str]
) -> Iterator[str]:
    with safe_files.open_regular(Path(os.path.realpath(site / name / "RECORD"))) as file:
        installed = os.fstat(file.fileno()).st_mtime_ns
        rows = csv.reader(file.read().decode(errors="replace").splitlines())
    own = (f"{name}/", "../", "bin/")  # these name the place of the install
    rows = [row for row in rows if len(row) == 3 and row[1] and not row[0].startswith(own)]
    owned.update((name, *(row[0].partition("/")[0] for row in rows)))
    for row in rows:
        if "/" not in row[0] and _names_places(row[0]):
            row[1:] = _content(site / row[0], states, portable), ""
    yield "\n".join([name, *sorted(map(",".join, rows))])
    prefix = f"{site}/"
    for path, digest, size in rows:
        if size and not path.endswith(_NEVER_RUN) and "/tests/" not in path:
            try:
                info = os.stat(prefix + path)
                if info.st_mtime_ns > installed or str(info.st_size) != size:
                    yield from _unless_intact(site / path, digest, states)
            except OSError:
                yield f"{path} is missing"


def _unless_intact(path: Path, recorded: str, states: States) -> Iterator[str]:
    state = states.of(os.path.realpath(path))
    with contextlib.suppress(ValueError):
        if state.endswith(base64.urlsafe_b64decode(f"{recorded.partition('=')[2]}==").hex()[:32]):
            return
    yield state


def _names_places(name: str) -> bool:
    return name.endswith((".pth", ".egg-link")) or name.startswith("__editable__")


def _content(path: Path, states: States, portable: Callable[[str], str]) -> str:
    if _names_places(path.name):
        with contextlib.suppress(OSError), safe_files.open_regular(path.resolve()) as file:
            text = portable(file.read(1 << 20).decode(errors="replace"))
            return hashlib.sha256(text.encode()).hexdigest()
    return states.of(os.path.realpath(path))
