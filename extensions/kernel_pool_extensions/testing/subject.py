"""The module that tests are wanted for: its text, its functions, and how it is imported."""

import ast
import keyword
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernel_pool import InvalidRequest, Policy
from kernel_pool.sdk import did_you_mean
from kernel_pool.sdk.project import Place

from ..edits.source import parse
from ..texts import MAX_SIZE, plain, read_source

MAX_FUNCTIONS = 500
TEXT_MODULE = "subject"
_TAKEN = {*sys.stdlib_module_names, "pytest", "coverage", "hypothesis", "crosshair"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")


@dataclass(frozen=True)
class Function:
    name: str
    """The function's name, with its class if it has one."""
    line: int
    body: tuple[int, int]
    refusal: str | None
    """Why it cannot be called, if that shows in its text."""

    @property
    def is_private(self) -> bool:
        parts = self.name.split(".")
        return any(part.startswith("_") and part not in _CONSTRUCTORS for part in parts)


@dataclass(frozen=True)
class Subject:
    text: str
    functions: Sequence[Function]
    module: str = TEXT_MODULE
    path: Path | None = None
    root: Path | None = None
    folders: tuple[Path, ...] = ()
    """Where its imports are looked for."""
    by_path: bool = False
    """Whether tests must import it by its path, as no import statement would find it."""

    @property
    def title(self) -> str:
        return self.path.name if self.path else "the source text"

    def opened(self, policy: Policy) -> Policy:
        """The policy with the project readable. The verifier's policy has nothing writable."""
        if not (self.path and self.root):
            return policy
        folder = Path.cwd() if Path.cwd().is_relative_to(self.root) else self.path.parent
        return Place(self.root, folder).opened(policy)

    def chosen(self, names: Iterable[str] | None) -> list[Function]:
        """The functions with these names, or all of them. A class stands for its methods."""
        if names is None:
            found = list(self.functions)
        else:
            listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
            found = [*dict.fromkeys(each for name in listed for each in self._named(name))]
        if not found:
            raise InvalidRequest(
                "functions is empty; name some, or leave it out"
                if self.functions
                else f"{self.title} defines no functions; give a module that does"
            )
        if len(found) > MAX_FUNCTIONS:
            raise InvalidRequest(f"{self.title} has over {MAX_FUNCTIONS} functions; name some")
        return found

    def _named(self, name: object) -> list[Function]:
        if not isinstance(name, str):
            raise InvalidRequest(f"functions has {name!r}; give the names of functions, as text")
        if found := [each for each in self.functions if f"{each.name}.".startswith(f"{name}.")]:
            return found
        near = did_you_mean(name, [each.name for each in self.functions])
        raise InvalidRequest(f"{self.title} defines no function {name!r}{near}; correct the name")


def load(source: str | os.PathLike[str]) -> Subject:
    """Read a module from a path or from text. One line of text that ends in `.py` is a path."""
    if isinstance(source, str) and not re.fullmatch(r"[^\n\0]*\.py", source):
        if len(source) > MAX_SIZE:
            raise InvalidRequest("the source text is over 1 MB; give a smaller module")
        text = plain(source)
        # The text is decoded already, and is saved as UTF-8.
        text = re.sub(r"\A((?:.*\n)?[ \t\f]*#.*?coding)[:=]", r"\1", text)
        return Subject(text, _functions(parse(text, "the source text")))
    if not isinstance(source, str | os.PathLike):
        raise InvalidRequest(f"source must be a path or text, not {type(source).__name__}")
    path = Path(source).resolve()
    tree = parse(text := read_source(path, python=True), os.fspath(source))
    depth = max((n.level for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)), default=0)
    base = path.parent
    while base != base.parent and (depth > 0 or _is_package(base)):
        base, depth = base.parent, depth - 1
    top = base / path.relative_to(base).parts[0] if base != path.parent else base
    root = Place.of(top).root
    parts = path.relative_to(base).with_suffix("").parts
    parts = parts[:-1] if parts[1:] and parts[-1] == "__init__" else parts
    by_path = parts[0] in _TAKEN or path.suffix != ".py" or not all(map(is_name, parts))
    module = re.sub(r"\W|^(?=\d)", "_", path.stem) + "_under_test" if by_path else ".".join(parts)
    if root is None:  # a home folder is never opened whole
        raise InvalidRequest(
            f"{os.fspath(source)} is in no project; move it to a folder of its own"
        )
    near = (path.parent,) if by_path else ()
    folders = tuple(dict.fromkeys((base, *near, root, root / "src")))
    return Subject(text, _functions(tree), module, path, root, folders, by_path)


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _is_package(folder: Path) -> bool:
    return is_name(folder.name) and (folder / "__init__.py").is_file()


def _functions(tree: ast.Module) -> list[Function]:
    """The module's functions. Of two with one name, such as overloads, the last one counts."""
    return [*{each.name: each for each in _defined(tree.body, "")}.values()]


def _defined(statements: list[ast.stmt], prefix: str) -> Iterator[Function]:
    for node in statements:
        if isinstance(node, ast.ClassDef):
            yield from _defined(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Try) or (
            isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test)
        ):
            yield from _defined([*node.orelse, *node.body], prefix)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            body = node.body[0].lineno, node.end_lineno or node.lineno
            marks = [getattr(each, "attr", "") for each in node.decorator_list]
            suffix = "".join(f".{mark}" for mark in marks if mark in ("setter", "deleter"))
            refusal = "it sets or deletes a property" if suffix else _refusal(node)
            yield Function(prefix + node.name + suffix, node.lineno, body, refusal)


def _refusal(node: ast.FunctionDef | ast.AsyncFunctionDef) -> str | None:
    is_async = isinstance(node, ast.AsyncFunctionDef)
    if is_async and any(isinstance(each, ast.Yield) for each in ast.walk(node)):
        return "it is an async generator"
    return None
