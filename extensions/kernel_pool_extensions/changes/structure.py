"""Renames, extracts and moves Python definitions, with rope, on a copy. It runs nothing."""

import ast
import contextlib
import functools
import keyword
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from rope.base.exceptions import RopeError
from rope.base.libutils import modname
from rope.base.project import Project
from rope.refactor.extract import ExtractMethod
from rope.refactor.move import create_move
from rope.refactor.rename import Rename

from kernel_pool import InvalidRequest
from kernel_pool.sdk import File, did_you_mean, private_folder
from kernel_pool.sdk.project import read_notebook

from .. import worktree
from ..comments import comments
from ..edits.source import Function, Source
from ..texts import MAX_NOTEBOOK_SIZE
from ..worktree import StrPath
from . import imports
from .draft import Draft

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# rope would read and write the copy by its coding line, but the copy is UTF-8. So an invisible
# character in the word "coding" hides that line until rope is done.
_CODING = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?cod)(ing[:=])")
_HIDDEN = "\u2060"

_STALE_NAME = "stale-name"  # the rule that `--ignore` names
_SHOWN = 3
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "object")  # the last is of `mock.patch`
_SETTINGS = (".toml", ".cfg", ".ini", ".yaml", ".yml")


def edit(draft: Draft, way: str, given: object, ignore: Sequence[str]) -> str:
    """Rename, extract or move in the draft, and return a description of that."""
    work, form, said = {
        "rename": (_rename, "path old new", "Rename {1} to {2}"),
        "extract": (_extract, "path first last name", "Extract {3} from {0}"),
        "move": (_move, "path name to", "Move {1} to {2}"),
    }[way]
    if not isinstance(given, tuple | list) or len(given) != len(form.split()):
        raise InvalidRequest(f"{way} should be ({form.replace(' ', ', ')})")
    work(draft, *given)
    if way != "extract" and _STALE_NAME not in ignore:
        _refuse_stale_uses(draft, draft.name(given[0]), given[1])
    return said.format(*(draft.name(each) if str(each).endswith(".py") else each for each in given))


def _rename(draft: Draft, path: StrPath, old: str, new: str) -> None:
    """`old` is a top-level name, or `Class.method`."""
    name = _module(draft, path)
    word = str(old).rpartition(".")[2]
    with _project(draft, word, name) as project:
        module = project.get_file(name)
        offset = _offset(source := Source(module.read()), old, name)
        renaming = Rename(project, module, offset)
        _check_free(new, source.code, name)
        unsure = functools.partial(_is_meant, project, word) if "." in old else None
        changes = renaming.get_changes(new, in_hierarchy="." in old, unsure=unsure)
        for each in changes.changes:
            _check_free(new, each.resource.read(), each.resource.path)
        project.do(changes)
        for each in (change.resource for change in changes.changes if "." not in old):
            each.write(imports.exporting(each.read(), old, new))


def _is_meant(project: Any, method: str, use: Any) -> bool:
    """Whether to rename a use of the method on an object whose class rope cannot tell."""
    files = project.get_python_files()
    defined = sum(len(re.findall(rf"\bdef {method}\b|\.{method} *=[^=]", e.read())) for e in files)
    if defined > 1 or any(hasattr(each, method) for each in (str, list, dict, set, int, Path)):
        raise InvalidRequest(
            f"{use.resource.path}:{use.lineno} uses .{method}, which may be "
            "another class's method; use a diff"
        )
    return True


def _extract(draft: Draft, path: StrPath, first: int, last: int, function: str) -> None:
    name = _module(draft, path)
    with _project(draft, None, name) as project:
        module = project.get_file(name)
        source = Source(module.read())
        count = len(source.code.splitlines())
        if not (type(first) is type(last) is int and 1 <= first <= last <= count):
            raise InvalidRequest(f"{name} has no lines {first} to {last}; it has {count}")
        _check_free(function, source.code, name)
        _check_extractable(source, first, last)
        extraction = ExtractMethod(project, module, *source.line_span(first, last))
        project.do(extraction.get_changes(function))


def _check_extractable(source: Source, first: int, last: int) -> None:
    """Refuse lines whose meaning would change if rope passed their variables in and out."""
    inside = [each for each in source.statements if first <= each.lineno <= last]
    around = [*source.ancestors(inside[0])] if inside else []
    names = [node for each in inside for node in ast.walk(each) if isinstance(node, ast.Name)]
    shared = _shared_with_closures(around)
    for name in (each.id for each in names if each.id in shared):
        raise InvalidRequest(f"a closure changes {name}, which those lines use; use a diff")
    is_tried = any(isinstance(each, ast.Try) for each in around)
    if is_tried and inside[1:] and any(isinstance(each.ctx, ast.Store) for each in names):
        raise InvalidRequest(
            "an exception would lose the variables that those lines set; extract the whole `try`"
        )


