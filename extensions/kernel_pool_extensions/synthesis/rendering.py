"""Writes a term as a Python module, with its imports and names for what is long or used twice."""

import ast
import re
import string
from collections import Counter
from collections.abc import Hashable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from .terms import (
    ARGUMENT,
    CHOICE,
    CONCAT,
    DICT,
    FILTER,
    FORMAT,
    ITEM,
    LIST,
    LITERAL,
    MAP,
    TUPLE,
    Row,
    Term,
    arguments,
    has_type,
)

_MODULES = ("calendar", "math", "re", "statistics", "unicodedata")
_MEMBERS = {
    "datetime": ("date", "datetime", "time", "timedelta"),
    "decimal": ("ROUND_DOWN", "ROUND_HALF_UP", "ROUND_UP", "Decimal"),
    "itertools": ("accumulate",),
    "urllib.parse": ("quote", "unquote"),
}
_FUNCTIONS = {
    "ordinal": """\
def ordinal(number):
    if number % 100 in (11, 12, 13):
        return f"{number}th"
    return str(number) + {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")""",
    "parse_date": """\
def parse_date(text, formats):
    for pattern in formats:
        try:
            return datetime.strptime(text.strip(), pattern)
        except ValueError:
            continue
    raise ValueError(f"{text!r} is in none of the formats {formats}")""",
    "add_months": """\
def add_months(when, months):
    year, month = divmod(when.year * 12 + when.month - 1 + months, 12)
    day = min(when.day, calendar.monthrange(year, month + 1)[1])
    return when.replace(year=year, month=month + 1, day=day)""",
}

RESERVED = frozenset(
    [*_MODULES, *_FUNCTIONS, *(name for names in _MEMBERS.values() for name in names)]
) | {"each", "inner", "item", "match"}
"""Names that a variable must not take."""


def complete(definitions: list[str]) -> str:
    """Join the definitions into a module, below the imports and functions that they use."""
    used = _names(definitions)
    definitions = [*(source for name, source in _FUNCTIONS.items() if name in used), *definitions]
    used = _names(definitions)
    imports = [f"import {module}" for module in _MODULES if module in used]
    for module, members in _MEMBERS.items():
        if wanted := [member for member in members if member in used]:
            imports.append(f"from {module} import {', '.join(wanted)}")
    return "\n\n\n".join(filter(None, ["\n".join(imports), *definitions])) + "\n"


def _names(definitions: list[str]) -> set[str]:
    tree = ast.parse("\n".join(definitions))
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


_LONG = 44
_PLACES = {0: "first", 1: "second", 2: "third", 3: "fourth", -1: "last", -2: "next_to_last"}
_KINDS = {
    str: "text",
    int: "number",
    float: "number",
    Decimal: "number",
    list: "items",
    dict: "record",
}
_DATE_PARTS = {"%p": "am_pm", "%b": "month", "%B": "month", "%a": "weekday", "%A": "weekday"}
_ATOMS = (ast.Name, ast.Call, ast.Subscript, ast.Attribute, ast.List, ast.ListComp, ast.JoinedStr)


