"""Find code that nothing uses or reaches, with vulture."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

from vulture import Vulture

from kernel_pool import Finding

from .documents import Document
from .names import FUNCTIONS, in_scope, last_name
from .source import Source, finding

_WORD = re.compile(r"[^\W\d]\w*")
_CALLED = re.compile(r"\b(_\w+)\(")
_CALLED_BY_NAME = re.compile(r"(test|pytest_|setup|teardown|setUp|tearDown|Test)\w*|main|_\w+_")
_READ_BY_OTHERS = ("__init__.py", "conftest.py", "conf.py", "setup.py")
_HARMLESS = ("staticmethod", "classmethod", "property", "dataclass", "cache", "lru_cache")


Public = Literal["none", "undocumented", "all"]
"""Which public names to report if nothing here uses them. Other projects may use the rest."""


def check(
    documents: Sequence[Document], mentioned: Iterable[str], public: Public
) -> Iterator[Finding]:
    """Report unused and unreachable code. The `mentioned` names are used from elsewhere."""
    sources = [s for each in documents for s in each.sources if s.language == "python" and s.tree]
    used, exported = set(mentioned), set()
    vulture = Vulture()
    for source in sources:
        vulture.code, vulture.noqa_lines = source.lines, defaultdict(tuple)  # `noqa` counts later
        try:
            vulture.visit(source.tree)
        except (RecursionError, SyntaxError):  # reported where it is measured
            used.update(_WORD.findall(source.code))
        vulture.reachability.reset()
        yield from source._located(_unreachable(source, vulture.unreachable_code))
        vulture.unreachable_code.clear()
        exported.update(_imported(source))
        used.update(_in_strings(source))
    for document in documents:
        for text in (s.code for s in document.sources if s.language == "python" and not s.tree):
            used.update(_WORD.findall(text))
    used |= vulture.used_names | exported
    for source in sources:
        yield from source._located(_unused(source, used, public))


def _unreachable(source: Source, items: Iterable[Any]) -> Iterator[Finding]:
    for item in items:
        lines = "\n".join(source.lines[item.first_lineno - 1 : item.last_lineno]).strip()
        # A `yield` there makes a generator, and a constant test switches code off on purpose.
        if item.message.startswith("unreachable code after") and not re.match(
            r"(yield|assert|raise|pass)\b", lines
        ):
            message, line = item.message, item.first_lineno
            yield finding("dead-code", "unreachable", "warning", message, "remove it", line=line)


def _imported(source: Source) -> Iterator[str]:
    imports = (node for node in source._nodes if type(node) is ast.ImportFrom)
    return (alias.name for node in imports for alias in node.names)


def _in_strings(source: Source) -> Iterator[str]:
    """The names in strings, which `getattr`, a lazy import or generated code may use."""
    for text in (
        n.value for n in source._nodes if type(n) is ast.Constant and type(n.value) is str
    ):
        is_name = len(text) < 200 and " " not in text.replace(" | ", "")
        yield from (_WORD if is_name else _CALLED).findall(text)


def _unused(source: Source, used: set[str], public: Public) -> Iterator[Finding]:
    for node in _candidates(source, public):
        if node.name not in used and not _is_registered(node):
            kind = "class" if isinstance(node, ast.ClassDef) else "function"
            message = f"nothing that was checked uses the {kind} `{node.name}`"
            about: Any = "info", message, "remove it, or list it in `__all__`"
            about = ("warning", message, "remove it") if node.name.startswith("_") else about
            yield finding("dead-code", f"unused-{kind}", *about, **source.place(node))


def _candidates(source: Source, public: Public) -> Iterator[Any]:
    """The definitions that may be reported. Public methods are not, as frameworks call them."""
    is_open = public == "none" or PurePosixPath(source.file or "").name in _READ_BY_OTHERS
    for node in in_scope(source.tree):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            is_offered = is_open or (public == "undocumented" and ast.get_docstring(node))
            if node.name.startswith("_") or not is_offered:
                yield node
        if isinstance(node, ast.ClassDef) and not node.bases:
            yield from (m for m in node.body if isinstance(m, FUNCTIONS) and m.name[0] == "_")


def _is_registered(node: Any) -> bool:
    """Whether a framework may find the definition by its name, decorator or base class."""
    marks = (getattr(each, "func", each) for each in node.decorator_list)
    names = map(last_name, marks)
    is_subclass = any("Test" in ast.unparse(each) for each in getattr(node, "bases", ()))
    is_hook = node.name == "_" or node.name.startswith(
        ("_repr_", "_ipython_", "_jupyter_", "_load_jupyter")
    )
    return (
        is_subclass
        or is_hook
        or bool(_CALLED_BY_NAME.fullmatch(node.name))
        or any(name not in _HARMLESS for name in names)
    )