def _shared_with_closures(around: list[ast.AST]) -> set[str]:
    nodes = (node for each in around if isinstance(each, Function) for node in ast.walk(each))
    return {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}


def _move(draft: Draft, path: StrPath, function: str, to: StrPath) -> None:
    """Move a top-level function or class to the module `to`, which is made if it is missing."""
    name, target = _module(draft, path), _module(draft, to, may_be_new=True)
    if name == target or "." in str(function):
        raise InvalidRequest("a top-level function or class moves to another module; name both")
    if draft.file(target) is None:
        draft.put_text(target, "")
    with _project(draft, function, name, target) as project:
        module, other = project.get_file(name), project.get_file(target)
        offset = _offset(Source(module.read()), function, name)
        if _definitions(Source(other.read()).tree).get(function):
            raise InvalidRequest(f"{target} defines {function} already; rename one of them")
        everything = "\n".join(each.read() for each in project.get_python_files())
        by_rope = (imports.Module(PurePosixPath(e.path), modname(e)) for e in (module, other))
        old, new = imports.as_imported(next(by_rope), next(by_rope), everything)
        files = [e for e in project.get_python_files() if e != module and function in e.read()]
        # rope misses relative imports, and drops any import that seems unused. It gets the rest.
        indirect = re.compile(rf"\.{function}\b|import \*")
        theirs = [each for each in files if each != other and indirect.search(each.read())]
        code = module.read()
        module.write(code.replace("__all__", "_unsaid"))  # or all that it lists would be imported
        mover: Any = create_move(project, module, offset)
        project.do(mover.get_changes(other, [other, *theirs]))
        other.write(
            other.read().replace(f"from {modname(module)} import", f"from {old.dotted} import")
        )
        for each in files:
            each.write(
                imports.redirected(each.read(), PurePosixPath(each.path), function, old, new)
            )
        code, needs_it = imports.left_behind(code, function, old, new)
        if needs_it and (needed := imports.imports_from(other.read(), new.file, old)):
            raise InvalidRequest(
                f"{name} and {target} would import each other; move {', '.join(needed)} first"
            )
        module.write(code)


def _module(draft: Draft, path: StrPath, may_be_new: bool = False) -> str:
    if not (name := draft.name(path)).endswith(".py"):
        raise InvalidRequest(f"{name} is not a Python module; use a diff or line edits")
    if not may_be_new:
        draft.text(name)
    return name


@contextlib.contextmanager
def _project(draft: Draft, word: str | None, *named: str) -> Iterator[Any]:
    """A rope project on a temporary copy, whose changes go into the draft after the block.

    For speed, modules that do not mention `word` are empty in it.
    """
    listed = worktree.regular_files(draft.root) if word else []
    texts = {name: _text(draft, name, word or "") for name in listed if name.endswith(".py")}
    texts |= {name: draft.text(name) for name in named}
    hidden = ((name, _CODING.sub(rf"\1{_HIDDEN}\2", text)) for name, text in texts.items())
    with private_folder((name, File(text.encode())) for name, text in hidden) as top:
        with _explained(), contextlib.closing(_opened(top, texts)) as project:
            yield project
        after = {name: (top / name).read_bytes().decode() for name in texts}
    after = {name: text.replace(f"cod{_HIDDEN}ing", "coding", 1) for name, text in after.items()}
    changed = [name for name in texts if after[name] != texts[name]]
    old, new = (
        Counter(each for name in changed for each in comments(side[name], "python"))
        for side in (texts, after)
    )
    for lost in old - new:
        raise InvalidRequest(
            f"the edit would lose the comment {lost[:60]!r}; put it on its own line"
        )
    for name in changed:
        draft.put_text(name, after[name])


def _text(draft: Draft, name: str, word: str) -> str:
    """A module's text if it mentions `word` or may pass it on with `import *`, else nothing."""
    file = worktree.read(draft.root, name)
    is_needed = file and (word.encode() in file.data or b"import *" in file.data)
    return draft.text(name) if is_needed else ""


