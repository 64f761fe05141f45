"""What a run outside a sandbox would have had: the caller's variables, folder and files."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import machine
from ..sandboxes.grants import host_path

_MAX_NAMED = 1000


@dataclass(frozen=True)
class Caller:
    variables: frozenset[str]
    """The names of the caller's environment variables, without their values."""
    folder: Path
    """The folder in which a local run would have started."""
    copies: Path
    """A folder for the files that it would have saved outside its project."""
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def named_paths(self) -> list[str]:
        """The paths that a notebook's parameters could be naming."""
        texts = (text for text in _texts(self.parameters) if "/" in text and "\0" not in text)
        found = (os.path.normpath(self.folder / os.path.expanduser(text)) for text in texts)
        return [path for path in dict.fromkeys(found) if 1 < len(path) < 4096][:_MAX_NAMED]

    def on_host(self, path: str, root: str) -> str:
        """The host path that a path in the sandbox stands for. `root` holds the private folders."""
        path = re.sub(r"(^|[/\\])\.\.(?=[/\\]|$)", "", f"/{path.lstrip('/')}")
        folders = {"home": Path.home(), "tmp": tempfile.gettempdir(), "work": self.folder}
        for name, real in folders.items():
            if is_within(path, private := f"{root}/{name}"):
                return os.path.normpath(f"{real}{path[len(private) :]}")
        return os.path.normpath(host_path(path))


def folder_for_copies(notebook: Path, label: str = "") -> Path:
    """The folder for a notebook's saved files. It is the same for each run, so new copies replace
    old.
    """
    digest = hashlib.sha256(os.fsencode(f"{notebook}\0{label}")).hexdigest()[:8]
    stem = re.sub(r"[^\w-]+", "-", notebook.stem, flags=re.ASCII)[:40]
    return all_copies() / f"{stem}-{digest}"


def all_copies() -> Path:
    return machine.data_folder() / "saved"


def is_within(path: str, folder: str | Path) -> bool:
    return f"{path}{os.sep}".startswith(os.path.join(folder, ""))


def _texts(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif depth < 32 and isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each, depth + 1)
