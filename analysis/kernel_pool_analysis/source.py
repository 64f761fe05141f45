"""A piece of code in one language: its tree, and the way back to the lines that the user wrote."""

import ast
import functools
import re
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from kernel_pool import Finding
from kernel_pool.hooks import Fix

if TYPE_CHECKING:
    from tree_sitter import Language, Node


Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
MAX_SIZE = 2 << 20

_NAME = "<kpool analysis>"
_PARSING = threading.Lock()  # Python 3.11 keeps one count of depth for all threads' parsers

JAVASCRIPT = (".js", ".mjs", ".cjs", ".jsx")

warnings.filterwarnings("ignore", module=re.escape(_NAME))


def parse_python(code: str) -> ast.Module:
    """Parse Python. Whatever is wrong, the only exception is SyntaxError."""
    try:
        with _PARSING:
            return ast.parse(code, _NAME)
    except (RecursionError, MemoryError):
        raise SyntaxError("it is nested too deeply to parse; split the expression") from None
    except ValueError as error:
        raise SyntaxError(str(error)) from None


def is_python(code: str) -> bool:
    try:
        parse_python(code)
    except SyntaxError:
        return False
    return True


def normalize(text: str) -> str:
    """Drop a byte-order mark, make all line ends alike, and replace what UTF-8 cannot hold."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode()


def at_least(severity: Severity, bar: Severity) -> bool:
    return SEVERITIES.index(severity) >= SEVERITIES.index(bar)


@dataclass(frozen=True, eq=False)
class Source:
    """The code that a rule checks. Places in `code` are mapped back to the user's lines."""

    code: str
    """The code, in which plain Python replaces a Python cell's magics, line for line."""
    language: str
    """python, deno, bash or sql."""
    file: str | None = None
    cell: int | None = None
    is_cell: bool = False
    """Whether the code runs in a kernel, among other cells."""
    dialect: str = "duckdb"
    """The dialect, if the language is SQL."""
    _above: int = 0
    """How many of the user's lines come before this code."""
    _shifts: Mapping[int, int] = field(default_factory=dict)
    """How many characters were taken off the start of each line."""
    _stand_ins: Collection[int] = ()
    """Lines that replace a magic, and only show which names it uses and defines."""
    _is_fragment: bool = False
    """Whether this is part of a line, such as `!ls`, and so is checked only for security."""
    _depth: int = 0
    """How many strings deep this code was found."""

    @functools.cached_property
    def tree(self) -> Any:
        """An `ast.Module` (None if it does not parse), tree-sitter's root node for Deno and bash,
        or a list of sqlglot's statements.
        """
        if self.language == "python":
            return self._parsed if isinstance(self._parsed, ast.Module) else None
        if self.language == "sql":
            from .sql import statements

            return [each.tree for each in statements(self) if each.tree]
        return _parse_tree(self)

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.code.split("\n")

    def place(self, node: Any) -> dict[str, Any]:
        """The `line` and `column` of an `ast` or tree-sitter node, as `Finding` takes them."""
        if isinstance(node, ast.AST):
            line, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        else:
            line, offset = node.start_point[0] + 1, node.start_point[1]
        text = self.lines[line - 1] if line <= len(self.lines) else ""
        before = offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore"))
        return {"line": line, "column": before + 1}

    @functools.cached_property
    def _parsed(self) -> ast.Module | SyntaxError:
        try:
            return parse_python(self.code)
        except SyntaxError as error:
            return error

    @functools.cached_property
    def _nodes(self) -> list[Any]:
        """All the nodes in the order of the code, each before its children."""
        found, waiting = [], [self.tree] if self.tree else []
        is_ast = self.language == "python"
        while waiting:
            found.append(node := waiting.pop())
            waiting += reversed([*ast.iter_child_nodes(node)] if is_ast else node.named_children)
        return found

    def _located(self, findings: Iterable[Finding]) -> list[Finding]:
        """Move findings from places in `code` to the user's lines and columns."""
        kept = (f for f in findings if f.line not in self._stand_ins or f.category == "security")
        return [each.model_copy(update=self._moved(each)) for each in kept]

    def _moved(self, finding: Finding) -> dict[str, Any]:
        changes: dict[str, Any] = {"file": self.file, "cell": self.cell}
        if line := finding.line:
            changes["line"] = min(line, len(self.lines)) + self._above
            if line in self._stand_ins:
                changes["column"] = None
            elif finding.column:
                changes["column"] = finding.column + self._shifts.get(line, 0)
        if finding.fix and finding.fix.edits:
            changes["fix"] = self._moved_fix(finding.fix)
        return changes

    def _moved_fix(self, fix: Fix) -> Fix:
        """Move a fix to the user's lines. Its edits are dropped if we had changed one of them."""
        changed = {*self._shifts, *self._stand_ins}
        for edit in fix.edits:
            last = edit.end_line - (edit.end_column == 1 and edit.end_line > edit.line)
            if last > len(self.lines) or any(edit.line <= line <= last for line in changed):
                return Fix(message=fix.message)
        down = self._above
        edits = [
            each.model_copy(update={"line": each.line + down, "end_line": each.end_line + down})
            for each in fix.edits
        ]
        return fix.model_copy(update={"edits": edits})


def finding(
    category: str, rule: str, severity: Severity, message: str, advice: str = "", /, **place: Any
) -> Finding:
    fix = Fix(message=advice) if advice else None
    return Finding(
        rule=rule, category=category, severity=severity, message=message, fix=fix, **place
    )


def place_in(text: str, offset: int) -> dict[str, Any]:
    return {"line": text.count("\n", 0, offset) + 1, "column": offset - text.rfind("\n", 0, offset)}


def _parse_tree(source: Source) -> "Node":
    from tree_sitter import Parser

    markup = (source.file or "").lower().endswith((*JAVASCRIPT, ".tsx"))
    name = "bash" if source.language == "bash" else "tsx" if markup else "typescript"
    return Parser(_grammar(name)).parse(source.code.encode()).root_node


@functools.cache
def _grammar(name: str) -> "Language":
    from tree_sitter import Language

    if name == "bash":
        import tree_sitter_bash

        return Language(tree_sitter_bash.language())
    import tree_sitter_typescript

    return Language(getattr(tree_sitter_typescript, f"language_{name}")())


def text(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def part(node: "Node", name: str) -> "Node | None":
    return node.child_by_field_name(name)


def below(node: "Node") -> "Iterator[Node]":
    """Yield a tree-sitter node and all the named nodes inside it, in order."""
    waiting = [node]
    while waiting:
        yield (each := waiting.pop())
        waiting += reversed(each.named_children)


def above(node: "Node") -> "Iterator[Node]":
    each = node.parent
    while each:
        yield each
        each = each.parent
