"""Reads and saves notebook files."""

import codecs
import contextlib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from . import safe_files
from .text_file import read_text

Notebook = dict[str, Any]

MAX_SIZE = 256 << 20
MAX_TEXT_SIZE = 2 << 20
MAX_DEPTH = 210  # an output may have 200 levels
MAX_CELLS = 20_000
TEXT_ENDINGS = (".py", ".md", ".markdown", ".myst", ".rmd", ".ts", ".js", ".sh")

_CELL_TYPES = ("code", "markdown", "raw", "heading")
_TOO_DEEP = f"it is nested too deeply, past {MAX_DEPTH} levels; clear its outputs"
_CONFLICT = re.compile(r"^<{7}(?: .*)?\r?$", re.MULTILINE)
_BY_OTHER_PROGRAMS = ("pandoc", "quarto", "marimo")  # which would run outside a sandbox


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_ENDINGS


def read(path: Path) -> Notebook:
    """Read a notebook as plain data in format 4, with each cell's source as one string.

    `path` must be a real path. Raises InvalidRequest, whose text names the cause but not the file.
    """
    limit = MAX_TEXT_SIZE if is_text(path) else MAX_SIZE
    try:
        with safe_files.open_regular(path) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise InvalidRequest(f"it is over {limit >> 20} MB; clear its outputs, or split it")
            data = file.read()
    except OSError as error:
        raise InvalidRequest(f"it cannot be read: {error.strerror}") from None
    return parse(data, path.suffix if is_text(path) else None)


def parse(data: bytes, ending: str | None = None) -> Notebook:
    """Like `read`, for a file's bytes. For a text notebook, give its `ending`, such as `.md`."""
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise InvalidRequest("it is empty; restore it or leave it out")
    try:
        return _checked(_from_text(data, ending) if ending else _from_json(data))
    except InvalidRequest:
        raise
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None
    except Exception as error:  # the converters of nbformat and jupytext raise many kinds
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InvalidRequest(f"it is not a notebook ({problem}); save it from Jupyter") from None


def serialize(notebook: Notebook) -> bytes:
    """The bytes of an .ipynb file, as Jupyter would save it. Raises InvalidRequest."""
    import nbformat

    try:
        with warnings.catch_warnings():  # about cell ids, which it mends
            warnings.simplefilter("ignore")
            node = nbformat.from_dict(notebook)
            with contextlib.suppress(Exception):  # a fault of the input is not ours to refuse
                nbformat.validate(node)
            return (nbformat.v4.writes(node) + "\n").encode(errors="backslashreplace")
    except Exception as error:
        raise InvalidRequest(
            f"it cannot be saved, as a cell is malformed ({error!r}); open and save it in Jupyter"
        ) from None


def write(notebook: Notebook, path: Path) -> None:
    """Save a notebook atomically at a real path. Raises InvalidRequest."""
    try:
        safe_files.replace(path, serialize(notebook))
    except OSError as error:
        raise InvalidRequest(f"cannot save {path}: {error.strerror}") from None


def _from_json(data: bytes) -> Any:
    try:
        document = json.loads(data)  # which also knows byte-order marks and UTF-16
    except ValueError as error:
        _refuse_what_git_left(read_text(data, errors="replace"))
        raise InvalidRequest(
            f"it is not valid JSON ({error}); restore it or leave it out"
        ) from None
    level = [document]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in inner for item in items if type(item) in (dict, list)]
        if not level:
            return document
    raise InvalidRequest(_TOO_DEEP)


def _from_text(data: bytes, ending: str) -> Any:
    try:
        from jupytext import formats, reads
    except ImportError:
        raise InvalidRequest(
            "a text notebook needs jupytext; install it: pip install 'kernel-pool[jupytext]'"
        ) from None
    try:
        text = read_text(data)
    except UnicodeError:
        raise InvalidRequest("it is not in UTF-8; save it as UTF-8") from None
    _refuse_what_git_left(text)
    ending = ".Rmd" if ending.lower() == ".rmd" else ending.lower()
    form = formats.read_format_from_metadata(text, ending) or formats.guess_format(text, ending)[0]
    if form in _BY_OTHER_PROGRAMS:
        raise InvalidRequest(f"it is in {form}'s format; convert it: jupytext --to ipynb")
    chosen = {"extension": ending}
    if ending != ".py" and re.search(r"(?m)^`{3,}\{code-cell\}", text):  # whatever its header says
        chosen = {"extension": ".md", "format_name": "myst"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        notebook = _from_json(json.dumps(reads(text, chosen), default=str).encode())
    if not any(cell["cell_type"] == "code" for cell in notebook["cells"]):
        raise InvalidRequest("jupytext finds no code cell in it; name a notebook")
    metadata = notebook["metadata"]
    if language := metadata.get("jupytext", {}).get("main_language"):
        metadata.setdefault("language_info", {"name": language})
    return notebook


def _refuse_what_git_left(text: str) -> None:
    if text.startswith("version https://git-lfs"):
        raise InvalidRequest("it is a Git LFS pointer; run `git lfs pull`")
    if _CONFLICT.search(text):
        raise InvalidRequest("it has merge conflict markers; resolve them")


def _checked(notebook: Any) -> Notebook:
    if notebook["nbformat"] < 4:
        import nbformat

        converted = nbformat.reads(json.dumps(notebook), as_version=4)
        notebook = json.loads(json.dumps(converted))
    elif notebook["nbformat"] > 4:
        raise InvalidRequest(f"it has format {notebook['nbformat']}; save it in format 4")
    if not isinstance(notebook["cells"], list):
        raise TypeError("its cells are not a list")
    if len(notebook["cells"]) > MAX_CELLS:
        raise InvalidRequest(f"it has over {MAX_CELLS:,} cells; split it")
    notebook["metadata"] = {**notebook.get("metadata", {})}
    for number, cell in enumerate(notebook["cells"], 1):
        cell["source"] = "".join(cell["source"])
        cell["metadata"] = {**cell.get("metadata", {})}
        if cell["cell_type"] == "code":
            cell["outputs"] = cell.get("outputs") or []
            cell.setdefault("execution_count", None)
            if not all(isinstance(output, dict) for output in cell["outputs"]):
                raise TypeError(f"cell {number}'s outputs are malformed")
        elif cell["cell_type"] not in _CELL_TYPES:  # its code, if that it is, would never run
            raise TypeError(f"cell {number} has the type {cell['cell_type']!r}")
        if not isinstance(cell["metadata"].get("tags", []), list):
            raise TypeError(f"cell {number}'s tags are not a list")
    return notebook
