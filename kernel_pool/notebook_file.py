"""Reads, builds and saves notebook files."""

import contextlib
import json
import os
import stat
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequest
from .kernels.languages import Language
from .transcript import Transcript

if TYPE_CHECKING:
    from nbformat import NotebookNode

MAX_SIZE = 256 << 20


def read(path: Path) -> dict[str, Any]:
    """A notebook in format 4 as plain data, with each cell's source as one string.

    `path` is a real one. No link is followed, since a cell could have left it.

    Raises InvalidRequest, whose text names the cause but not the file.
    """
    notebook = _parse(_read_bytes(path))
    try:
        if notebook["nbformat"] < 4:
            import nbformat

            notebook = nbformat.reads(json.dumps(notebook), as_version=4)
        elif notebook["nbformat"] > 4:
            raise InvalidRequest(f"it has format {notebook['nbformat']}; save it in format 4")
        notebook["metadata"] = {**notebook.get("metadata", {})}
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
            cell["metadata"] = {**cell.get("metadata", {})}
            if cell["cell_type"] == "code":
                cell["outputs"] = cell.get("outputs") or []
                cell.setdefault("execution_count", None)
            if not isinstance(cell["metadata"].get("tags", []), list):
                raise TypeError("a cell's tags are not a list")
    except InvalidRequest:
        raise
    except Exception as error:  # nbformat's converters raise many kinds
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InvalidRequest(f"it is not a notebook ({problem}); save it from Jupyter") from None
    return notebook


def from_transcript(
    transcript: Transcript, language: Language, language_info: dict[str, Any]
) -> "NotebookNode":
    import nbformat

    cells = [
        {
            **cell,
            "cell_type": "code",
            "id": f"cell-{index + 1}",
            "outputs": transcript.outputs(index),
        }
        for index, cell in enumerate(transcript.cells)
    ]
    metadata = {
        "kernelspec": dict(
            zip(("name", "display_name", "language"), language.kernelspec, strict=True)
        ),
        "language_info": language_info,
        **transcript.widget_metadata(),
    }
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
    return nbformat.from_dict(notebook)  # pyright: ignore[reportReturnType]


def write(notebook: dict[str, Any], path: Path) -> None:
    """Save atomically at a real path. No link is followed, since a cell could have left it."""
    import nbformat

    with warnings.catch_warnings():  # about cell ids, which it mends
        warnings.simplefilter("ignore")
        node = nbformat.from_dict(notebook)
        with contextlib.suppress(Exception):  # what was wrong in the input is not ours to refuse
            nbformat.validate(node)
        try:
            data = (nbformat.v4.writes(node) + "\n").encode(errors="backslashreplace")
        except Exception as error:
            problem = f"a cell is malformed ({error!r}); open and save it in Jupyter"
            raise InvalidRequest(f"cannot save {path}: {problem}") from None
    try:
        if os.open not in os.supports_dir_fd:
            _replace_by_name(path, data)
            return
        folder = _open_folder(path.parent, create=True)
        try:
            _replace(folder, path.name, data)
        finally:
            os.close(folder)
    except OSError as error:
        raise InvalidRequest(f"cannot save {path}: {error.strerror}") from None


def _open_folder(folder: Path, create: bool) -> int:
    passing = getattr(os, "O_PATH", os.O_RDONLY)
    fd = os.open("/", passing)
    for name in folder.parts[1:]:
        parent = fd
        try:
            with contextlib.suppress(FileExistsError):
                if create:
                    os.mkdir(name, dir_fd=parent)
            fd = os.open(name, passing | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        finally:
            os.close(parent)
    return fd


def _replace(folder: int, name: str, data: bytes) -> None:
    partial = f".kpool-{os.urandom(6).hex()}"
    fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            with contextlib.suppress(FileNotFoundError):
                old = os.lstat(name, dir_fd=folder)
                if stat.S_ISREG(old.st_mode):
                    os.fchmod(fd, old.st_mode & 0o777)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(partial, dir_fd=folder)
        raise


def _replace_by_name(path: Path, data: bytes) -> None:
    """For Windows, which cannot hold a folder open while it looks below it."""
    if path.parent.resolve() != path.parent:
        raise OSError(0, "a link leads to its folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".kpool-{os.urandom(6).hex()}")
    try:
        with partial.open("xb") as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open_real(path: Path, flags: int) -> int:
    if os.path.realpath(path) != str(path):
        raise OSError(0, "a link has taken its place, or its folder's")
    if os.open not in os.supports_dir_fd:
        return os.open(path, flags)
    folder = _open_folder(path.parent, create=False)
    try:
        return os.open(path.name, flags | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
    finally:
        os.close(folder)


def _read_bytes(path: Path) -> bytes:
    try:
        with open(path, "rb", opener=lambda _, flags: _open_real(path, flags)) as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode):
                raise InvalidRequest("it is not a regular file; name a notebook")
            if info.st_size > MAX_SIZE:
                raise InvalidRequest(f"it is over {MAX_SIZE >> 20} MB; clear its outputs")
            return file.read()
    except OSError as error:
        raise InvalidRequest(f"it cannot be read: {error.strerror}") from None


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)  # which also knows byte-order marks and UTF-16
    except RecursionError:
        problem = "it is nested too deeply; clear its outputs"
    except ValueError as error:
        if not data.strip():
            problem = "it is empty; restore it or leave it out"
        elif data.startswith(b"version https://git-lfs"):
            problem = "it is a Git LFS pointer; run `git lfs pull`"
        elif b"\n<<<<<<< " in b"\n" + data:
            problem = "it has merge conflict markers; resolve them"
        else:
            problem = f"it is not valid JSON ({error}); restore it or leave it out"
    raise InvalidRequest(problem)
