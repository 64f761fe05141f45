"""What was released stays: each public name, command, flag and route, and each stored format.

`python tests/test_promises.py` adds what is new to public.txt. A line that the release's manual
shows leaves it only with an upgrade step in the changelog. No file in samples/ may change. The two
SQLite formats are opened in tests/extensions.
"""

import argparse
import asyncio
import dataclasses
import importlib
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import kernel_pool as kp
from kernel_pool import plugins, pytest_plugin
from kernel_pool.agents.server import build
from kernel_pool.cli import parser
from kernel_pool.gateway import cells, kernels, sessions, status, values
from kernel_pool.project import settings
from kernel_pool.service.running import running

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public.txt")
SAMPLES = Path(__file__).with_name("samples")
MODULES = "kernel_pool kernel_pool.hooks kernel_pool.papermill kernel_pool.sandboxes kernel_pool.sdk kernel_pool_analysis kernel_pool_extensions"

# Members that only our own packages use, and that the manual does not name.
INNER = re.compile(
    r"\.(\w*Session|Checkpoint|NotApplied|Refused|CallFailed|SandboxUnavailable)\.__init__"
    r"|\.Redact\.__init__\((by_shape|values\))"
    r"|^a \w+\.__init__"
    r"|\.Grants\.(cleaned|protected|searched|depends_on)\b|\.Grants\.__init__\((cleaned|protected|searched)"
    r"|\.(Verdict\.(plus|unverified)|Scope\.allows|Model\.(budget|chat|hosted))\b"
    r"|_(analysis|extensions)\.\w+\.(check|before_cell|after_cell|on_\w+|flush_output)\b"
)


def of_a_function(name, function):
    """An argument's place counts if it can be given by that, and so does its being needed."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            is_needed = each.default is each.empty and "VAR" not in each.kind.name
            yield f"{name}({each.name}{'' if is_needed else '='})" + f" at {place}" * (
                each.kind < each.VAR_POSITIONAL
            )


def of_a_class(name, kind):
    yield name
    fields = [*getattr(kind, "model_fields", ())]
    fields += (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    )
    yield from (f"{name}.{each}" for each in fields if not each.startswith("_"))
    for base in filter(is_ours, kind.__mro__):
        if issubclass(base, Exception):
            set_here = re.findall(r"self\.([a-z]\w*)(?=[\w., ]* = )", inspect.getsource(base))
            yield from (f"{name}.{each}" for each in set_here)
        for member, value in [*vars(base).items()]:
            function = getattr(value, "__func__", value)
            is_shown = member[0] != "_" and not member.startswith("model_")
            if inspect.isfunction(function) and (is_shown or (member == "__init__" and not fields)):
                yield from of_a_function(f"{name}.{member}", function)
            elif is_shown and isinstance(value, property):
                yield f"{name}.{member}"


def of_what_they_give(public):
    """The types that users get and never import. They go by their bare names, so they may move."""
    seen, waiting = set(public), list(public)
    while waiting:
        for module, hint in hints(waiting.pop()):
            for word in re.findall(r"\b[A-Z]\w+", str(hint)):
                kind = named(word, sys.modules[module])
                if inspect.isclass(kind) and is_ours(kind) and kind not in seen:
                    seen.add(kind), waiting.append(kind)
                    yield from of_a_class(f"a {word}", kind)


def is_ours(kind):
    return kind.__module__.startswith("kernel_pool")


def named(word, module):
    """Also what the module imports only for the type checker."""
    if word in vars(module):
        return vars(module)[word]
    found = re.search(rf"(?m)^ +from (\S+) import .*\b{word}\b", inspect.getsource(module))
    return found and getattr(importlib.import_module(found[1], module.__package__), word)


def hints(value):
    """Of its fields, and of what it or its methods return."""
    if not inspect.isclass(value):
        yield value.__module__, value.__annotations__.get("return")
        return
    for base in filter(is_ours, value.__mro__):
        found = inspect.get_annotations(base)
        for name, member in vars(base).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function):
                found[name] = function.__annotations__.get("return")
        for name, hint in found.items():
            if name[0] != "_" and not INNER.search(f".{value.__name__}.{name}"):
                yield base.__module__, hint


def of_the_surroundings():
    """Settings, pytest's options, and the variables that both the manual and the code name."""
    yield from (f"setting {each}" for each in settings._BY_SPELLING)
    yield from (
        f"pytest {e}" for e in re.findall(r'"(--[\w-]+)"', inspect.getsource(pytest_plugin))
    )
    code, manual = (
        {name for path in paths for name in re.findall(r"KPOOL_[A-Z_]+", path.read_text())}
        for paths in (
            [*ROOT.glob("kernel_pool/**/*.py"), *ROOT.glob("*/kernel_pool_*/**/*.py")],
            ROOT.glob("docs/**/*.md"),
        )
    )
    yield from (f"${each}" for each in code & manual)


