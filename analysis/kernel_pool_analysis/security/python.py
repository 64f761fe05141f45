"""Security rules for what ruff misses: aliases, other languages in strings, more loaders."""

import ast
import builtins
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernel_pool import Finding

from ..names import FUNCTIONS, bound_by, last_name
from ..source import Source, finding
from . import check_text, division

_SHELL = re.compile(
    r"(os|posix)\.(system|popen)|subprocess\.(run|call|check_call|check_output|Popen|get\w*output)"
    r"|asyncio\.create_subprocess_shell"
)
_UNPICKLE = {"joblib.load", "cloudpickle.load", "cloudpickle.loads", "yaml.unsafe_load"}
_UNPICKLE |= {"yaml.unsafe_load_all", "_pickle.load", "_pickle.loads"}
_UNPICKLE_IF = {"numpy.load": ("allow_pickle", True), "torch.load": ("weights_only", False)}
_QUERIES = {"execute", "executescript", "executemany", "exec_driver_sql", "sql", "query", "text"}
_MAY_DESTROY = re.compile(r"\b(drop|alter|delete|truncate|update|grant)\s", re.IGNORECASE)
_OF_IPYTHON = ("system", "system_raw", "getoutput", "run_cell_magic")
_KNOWN_TO_RUFF = re.compile(
    r"builtins\.(eval|exec)$|pandas\.read_pickle$|(os|subprocess|pickle|dill|shelve|marshal|yaml"
    r"|jsonpickle|requests|httpx|hashlib|tempfile|ssl|jinja2|xml|telnetlib)\."
)

Aliases = Mapping[str, str]
"""Names, and the dotted names that they stand for."""
_IMPORTERS = ("builtins.__import__", "importlib.import_module", "importlib.__import__")


def text_of(node: ast.AST | None) -> str | None:
    """The value of a string literal, or of a sum of them."""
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
        """The names that the source's own imports give, which other tools can see too."""
        above = dict(pair for node in imports if not node.col_offset for pair in _imported(node))
        self.aliases = above | self.aliases  # a function may come before its import

    def walk(self) -> Iterator[ast.AST]:
        """Yield each node, and keep `aliases` as they are at that node."""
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
        """The dotted names that an expression may mean. A bare name may be from any `import *`."""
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


def check(source: Source, known: dict[str, str]) -> Iterator[Finding]:
    resolver, texts = Resolver(source, known), {}
    for node in resolver.walk():
        if type(node) is ast.Assign and isinstance(target := node.targets[0], ast.Name):
            texts[target.id] = node.value
        elif type(node) is ast.Call:
            yield from _by_method(source, node, texts)
            for name in resolver.meanings(node.func):
                yield from _by_name(source, node, name)
    yield from division.check(source)
    known.clear()
    known.update(resolver.aliases)


class Unaliased:
    """The code, followed by each call that uses an alias, written in full for ruff to see."""

    def __init__(self, source: Source, earlier: Aliases) -> None:
        self._last, self._places, lines = len(source.lines), [], []
        resolver = Resolver(source, earlier)
        for node in resolver.walk():
            for name in resolver.meanings(node.func) if type(node) is ast.Call else ():
                if _KNOWN_TO_RUFF.match(name) and not _is_plain(node, name, resolver):
                    assert isinstance(node, ast.Call)
                    given = ", ".join(map(ast.unparse, [*node.args, *node.keywords]))
                    module = name.partition(".")[0]
                    lines.append(f"async def _(): import {module}; {name}({_one_line(given)})")
                    self._places.append(source.place(node))
        self.code = "\n".join([source.code, *lines])

    def mapped_back(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for each in findings:
            if not self._places or (each.line or 0) <= self._last:
                yield each
            elif each.category == "security":
                place = self._places[(each.line or 0) - self._last - 1]
                yield each.model_copy(update={**place, "fix": None})


def _is_plain(call: Any, name: str, resolver: Resolver) -> bool:
    """Whether ruff can resolve the call from the cell's own imports."""
    members, node = [], call.func
    while isinstance(node, ast.Attribute):
        members, node = [node.attr, *members], node.value
    head = isinstance(node, ast.Name) and resolver.imported.get(node.id, f"builtins.{node.id}")
    return bool(head) and ".".join([str(head), *members]) == name


def _one_line(arguments: str) -> str:
    return "_" if "\n" in arguments else arguments


def _by_name(source: Source, call: ast.Call, name: str) -> Iterator[Finding]:
    first = call.args[0] if call.args else next((k.value for k in call.keywords), None)
    if _SHELL.fullmatch(name) and (command := _command(first)):
        yield from check_text(command, "bash", source, source.place(call))
    elif name in _UNPICKLE or _has_flag(call, *_UNPICKLE_IF.get(name, ("", None))):
        message = f"`{name}` runs any code that the file holds"
        advice = "load only your own files, or use a format that is data alone"
        severity = "error" if name.startswith("yaml") else "warning"
        yield finding("security", "unsafe-load", severity, message, advice, **source.place(call))
    elif name == "shutil.rmtree" and (path := _path(first)):
        yield from check_text(f"rm -r {shlex.quote(path)}", "bash", source, source.place(call))


def _by_method(source: Source, call: ast.Call, assigned: dict[str, ast.expr]) -> Iterator[Finding]:
    method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    if method in _QUERIES and call.args:
        query = _command(assigned.get(getattr(call.args[0], "id", ""), call.args[0])) or ""
        if _MAY_DESTROY.search(query):
            yield from check_text(query, "sql", source, source.place(call))
    elif method in _OF_IPYTHON and call.args and ast.unparse(call.func).startswith("get_ipython()"):
        is_shell = method != "run_cell_magic" or text_of(call.args[0]) in ("bash", "sh")
        if is_shell and (command := text_of(call.args[-1])):
            yield from check_text(command, "bash", source, source.place(call))


def _command(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.List | ast.Tuple):
        return shlex.join(text_of(each) or "x" for each in node.elts)
    if isinstance(node, ast.JoinedStr):
        return "".join(text_of(each) or "x" for each in node.values)
    return text_of(node)


def _path(node: ast.AST | None) -> str | None:
    """The literal path in an expression, inside any `Path(...)` and `expanduser`."""
    while isinstance(node, ast.Call):
        name = last_name(node.func)
        if name not in ("Path", "expanduser", "str"):
            return "~" if name == "home" else None
        node = node.args[0] if node.args else getattr(node.func, "value", None)
    return text_of(node)


def _has_flag(call: ast.Call, name: str, value: Any) -> bool:
    given = (each.value for each in call.keywords if each.arg == name)
    return any(isinstance(each, ast.Constant) and each.value is value for each in given)
