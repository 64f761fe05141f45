"""The imported things that the names in Python code stand for."""

import ast
import builtins
from collections.abc import Iterator, Mapping

from ..names import FUNCTIONS, bound_by
from ..source import Source

Aliases = Mapping[str, str]
"""Names, and the dotted names that they stand for."""
_IMPORTERS = ("builtins.__import__", "importlib.import_module", "importlib.__import__")


def text_of(node: ast.AST | None) -> str | None:
    """The value of a string that is written out, if in pieces."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        right = text_of(node.right)
        left = None if right is None else text_of(node.left)
        return None if left is None or right is None else left + right
    return None


class Resolver:
    """Follows imports and assignments in the order of the code."""

    def __init__(self, source: Source, earlier: Aliases | None = None) -> None:
        self._source = source
        self.aliases = dict(earlier or {})
        self._stars = [*filter(None, self.aliases.get("*", "").split())]
        imports = [node for node in source._nodes if type(node) in (ast.Import, ast.ImportFrom)]
        self.imported = {name: full for node in imports for name, full in _imported(node)}
        """What its own import statements give, which other tools can see too."""
        above = dict(pair for node in imports if not node.col_offset for pair in _imported(node))
        self.aliases = above | self.aliases  # a function may come before its import

    def walk(self) -> Iterator[ast.AST]:
        """Each node, with `aliases` as they are there."""
        outer: list[tuple[int, dict[str, str], list[str]]] = []  # and each function's `global`s
        for node in self._source._nodes:
            while outer and isinstance(node, ast.stmt) and node.lineno > outer[-1][0]:
                self._leave(*outer.pop()[1:])
            yield node
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, node.value)
            elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                self.aliases.pop(node.name if not node.col_offset else "", None)
                outer.append((node.end_lineno or 0, dict(self.aliases), []))
            elif isinstance(node, ast.Global) and outer:
                outer[-1][2].extend(node.names)
        while outer:
            self._leave(*outer.pop()[1:])

    def _leave(self, before: dict[str, str], shared: list[str]) -> None:
        self.aliases = before | {
            name: self.aliases[name] for name in shared if name in self.aliases
        }

    def meanings(self, node: ast.AST) -> list[str]:
        """A bare name may have come with any `import *`."""
        found = [*filter(None, [self.resolve(node)])]
        if isinstance(node, ast.Name) and node.id not in self.aliases:
            found += [f"{module}.{node.id}" for module in self._stars]
        return found

    def resolve(self, node: ast.AST | None) -> str | None:
        if isinstance(node, ast.Name):
            known = "builtins" if node.id == "__builtins__" else self.aliases.get(node.id)
            return known or (f"builtins.{node.id}" if hasattr(builtins, node.id) else None)
        if isinstance(node, ast.Attribute):
            return _member(self.resolve(node.value), node.attr)
        if isinstance(node, ast.IfExp | ast.BoolOp):
            either = node.values if isinstance(node, ast.BoolOp) else (node.body, node.orelse)
            return next(filter(None, map(self.resolve, either)), None)
        if isinstance(node, ast.Subscript) and (key := text_of(node.slice)):
            owner = self.resolve(node.value) or ""
            if owner.endswith(".__dict__"):
                return _member(owner.removesuffix(".__dict__"), key)
            return key if owner == "sys.modules" else None
        return self._returned(node) if isinstance(node, ast.Call) else None

    def _returned(self, call: ast.Call) -> str | None:
        function, given = self.resolve(call.func), [*call.args, *(k.value for k in call.keywords)]
        if function == "builtins.getattr" and given[1:]:
            return _member(self.resolve(given[0]), text_of(given[1]))
        if function in _IMPORTERS and given and (name := text_of(given[0])):
            return name if function.endswith("module") or given[1:] else name.partition(".")[0]
        return None

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.aliases.update(_imported(node))
        if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
            self._stars = [*dict.fromkeys([*self._stars, node.module])]
            self.aliases["*"] = " ".join(self._stars)

    def _assign(self, target: ast.AST, value: ast.AST) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif isinstance(target, ast.Name) and (full := self.resolve(value)):
            self.aliases[target.id] = full
        elif isinstance(target, ast.Name) and not target.col_offset:  # not in a branch or function
            read = {each.id for each in ast.walk(value) if type(each) is ast.Name}
            if target.id not in read:
                self.aliases.pop(target.id, None)


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    for alias in node.names:
        if name := bound_by(alias):
            if isinstance(node, ast.ImportFrom):
                yield name, f"{'.' * node.level}{node.module or ''}.{alias.name}"
            else:
                yield name, alias.name if alias.asname else name


def _member(owner: str | None, name: str | None) -> str | None:
    return f"{owner}.{name}" if owner and name else None
