"""Find the cycles among a project's imports, and the imports that break its layers."""

import ast
import fnmatch
import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_pool import Finding, InvalidRequest

from ..documents import Document
from ..names import FUNCTIONS, last_name
from ..source import Source, finding, part, text

_SCRIPT_ENDINGS = ("", ".ts", ".js", ".tsx", ".jsx", ".mts", ".mjs", "/index.ts", "/index.js")


@dataclass(frozen=True)
class Layers:
    """Layers from the top down. Modules joined by `|` share one, and may not import each other."""

    levels: Sequence[str]
    container: str = ""
    allowed: Sequence[str] = ()

    def place(self, module: str) -> tuple[int, str] | None:
        members = (
            (level, f"{self.container}.{name}".strip("."))
            for level, names in enumerate(self.levels)
            for name in re.findall(r"[\w.]+", names)
        )
        inside = [each for each in members if f"{module}.".startswith(f"{each[1]}.")]
        return max(inside, key=lambda each: len(each[1]), default=None)


def contracts(table: Mapping[str, Any]) -> Iterator[Layers]:
    """The layers that import-linter's contracts declare."""
    for contract in _listed(table, "contracts"):
        if (levels := _listed(contract, "layers")) and contract.get("type") == "layers":
            keys = "ignored_imports", "ignore_imports"  # import-linter takes both
            allowed = [str(each) for key in keys for each in _listed(contract, key)]
            for container in _listed(contract, "containers") or [""]:
                yield Layers([*map(str, levels)], str(container), allowed)


def _listed(table: Any, key: str) -> list[Any]:
    return value if isinstance(table, dict) and isinstance(value := table.get(key), list) else []


def check_names(levels: Sequence[str], roots: Sequence[Path]) -> None:
    """Refuse a layer that is no module, since a misspelt layer would forbid nothing."""
    for name in (name for level in levels for name in re.findall(r"[\w.]+", level)):
        places = (root.joinpath(*name.split(".")) for root in roots)
        if not any(os.path.isdir(each) or os.path.isfile(f"{each}.py") for each in places):
            raise InvalidRequest(
                f"the layer {name} is not a module in {roots[0]}; correct `layers`"
            )


@dataclass(frozen=True)
class Import:
    target: Document | None
    name: str
    line: int
    is_eager: bool
    """Whether the import runs as its module loads."""


def import_root(path: Path) -> Path:
    """The folder above the file's outermost package."""
    return next((up for up in path.parents if not os.path.isfile(up / "__init__.py")), path.parent)


