"""Finds the uses that a rename or a move cannot follow: in notebooks, strings and settings."""

import ast
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import MAX_NOTEBOOK_SIZE, parse_notebook

from .. import worktree
from .draft import Draft

RULE = "stale-name"
_SHOWN = 3
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "object")  # the last is of `mock.patch`
_SETTINGS = (".toml", ".cfg", ".ini", ".yaml", ".yml")


def refuse_any(draft: Draft, module: str, dotted: str) -> None:
    """`dotted` is the old name in the file `module`, and the draft has the edit already."""
    if places := [*_places(draft, PurePosixPath(module), dotted)]:
        listed = ", ".join(places[:_SHOWN]) + " and more" * bool(places[_SHOWN:])
        raise InvalidRequest(
            f"{listed} would still use {dotted}, where this edit cannot follow it; give a diff "
            f"that changes those too, or add --ignore {RULE} and change them yourself"
        )


def _places(draft: Draft, module: PurePosixPath, dotted: str) -> Iterator[str]:
    stem = module.parent.name if module.stem == "__init__" else module.stem
    word = dotted.rpartition(".")[2]
    # A package may pass the name on, so any of the folders above can stand for the module.
    homes = "|".join(map(re.escape, {stem, *module.parent.parts}))
    qualified = re.compile(rf"\b(?:{homes})[.:]{re.escape(dotted)}\b")
    imported = re.compile(rf"(?m)^\s*(?:from|import|%run|%aimport)\s.*\b(?:{homes})\b")
    for name in worktree.regular_files(draft.root):
        if not name.endswith((".py", ".ipynb", *_SETTINGS)):
            continue
        file = worktree.read(draft.root, name, MAX_NOTEBOOK_SIZE)
        if not file or word.encode() not in file.data:
            continue
        if name.endswith(".ipynb"):
            yield from _in_notebook(name, file.data, imported, word)
        elif name.endswith(".py"):
            text = draft.text(name)
            is_near = name == str(module) or bool(imported.search(text))
            yield from (f"{name}:{n}" for n in _in_strings(text, qualified, word * is_near))
        elif qualified.search(file.data.decode(errors="replace")):
            yield name


def _in_notebook(name: str, data: bytes, imported: re.Pattern[str], word: str) -> Iterator[str]:
    try:
        cells = parse_notebook(data)["cells"]
    except InvalidRequest:  # it does not run as it is
        return
    codes = {n: each["source"] for n, each in enumerate(cells, 1) if each["cell_type"] == "code"}
    if any(map(imported.search, codes.values())):
        used = re.compile(rf"\b{re.escape(word)}\b")
        yield from (f"{name}:cell {n}" for n, code in codes.items() if used.search(code))


def _in_strings(code: str, qualified: re.Pattern[str], attribute: str) -> Iterator[int]:
    """The lines with a string such as "shop.prices.tax", or that ask for the attribute by name."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if " " not in text and qualified.search(text):
                yield node.lineno
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[_, ast.Constant(value=text), *_],
            ) if attribute and text == attribute and called in _BY_NAME:
                yield node.lineno
