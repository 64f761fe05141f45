"""Writes the body of one test, from a case and all that it was seen to do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from . import assertions
from .answers import Case, Error, Form, Seen
from .expressions import Names, Unwritable, expression, identifier
from .inside.loading import YIELDS
from .subject import is_name

_CALLS = {
    "returned": "{}",
    "awaited": "asyncio.run({})",
    "listed": "list({})",
    "begun": f"list(itertools.islice({{}}, {YIELDS}))",
}
_WEAKENED = {
    "items": "the order of the result varies between runs, so only its items are checked",
    "type": "the result varies between runs, so only its type is checked",
    "clock": "it reads the clock or its process, so only the result's type is checked",
}


class Unsteady(Exception):
    """What a case does is not the same in every run."""


@dataclass(frozen=True)
class Test:
    function: str
    label: str
    lines: Sequence[str]
    weakened: str | None = None


def written(case: Case, seen: Sequence[Seen], module: str, names: Names) -> Test:
    """Raises Unsteady or Unwritable."""
    first = seen[0]
    if len({(each.how, each.error and each.error.name) for each in seen}) > 1:
        raise Unsteady
    forms = [case.receiver, *case.arguments, *case.keywords.values()]
    given = [expression(each, names) if each else "" for each in forms]
    if first.error:
        if first.reads_clock:
            raise Unsteady
        errors = [each.error for each in seen if each.error]
        call = _CALLS[first.how].format(_call(case, given, module, names))
        return Test(case.function, case.label, _raising(call, errors, names))
    if not all(each.result for each in seen):
        raise Unwritable
    setup, after = _side_effects(seen, given, names)
    call = _CALLS[first.how].format(_call(case, given, module, names))
    conditions, weakened = _of_result(seen, names)
    if len(conditions) == 1 and not after:
        lines = [f"assert {conditions[0].replace('result', call, 1)}"]
    else:
        lines = [*setup, f"result = {call}", *(f"assert {each}" for each in conditions + after)]
    return Test(case.function, case.label, lines, weakened)


def _of_result(seen: Sequence[Seen], names: Names) -> tuple[list[str], str | None]:
    results: list[Form] = [*dict.fromkeys(each.result for each in seen if each.result)]
    if any(each.reads_clock for each in seen) and len(results) == 1:
        return assertions.of_type("result", results[0]), _WEAKENED["clock"]
    if len(results) == 1:
        return assertions.of_value("result", results[0], names), None
    if not (common := assertions.of_varying("result", results, names)):
        raise Unsteady
    return common[0], _WEAKENED[common[1]]


def _side_effects(
    seen: Sequence[Seen], given: list[str], names: Names
) -> tuple[list[str], list[str]]:
    """Lines that name the arguments which change, and conditions. It puts the names in `given`."""
    first, setup, after = seen[0], [], []
    for place, form in () if first.reads_clock else first.changed.items():
        if not (0 <= place < len(given) and given[place]):
            raise Unwritable
        if all(each.changed.get(place) == form for each in seen):
            name = f"argument_{place}" if place else "instance"
            setup.append(f"{name} = {given[place]}")
            given[place] = name
            after += assertions.of_value(name, form, names)
    if first.printed and not first.reads_clock and len({each.printed for each in seen}) == 1:
        after.append(f"capsys.readouterr().out == {first.printed!r}")
    return setup, after


def _call(case: Case, given: list[str], module: str, names: Names) -> str:
    """The caller has checked that the module defines the function."""
    owner, _, last = case.function.rpartition(".")
    count = 1 + len(case.arguments)
    keywords = [
        f"{identifier(name)}={value}" if is_name(name) else f"**{{{name!r}: {value}}}"
        for name, value in zip(case.keywords, given[count:], strict=True)
    ]
    listed = ", ".join([*given[1:count], *keywords])
    if case.style == "function":
        return f"{names.local(module, case.function)}({listed})"
    if not owner or (case.style != "constructor" and not given[0]):
        raise Unwritable
    if case.style == "constructor":
        return f"{names.local(module, owner)}({listed})"
    receiver = given[0] if case.receiver and case.receiver.kind != "literal" else f"({given[0]})"
    return f"{receiver}.{last}" + (f"({listed})" if case.style == "method" else "")


def _raising(call: str, errors: list[Error], names: Names) -> list[str]:
    error = errors[0]
    kind = names.checked(error.kind.text, is_called=False)
    match = ""
    if error.message.strip() and len({each.message for each in errors}) == 1:
        is_plain = not re.search(r"[\\.^$*+?{}\[\]|()]", error.message)
        match = (
            f", match={error.message!r}" if is_plain else f", match=re.escape({error.message!r})"
        )
    if re.split("[:.]", error.kind.text)[-1] == error.name:
        return [f"with pytest.raises({kind}{match}):", f"    {call}"]
    return [
        f"with pytest.raises({kind}{match}) as raised:",
        f"    {call}",
        f"assert raised.type.__name__ == {error.name!r}",
    ]
