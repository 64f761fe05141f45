"""Repairs of syntax errors: small changes near the error, kept if the parser then gets further."""

import keyword
import re
from collections.abc import Iterator

from kernel_pool_analysis import syntax

from ...splicing import Splice, indent_of, with_line, with_lines_after
from ..failures import Failure
from .names import nearest
from .proposal import Proposal, blank_strings, without_comment

_MAX_ERRORS, _MAX_PARSED, _MAX_PROPOSALS = 6, 4 << 20, 8  # the second is in characters
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\xa0\u2013\u2212", "''\"\" --", "\u200b")
_KEYWORDS = {
    "python": keyword.kwlist,
    "deno": "const let function return import export class else while for await async from".split(),
    "bash": "then else elif done while until esac function fi do if in".split(),
    "sql": "select from where group order by having join on limit insert into values update delete "
    "create table distinct union with between case when then else end and".split(),
}
_BLOCK = r"(?:async +)?(?:if|elif|else|for|while|def|class|try|except|finally|with|match|case)\b"
# A pattern for a line without its comment, what takes its place, and what was wrong.
_REWRITES = {
    "python": [
        (r"\belse +if\b|\belseif\b|\belsif\b", "elif", "`else if` becomes `elif`"),
        (rf"^(\s*{_BLOCK}.*?)\s*;?(?<!:)$", r"\1:", "a colon is added"),
        (r"^(\s*)print +(.+?),?$", r"\1print(\2)", "`print` gets its parentheses"),
        (r"(?<![=!<>:+\-*/%])=(?![=<>])|===", "==", "`=` becomes `==`"),
        (r"=([<>])", r"\1=", "the comparison is turned round"),
        (r"<>|!==", "!=", "it becomes `!=`"),
        (r"&&", "and", "`&&` becomes `and`"),
        (r"\|\|", "or", "`||` becomes `or`"),
        (r"!(?=[\w(])", "not ", "`!` becomes `not`"),
        (r"([+-])\1;?$", r" \1= 1", "the increment is written out"),
        (r"^(\s*except +[\w.]+), *(\w+):", r"\1 as \2:", "the exception is named with `as`"),
        (r"^(\s*def +\w+) *:", r"\1():", "the function gets its parentheses"),
    ],
    "deno": [
        (r"(?<=\))\s*->", " =>", "`->` becomes `=>`"),
        (r"\belif\b", "else if", "`elif` becomes `else if`"),
        (r"\b(if|while) +([^(].*?) *\{$", r"\1 (\2) {", "the condition gets its parentheses"),
        (r"=<", "<=", "the comparison is turned round"),
        (r"\band\b", "&&", "`and` becomes `&&`"),
        (r"\bor\b", "||", "`or` becomes `||`"),
    ],
    "bash": [
        (r"^(\s*(?:(?:local|export) +)?\w+)(?: += *|= +)(?=\S)", r"\1=", "`=` loses its spaces"),
        (r"(?<!\S)(\[\[?) *(.+?) *(\]\]?)(?=;|\s|$)", r"\1 \2 \3", "the test gets its spaces"),
        (r"(?<=\[ )(\$\w+)|(\$\w+)(?= \])", r'"\1\2"', "the variable is quoted"),
        (r"(?<!;)(?<!^) +(then|do)\b", r"; \1", "a semicolon is added"),
        (r"(?<!;)(?<!^)(?<! ) +(fi|done|\})$", r"; \1", "a semicolon is added"),
        (r"^(\s*(?:el)?if\b.*?);?(?<!then)$", r"\1; then", "`then` is added"),
        (r"^(\s*(?:for|while|until)\b.*?);?(?<!do)$", r"\1; do", "`do` is added"),
        (r"\belse +if\b", "elif", "`else if` becomes `elif`"),
    ],
    "sql": [
        (r",(?=\s*(?:\)|,|$|(?i:where|group|order)\b))", "", "a comma is taken out"),
        (r"(?i)\b(group|order) +(?!by\b)", r"\1 BY ", "`BY` is added"),
        (r"=([<>])", r"\1=", "the comparison is turned round"),
    ],
}
_ENDS = {"bash": [("if", "fi"), ("(?:for|while|until)", "done"), ("case", "esac")]}


