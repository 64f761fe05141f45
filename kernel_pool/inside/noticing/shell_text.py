"""Reads a shell script as the shell would, for what a shell cannot tell as it runs.

No shell says which variables and paths it did not find, and `sh` has no trap for failed commands.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
from collections.abc import Callable

from .notes import Notes

_BLANK = re.compile(r"(?:[ \t\r]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&?|&>>?|[;&()\n]|<<<|<<-?|[<>]+[&|]?")
_PLAIN = re.compile(r"[^\s;&|()<>\\'\"$`]+|\\.?|\$?'[^']*'?", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:\{#?)?([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=")
_FUNCTION = re.compile(r"[ \t]*\([ \t]*\)")
_OPENERS = {"if": "test", "while": "test", "until": "test", "for": "head", "select": "head"}
_OPENERS |= {"case": "subject", "{": "body"}
_SETTERS = {"read", "local", "declare", "typeset", "getopts", "mapfile", "readarray", "unset"}
_RUNNERS = {".", "source", "sh", "bash"}
_MAX_SCRIPT, _MAX_SCRIPTS = 1 << 18, 20


class Script:
    def __init__(self, text: str, assigned: set[str] | None = None) -> None:
        self.text = text
        self.variables: list[str] = []
        """The variables that the script expands before it has set them."""
        self.paths: list[str] = []
        """The paths that the script tests for, or has the shell match, as they are spelled."""
        self.programs: list[str] = []
        """The programs that the script asks for with `command -v` or its like."""
        self.checked: list[tuple[int, int]] = []
        """The start and end offsets of each command whose failure would stop `set -e`."""
        self._assigned = set() if assigned is None else assigned
        self._documents: list[tuple[str, bool]] = []  # here-documents: the end, and if it expands
        self._at = 0
        with contextlib.suppress(RecursionError):
            self._commands(inside=False)

    def _commands(self, inside: bool) -> None:
        """Read to the end of the text or, `inside` a substitution, to its closing bracket."""
        line, text = _Line(self.checked), self.text
        while self._at < len(text):
            start = self._at
            if blank := _BLANK.match(text, start):
                self._at = blank.end()
            elif operator := _OPERATOR.match(text, start):
                self._at = operator.end()
                if inside and operator[0] == ")" and not line.within:
                    return
                self._operator(line, operator[0], start)
            else:
                self._command_word(line, self._word(), start)
        self._end_command(line, "\n")

    def _operator(self, line: _Line, operator: str, start: int) -> None:
        if operator in ("<<", "<<-"):
            self._at = ((blank := _BLANK.match(self.text, self._at)) and blank.end()) or self._at
            word = self._word()
            self._documents.append((bare := re.sub(r"['\"\\]", "", word), bare == word))
            line.extend(start, self._at)
        elif "<" in operator or ">" in operator:
            line.extend(start, self._at)
        elif line.place == "pattern":
            line.within[-1][0] = "body" if operator == ")" else "pattern"
        elif operator == "(":
            line.open("array" if self.text[start - 1 : start] == "=" else "body", start)
        else:
            self._end_command(line, "\n" if operator == ")" else operator)
            if operator == ")":
                line.close(self._at, counts=True)
            elif operator.startswith(";;") and line.within:
                line.within[-1][0] = "pattern"
        if operator == "\n":
            self._skip_documents()

    def _command_word(self, line: _Line, word: str, start: int) -> None:
        if line.place in ("subject", "pattern") and word != "esac":
            line.within[-1][0] = "pattern" if word == "in" else line.place
        elif line.words or line.place == "array" or not line.keyword(word, start, self._at):
            if not line.words and (brackets := _FUNCTION.match(self.text, self._at)):
                self._at, line.defines = brackets.end(), True
                return
            line.extend(start, self._at)
            if assignment := _ASSIGNMENT.match(word):
                self._assigned.add(assignment[1])
            if line.words or not assignment:
                line.words.append(word)

    def _end_command(self, line: _Line, operator: str) -> None:
        command, *rest = line.words or [""]
        if command in _SETTERS or line.place == "head":
            self._assigned.update(rest if command in _SETTERS else [command])
        if command == "printenv":
            self.variables += [name for name in rest if name not in self._assigned]
        if command in ("which", "type", "hash") or (command == "command" and rest[:1] == ["-v"]):
            self.programs += [word for word in rest if re.fullmatch(r"\w[\w.+-]*", word)]
        is_test = command in ("[", "[[", "test")
        self.paths += [word for word in rest if is_test or glob.has_magic(word)]
        if command == "find" and rest:
            self.paths.append(f"{rest[0].rstrip('/')}/*")
        self._follow(rest[0] if command in _RUNNERS and rest else command, command in _RUNNERS)
        line.end(operator)

    def _follow(self, name: str, is_script: bool) -> None:
        """Read a script of the project that this one runs."""
        ours = (is_script or "/" in name) and name[:1] != "/" and "activate" not in name
        if ours and f"/{name}" not in self._assigned and os.path.isfile(name):
            self._assigned.add(f"/{name}")  # no variable has such a name
            with contextlib.suppress(OSError), open(name, errors="replace") as file:
                text = file.read(_MAX_SCRIPT)
                few = sum(each[0] == "/" for each in self._assigned) <= _MAX_SCRIPTS
                if few and (is_script or re.match(r"#!.*\b(ba)?sh\b", text)):
                    self.variables += Script(text, self._assigned).variables

    def _word(self) -> str:
        start, text = self._at, self.text
        while self._at < len(text):
            if plain := _PLAIN.match(text, self._at):
                self._at = plain.end()
            elif text[self._at] == '"':
                self._at += 1
                self._expanding('"')
            elif not self._expansion():
                break
        self._at += self._at == start
        return text[start : self._at]

    def _expanding(self, end: str, limit: int | None = None) -> None:
        """Read up to the character `end`, in text where only expansions and backslashes count."""
        while self._at < (len(self.text) if limit is None else limit):
            if not self._expansion():
                self._at += 1 + ((here := self.text[self._at]) == "\\")
                if here == end:
                    return
                if here == '"' and end == "}":
                    self._expanding('"')

    def _expansion(self) -> bool:
        text, start = self.text, self._at
        if text[start] not in "$`":
            return False
        if (found := _VARIABLE.match(text, start)) and found[1] not in self._assigned:
            self.variables.append(found[1])
        opening = "`" if text[start] == "`" else text[start : start + 2]
        self._at += len(opening) if opening in ("$(", "${", "$$") else 1
        if opening == "$(":
            kept = len(self.checked)
            self._commands(inside=True)
            del self.checked[kept:]
        elif opening == "${":
            self._expanding("}")
        elif opening == "`":
            end = text.find("`", self._at) % (len(text) + 1)
            self.variables += Script(text[self._at : end], self._assigned).variables
            self._at = end + 1
        return True

    def _skip_documents(self) -> None:
        documents, self._documents = self._documents, []
        for last, expands in documents:
            found = re.compile(rf"^\t*{re.escape(last)}$|\Z", re.M).search(self.text, self._at)
            assert found
            if expands:
                self._expanding("", found.start())
            self._at = found.end()


class _Line:
    """Where the reader is among compound commands, and in the current pipeline."""

    def __init__(self, checked: list[tuple[int, int]]) -> None:
        self.within: list[list] = []
        """For each open compound: the part that is being read, and the pipeline around it."""
        self.words: list[str] = []
        self.defines = False  # the next compound is a function's body
        self._checked = checked
        self._span: tuple[int, int] | None = None
        self._kept = len(checked)  # those before this pipeline
        self._counts = self._negated = False
        self._piped = False  # after a bar, it goes on over line ends

    @property
    def place(self) -> str:
        return self.within[-1][0] if self.within else "body"

    def extend(self, start: int, end: int) -> None:
        self._counts |= self._span is None or self._piped
        self._piped = False
        self._span = (self._span[0] if self._span else start), end

    def keyword(self, word: str, start: int, end: int) -> bool:
        if word in _OPENERS:
            self.open(_OPENERS[word], start)
        elif word in ("then", "do", "else", "elif") and self.within:
            self.within[-1][0] = "test" if word == "elif" else "body"
        elif word in ("fi", "done", "esac", "}"):
            self.close(end, counts=False)
        else:
            self._negated |= word == "!"
            return word == "!"
        return True

    def open(self, part: str, start: int) -> None:
        self.extend(start, start)
        self.within.append([part, self._span, self._kept, self._negated or self.defines])
        self.words, self.defines = [], False
        self._span, self._kept, self._negated = None, len(self._checked), False

    def close(self, end: int, counts: bool) -> None:
        if self.within:
            _, span, self._kept, self._negated = self.within.pop()
            self._span, self._counts, self.words = (span[0], end), counts, []

    def end(self, operator: str) -> None:
        self.words = []
        self._piped |= operator in ("|", "|&")
        if self._span and not self._piped:
            if self._negated or operator in ("&&", "||", "&") or self.place != "body":
                del self._checked[self._kept :]
            elif self._counts:
                self._checked.append(self._span)
            self._span, self._kept = None, len(self._checked)
            self._counts = self._negated = False


def note_lookups(script: Script, notes: Notes, lacks: Callable[[str], bool]) -> None:
    """Note what a script that is about to run will not find. `lacks` tests a variable."""
    for name in filter(lacks, dict.fromkeys(script.variables)):
        notes.add("variable", name)
    for name in script.programs:
        if not any(os.access(f"{folder}/{name}", os.X_OK) for folder in os.get_exec_path()):
            notes.add("program", name)
    for word in script.paths:
        path = re.sub(r"^\$HOME\b|^\$\{HOME\}", "~", re.sub("['\"]", "", word))
        if not {*"$`"} & {*path}:
            notes.add_pattern(path)


def with_checks(script: Script, log: str) -> str:
    """The same script, line for line, which adds `LINE STATUS` to `log` for each failed command."""
    text, marks = script.text, []
    for start, end in script.checked:
        line = text.count("\n", 0, start) + 1
        marks += [(start, "{ "), (end, f"; {{ __kpool_ended $? {line}; }} 2> /dev/null; }}")]
    pieces, done = [], 0
    for place, added in sorted(marks, key=lambda mark: (mark[0], mark[1] == "{ ")):
        pieces += [text[done:place], added]
        done = place
    note = f'[ "$1" = 0 ] || echo "$2 $1" >> {shlex.quote(log)}; return "$1"'
    return f"__kpool_ended() {{ {note}; }}; {''.join(pieces)}{text[done:]}"
