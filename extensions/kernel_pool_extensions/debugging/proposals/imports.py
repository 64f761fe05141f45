"""Missing imports."""

import ast
import re
from collections.abc import Iterator

from kernel_pool_analysis import syntax

from ...splicing import with_lines_after
from ..failures import Failure
from .proposal import Proposal
from .spelling import missing

_IN_DENO = {
    "node:fs": "readFileSync writeFileSync existsSync readdirSync mkdirSync statSync",
    "node:fs/promises": "readFile writeFile readdir mkdir",
    "node:path": "join dirname basename extname resolve",
    "node:assert": "strictEqual deepStrictEqual deepEqual throws",
    "node:crypto": "createHash randomUUID randomBytes",
    "node:util": "inspect promisify parseArgs",
    "node:events": "EventEmitter",
    "node:buffer": "Buffer",
}
_DENO_MODULES = ("assert", "fs", "os", "path", "process", "readline", "util", "zlib")
_PYTHON_IMPORT = re.compile(r"(from [\w.]+ )?import [\w.]+( as \w+)?")


def statements(code: str, failure: Failure) -> list[str]:
    """Those that would provide what was not found."""
    found = missing(code, failure)
    if found and found.noun == "name" and failure.language == "deno":
        name = found.word
        homes = (module for module, names in _IN_DENO.items() if name in names.split())
        named = [f'import {{ {name} }} from "{module}";' for module in homes]
        return named + [f'import {name} from "node:{name}";'] * (name in _DENO_MODULES)
    return [*filter(_PYTHON_IMPORT.fullmatch, failure.scene.imports)]


def propose(code: str, failure: Failure) -> Iterator[Proposal]:
    for statement in statements(code, failure)[:6]:
        at = _place(code, failure.line) if failure.language == "python" else code.startswith("#!")
        yield Proposal(with_lines_after(code, at, [statement]), f"`{statement}` is added")


def _place(code: str, failing: int | None) -> int:
    """The number of lines above it: the docstring and the first imports, or the header's."""
    source = syntax.cell_source(code, "python")
    at = 0
    for index, node in enumerate(source.tree.body if source.tree else ()):
        is_docstring = not index and ast.get_docstring(source.tree) is not None
        is_above = (node.end_lineno or 0) < (failing or len(source.lines))
        if not (is_above and (is_docstring or isinstance(node, ast.Import | ast.ImportFrom))):
            break
        at = node.end_lineno or 0
    header = re.match(r"(?:(?:#!|#.*coding[:=]|\s*%%).*\n)*(?:# /// (?s:.*?)\n# ///\n)?", code)
    return at or (header[0].count("\n") if header else 0)