def propose(code: str, failure: Failure) -> Iterator[Proposal]:
    if failure.is_syntax:
        yield from _Search(failure.language).proposals(code, failure.line)
    elif failure.language == "bash" and 0 < (number := failure.line or 0) <= code.count("\n") + 1:
        line = code.split("\n")[number - 1]
        for text, why in _rewritten(line, "bash", _REWRITES["bash"][:3]):
            yield Proposal(with_line(code, number, text), f"line {number}: {why}")
    elif text := re.search(r'Referenced column "(.+?)" not found', failure.message):
        quoted = re.sub(rf'([=<>(,] *|(?i:like) +)"({re.escape(text[1])})"', r"\1'\2'", code)
        if quoted != code and not nearest(text[1], failure.state.keys):
            yield Proposal(quoted, "text goes in single quotes")


def first_error(code: str, language: str) -> tuple[int, str] | None:
    """The line at which the parser gives up, and why."""
    return syntax.first_error(syntax.cell_source(code, language))


class _Search:
    """A depth-first search, which corrects several syntax errors one after another."""

    def __init__(self, language: str) -> None:
        self._language, self._characters_left = language, _MAX_PARSED
        self._seen: set[str] = set()

    def proposals(self, code: str, line: int | None) -> Iterator[Proposal]:
        found = self._from(code, line, first_error(code, self._language), [])
        yield from (each for each, _ in zip(found, range(_MAX_PROPOSALS), strict=False))

    def _from(
        self, code: str, line: int | None, error: tuple[int, str] | None, done: list[str]
    ) -> Iterator[Proposal]:
        further = []
        for changed, why in _changes(code, self._language, [line, error and error[0]]):
            if changed in self._seen or changed == code or self._characters_left < 0:
                continue
            self._seen.add(changed)
            self._characters_left -= len(changed) + 1000
            if (left := first_error(changed, self._language)) is None:
                yield Proposal(changed, "; ".join([*done, why]))
            elif error and (left[0] > error[0] or (left[0] == error[0] and left != error)):
                further.append((left, changed, why))
        further.sort(key=lambda each: each[0][0] == (error or (0,))[0])
        for left, changed, why in further[:3] if len(done) < _MAX_ERRORS else ():
            yield from self._from(changed, None, left, [*done, why])


def _changes(code: str, language: str, at: list[int | None]) -> Iterator[tuple[str, str]]:
    lines = code.split("\n")
    told = [min(number, len(lines)) for number in at if number]
    filled = [n for n, line in enumerate(lines, 1) if without_comment(line, language)[0]]
    # A parser often notices only further down.
    reach = 2 if language == "python" else 30
    above = [n for n in reversed(filled) if n < max(told, default=0)][:reach]
    below = [n for n in filled if n > max(told, default=0)][:2]
    for number in dict.fromkeys([*told, *above, *below]):
        line = lines[number - 1]
        if (plain := line.translate(_TYPOGRAPHY)) != line:
            yield with_line(code, number, plain), f"line {number}: its punctuation becomes plain"
        for text, why in _of_a_line(line, language) if len(line) < 1000 else ():
            yield with_line(code, number, text), f"line {number}: {why}"
        if language == "python" and number in told:
            yield from _indents(lines, number)
    yield from _endings(code, language)


def _of_a_line(line: str, language: str) -> Iterator[tuple[str, str]]:
    code = without_comment(line, language)[0]
    bare = blank_strings(code)
    for found in re.finditer(r"\b[A-Za-z]{2,}\b", bare):
        word = found[0].lower() if language == "sql" else found[0]
        for meant in nearest(word, _KEYWORDS[language])[:1] * (word not in _KEYWORDS[language]):
            meant = meant.upper() if found[0].isupper() and language == "sql" else meant
            yield Splice(*found.span(), meant).applied(line), f"`{found[0]}` becomes `{meant}`"
    yield from _rewritten(line, language, _REWRITES[language])
    for splice, why in (*_quotes(code, bare), *_brackets(code, bare)):
        yield splice.applied(line), why
    gaps = r"""(?<=[\w"')\]}])(?= +[\w"'(\[{]|$)"""
    for gap in re.finditer(gaps, bare) if language != "bash" else ():
        yield Splice(*gap.span(), ",").applied(line), "a comma is added"


