"""Edits of import statements, for a definition that moves. They leave all other lines alone."""

import ast
import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..edits.source import Source, is_docstring
from ..splicing import Splice, spliced

_Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class Module:
    file: PurePosixPath
    dotted: str

    @property
    def place(self) -> PurePosixPath:
        return self.file.parent if self.file.name == "__init__.py" else self.file.with_suffix("")

    def is_meant(self, node: ast.ImportFrom, importer: PurePosixPath) -> bool:
        if not node.level and node.module == self.dotted:
            return True
        up = [".."] * max(node.level - 1, 0)
        path = os.path.normpath(importer.parent.joinpath(*up, *(node.module or "").split(".")))
        return PurePosixPath(path) == self.place and (node.level > 0 or "." not in self.dotted)

    def spelled(self, importer: PurePosixPath, relative: bool) -> str:
        top = self.place.parts[: len(self.place.parts) - self.dotted.count(".")]
        if not (relative and "." in self.dotted and importer.parts[: len(top)] == top):
            return self.dotted
        parts = PurePosixPath(
            os.path.relpath(self.place, importer.parent).replace(os.sep, "/")
        ).parts
        return "." * (1 + parts.count("..")) + ".".join(each for each in parts if each != "..")


def as_imported(old: Module, new: Module, code: str) -> tuple[Module, Module]:
    """Correct both modules' dotted names to those that `code` imports them by.

    Only the code can show that a folder with no `__init__.py` is a package.
    """
    parts = old.place.parts
    for start in range(len(parts) - old.dotted.count(".") - 1):
        if re.search(rf"\b(from|import) +{re.escape(dotted := '.'.join(parts[start:]))}\b", code):
            is_beside = new.place.parts[:start] == parts[:start]
            other = ".".join(new.place.parts[start:]) if is_beside else new.dotted
            return Module(old.file, dotted), Module(new.file, other)
    return old, new


def exporting(code: str, old: str, new: str) -> str:
    """Rename `old` in the module's `__all__`, unless the module still defines it."""
    source = Source(code)
    nodes = [*ast.walk(source.tree)]
    if any(old in (getattr(each, "name", None), getattr(each, "asname", None)) for each in nodes):
        return code
    lists = (each for each in source.statements if "__all__" in _bound(each))
    names = (node for each in lists for node in ast.walk(each) if isinstance(node, ast.Constant))
    found = (each for each in names if each.value == old)
    return spliced(code, (Splice(*source.span(e), source.text(e).replace(old, new)) for e in found))


def redirected(code: str, importer: PurePosixPath, name: str, old: Module, new: Module) -> str:
    """Make each `from old import name` take the name from `new`."""
    source = Source(code)
    for node in reversed(source.statements):
        if isinstance(node, ast.ImportFrom) and old.is_meant(node, importer):
            for alias in [each for each in node.names if each.name == name][:1]:
                line = f"from {new.spelled(importer, node.level > 0)} import {ast.unparse(alias)}"
                code = _without(source, code, node, [alias], line * (importer != new.file))
    return code


def left_behind(code: str, name: str, old: Module, new: Module) -> tuple[str, bool]:
    """Remove a definition from its old module, with the imports that only it used.

    Returns the code, and whether that now has to import the definition.
    """
    node = next(each for each in Source(code).tree.body if name in _bound(each))
    source = Source(code := _cut(code, node))
    idle = _used(node) - _used(source.tree)
    imports = [each for each in source.tree.body if isinstance(each, _Import)]
    if is_needed := name in _used(source.tree):
        above = imports or [*filter(is_docstring, source.tree.body[:1])]
        at = source.line_span(1, above[-1].end_lineno or 1)[1] + 1 if above else _top(code)
        relative = any(getattr(each, "level", 0) for each in imports)
        line = f"from {new.spelled(old.file, relative)} import {name}\n" + "\n" * (not imports)
        code = Splice(at, at, line).applied(code)
    for each in reversed(imports if old.file.name != "__init__.py" else []):
        if gone := [a for a in each.names if (a.asname or a.name).partition(".")[0] in idle]:
            code = _without(source, code, each, gone, "")
    return code.lstrip("\n"), is_needed


def imports_from(code: str, importer: PurePosixPath, module: Module) -> list[str]:
    """The names that `code` imports from the module at its top level."""
    nodes = (each for each in Source(code).tree.body if isinstance(each, ast.ImportFrom))
    return [alias.name for node in nodes if module.is_meant(node, importer) for alias in node.names]


def _cut(code: str, node: ast.stmt) -> str:
    """Remove a definition with the comments above it and the blank lines below, as rope does."""
    lines = code.split("\n")
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) - 1
    last = node.end_lineno or node.lineno
    while first and lines[first - 1].startswith("#"):
        first -= 1
    while last < len(lines) and not lines[last].strip():
        last += 1
    rest = "\n".join(lines[:first] + lines[last:]).rstrip("\n")
    return rest and f"{rest}\n"


def _without(source: Source, code: str, node: _Import, gone: list[ast.alias], then: str) -> str:
    """Take the names `gone` out of an import, and put the statement `then` before it.

    `code` must equal the source's up to the end of that import.
    """
    start, end = source.span(node)
    indent = source.before(node)
    if len(gone) == len(node.names):
        if then or indent or not code.startswith("\n", end):
            return Splice(start, end, then or "pass").applied(code)
        return Splice(start, end + 1, "").applied(code)
    text = code[start:end]
    for alias in reversed(gone):
        first, last = (each - start for each in source.span(alias))  # pyright: ignore
        if comma := re.match(r"\s*,[ \t]*", text[last:]):
            head, tail = text[:first], text[last + comma.end() :]
            text = head.rstrip() + tail if tail.startswith("\n") else head + tail
        else:
            text = re.sub(r",\s*$", "", text[:first]) + text[last:]
    between = "; " if indent.strip() else f"\n{indent}"
    return Splice(start, end, (then and then + between) + text).applied(code)


def _bound(node: ast.stmt) -> list[object]:
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    return [getattr(node, "name", None), *(getattr(each, "id", None) for each in targets)]


def _used(tree: ast.AST) -> set[object]:
    """The names that the code uses. Strings count too, for `__all__` and annotations."""
    nodes = [*ast.walk(tree)]
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    return {*names, *(each.value for each in nodes if isinstance(each, ast.Constant))}


def _top(code: str) -> int:
    """The offset after the comments at the top of the code."""
    found = re.match(r"(#.*\n)*", code)
    return found.end() if found else 0
