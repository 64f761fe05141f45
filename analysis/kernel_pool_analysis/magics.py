"""Takes a cell apart into plain Python and the other languages that its magics hold.

IPython's own translation wraps a magic's text in a string, which hides it from every tool.
"""

import keyword
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from kernel_pool.sdk import answered_by_a_hook

from .source import Source, is_python, normalize

_WITH_A_VALUE = {"timeit": "nrpv", "prun": "lsTD", "memit": "rtio", "lprun": "fmDTu", "debug": "b"}
_STATEMENTS = {*_WITH_A_VALUE, "time", "mprun", "snakeviz", "pyinstrument"}
_SHELLS = {"bash", "sh", "sx", "system", "!", "zsh"}
_COMMANDS = {"ls", "ll", "cat", "cp", "mv", "rm", "mkdir", "rmdir"}  # IPython's aliases
_LANGUAGES = {"sql": "sql", "js": "deno", "ts": "deno", "javascript": "deno"}
_DEFINE_ANYTHING = {"run", "load", "pylab", "store", "paste", "cpaste", "cython", "edit"}
_WITHOUT_PERCENT = {*_COMMANDS, *"pip conda cd pwd env who whos history run time timeit".split()}
_WITHOUT_PERCENT |= {"matplotlib", "load_ext", "reset", "store"}

_OURS = re.compile(r"[ \t]*%(checkpoints?|undo|rewind|atomic)(\s.*)?")
_CELL_MAGIC = re.compile(r"\s*%%(\w+|!)(.*)")
_LINE = re.compile(r"(\s*)(?:([\w.,()\[\]*\s]+?)\s*=\s*)?(?:%(\w+)|!!?|%)\s*(.*)")
_HELP = re.compile(r"(\s*)(?:\?\??([%\w.*]*)|([%\w.*]+)\?\??)\s*")
_PROMPT = re.compile(r"\s*(?:>>>|\.\.\.|In \[\d+\]:|\.{3,}:)(?: |$)")
_LEXEME = re.compile(r"""\\.?|#|'''|\"\"\"|['"()\[\]{}]""")
_EXPANSION = re.compile(r"(?<![{$])\{([^{}]+)\}|(?<!\$)\$([^\W\d]\w*)")
_OUTPUTS = re.compile(r"(?:^|\s)(?:-o|--out|--output|--err|--proc)[\s=]+([\w,]+)|(\w+)\s*<<")
_WORD = re.compile(r"(?<![\w.-])[^\W\d]\w*")


@dataclass
class Parts:
    sources: list[Source] = field(default_factory=list)
    """The cell's sources. The first is in the kernel's own language."""
    modules: list[tuple[int, str]] = field(default_factory=list)
    """What magics import, with their lines."""
    defines_anything: bool = False
    forgets: bool = False
    """Whether the cell deletes names that its text does not show, as `%reset` does."""
    tables: set[str] = field(default_factory=set)
    """The words of the cell's SQL, in lower case. Each may name a DataFrame that SQL reads."""


def split(code: str, language: str, known: Container[str] = (), **about: Any) -> Parts:
    """Split a cell into sources, each of which gets the fields in `about`.

    A word in `known` is a variable, and so not a magic that is written without its `%`.
    """
    lines = normalize(code).split("\n")
    about["is_cell"] = True
    if answered_by_a_hook(code):  # none of it is code
        lines = [""] * len(lines)
    ours = _blank_our_magics(
        lines, "--" if language == "sql" else "//" if language == "deno" else "#"
    )
    if language != "python":
        return Parts([Source("\n".join(lines), language, _stand_ins=ours, **about)])
    return _Translation(lines, ours, known, about).parts()


def _blank_our_magics(lines: list[str], comment: str) -> set[int]:
    """Blank kpool's own magics, which no kernel sees, and return their line numbers."""
    filled = [n for n, line in enumerate(lines) if line.strip()]
    code = (n for n in filled if not lines[n].lstrip().startswith(comment))
    top = next((n for n in code if not _OURS.fullmatch(lines[n])), len(lines))
    ours = [n for n in filled if (n < top or n == filled[-1]) and _OURS.fullmatch(lines[n])]
    for index in ours:
        lines[index] = ""
    return {index + 1 for index in ours}