def render(program: Term, rows: Sequence[Row]) -> str:
    """The source of a module that defines `f`."""
    functions: list[str] = []
    names = [_kind(column) for column in arguments(rows)]
    names = [f"{n}{i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]
    body = _Function(program, names, functions).lines
    return complete([*functions, _definition("f", names, body)])


def source_of(value: Any) -> str:
    """A constant as Python source."""
    if isinstance(value, re.Pattern):
        text = value.pattern
        quote = next((q for q in "\"'" if q not in text), None)
        return f"r{quote}{text}{quote}" if quote and text.isprintable() else source_of(text)
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return ":".join("" if end is None else str(end) for end in ends).removesuffix(":")
    if isinstance(value, str):
        return repr(value) if '"' in value else f'"{repr(value)[1:-1]}"'
    if isinstance(value, Decimal):
        return f'Decimal("{value:f}")'
    if isinstance(value, list):
        return f"[{', '.join(map(source_of, value))}]"
    if isinstance(value, tuple):
        return _tuple([*map(source_of, value)])
    if isinstance(value, dict):
        return "{" + ", ".join(f"{source_of(k)}: {source_of(v)}" for k, v in value.items()) + "}"
    if isinstance(value, datetime | time) and value.tzinfo:
        return f'{type(value).__name__}.fromisoformat("{value.isoformat()}")'
    return repr(value).removeprefix("datetime.")


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _kind(column: Term) -> str:
    first = next((value for value in column.values if value is not None), None)
    return "when" if isinstance(first, date | time) else _KINDS.get(type(first), "value")


def _definition(name: str, parameters: list[str], body: list[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])


def _key(term: Term) -> Hashable:
    """Make a key that is equal for terms that have the same source."""
    return term.operator.source or term.operator, repr(term.constants), tuple(map(_key, term.parts))


class _Function:
    def __init__(self, program: Term, parameters: list[str], functions: list[str]) -> None:
        self.parameters, self.functions = parameters, functions
        self.lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._uses: Counter[Hashable] = Counter()
        self._count(program)
        self._return(program)

    def _count(self, term: Term) -> None:
        fields = [field for _, field, _, _ in string.Formatter().parse(term.operator.source)]
        for index, part in enumerate(term.parts):
            key = _key(part)
            if not self._uses[key]:
                self._count(part)
            self._uses[key] += max(1, fields.count(str(index)))

    def _return(self, term: Term) -> None:
        if term.operator is not CHOICE:
            self.lines.append(f"return {self._expression(term)}")
            return
        test, yes, no = term.parts
        self.lines.append(f"if {self._expression(test)}:")
        start, known = len(self.lines), dict(self._names)
        self._return(yes)
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]
        self._names = known
        self._return(no)

    def _operand(self, term: Term, *, in_string: bool = False) -> str:
        """Write a part of an expression. If it is long or used twice, it gets a variable."""
        if name := self._names.get(key := _key(term)):
            return name
        source = self._expression(term)
        if source.isidentifier() or term.operator is LITERAL:
            return source
        awkward = in_string and re.search(r"""["'\\#{]| or | if """, source)
        short = len(source) <= _LONG and " if " not in source and not has_type(term, datetime)
        if self._uses[key] == 1 and short and not awkward:
            return source
        return self._assign(key, self._name_for(term), source)

    def _assign(self, key: Hashable, base: str, source: str) -> str:
        taken = {*self.parameters, *self._names.values(), *RESERVED}
        name = base
        for number in range(2, len(taken) + 3):
            name = f"{base}{number}" if name in taken else name
        self.lines += f"{name} = {source}".split("\n")
        self._names[key] = name
        return name

    def _name_for(self, term: Term) -> str:
        if term.operator is ARGUMENT:
            return "cleaned"
        if term.operator is FORMAT and term.constants[0] in _DATE_PARTS:
            return _DATE_PARTS[term.constants[0]]
        if term.operator.name != ITEM:
            return term.operator.name or (self._name_for(term.parts[0]) if term.parts else "value")
        whole = term.parts[0]
        if has_type(whole, dict) or whole.operator is ARGUMENT:
            return "field"
        single = re.sub("(?<=ch|ss)es$|s$", "", self._name_for(whole))
        place = _PLACES.get(term.constants[0])
        alone = all(len(items) <= 1 for items in whole.values)
        return f"{place}_{single}" if place and not alone else single

    def _expression(self, term: Term) -> str:
        operator = term.operator
        if operator is ARGUMENT:
            return self.parameters[term.constants[0]]
        if operator is LITERAL:
            return source_of(term.constants[0])
        if operator is CONCAT or operator is FORMAT:
            return self._string(term.parts if operator is CONCAT else (term,))
        if operator is MAP or operator is FILTER:
            return self._comprehension(term)
        if operator is CHOICE:
            return self._call("choose", term, self.parameters)
        parts = [self._operand(p, in_string=operator.source.startswith('f"')) for p in term.parts]
        if operator is DICT:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"
        if operator is LIST:
            return f"[{', '.join(parts)}]"
        if operator is TUPLE:
            return _tuple(parts)
        return _filled(operator.source, parts, list(map(self._constant, term.constants)))

    def _constant(self, value: Any) -> str:
        """Write an operator's constant. A tuple holds date formats, and is written as a list."""
        source = source_of([*value] if isinstance(value, tuple) else value)
        if isinstance(value, tuple) and len(source) > _LONG:
            lines = "".join(f"    {source_of(each)},\n" for each in value)
            return self._names.get(value) or self._assign(value, "formats", f"[\n{lines}]")
        return source

    def _call(self, name: str, body: Term, parameters: list[str]) -> str:
        lines = _Function(body, parameters, self.functions).lines
        if len(lines) == 1 and len(lines[0]) <= 60 and " for " not in lines[0]:
            return lines[0].removeprefix("return ")
        name += str(len(self.functions) + 1) if self.functions else ""
        self.functions.append(_definition(name, parameters, lines))
        return f"{name}({', '.join(parameters)})"

    def _comprehension(self, term: Term) -> str:
        items = self._operand(term.parts[0])
        if term.operator is MAP:
            return f"[{self._call('convert', term.constants[0], ['each'])} for each in {items}]"
        return f"[each for each in {items} if {self._call('keep', term.constants[0], ['each'])}]"

    def _string(self, pieces: Sequence[Term]) -> str:
        """An f-string, in which neighbouring parts of one date share a field."""
        fields: list[tuple[str, str]] = []
        for piece in pieces:
            if piece.operator is LITERAL:
                fields.append(("", piece.constants[0]))
            elif piece.operator is not FORMAT:
                fields.append((self._operand(piece, in_string=True), ""))
            else:
                _add_field(
                    fields, self._operand(piece.parts[0], in_string=True), piece.constants[0]
                )
        if len(fields) == 1:
            value, spec = fields[0]
            if spec.startswith("%"):
                return _filled("{0}.strftime({1})", [value], [source_of(spec)])
            if not spec:
                return f"str({value})"
        text = "".join(
            f"{{{value}{':' * bool(spec)}{spec}}}" if value else re.sub("([{}])", r"\1\1", spec)
            for value, spec in fields
        )
        return f"f{source_of(text)}"


def _add_field(fields: list[tuple[str, str]], value: str, spec: str) -> None:
    if spec.startswith("%"):
        plain = fields and not fields[-1][0] and re.fullmatch(r"[-/.,: T]+", fields[-1][1])
        back = 2 if plain else 1
        if len(fields) >= back and fields[-back][0] == value and fields[-back][1].startswith("%"):
            fields[-back:] = [(value, "".join(text for _, text in fields[-back:]) + spec)]
            return
    fields.append((value, spec))


def _filled(template: str, parts: list[str], constants: list[str]) -> str:
    """Fill in the template, with brackets around only the parts that need them."""

    def tree(chosen: list[str]) -> str:
        try:
            return ast.dump(ast.parse(template.format(*chosen, *constants)))
        except SyntaxError:
            return ""

    chosen = [part if _is_atom(part) else f"({part})" for part in parts]
    meant = tree(chosen)
    for index, part in enumerate(parts):
        if tree(bare := [*chosen[:index], part, *chosen[index + 1 :]]) == meant:
            chosen = bare
    return template.format(*chosen, *constants)


def _is_atom(source: str) -> bool:
    return isinstance(ast.parse(source, mode="eval").body, _ATOMS)
