"""Builds a kernel and imports its preloads, in a template or in a session that has none."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from . import kernels, protocol
from .workdir import folders


class Refusal(Exception):
    """The kernel could not be built. `event` tells the host why."""

    def __init__(self, error: BaseException, module: str | None = None) -> None:
        self.event = protocol.Refused(
            error=type(error).__name__,
            message=str(error)[:500],
            missing=error.name if isinstance(error, ImportError) else None,
            module=module,
            untested=isinstance(error, kernels.UntestedVersion),
        )


def make_folders(root: str, links: dict[str, str], copies: dict[str, str]) -> None:
    folders.make_private(root, links)
    for name, source in copies.items():
        with contextlib.suppress(OSError):  # they are only caches
            os.makedirs(os.path.dirname(f"{root}/{name}"), exist_ok=True)
            shutil.copyfile(source, f"{root}/{name}")


def move_in(root: str, folder: str | None, env: dict[str, str]) -> None:
    """Set HOME and TMPDIR below `root`, and change to `folder` or the private working folder."""
    os.environ.update(env, HOME=f"{root}/home", TMPDIR=f"{root}/tmp")
    tempfile.tempdir = None
    os.chdir(folder or f"{root}/work")
    os.environ["PWD"] = os.getcwd()


def build(plan: dict[str, Any]) -> kernels.Kernel:
    try:
        if packages := plan.get("packages"):  # first, so that IPython too gets their versions
            sys.path.insert(0, packages)
            site.addsitedir(packages)
        return kernels.build(plan)
    except Exception as error:
        raise Refusal(error) from None


class Preloader:
    def __init__(self, kernel: kernels.Kernel) -> None:
        self._kernel = kernel
        self.names: set[str] = set()
        """The top-level modules that were looked for, which a local module could have replaced."""
        self.noisy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As an import finder, note the name and find nothing."""
        if path is None:
            self.names.add(name)

    def load(self, modules: Sequence[str], folder: str | None) -> None:
        if not modules:
            return
        finder: Any = self
        sys.meta_path.insert(0, finder)
        saved = {fd: os.dup(fd) for fd in (1, 2)}
        with tempfile.TemporaryFile() as printed:
            for fd in saved:
                os.dup2(printed.fileno(), fd)
            for module in modules:
                try:
                    os.chdir(folder or ".")
                    self._kernel.preload(module)
                except BaseException as error:
                    raise Refusal(error, module) from None
            self.noisy |= os.fstat(1).st_size > 0
        for fd, copy in saved.items():
            os.dup2(copy, fd)
            os.close(copy)
        sys.meta_path.remove(finder)


def source_files() -> str:
    """The files of the loaded modules as JSON, so that the host can tell when they change.

    An installer replaces a whole package, so its topmost files stand for the rest.
    """
    files = {name: _file_of(module) for name, module in [*sys.modules.items()]}
    fixed = tuple(f"{os.path.dirname(path)}/" for path in (os.__file__, __file__))
    found = set()
    for name, path in files.items():
        if "/site-packages/" in path or "/dist-packages/" in path:
            is_wanted = not files.get(name.rpartition(".")[0])
        else:
            is_wanted = not path.startswith(fixed)
        if path and is_wanted:
            found.add(path)
    return json.dumps(sorted(found))


def _file_of(module: object) -> str:
    try:  # getattr would wake a lazy module
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    return path if isinstance(path, str) and os.path.isabs(path) else ""
