"""Takes out what the tools' default rules say that is false, or that another has said."""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from kernel_pool import Finding

from .cell_names import name_in
from .documents import Document
from .source import Source

_ECHOES = re.compile("report(UndefinedVariable|UnboundVariable|Unused(Import|Variable|Expression))")


def without_echoes(findings: Sequence[Finding]) -> Iterator[Finding]:
    """pyright says again what ruff has, and says one thing once for each overload."""

    def line(each: Finding) -> tuple[object, ...]:
        return each.file, each.cell, each.line

    said = {line(f) for f in findings if re.match(r"[FB]\d", f.rule) or f.category == "notebook"}
    mismatched = {line(f) for f in findings if f.rule == "reportArgumentType"}
    broken = {(f.file, f.cell) for f in findings if f.rule == "syntax-error"}
    seen = set()
    for each in findings:
        key = (*line(each), each.column, each.rule)
        is_echo = (bool(_ECHOES.fullmatch(each.rule)) and line(each) in said) or key in seen
        is_echo |= each.message.startswith("No overloads") and line(each) in mismatched
        if each.category != "types" or not (is_echo or (each.file, each.cell) in broken):
            seen.add(key)
            yield each


class Defaults:
    """For the Python files of a project that has chosen no rules of its own."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self._sources = [s for each in documents for s in each.sources if s.language == "python"]

    @functools.cached_property
    def _passed_on(self) -> set[tuple[str, str]]:
        """The last part of a module's name, and a name that is imported from it."""
        nodes = (node for each in self._sources for node in each._nodes)
        imports = (node for node in nodes if type(node) is ast.ImportFrom)
        return {((n.module or "").rpartition(".")[2], e.name) for n in imports for e in n.names}

    def is_false(self, found: Finding, source: Source) -> bool:
        if found.rule == "F401":
            return self._is_wanted(found, source)
        if found.rule == "B018":
            return _may_be_for_its_effect(found, source)
        line = source.lines[(found.line or 1) - 1] if found.rule in ("S301", "N802") else ""
        # What has just been pickled can be trusted, and a method's name may be its base's choice.
        return ".dumps(" in line if found.rule == "S301" else line[:1].isspace()

    def _is_wanted(self, found: Finding, source: Source) -> bool:
        """By the modules that import it from here, or to see if it is installed."""
        module = PurePosixPath(source.file or "").stem
        words = re.findall(r"\w+", source.lines[(found.line or 1) - 1][(found.column or 1) - 1 :])
        names = {name_in(found).rpartition(".")[2], *words[:1], "*"}
        is_taken = any((module, name) in self._passed_on for name in names)
        is_old_name = "DeprecationWarning" in source.code and "def " not in source.code
        return module == "__init__" or is_taken or is_old_name or _is_within(ast.Try, found, source)


def _may_be_for_its_effect(found: Finding, source: Source) -> bool:
    """Reading a property may do something, and a test may want an expression to raise."""
    here = (n.value for n in source._nodes if type(n) is ast.Expr and n.lineno == found.line)
    if any(type(each) is ast.Attribute or _divides_by_zero(each) for each in here):
        return True
    return _is_within(ast.Try, found, source) or _is_within(ast.With, found, source)


def _divides_by_zero(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(op=ast.Div() | ast.FloorDiv(), right=ast.Constant(value=0)):
            return True
    return False


def _is_within(kind: type, found: Finding, source: Source) -> bool:
    blocks: Iterator[Any] = (node for node in source._nodes if type(node) is kind)
    return any(each.lineno <= (found.line or 0) <= each.end_lineno for each in blocks)