def _rewritten(
    line: str, language: str, rewrites: list[tuple[str, str, str]]
) -> Iterator[tuple[str, str]]:
    code = without_comment(line, language)[0]
    for pattern, replacement, why in rewrites:
        for place in re.finditer(pattern, blank_strings(code)):
            if found := re.compile(pattern).match(code, place.start()):
                text = Splice(*found.span(), found.expand(replacement)).applied(line)
                if text != line:
                    yield text, why


def _quotes(code: str, bare: str) -> Iterator[tuple[Splice, str]]:
    for quote in (each for each in "\"'" if bare.count(each) % 2):
        start = bare.rindex(quote)
        if other := re.search("[\"']", code[start + 1 :]):
            at = start + 1 + other.start()
            yield Splice(at, at + 1, quote), "the quotes are made to match"
        for end in range(max(len(code.rstrip(")]};,: ")), start + 1), len(code) + 1):
            yield Splice(end, end, quote), "the string is closed"


def _brackets(code: str, bare: str) -> Iterator[tuple[Splice, str]]:
    opened: list[str] = []
    for at, mark in enumerate(bare):
        if mark in _CLOSERS:
            opened.append(_CLOSERS[mark])
        elif mark in ")]}" and opened and opened[-1] == mark:
            opened.pop()
        elif mark in ")]}":
            if opened:
                if mark in opened:
                    yield Splice(at, at, opened[-1]), f"`{opened[-1]}` is added"
                yield Splice(at, at + 1, opened[-1]), f"`{mark}` becomes `{opened[-1]}`"
            yield Splice(at, at + 1, ""), f"a `{mark}` is taken out"
            return
    end = len(re.sub(r"(?:\s*[:;{])$", "", code))
    closers = "".join(reversed(opened[: len(opened) - code.endswith("{")]))
    for missing in [closers] if closers else ")]" * (not opened):
        yield Splice(end, end, missing), f"`{missing}` is added"


def _indents(lines: list[str], number: int) -> Iterator[tuple[str, str]]:
    """Indent the line as its neighbours are, trying the nearest depth first."""
    code, line = "\n".join(lines), lines[number - 1]
    others = [each for each in lines[: number - 1] if each.strip()]
    last = indent_of(others[-1]) if others else ""
    levels = [last, *(indent_of(each) for each in lines[number : number + 1] + others[::-1])]
    levels = [*dict.fromkeys([*levels, last + ("\t" if "\t" in code else "    ")])]
    width = len(indent_of(line).expandtabs(4))
    for level in sorted(levels, key=lambda each: abs(len(each.expandtabs(4)) - width))[:6]:
        yield (
            with_line(code, number, level + line.lstrip()),
            f"line {number}: its indentation is corrected",
        )


def _endings(code: str, language: str) -> Iterator[tuple[str, str]]:
    """Close an open block before the first line that is no longer indented under it."""
    lines = code.split("\n")
    pairs = [(rf"^\s*{start}\b", end) for start, end in _ENDS.get(language, ())]
    for start, end in [*pairs, (r"\{\s*$", "}"), (r"\(\s*$", ")"), (r"\[\s*$", "]")]:
        for index in [n for n, line in enumerate(lines) if re.search(start, line)][-40:]:
            indent = indent_of(lines[index])
            after = [n for n in range(index + 1, len(lines)) if lines[n].strip()]
            outer = (n for n in after if len(indent_of(lines[n])) <= len(indent))
            stop = next(
                (n for n in outer if not re.match(r"\s*(then|do|el)", lines[n])), len(lines)
            )
            if stop == len(lines) or not lines[stop].startswith(indent + end):
                at = max([index, *(n for n in after if n < stop)]) + 1
                changed = with_lines_after(code, at, [indent + end])
                yield changed, f"line {at + 1}: `{end}` is added"
