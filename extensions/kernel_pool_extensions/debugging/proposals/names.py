"""Repairs for something that was not found: a misspelt name, key or file, or a missing import."""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernel_pool_analysis import syntax

from ...splicing import Splice, spliced, with_line, with_lines_after
from ..failures import Failure
from .proposal import Proposal, blank_strings, without_comment

_MAX_SPELLINGS = 4
_FROM_OTHER_LANGUAGES = {
    "python": {"null": "None", "nil": "None", "undefined": "None", "xrange": "range"},
    "deno": {"None": "null", "True": "true", "False": "false", "print": "console.log"},
}
# A noun, and a pattern for the message whose group is the word that was not found.
_MISSING = [
    ("name", r"^(?:Name|UnboundLocal)Error: .*?(?:name|variable) '(\w+)'"),
    ("name", r"^ReferenceError: ([\w$]+) is not defined"),
    ("attribute", r"has no attribute '(\w+)'|cannot import name '(\w+)'|export named '([\w$]+)'"),
    ("attribute", r"\.([\w$]+) is not (?:a function|iterable|a constructor)"),
    ("module", r"No module named '(?:[\w.]+\.)?(\w+)'"),
    ("parameter", r"unexpected keyword argument '(\w+)'|'(\w+)' is an invalid keyword"),
    ("file", r"No such file or directory: '(?:[^']*/)?([^'/]+)'"),
    ("file", r"([^\s:/']+)'?: No such file or directory"),
    (
        "column",
        r"""(?i)(?:column (?:named |not found: )?|not a column: )["']([^"']+)["'](?! must)""",
    ),
    ("column", r"^KeyError: .Column not found: (.+).$|^UndefinedVariableError: name '(\w+)'"),
    ("key", r"""^KeyError: (?:[^'\n]*\[|\W*)'([^']+)'|interpret value `([^`]+)`"""),
    ("table", r'(?:Table|View) with name "?([\w]+)"? does not exist|table "(\w+)" not found'),
    ("function", r"(?:Function|Macro|Type) with name (\w+) does not exist"),
    ("command", r"([^\s:]+): command not found"),
    ("variable", r"(\w+)(?:\[.*\])?: unbound variable"),
]


@dataclass(frozen=True)
class Missing:
    noun: str
    word: str
    near: list[str]
    """The words that may have been meant, the closest first."""


def missing(code: str, failure: Failure) -> Missing | None:
    """Read from the error which name, key, file or the like was not found."""
    text = f"{failure.kind}: {failure.message}"
    found = ((noun, re.search(pattern, text, re.MULTILINE)) for noun, pattern in _MISSING)
    noun, word = next(((n, "".join(m.groups(""))) for n, m in found if m), ("attribute", ""))
    if not word and (read := re.search(r"of (?:undefined|null) \(reading '([\w$]+)'", text)):
        before = rf"""(?:\.([\w$]+)|\[["']([^"']+)["']\])\.{re.escape(read[1])}\b"""
        lines = code.split("\n")[(failure.line or 1) - 1 :]
        word = "".join(next(iter(re.findall(before, "\n".join(lines))), ""))
    if not word:
        return None
    foreign = _FROM_OTHER_LANGUAGES.get(failure.language, {}).get(word) if noun == "name" else None
    near = nearest(word, _options(noun, code, failure))
    return Missing(noun, word, [foreign] if foreign else near)


def is_typo_of_variable(code: str, failure: Failure) -> bool:
    found = missing(code, failure)
    if not (found and found.near) or f"import {found.word}" in failure.state.imports:
        return False
    return found.near[0] in failure.state.names and len(found.word) > 3


def respellings(code: str, failure: Failure) -> Iterator[Proposal]:
    if (found := missing(code, failure)) is None:
        return
    word, noun, language = found.word, found.noun, failure.language
    for meant in found.near[:_MAX_SPELLINGS]:
        uses, definitions = (_places(code, each, noun, language) for each in (word, meant))
        changes = [(word, meant, uses)]
        # The spelling that is used once is the typo, even if that is where it is defined.
        if len(definitions) == 1 and len(uses) != 1 and noun != "file":
            changes.insert(0, (meant, word, definitions))
        for old, new, places in (each for each in changes if each[2]):
            at = min(places, key=lambda place: abs(place[0] - (failure.line or 1)))[0]
            splices = (Splice(start, start + len(old), new) for n, start in places if n == at)
            line = spliced(code.split("\n")[at - 1], splices)
            yield Proposal(with_line(code, at, line), f"line {at}: `{old}` becomes `{new}`")


