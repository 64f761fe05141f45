"""Writes each test from a case and what it was seen to do, and joins them as a pytest file."""

import ast
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruff import find_ruff_bin

from . import expressions
from .expressions import Names, Unwritable, expression, identifier
from .inside.loading import YIELDS
from .stages import Case, Error, Form, Seen
from .subject import Subject, is_name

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

_ORDER = ("normal", "edge", "boundary", "branch", "wrong_type", "random")
_STANDARD = ("asyncio", "importlib.util", "itertools", "math", "re", "sys", "types")
_ONE_TO_A_LINE = re.compile(r"^( {8,})\S.{0,28},\n(?:\1\S.{0,28},\n){5,}", re.MULTILINE)
_TOP = '''"""Tests of {title}, written by kpool.

Every assertion was OBSERVED, by running the code. They pin what it does today, bugs included, and
do not show that it is right: read them before you rely on them.
{running}"""
'''
_FROM_TEXT = """
# The code under test. Once it is in a module, delete this and import from there.
SOURCE = {text}
sys.modules["{module}"] = types.ModuleType("{module}")
exec(compile(SOURCE, "{module}.py", "exec"), vars(sys.modules["{module}"]))
"""
_FROM_PATH = """
# An import statement would not find this file by its name.
SOURCE = importlib.util.spec_from_file_location("{module}", {path!r})
sys.modules["{module}"] = importlib.util.module_from_spec(SOURCE)
SOURCE.loader.exec_module(sys.modules["{module}"])
"""


class Unsteady(Exception):
    """A case behaves differently from run to run."""


@dataclass(frozen=True)
class Test:
    function: str
    label: str
    lines: Sequence[str]
    weakened: str | None = None


def written(case: Case, seen: Sequence[Seen], module: str, names: Names) -> Test:
    """Write a test's body from a case and its observations. Raises Unsteady or Unwritable."""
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
        return expressions.of_type("result", results[0]), _WEAKENED["clock"]
    if len(results) == 1:
        return expressions.of_value("result", results[0], names), None
    if not (common := expressions.of_varying("result", results, names)):
        raise Unsteady
    return common[0], _WEAKENED[common[1]]


def _side_effects(
    seen: Sequence[Seen], given: list[str], names: Names
) -> tuple[list[str], list[str]]:
    """Lines that put changed arguments in variables, and conditions on those. Updates `given`."""
    first, setup, after = seen[0], [], []
    for place, form in () if first.reads_clock else first.changed.items():
        if not (0 <= place < len(given) and given[place]):
            raise Unwritable
        if all(each.changed.get(place) == form for each in seen):
            name = f"argument_{place}" if place else "instance"
            setup.append(f"{name} = {given[place]}")
            given[place] = name
            after += expressions.of_value(name, form, names)
    if first.printed and not first.reads_clock and len({each.printed for each in seen}) == 1:
        after.append(f"capsys.readouterr().out == {first.printed!r}")
    return setup, after


def _call(case: Case, given: list[str], module: str, names: Names) -> str:
    """The source of the call. The caller has checked that the module defines the function."""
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


def named(tests: Sequence[Test]) -> dict[str, Test]:
    """The tests by their function names in the file, in the file's order."""
    functions = [*dict.fromkeys(each.function for each in tests)]
    counts: Counter[str] = Counter()
    found = {}
    for test in sorted(tests, key=lambda t: (functions.index(t.function), _ORDER.index(t.label))):
        words = "_".join(part.strip("_") for part in test.function.split("."))
        counts[stem := f"test_{words}_observed_{test.label}"] += 1
        found[f"{stem}_{counts[stem]}"] = test
    return found


def file_of(
    tests: dict[str, Test], subject: Subject, names: Names, folders: Sequence[Path], path: str
) -> str:
    """The text of the file. Its imports need `folders`, and it spells the module's path
    as `path`.
    """
    body = "".join(_function(name, test) for name, test in tests.items())
    loader = ""
    if not subject.path:
        loader = _FROM_TEXT.format(text=_quoted(subject.text), module=subject.module)
    elif subject.by_path:
        loader = _FROM_PATH.format(path=path, module=subject.module)
    used = {n.id for n in ast.walk(ast.parse(loader + body)) if isinstance(n, ast.Name)}
    taken: dict[str, list[str]] = defaultdict(list)
    for (module, name), local in sorted(names.imports.items()):
        if local in used:
            taken[module].append(name if name == local else f"{name} as {local}")
    lines = {module: f"from {module} import {', '.join(each)}\n" for module, each in taken.items()}
    standard = [f"import {each}\n" for each in _STANDARD if each.partition(".")[0] in used]
    standard += [lines.pop(module) for module in [*lines] if module in sys.stdlib_module_names]
    others = [f"import {each}\n" for each in ("numpy", "pytest") if each in used]
    top = _TOP.format(title=_plain(subject.title), running=_running(subject, folders))
    sections = (top, "".join(standard), "".join(others), loader, "".join(lines.values()))
    whole = _formatted("\n".join(filter(None, sections)) + body)
    head, first, rest = whole.rpartition(f"\ndef {next(iter(tests))}(")
    return head + first + _ONE_TO_A_LINE.sub(_packed, rest)


def _packed(found: re.Match[str]) -> str:
    """Pack the items of long lists, to which the formatter gives a line each."""
    lines: list[str] = []
    for item in found[0].splitlines():
        if lines and len(joined := f"{lines[-1]} {item.strip()}") <= 100:
            lines[-1] = joined
        else:
            lines.append(item)
    return "\n".join(lines) + "\n"


def _function(name: str, test: Test) -> str:
    fixture = "capsys" if test.lines[-1].startswith("assert capsys.") else ""
    comment = [f"# Weakened: {test.weakened}."] if test.weakened else []
    return f"\n\ndef {name}({fixture}):\n" + "".join(f"    {x}\n" for x in [*comment, *test.lines])


def _running(subject: Subject, folders: Sequence[Path]) -> str:
    if not (subject.root and folders):
        return ""
    root = subject.root
    places = [f.relative_to(root).as_posix() if f.is_relative_to(root) else ".." for f in folders]
    variable = "" if places == ["."] else f"PYTHONPATH={_plain(':'.join(places))} "
    return f"\nRun them from {_plain(root.name)}/ with: {variable}python -m pytest THIS_FILE\n"


def _plain(text: str) -> str:
    """Make text safe to put in a docstring, which it must not be able to end."""
    return "".join(each if each.isprintable() and each not in '"\\' else "?" for each in text)


def _quoted(text: str) -> str:
    """Quote text as it was written, where a raw string can hold it."""
    for quotes in ("'''", '"""'):
        is_safe = all(each.isprintable() or each in "\n\t" for each in text)
        if is_safe and quotes not in text and text.endswith("\n"):
            return f"r{quotes}{text}{quotes}"
    return "(\n" + "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True)) + ")"


def _formatted(code: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--line-length", "100", "-"]
    done = subprocess.run(
        command, input=code.encode(), capture_output=True, check=False
    )  # kpool: ignore[S603]
    return code if done.returncode else done.stdout.decode()
