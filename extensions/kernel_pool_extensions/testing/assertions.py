"""Writes what can truthfully be asserted of a value, given each form that it was seen in."""

import math
from collections.abc import Sequence

from .answers import Form
from .expressions import Names, Unwritable, enclosed, expression, identifier, literal, number

_OPAQUE = ("object", "large", "huge", "array")
_MAX_LINES = 10
_COMPLEX = "builtins:complex"


def of_value(subject: str, form: Form, names: Names) -> list[str]:
    """Conditions on the expression `subject`."""
    return _conditions(subject, form, names)[:_MAX_LINES]


def of_varying(subject: str, forms: Sequence[Form], names: Names) -> tuple[list[str], str] | None:
    """What they have in common, and a word for it. None if that is nothing."""
    first = forms[0]
    if first.kind in ("list", "tuple") and _is_plain(first) and not _has_floats(first):
        orders = {(each.kind, *sorted(map(repr, each.parts))) for each in forms}
        if len(orders) == 1:
            items = sorted(expression(each, names) for each in first.parts)
            wanted = f"sorted({enclosed('list', items)}, key=repr)"
            return [f"sorted({subject}, key=repr) == {wanted}"], "items"
    if len({_type_name(each) for each in forms}) == 1:
        return of_type(subject, first), "type"
    return None


def of_type(subject: str, form: Form) -> list[str]:
    name = _type_name(form)
    if name == "NoneType":
        return [f"{subject} is None"]
    if form.kind in ("literal", "float", "list", "tuple", "dict"):
        return [f"isinstance({subject}, {name})"]
    return [f"type({subject}).__name__ == {name!r}"]


def _type_name(form: Form) -> str:
    if form.kind == "literal":
        return type(literal(form)).__name__
    if form.kind == "name":
        parts = form.text.partition(":")[2].split(".")
        return parts[-2] if parts[1:] else "type"
    if form.kind == "call":
        return form.text.partition(":")[2].rpartition(".")[2]
    return "ndarray" if form.kind == "array" else form.text if form.kind in _OPAQUE else form.kind


def _conditions(subject: str, form: Form, names: Names) -> list[str]:
    if form.kind == "literal" and isinstance(literal(form), bool | None):
        return [f"{subject} is {literal(form)}"]
    if form.kind == "float" and math.isnan(number(form)):
        return [f"math.isnan({subject})"]
    if _is_plain(form):
        return [f"{subject} == {_expected(form, names)}"]
    if form.kind in _OPAQUE:
        return _of_opaque(subject, form, names)
    if form.kind == "dict":
        pairs = zip(form.parts[::2], form.parts[1::2], strict=False)
        items = [(expression(key, names), each) for key, each in pairs if _is_key(key)]
    else:
        items = list(enumerate(form.parts))
    inner = [c for key, each in items[:4] for c in _conditions(f"{subject}[{key}]", each, names)]
    return [f"len({subject}) == {len(form.parts) // (1 + (form.kind == 'dict'))}", *inner]


def _of_opaque(subject: str, form: Form, names: Names) -> list[str]:
    match form.kind, form.parts:
        case "array", [inner]:
            return _conditions(f"{subject}.tolist()", inner, names)
        case "huge", [bits, last]:
            return [
                f"{subject}.bit_length() == {literal(bits)!r}",
                f"{subject} % 10**9 == {literal(last)!r}",
            ]
        case "large", [size]:
            return [f"len({subject}) == {literal(size)!r}"]
        case "large", [size, head]:
            count = len(head.parts) if head.kind != "literal" else 40
            start = _conditions(f"{subject}[:{count}]", head, names) if count else []
            return [f"len({subject}) == {literal(size)!r}", *start]
        case "object", parts if all(each.kind == "keyword" and each.parts for each in parts):
            found = of_type(subject, form)
            for each in parts:
                found += _conditions(f"{subject}.{identifier(each.text)}", each.parts[0], names)
            return found
        case _:
            raise Unwritable


def _is_plain(form: Form) -> bool:
    """One comparison can check all of it."""
    if form.kind == "dict" and not all(map(_is_key, form.parts[::2])):
        return False
    return form.kind not in _OPAQUE and all(map(_is_plain, form.parts))


def _is_key(form: Form) -> bool:
    is_nan = form.kind == "float" and math.isnan(number(form))
    return form.kind not in _OPAQUE and not is_nan and all(map(_is_key, form.parts))


def _has_floats(form: Form) -> bool:
    return form.kind == "float" or any(map(_has_floats, form.parts))


def _expected(form: Form, names: Names) -> str:
    """`approx` takes a number or a flat list of them, so the rest is built around it."""
    is_flat = form.kind in ("list", "tuple") and {each.kind for each in form.parts} == {"float"}
    if form.kind == "float" or is_flat or form.text == _COMPLEX:
        values = [number(each) for each in form.parts or [form]]
        options = ", nan_ok=True" * any(map(math.isnan, values))
        # The default tolerance would take any tiny number for any other.
        options += ", abs=0, rel=1e-6" * all(0 < abs(each) < 1e-20 for each in values)
        return f"pytest.approx({expression(form, names)}{options})"
    if form.kind in ("list", "tuple", "dict"):
        parts = [
            expression(each, names)
            if form.kind == "dict" and not at % 2
            else _expected(each, names)
            for at, each in enumerate(form.parts)
        ]
        return enclosed(form.kind, parts)
    return expression(form, names)