def nearest(word: str, options: Iterable[str]) -> list[str]:
    """The options that `word` may be a typo of. `x` for `y` is no typo, nor `a_23` for `a_24`."""
    limit = 0 if len(word) < 2 else 1 if len(word) < 5 else 2 if len(word) < 10 else 3
    key, scored = _folded(word), []
    for order, option in enumerate(dict.fromkeys(options)):
        other = _folded(option)
        if option == word or abs(len(other) - len(key)) > limit:
            continue
        if key != other and re.sub(r"\d", "0", key) == re.sub(r"\d", "0", other):
            continue
        if len(key) < 3 and sorted(key) != sorted(other) and len(other) < 3:
            continue
        if (apart := distance(key, other)) <= limit:
            scored.append((apart, sorted(key) != sorted(other), order, option))
    return [option for *_, option in sorted(scored)]


def distance(one: str, other: str) -> int:
    """Count the letters that are added, dropped, changed or swapped with a neighbour."""
    older, last = [], [*range(len(other) + 1)]
    for i, a in enumerate(one, 1):
        row = [i]
        for j, b in enumerate(other, 1):
            best = min(last[j] + 1, row[-1] + 1, last[j - 1] + (a != b))
            swapped = i > 1 and j > 1 and a == other[j - 2] and b == one[i - 2]
            row.append(min(best, older[j - 2] + 1) if swapped else best)
        older, last = last, row
    return last[-1]


def _folded(word: str) -> str:
    return re.sub(r"[_\s-]", "", word.casefold())


def _options(noun: str, code: str, failure: Failure) -> list[str]:
    """Collect the words that may have been meant: from the kernel, the error and the code."""
    state = failure.state
    hints = re.findall(r"(?:Did you mean|Candidate \w+).*", failure.message)
    hinted = [
        word for hint in hints for word in re.findall(r"""["'](?:\w+\.)?([^"']+)["']""", hint)
    ]
    live = {
        "name": state.names + state.known,
        "variable": state.names,
        "table": state.names,
        "attribute": state.members,
        "key": state.keys,
        "column": state.keys,
        "file": [each.rpartition("/")[2] for each in state.files],
    }.get(noun, state.known)
    if (live and failure.language == "python") or noun in ("file", "module"):
        options = live + hinted
    else:
        bare = "\n".join(without_comment(line, failure.language)[0] for line in code.split("\n"))
        usual = _usual(noun) if failure.language == "python" else []
        options = live + hinted + re.findall(r"[^\W\d]\w*", bare) + usual
    # An option becomes code, and a key or a file's name can hold anything.
    is_quoted = noun in ("key", "column", "file") and failure.language in ("python", "deno")
    return [
        each
        for each in options
        if re.fullmatch(r"[^'\"\\`{}\n]+" if is_quoted else r"[\w.-]+", each)
    ]


def _usual(noun: str) -> list[str]:
    owners = {"name": [builtins], "attribute": [str, list, dict, set]}.get(noun, [])
    return [name for each in owners for name in dir(each)]


def _places(code: str, word: str, noun: str, language: str) -> list[tuple[int, int]]:
    """The line and column of each use of the word. Strings count only where it can be in one."""
    before = r"(?<![\w.])" if noun == "name" else r"(?<!\w)"
    pattern = re.compile(before + re.escape(word) + r"(?!\w)")
    lines = [without_comment(line, language)[0] for line in code.split("\n")]
    found = []
    for number, line in enumerate(lines, 1):
        starts = [each.start() for each in pattern.finditer(line)]
        bare = blank_strings(line) if starts else ""
        outside = [start for start in starts if bare.startswith(word, start)]
        inside = [start for start in starts if start not in outside]
        is_text = noun in ("key", "column", "file") and language in ("python", "deno")
        expands = language in ("bash", "sql") or "{" in line or "[" in line
        chosen = (inside or outside) if is_text else (outside or inside * expands)
        found += [(number, start) for start in chosen]
    return found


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


def import_statements(code: str, failure: Failure) -> list[str]:
    """List the import statements that would provide the missing name."""
    found = missing(code, failure)
    if found and found.noun == "name" and failure.language == "deno":
        name = found.word
        homes = (module for module, names in _IN_DENO.items() if name in names.split())
        named = [f'import {{ {name} }} from "{module}";' for module in homes]
        return named + [f'import {name} from "node:{name}";'] * (name in _DENO_MODULES)
    return [*filter(_PYTHON_IMPORT.fullmatch, failure.state.imports)]


def added_imports(code: str, failure: Failure) -> Iterator[Proposal]:
    for statement in import_statements(code, failure)[:6]:
        at = _place(code, failure.line) if failure.language == "python" else code.startswith("#!")
        yield Proposal(with_lines_after(code, at, [statement]), f"`{statement}` is added")


def _place(code: str, failing: int | None) -> int:
    """The number of lines to leave above a new import: the header, docstring and imports."""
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
