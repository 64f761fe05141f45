"""What ruff does not see in Python: aliases, other languages in strings, and more loaders."""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from kernel_pool import Finding

from ..names import last_name
from ..source import Source, finding
from . import check_text, division
from .aliases import Aliases, Resolver, text_of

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


class Spelled:
    """The code, and below it each call that hides behind an alias, written out for ruff to see."""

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

    def taken_back(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for each in findings:
            if not self._places or (each.line or 0) <= self._last:
                yield each
            elif each.category == "security":
                place = self._places[(each.line or 0) - self._last - 1]
                yield each.model_copy(update={**place, "fix": None})


def _is_plain(call: Any, name: str, resolver: Resolver) -> bool:
    """Whether the cell's own imports say as much."""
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
    """Past `Path(...)` and `expanduser`."""
    while isinstance(node, ast.Call):
        name = last_name(node.func)
        if name not in ("Path", "expanduser", "str"):
            return "~" if name == "home" else None
        node = node.args[0] if node.args else getattr(node.func, "value", None)
    return text_of(node)


def _has_flag(call: ast.Call, name: str, value: Any) -> bool:
    given = (each.value for each in call.keywords if each.arg == name)
    return any(isinstance(each, ast.Constant) and each.value is value for each in given)
