"""Decides which parameters a notebook takes, and writes them in it as its language's literals."""

import itertools
import json
import keyword
import math
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import InvalidRequest, did_you_mean
from ...formats.notebook_file import Notebook
from . import defaults
from .values import Default, Plain, typed

MAX_COMBINATIONS = 1000
INJECTED = "injected-parameters"
COMMENTS = {"python": "#", "deno": "//", "bash": "#", "sql": "--"}


def declared(notebook: Notebook, dialect: str) -> dict[str, Default]:
    """The defaults that the notebook's cell tagged `parameters` assigns."""
    index = _tagged(notebook, "parameters")
    return {} if index is None else defaults.in_cell(notebook["cells"][index]["source"], dialect)


def taken(notebook: Notebook, dialect: str, names: Iterable[str]) -> dict[str, Default]:
    """The `names` that the notebook takes as parameters, with their defaults.

    With no cell tagged `parameters`, it takes the names that it uses and never sets.
    """
    known = declared(notebook, dialect)
    if _tagged(notebook, "parameters") is None:
        cells = [c for c in notebook["cells"] if c["cell_type"] == "code"]
        sources = [c["source"] for c in cells if INJECTED not in c["metadata"].get("tags", ())]
        own = {name for source in sources for name in defaults.in_cell(source, dialect)}
        comment = re.escape(COMMENTS.get(dialect, "#"))
        code = re.sub(rf"(?m)(^|\s){comment}.*", "", "\n".join(sources))
        words = set(re.findall(r"\w+", code)) - own
        form = "var" if dialect == "deno" else ""  # nothing has declared these
        known = {name: Default(name, None, "", form=form) for name in names if name in words}
    if dialect == "sql":
        known |= {name: each for each in known.values() for name in names if _same(name, each.name)}
    return {name: known[name] for name in names if name in known}


def check_names(names: Iterable[str], found: Collection[str], known: Iterable[str]) -> None:
    """Refuse a name that no notebook takes.

    `found` are the names that some notebook takes, and `known` are all that any declares.
    """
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
    code, comment = assignments(values, known, dialect), COMMENTS[dialect]
    notes = (f"{comment} {name} is a secret, and is set out of sight\n" for name in secrets)
    return f"{comment} Parameters\n{code}{''.join(notes)}"


def inject(notebook: Notebook, source: str) -> dict[str, Any]:
    """Add the cell: in place of an earlier one, else after the defaults, else on top."""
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


def assignments(values: Mapping[str, Any], defaults: Mapping[str, Default], dialect: str) -> str:
    """Code that assigns the values. Each is written as a literal, so none can become code."""
    if dialect not in COMMENTS:
        raise InvalidRequest(
            f"parameters cannot be written in {dialect}; use Python, Deno, bash or SQL"
        )
    write = {"python": _python, "deno": _deno, "bash": _bash, "sql": _sql}[dialect]
    lines = []
    for name, value in values.items():
        if not _is_name(name, dialect):
            raise InvalidRequest(f"{name!r} cannot be a variable's name in {dialect}; rename it")
        try:
            lines.append(write(name, value, defaults[name].form if name in defaults else None))
        except ValueError as error:
            raise InvalidRequest(f"the parameter {name!r} {error}") from None
    return "".join(f"{line}\n" for line in lines)


def _is_name(name: object, dialect: str) -> bool:
    if not isinstance(name, str):
        return False
    if dialect == "python":
        return all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
    plain = name.replace("$", "_") if dialect == "deno" else name
    return plain.isidentifier() and (dialect != "bash" or name.isascii())


def _python(name: str, value: Any, form: str | None) -> str:
    text = _python_value(value)
    return f"{name} = {form}({text})" if form and value is not None else f"{name} = {text}"


def _python_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_python_value(key)}: {_python_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python_value, value))}]"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if value is None or isinstance(value, int):
        return repr(value if value is None or isinstance(value, bool) else int(value))
    escaped = str(value).encode("unicode_escape").decode().replace('"', '\\"')
    return f'"{escaped}"'


def _deno(name: str, value: Any, form: str | None) -> str:
    # A later cell may declare a name again, but only with the same keyword.
    return f"{'var' if form is None else form} {name} = {_deno_value(value)};".lstrip()


def _deno_value(value: Any) -> str:
    if isinstance(value, dict):
        keys = ('["__proto__"]' if key == "__proto__" else json.dumps(str(key)) for key in value)
        pairs = (
            f"{key}: {_deno_value(item)}" for key, item in zip(keys, value.values(), strict=True)
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_deno_value, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return json.dumps(value, default=str)


def _bash(name: str, value: Any, form: str | None) -> str:
    if isinstance(value, dict):
        pairs = (f"[{_bash_word(key)}]={_bash_word(item)}" for key, item in value.items())
        return f"unset {name}; declare -A {name}=({' '.join(pairs)})"
    if isinstance(value, list | tuple):
        return f"{name}=({' '.join(_bash_word(item) or shlex.quote('') for item in value)})"
    return f"{name}={_bash_word(value)}"


def _bash_word(value: Any) -> str:
    if isinstance(value, bool | dict | list | tuple):
        value = json.dumps(value, default=str)
    if "\0" in (text := "" if value is None else str(value)):
        raise ValueError("holds a NUL, which bash cannot; remove it")
    if re.search("[\r\udc80-\udcff]", text):  # these would not come through a cell's file
        return "$'" + "".join(f"\\x{b:02x}" for b in text.encode(errors="surrogateescape")) + "'"
    return "" if value is None else shlex.quote(text)


def _sql(name: str, value: Any, form: str | None) -> str:
    text = f"CAST({_sql_value(value)} AS {form})" if form else _sql_value(value)
    return f'SET VARIABLE "{name}" = {text};'


def _sql_value(value: Any) -> str:
    if isinstance(value, dict):
        keys = (str(key).replace("'", "''") for key in value)
        pairs = (f"'{k}': {_sql_value(item)}" for k, item in zip(keys, value.values(), strict=True))
        return f"{{{', '.join(pairs)}}}" if value else "MAP {}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_sql_value, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"'{value}'::DOUBLE"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    parts = re.split("([\0\r])", str(value).replace("'", "''"))
    return " || ".join(f"chr({ord(p)})" if p in ("\0", "\r") else f"'{p}'" for p in parts)
