"""Decides which parameters a notebook takes, and puts them in it."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import InvalidRequest, did_you_mean
from ...formats.notebook_file import Notebook
from . import defaults, literals
from .values import Default, Plain, typed

MAX_COMBINATIONS = 1000
INJECTED = "injected-parameters"


def declared(notebook: Notebook, dialect: str) -> dict[str, Default]:
    """What its cell tagged `parameters` assigns."""
    index = _tagged(notebook, "parameters")
    return {} if index is None else defaults.in_cell(notebook["cells"][index]["source"], dialect)


def taken(notebook: Notebook, dialect: str, names: Iterable[str]) -> dict[str, Default]:
    """Those of `names` that it declares or, with no cell for that, uses and never sets."""
    known = declared(notebook, dialect)
    if _tagged(notebook, "parameters") is None:
        cells = [c for c in notebook["cells"] if c["cell_type"] == "code"]
        sources = [c["source"] for c in cells if INJECTED not in c["metadata"].get("tags", ())]
        own = {name for source in sources for name in defaults.in_cell(source, dialect)}
        comment = re.escape(literals.COMMENTS.get(dialect, "#"))
        code = re.sub(rf"(?m)(^|\s){comment}.*", "", "\n".join(sources))
        words = set(re.findall(r"\w+", code)) - own
        known = {name: Default(name, None, "") for name in names if name in words}
    if dialect == "sql":
        known |= {name: each for each in known.values() for name in names if _same(name, each.name)}
    return {name: known[name] for name in names if name in known}


def check_names(names: Iterable[str], found: Collection[str], known: Iterable[str]) -> None:
    """`found` are those that some notebook takes, and `known` all that any declares."""
    spellings = {name.lower(): name for name in known}
    for name in names:
        if name not in found:
            near = did_you_mean(name, spellings)
            near = re.sub(r"'(.*)'", lambda lower: repr(spellings[lower[1]]), near)
            listed = ", ".join(sorted(spellings.values())[:12])
            remedy = f"use one of {listed}" if listed else "set it in a cell tagged `parameters`"
            raise InvalidRequest(f"unknown parameter {name!r}{near}; {remedy}")


def combinations(matrix: Mapping[str, Sequence[str]]) -> Iterator[dict[str, Plain]]:
    for values in itertools.product(*matrix.values()):
        yield dict(zip(matrix, map(Plain, values), strict=True))


def with_types(values: Mapping[str, Any], known: Mapping[str, Default]) -> dict[str, Any]:
    return {name: typed(value, known[name]) for name, value in values.items() if name in known}


def cell_source(
    values: Mapping[str, Any],
    known: Mapping[str, Default],
    dialect: str,
    secrets: Iterable[str] = (),
) -> str:
    code, comment = literals.assignments(values, known, dialect), literals.COMMENTS[dialect]
    notes = (f"{comment} {name} is a secret, and is set out of sight\n" for name in secrets)
    return f"{comment} Parameters\n{code}{''.join(notes)}"


def inject(notebook: Notebook, source: str) -> dict[str, Any]:
    """In place of an earlier injected cell, else after the defaults, else on top."""
    cells = notebook["cells"]
    cell = {"cell_type": "code", "metadata": {"tags": [INJECTED]}, "source": source}
    cell |= {"outputs": [], "execution_count": None}
    if notebook.get("nbformat_minor", 0) >= 5:
        cell["id"] = INJECTED
    earlier, own = _tagged(notebook, INJECTED), _tagged(notebook, "parameters")
    if earlier is not None:
        del cells[earlier]
        own = _tagged(notebook, "parameters")
    # Above the defaults it would have no effect.
    cells.insert(max(earlier or 0, 0 if own is None else own + 1), cell)
    return cell


def _tagged(notebook: Notebook, tag: str) -> int | None:
    cells = enumerate(notebook["cells"])
    return next((index for index, cell in cells if tag in cell["metadata"].get("tags", ())), None)


def _same(one: str, other: str) -> bool:
    return one.lower() == other.lower()