class _Translation:
    def __init__(
        self, lines: list[str], ours: set[int], known: Container[str], about: dict[str, Any]
    ) -> None:
        self._lines, self._stand_ins, self._known, self._about = lines, ours, known, about
        self._shifts: dict[int, int] = {}
        self._parts = Parts()

    def parts(self) -> Parts:
        filled = [n for n, line in enumerate(self._lines) if line.strip()]
        if filled:
            self._remove_margin(filled[0])
            if len(filled) == 1:
                self._add_percent(filled[0])
        start = 0
        for index in filled:  # they may be stacked
            if not (magic := _CELL_MAGIC.fullmatch(self._lines[index])):
                break
            start = self._cell_magic(index, magic[1], magic[2])
            if start > index + 1:
                break
        for index in _statement_starts(self._lines, start):
            self._line_magic(index)
        about = {"_shifts": self._shifts, "_stand_ins": self._stand_ins, **self._about}
        self._parts.sources.insert(0, Source("\n".join(self._lines), "python", **about))
        return self._parts

    def _remove_margin(self, first: int) -> None:
        """Remove pasted prompts, or the indent of the whole cell, as IPython does."""
        line = self._lines[first]
        margin = _PROMPT if line.lstrip().startswith((">>>", "In [")) else None
        if not margin and (indent := line[: len(line) - len(line.lstrip())]):
            margin = re.compile(re.escape(indent))
        for index, line in enumerate(self._lines if margin else ()):
            if found := margin and margin.match(line):
                self._shift(index, line[found.end() :], found.end())

    def _add_percent(self, index: int) -> None:
        word, _, rest = self._lines[index].rstrip().partition(" ")
        is_assigned = re.match(r"\s*([-+*/|&]?=|[,(:])", rest)
        if word in _WITHOUT_PERCENT and word not in self._known and not is_assigned:
            self._shift(index, f"%{self._lines[index]}", -1)

    def _cell_magic(self, index: int, name: str, rest: str) -> int:
        """Translate a cell magic, and return the index of the next line that is Python."""
        words = rest.split()
        if name == "script" and words:
            name = next((w for w in words if w[0] != "-"), "").rpartition("/")[2]
        if name in _STATEMENTS or name == "capture":
            captured = [w for w in words if w.isidentifier()] if name == "capture" else []
            if name == "capture" or not self._statement(index, "", name, rest.strip()):
                self._stand_in(index, "", captured, [])
            return index + 1
        body = "\n".join(self._lines[index + 1 :])
        language = "bash" if name in _SHELLS else _LANGUAGES.get(name)
        language = "python" if re.fullmatch(r"python3?|pypy", name) else language
        if language:
            self._parts.sources.append(Source(body, language, _above=index + 1, **self._about))
        self._parts.defines_anything |= name in _DEFINE_ANYTHING
        self._sql(index, name, rest)
        self._parts.tables.update(_WORD.findall(body.lower()) if name == "sql" else ())
        used = _WORD.findall(rest) + _expansions(rest, True) + _expansions(body, False)
        self._stand_in(index, "", _outputs(rest), used)
        for below in range(index + 1, len(self._lines)):
            self._lines[below] = ""
            self._stand_ins.add(below + 1)
        return len(self._lines) + 1

    def _line_magic(self, index: int) -> None:
        line = self._lines[index]
        if "?" in line and (asked := _HELP.fullmatch(line)):
            self._stand_in(index, asked[1], [], _WORD.findall(line))
        if not (("%" in line or "!" in line) and (magic := _LINE.fullmatch(line))):
            return
        indent, target, name, rest = magic.groups()
        if target and name == "time" and is_python(rest):
            self._shift(index, f"{indent}{target} =".ljust(magic.start(4)) + rest, 0)
            return
        if name in _STATEMENTS and self._statement(index, indent, name, rest):
            if target and is_python(f"{self._lines[index].strip()}; {target} = 0"):
                self._lines[index] += f"; {target} = get_ipython()"
            return
        rest += self._continuation(index)
        if name is None or name in _SHELLS or name in _COMMANDS:
            start = magic.start(3 if name in _COMMANDS else 4)
            command = _EXPANSION.sub(_as_variable, line[start : magic.start(4)] + rest)
            self._fragment(index, start, command, "bash")
            used, made = _expansions(rest, True), []
        else:
            used, made = (
                _WORD.findall(rest) + _expansions(rest, True),
                self._note(index, name, rest),
            )
        self._stand_in(index, indent, [target] if target else made, used)

    def _statement(self, index: int, indent: str, name: str, rest: str) -> bool:
        """Replace a magic such as `%time` by the Python that it runs. Returns whether it
        has any.
        """
        valued = _WITH_A_VALUE.get(name, "f")
        options = re.match(rf"(?:(?:-[{valued}]\s*\S+|--?[a-zA-Z][\w-]*)(?:\s+|$))*", rest)
        statement = rest[options.end() :] if options else rest
        is_nested = statement.startswith(("%", "!"))
        if not statement or not (is_nested or statement.endswith("\\") or is_python(statement)):
            return False
        line = self._lines[index].rstrip()
        self._shift(index, indent + statement, len(line) - len((indent + statement).rstrip()))
        if is_nested:
            self._line_magic(index)
        return True

    def _note(self, index: int, name: str, rest: str) -> list[str]:
        """Record what else the magic does. Returns the names that it defines."""
        words = re.findall(r"[^\s,]+", rest)
        self._sql(index, name, rest)
        self._parts.defines_anything |= name in _DEFINE_ANYTHING
        self._parts.forgets |= name in ("reset", "reset_selective", "xdel")
        if name in ("load_ext", "reload_ext", "aimport") or (name == "run" and "-m" in words):
            after = words[words.index("-m") + 1 :][:1] if "-m" in words else words
            self._parts.modules += [(index + 1, word) for word in after]
        return [word.partition(".")[0] for word in words] if name == "aimport" else _outputs(rest)

    def _sql(self, index: int, name: str, rest: str) -> None:
        """Take the statement that other packages' `%sql` allows on the magic's own line."""
        if name == "sql" and rest.strip():
            self._fragment(index, max(0, len(self._lines[index]) - len(rest)), rest, "sql")

    def _fragment(self, index: int, start: int, code: str, language: str) -> None:
        shifts = {1: start + self._shifts.get(index + 1, 0)}
        about = {"_above": index, "_shifts": shifts, "_is_fragment": True, **self._about}
        self._parts.sources.append(Source(code, language, **about))

    def _continuation(self, index: int) -> str:
        more, last = "", self._lines[index]
        while last.endswith("\\") and (index := index + 1) < len(self._lines):
            more, last = f"{more}\n{self._lines[index]}", self._lines[index]
            self._lines[index] = ""
            self._stand_ins.add(index + 1)
        return more

    def _stand_in(self, index: int, indent: str, targets: list[str], used: list[str]) -> None:
        assigned = "".join(f"{each} = " for each in targets if is_python(f"{each} = 0"))
        arguments = ", ".join(each for each in dict.fromkeys(used) if not keyword.iskeyword(each))
        self._lines[index] = f"{indent}{assigned}get_ipython({arguments})"
        self._stand_ins.add(index + 1)

    def _shift(self, index: int, line: str, by: int) -> None:
        self._lines[index] = line
        self._shifts[index + 1] = self._shifts.get(index + 1, 0) + by