def of_a_command(name, command):
    yield name
    for action in command._actions:
        yield from (
            f"{name} {flag}" for flag in action.option_strings if flag not in ("-h", "--help")
        )
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from of_a_command(f"{name} {word}", inner)


async def of_the_servers():
    modules = (cells, sessions, values, kernels, status)
    routes = (route for module in modules for route in module.router.routes)
    found = [
        f"{method} {e.path}" for e in routes for method in getattr(e, "methods", ["WEBSOCKET"])
    ]
    async with running(kp.AsyncPool(warm=0), None, False) as service:
        for tool in await build(service).list_tools():
            found += [
                f"MCP {tool.name}",
                *(f"MCP {tool.name}({e})" for e in tool.input_schema["properties"]),
            ]
    return found


def surface():
    found = {*of_a_command("kpool", parser._parser([])), *asyncio.run(of_the_servers())}
    found |= {f"hook {name}" for name in plugins.names(plugins.HOOKS)}
    public = []
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            value, whole = getattr(module, name), f"{module.__name__}.{name}"
            describe = of_a_class if inspect.isclass(value) else of_a_function
            found |= {*describe(whole, value)} if callable(value) else {whole}
            public += [value] * callable(value)
    found |= {*of_what_they_give(public), *of_the_surroundings()}
    return {each for each in found if not INNER.search(each)}


def test_nothing_public_has_gone_and_nothing_is_public_unnoticed():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert not pinned - found, "these were released, and must stay"
    assert not found - pinned, "if these are to be public for good, run this file"


def test_stored_files_of_the_first_formats_open(tmp_path, monkeypatch):
    from checkouts import command
    from kernel_pool_extensions import Model, Workspace

    for sample, name in [
        ("config-v1.toml", "kpool/config.toml"),
        ("pyproject-v1.toml", "pyproject.toml"),
        ("baseline-v1.json", "baseline.json"),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLES / sample, tmp_path / name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    chosen = settings.load({}, tmp_path)
    assert (chosen.policy(), chosen.hooks) == (
        kp.Policy(timeout=34, memory_mb=512, allow_hosts=["example.org"]),
        ["lint"],
    )
    assert (Model.configured().max_requests, Workspace(tmp_path)._terms().tests) == (5, ("checks",))
    steps = command("pipeline", "--dry-run", "--json", cwd=tmp_path)[1]["steps"]
    assert [each["grants"] for each in steps] == [
        [],
        ["the secret DEPLOY_TOKEN", "the host example.org"],
    ]

    (tmp_path / "a.py").write_text("print(missing)\n")
    code, review = command("review", "a.py", "--baseline", "baseline.json", "--json", cwd=tmp_path)
    assert (code, review["in_baseline"]) == (0, 1)
    code, said = command("stats", SAMPLES / "audit-v1.jsonl", cwd=tmp_path)
    assert code == 0 and "2 cells" in said and "ZeroDivisionError" in said

    argv = json.loads((SAMPLES / "kernelspec-v1.json").read_text())["argv"]
    given = parser.parse(argv[argv.index("kernel") :])
    assert (given.language, given.memory_mb, given.hooks) == ("python", "512", ["lint"])


if __name__ == "__main__":
    lines = surface().union(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