class Graph:
    def __init__(self, documents: Sequence[Document], root: Path) -> None:
        files = {
            each.path: each for each in documents if each.path and each.sources and not each.parts
        }
        self._files = files
        self._names: dict[Document, list[str]] = {}
        self._modules: dict[tuple[Path | None, str], Document] = {}
        for path, each in files.items():
            if each.language == "python":
                self._name(each, path, root)
        self._imports = {each: [*self._read(each)] for each in files.values()}

    def cycles(self) -> Iterator[Finding]:
        """Report each group of modules that import each other, with one shortest cycle."""
        edges = {
            each: {
                i.target: i
                for i in reversed(imports)
                if i.target and i.is_eager and i.target is not each
            }
            for each, imports in self._imports.items()
        }
        for group in _cyclic_groups(edges):
            first = min(group, key=lambda each: each.file or "")
            cycle = _shortest_cycle(first, edges, group)
            message = f"these import each other: {' -> '.join(map(self._label, [*cycle, first]))}"
            message += f", in a knot of {len(group)}" if len(group) > len(cycle) else ""
            advice = "move what they share into a module of its own"
            place = {"file": first.file, "line": edges[first][cycle[1]].line}
            yield finding("architecture", "import-cycle", "warning", message, advice, **place)

    def broken(self, rules: Iterable[Layers]) -> Iterator[Finding]:
        for layers, (each, names) in itertools.product(rules, self._names.items()):
            for module in names:
                if own := layers.place(module):
                    yield from self._upwards(each, module, own, layers)
                    break

    def _upwards(
        self, document: Document, module: str, own: tuple[int, str], layers: Layers
    ) -> Iterator[Finding]:
        for each in self._imports[document]:
            other, arrow = layers.place(each.name), f"{module} -> {each.name}"
            if not other or other == own or any(fnmatch.fnmatch(arrow, e) for e in layers.allowed):
                continue
            if other[0] < own[0] or (other[0] == own[0] and "|" in layers.levels[own[0]]):
                where = "above" if other[0] < own[0] else "beside"
                message = f"`{own[1]}` may not import `{other[1]}`, which is {where} it"
                advice = "pass in what it needs, or move that to a lower layer"
                place = {"file": document.file, "line": each.line}
                yield finding("architecture", "layer-broken", "error", message, advice, **place)

    def _label(self, document: Document) -> str:
        return (
            self._names[document][0] if document in self._names else Path(document.file or "").name
        )

    def _name(self, document: Document, path: Path, root: Path) -> None:
        """Record a module's possible dotted names: from its package, from `src` and from root."""
        own, names = import_root(path), []
        for top in (own, root / "src", root):
            if path.is_relative_to(top):
                parts = path.relative_to(top).with_suffix("").parts
                names.append(name := ".".join(parts[:-1] if parts[-1] == "__init__" else parts))
                # A script is seen only by those beside it.
                is_script = top == path.parent and top not in (root, root / "src")
                self._modules.setdefault((top if is_script else None, name), document)
        self._names[document] = [*dict.fromkeys(names)]

    def _read(self, document: Document) -> Iterator[Import]:
        source, path = document.sources[0], document.path
        assert path
        if document.language == "deno":
            yield from self._of_script(source, path)
        elif document.language == "python" and source.tree:
            for node, is_eager in _statements(source.tree):
                for choices in self._meant(node, document, path):
                    found = (
                        (self._modules.get((path.parent, n)) or self._modules.get((None, n)), n)
                        for n in choices
                    )
                    target, name = next((each for each in found if each[0]), (None, choices[0]))
                    yield Import(target, name, node.lineno, is_eager)

    def _meant(
        self, node: ast.Import | ast.ImportFrom, document: Document, path: Path
    ) -> Iterator[list[str]]:
        """For each imported name, the modules that it may be from, the likeliest first."""
        if isinstance(node, ast.Import):
            yield from ([alias.name] for alias in node.names)
            return
        names = self._names[document]
        own = (names[0] if import_root(path) != path.parent else names[-1]).split(".")
        package = own[: len(own) + (path.stem == "__init__") - node.level] if node.level else []
        base = [*package, *filter(None, [node.module])]
        yield from ([".".join([*base, alias.name]), ".".join(base)] for alias in node.names)

    def _of_script(self, source: Source, path: Path) -> Iterator[Import]:
        for node in source.tree.named_children:
            name = text(part(node, "source"))[1:-1]
            if name.startswith(".") and text(node).split()[1:2] != ["type"]:
                name = (
                    re.sub(r"\.[cm]?jsx?$", "", name)
                    if path.suffix.endswith(("ts", "tsx"))
                    else name
                )
                paths = (
                    Path(os.path.normpath(path.parent / f"{name}{end}")) for end in _SCRIPT_ENDINGS
                )
                target = next(filter(None, map(self._files.get, paths)), None)
                yield Import(target, name, node.start_point[0] + 1, True)


def _statements(tree: ast.Module) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    """Yield each import and whether it runs on loading. Those for type checkers are left out."""
    waiting: list[tuple[ast.AST, bool]] = [(tree, True)]
    while waiting:
        node, is_eager = waiting.pop()
        inner = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node, is_eager
        elif isinstance(node, ast.If) and last_name(node.test) == "TYPE_CHECKING":
            inner = node.orelse
        is_main = (
            isinstance(node, ast.If)
            and getattr(getattr(node.test, "left", None), "id", "") == "__name__"
        )
        is_eager &= not (is_main or isinstance(node, FUNCTIONS))
        waiting += [(each, is_eager) for each in reversed(inner)]


Edges = Mapping[Document, Mapping[Document, Import]]


def _cyclic_groups(edges: Edges) -> Iterator[set[Document]]:
    """The strongly connected components, by Kosaraju's method."""
    order, seen = [], set()
    for start in (each for each in edges if each not in seen):
        seen.add(start)
        path = [(start, iter(edges[start]))]
        while path:
            if step := next((each for each in path[-1][1] if each not in seen), None):
                seen.add(step)
                path.append((step, iter(edges[step])))
            else:
                order.append(path.pop()[0])
    importers = defaultdict(list)
    for each, targets in edges.items():
        for target in targets:
            importers[target].append(each)
    for start in (each for each in reversed(order) if each in seen):
        group, waiting = set(), [start]
        while waiting:
            if (each := waiting.pop()) in seen:
                seen.remove(each)
                group.add(each)
                waiting += importers[each]
        if len(group) > 1:
            yield group


def _shortest_cycle(first: Document, edges: Edges, group: set[Document]) -> list[Document]:
    routes, seen = deque([[first]]), {first}
    while first not in edges[(cycle := routes.popleft())[-1]]:
        steps = [each for each in edges[cycle[-1]] if each in group and each not in seen]
        seen.update(steps)
        routes += ([*cycle, each] for each in steps)
    return cycle