def _opened(top: Path, texts: dict[str, str]) -> Any:
    """Open a rope project without rope's own folder, whose `config.py` it would run."""
    packages = {Path(name).parent for name in texts if name.endswith("/__init__.py")}
    roots = {str(each.parent) for each in packages if each.parent not in packages}
    settings = {
        "source_folders": [
            "",
            *sorted((roots | ({"src"} if (top / "src").is_dir() else set())) - {"."}),
        ],
        "ignored_resources": [],
        "perform_doa": False,
        "import_dynload_stdmods": False,
        "automatic_soa": False,
        "save_history": False,
        "prefer_module_from_imports": True,
    }
    return Project(str(top), ropefolder=None, **settings)  # pyright: ignore[reportArgumentType]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (RopeError, SyntaxError, RecursionError) as error:
        raise InvalidRequest(
            f"the refactoring cannot be done: {error!s:.300}; fix that, or use a diff"
        ) from None


def _definitions(node: ast.AST) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for each in getattr(node, "body", ()):
        if isinstance(each, _DEFINITIONS):
            found.setdefault(each.name, each)
        for target in getattr(each, "targets", None) or [getattr(each, "target", None)]:
            if isinstance(target, ast.Name):
                found.setdefault(target.id, target)
    return found


def _offset(source: Source, dotted: str, name: str) -> int:
    node: Any = source.tree
    for part in str(dotted).split("."):
        if part not in (known := _definitions(node)):
            hint = did_you_mean(part, known)
            raise InvalidRequest(f"{name} does not define {dotted}{hint}; correct the name")
        node = known[part]
    start = source.span(node)[0]
    heading = re.compile(r"(async\s+)?(def|class)\s+|").match(source.code, start)
    return heading.end() if heading and isinstance(node, _DEFINITIONS) else start


def _check_free(new: str, code: str, name: str) -> None:
    if not (isinstance(new, str) and new.isidentifier()) or keyword.iskeyword(new):
        raise InvalidRequest(f"{new!r:.80} is not a name in Python; choose another")
    fields = ("id", "name", "asname", "arg")
    nodes = (n for n in ast.walk(Source(code).tree) if not isinstance(n, ast.keyword))
    if any(getattr(node, field, None) == new for node in nodes for field in fields):
        raise InvalidRequest(f"{name} uses the name {new} already; choose another")


def _refuse_stale_uses(draft: Draft, module: str, dotted: str) -> None:
    """Refuse the draft's edit if a notebook, a string or a setting still uses the old name.

    `dotted` is that name in the file `module`.
    """
    if places := [*_stale_uses(draft, PurePosixPath(module), dotted)]:
        listed = ", ".join(places[:_SHOWN]) + " and more" * bool(places[_SHOWN:])
        raise InvalidRequest(
            f"{listed} would still use {dotted}, where this edit cannot follow it; give a diff "
            f"that changes those too, or add --ignore {_STALE_NAME} and change them yourself"
        )


def _stale_uses(draft: Draft, module: PurePosixPath, dotted: str) -> Iterator[str]:
    stem = module.parent.name if module.stem == "__init__" else module.stem
    word = dotted.rpartition(".")[2]
    # A package may pass the name on, so any of the folders above can stand for the module.
    homes = "|".join(map(re.escape, {stem, *module.parent.parts}))
    qualified = re.compile(rf"\b(?:{homes})[.:]{re.escape(dotted)}\b")
    imported = re.compile(rf"(?m)^\s*(?:from|import|%run|%aimport)\s.*\b(?:{homes})\b")
    for name in worktree.regular_files(draft.root):
        if not name.endswith((".py", ".ipynb", *_SETTINGS)):
            continue
        file = worktree.read(draft.root, name, MAX_NOTEBOOK_SIZE)
        if not file or word.encode() not in file.data:
            continue
        if name.endswith(".ipynb"):
            yield from _in_notebook(name, file.data, imported, word)
        elif name.endswith(".py"):
            text = draft.text(name)
            is_near = name == str(module) or bool(imported.search(text))
            yield from (f"{name}:{n}" for n in _in_strings(text, qualified, word * is_near))
        elif qualified.search(file.data.decode(errors="replace")):
            yield name


def _in_notebook(name: str, data: bytes, imported: re.Pattern[str], word: str) -> Iterator[str]:
    try:
        cells = read_notebook(data)["cells"]
    except InvalidRequest:  # it does not run as it is
        return
    codes = {n: each["source"] for n, each in enumerate(cells, 1) if each["cell_type"] == "code"}
    if any(map(imported.search, codes.values())):
        used = re.compile(rf"\b{re.escape(word)}\b")
        yield from (f"{name}:cell {n}" for n, code in codes.items() if used.search(code))


def _in_strings(code: str, qualified: re.Pattern[str], attribute: str) -> Iterator[int]:
    """The lines with a string such as "shop.prices.tax", or that ask for the attribute by name."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)) if " " not in text and qualified.search(text):
                yield node.lineno
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[_, ast.Constant(value=text), *_],
            ) if attribute and text == attribute and called in _BY_NAME:
                yield node.lineno
