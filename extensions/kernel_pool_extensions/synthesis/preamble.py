"""The imports and the small functions that emitted code may call."""

import ast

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
    """A module of these definitions, after whatever they need."""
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
