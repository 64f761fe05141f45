"""Puts tests together as a pytest file."""

import ast
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ruff import find_ruff_bin

from .cases import Test
from .expressions import Names
from .subject import Subject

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


def named(tests: Sequence[Test]) -> dict[str, Test]:
    """By the name of each one's function in the file, in the file's order."""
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
    """`folders` are those that its imports need, and `path` is how the subject's is spelled."""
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
    """The formatter gives each item of a long list a line of its own."""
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
    """For a docstring, which a name must not be able to end."""
    return "".join(each if each.isprintable() and each not in '"\\' else "?" for each in text)


def _quoted(text: str) -> str:
    """As it was written, where a raw string can hold it."""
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