def _statement_starts(lines: list[str], start: int) -> Iterator[int]:
    """Yield the index of each line that starts a statement. The caller may then change it."""
    depth, quote, continued = 0, "", False
    for index in range(start, len(lines)):
        if not (depth or quote or continued):
            yield index
        continued = False
        for lexeme in _LEXEME.findall(lines[index]):
            if lexeme == "\\":
                continued = True
            elif quote:
                quote = "" if lexeme.startswith(quote) else quote
            elif lexeme == "#":
                break
            elif lexeme[0] in "'\"":
                quote = lexeme
            else:
                depth = max(0, depth + (lexeme in "([{") - (lexeme in ")]}"))
        if len(quote) == 1 and not continued:
            quote = ""


def _expansions(text: str, evaluated: bool) -> list[str]:
    """The Python in a magic's `{...}` and `$name`. If it is not `evaluated`, only its names."""
    found = ["".join(each) for each in _EXPANSION.findall(text)]
    if not evaluated:
        return [word for each in found for word in _WORD.findall(each)]
    return [f"({each})" for each in found if "\n" not in each and is_python(f"({each})")]


def _as_variable(expansion: re.Match[str]) -> str:
    """Replace IPython's `{expression}` by a shell variable of the same length."""
    inside = expansion[1]
    return "$" + "_" * (len(inside) + 1) if inside and is_python(inside.strip()) else expansion[0]


def _outputs(rest: str) -> list[str]:
    return [name for found in _OUTPUTS.findall(rest) for name in "".join(found).split(",")]
