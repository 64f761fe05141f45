"""Gathers hints about inputs from the code itself: its constants, patterns and example calls."""

from __future__ import annotations

import ast
import contextlib
import doctest
import inspect
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from .loading import Target
from .recipes import recipe_of
from .trials import Case

_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`\n]{1,60})\1""")
_SEPARATOR = re.compile(r"[\W_]{1,3}")
_WITH_PATTERN = "compile match fullmatch search findall finditer sub split".split()


class Constants:
    """The constants of a function, and of the functions and globals that it names, to any depth."""

    def __init__(self, node: ast.AST, tree: ast.Module, names: dict[str, Any]) -> None:
        self.numbers: list[Any] = []
        self.texts: list[str] = []
        self.patterns: list[str] = []
        self.tables: list[list[str]] = []
        """Texts that were found together, as in a set or the keys of a dict."""
        self.checks_types = False
        self._names, self._visited = names, set()
        self._definitions = {getattr(each, "name", ""): each for each in ast.walk(tree)}
        self._read(node)
        self.texts += [found[2] for found in _QUOTED.finditer(_docstring(node))][:10]
        self.numbers = list({repr(each): each for each in self.numbers}.values())
        self.texts, self.patterns = [*dict.fromkeys(self.texts)], [*dict.fromkeys(self.patterns)]
        self.separators = [text for text in self.texts if _SEPARATOR.fullmatch(text)]
        self.sizes = [n for n in self.numbers if type(n) is int and 0 < n <= 300]

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Raise) or _docstring_node(node):
            return  # messages say nothing of inputs
        if isinstance(node, ast.Constant):
            self._take(node.value)
        elif isinstance(node, ast.ExceptHandler):
            self.checks_types = True
        elif isinstance(node, (ast.Name, ast.Attribute)):
            self._follow(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _WITH_PATTERN:
            first = getattr(node.args[0], "value", None) if node.args else None
            if type(first) is str and ast.unparse(node.func).startswith("re."):
                self.patterns.append(first)
        for child in ast.iter_child_nodes(node):
            self._read(child)

    def _follow(self, name: str) -> None:
        if name in self._visited:
            return
        self._visited.add(name)
        self.checks_types |= name in ("isinstance", "type", "hasattr", "callable")
        if name in self._definitions:
            self._read(self._definitions[name])
        elif name in self._names:
            self._take(self._names[name])

    def _take(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in (int, float) and abs(value) < 1e40:
            self.numbers.append(value)
        elif kind in (str, bytes) and value:
            text = value if kind is str else value.decode("latin-1")
            self.texts += [text] * (len(text) <= 100)
            self.patterns += [text] * bool(re.search(r"\\[dws]|\][+*{]|^\^.", text))
        elif kind is re.Pattern and type(value.pattern) is str:
            self.patterns.append(f"(?x){value.pattern}" if value.flags & re.X else value.pattern)
        elif kind in (list, tuple, set, frozenset, dict) and depth < 3:
            items = list(islice(value, 100))
            if table := [each for each in items if type(each) is str and each]:
                self.tables.append(table)
            for each in [*items, *(islice(value.values(), 100) if kind is dict else ())]:
                self._take(each, depth + 1)


def _docstring_node(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _docstring(node: Any) -> str:
    return ast.get_docstring(node) or ""


def scripts(tree: ast.Module) -> Iterator[list[ast.stmt]]:
    """Runs of statements that may call the functions: doctests, `main` blocks and tests."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            statements = []
            with contextlib.suppress(ValueError):
                for example in doctest.DocTestParser().get_examples(_docstring(node)):
                    with contextlib.suppress(SyntaxError, ValueError):
                        statements += ast.parse(example.source).body
            if statements:
                yield statements
    for node in tree.body:
        is_demo = getattr(node, "name", "").startswith(("main", "test"))
        if is_demo or (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
            yield getattr(node, "body", [])


def calls_in(
    script: Iterable[ast.stmt], targets: list[Target], names: dict[str, Any]
) -> Iterator[tuple[str, Case]]:
    """Find calls of the targets. Imports and assignments are run, to work out their arguments."""
    names = dict(names)
    for statement in script:
        for node in ast.walk(statement):
            called = getattr(node, "func", None)
            last = getattr(called, "id", None) or getattr(called, "attr", None)
            for target in targets:
                wanted = target.function.__name__ if target.style == "constructor" else target.last
                if last == wanted:
                    with contextlib.suppress(BaseException):
                        yield target.name, _case(node, target, names)
        if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)):
            with contextlib.suppress(BaseException):
                exec(ast.unparse(statement), names)


def _case(node: Any, target: Target, names: dict[str, Any]) -> Case:
    spy = ast.Call(ast.parse("lambda *a, **k: (a, k)").body[0].value, node.args, node.keywords)  # pyright: ignore
    arguments, keywords = eval(ast.unparse(spy), names)  # kpool: ignore[S307]
    case = dict(inspect.Signature(target.parameters).bind(*arguments, **keywords).arguments)
    if target.has_self:
        case["self"] = eval(ast.unparse(node.func.value), names)  # kpool: ignore[S307]
    return recipe_of(case)
