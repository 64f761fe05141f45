"""Works out which of the product's names, flags, routes and tools a manual shows.

Run this file to bring tests/public.txt up to date.

Only what stands in backticks or in a code block counts. A member, an argument or a flag must be on
a page that also names its owner.
"""

import argparse
import asyncio
import dataclasses
import importlib
import inspect
import re
import sys
from collections import defaultdict

import kernel_pool as kp
from kernel_pool import plugins, pytest_plugin
from kernel_pool.agents.server import build
from kernel_pool.cli import parser
from kernel_pool.gateway import cells, files, kernels, sessions, status
from kernel_pool.project import settings
from kernel_pool.service.service import running
from source_tree import PACKAGES, ROOT, public_modules

PINNED = ROOT / "tests" / "public.txt"
RELEASED = (
    "# The release's manual shows these. One goes only with an upgrade step in the changelog."
)
ADDED = "# The manual has shown these since. `python tests/public_surface.py` rewrites this part."


class Manual:
    """Pages of Markdown. A page is known by its place in the list."""

    def __init__(self, texts):
        self.pages = set(range(len(texts)))
        self._in_code, self._in_text = defaultdict(set), defaultdict(set)
        for page, text in enumerate(texts):
            code = " ".join(each[0] for each in re.finditer(r"(?s)(`+).+?\1", text))
            for pattern in (r"\w+", r"\w+\(", r"(?<![\w-])-[\w-]+"):  # words, calls and flags
                for word in re.findall(pattern, code):
                    self._in_code[word].add(page)
            for word in re.findall(r"\w+", text.lower()):
                self._in_text[word].add(page)

    @classmethod
    def current(cls):
        pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
        return cls([each.read_text() for each in pages if each.name != "architecture.md"])

    def showing(self, *words):
        """The pages that have all these words in code."""
        return self.pages.intersection(*(self._in_code[word] for word in words))

    def about(self, kind):
        """The pages that name a class. `AsyncSession` and the like are documented as `Session`."""
        return self._in_text[re.sub("^(Async|Remote)", "", kind.__name__).lower()]


class Everything(Manual):
    """A manual that shows every word, for listing all that exists."""

    def __init__(self):
        self.pages = {0}
        self._in_code = self._in_text = defaultdict(lambda: {0})


def surface(manual):
    """A line for each thing that exists and that the manual shows."""
    return {
        *Names(manual).lines(),
        *of_a_command(manual, ["kpool"], parser._parser([])),
        *of_the_routes(manual),
        *asyncio.run(of_the_tools(manual)),
        *of_the_settings(manual),
    }


class Names:
    """The names in each `__all__`, their members, and the types that those give."""

    def __init__(self, manual):
        self._manual, self._lines = manual, set()
        self._pages, self._waiting = defaultdict(set), []

    def lines(self):
        for module, names in public_modules().items():
            for name in names:
                value, label = getattr(importlib.import_module(module), name), f"{module}.{name}"
                if pages := self._manual.showing(name):
                    self._lines.add(label)
                if inspect.isclass(value) and is_ours(value):
                    self._meet(value, pages)
                elif inspect.isfunction(value):
                    self._function(label, value, pages)
        while self._waiting:
            self._class(self._waiting.pop())
        return self._lines

    def _meet(self, kind, pages):
        """A class is also documented on the pages that show what gives it."""
        if new := (pages | self._manual.about(kind)) - self._pages[kind]:
            self._pages[kind] |= new
            self._waiting.append(kind)

    def _follow(self, hint, module, pages):
        for word in re.findall(r"\b[A-Z]\w+", str(hint)):
            if inspect.isclass(kind := named(word, sys.modules[module])) and is_ours(kind):
                self._meet(kind, pages)

    def _function(self, label, function, pages):
        """An argument's place counts if it can be given by that, and so does its being needed."""
        parameters = inspect.signature(function).parameters.values()
        for place, each in enumerate(p for p in parameters if p.name not in ("self", "cls")):
            is_needed = each.default is each.empty and "VAR" not in each.kind.name
            at = f" at {place}" if each.kind < each.VAR_POSITIONAL else ""
            if pages & self._manual.showing(each.name) and each.name[0] != "_":
                self._lines.add(f"{label}({each.name}{'' if is_needed else '='}){at}")
        self._follow(function.__annotations__.get("return"), function.__module__, pages)

    def _class(self, kind):
        """Its members go by its bare name, since users get some types that they never import."""
        label = kind.__name__
        if label.startswith("Remote"):  # derived methods keep the hints of their local forms
            for other in vars(sys.modules[kind.__module__]).values():
                if inspect.isclass(other) and other.__name__.startswith("Remote"):
                    self._meet(other, self._pages[kind])
        for base, name, member in members(kind):
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if name == "__init__" and getattr(kind, name) is function:
                self._function(label, function, self._manual.showing(f"{label}("))
            pages = self._pages[kind] & self._manual.showing(name)
            if name[0] == "_" or not pages or is_for_the_pool(kind, name):
                continue
            self._lines.add(f"{label}.{name}")
            if inspect.isfunction(function):
                self._function(f"{label}.{name}", function, pages)
            else:
                self._follow(member, base.__module__, pages)


def members(kind):
    """Each function, property and field, with the class that defines it. A field gives its type."""
    for base in filter(is_ours, kind.__mro__):
        has_fields = dataclasses.is_dataclass(base) or hasattr(base, "model_fields")
        for name, member in [*vars(base).items()]:
            is_made = name.startswith("model_") or (name == "__init__" and has_fields)
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and not is_made:
                yield base, name, member
        yield from ((base, *each) for each in inspect.get_annotations(base).items())
        if inspect.isfunction(init := vars(base).get("__init__")) and not has_fields:
            assigned = re.findall(r"self\.([a-z]\w*)(?=[\w., ]*(?::.+)? = )", source_of(init))
            yield from ((base, name, None) for name in assigned)


def is_for_the_pool(kind, name):
    """Users pass a built-in hook to a pool, and only the pool uses these members of it."""
    calls = r"before_cell|after_cell|on_\w+|flush_output|check|name|required|timeout"
    return hasattr(kind, "before_cell") and bool(re.fullmatch(calls, name))


def source_of(function):
    return inspect.getsource(function) if is_ours(function) else ""


def is_ours(value):
    return value.__module__.partition(".")[0] in PACKAGES


def named(word, module):
    """What the word means in a module, even if that imports it only for the type checker."""
    if word in vars(module):
        return vars(module)[word]
    found = re.search(rf"(?m)^ +from (\S+) import .*\b{word}\b", inspect.getsource(module))
    return found and getattr(importlib.import_module(found[1], module.__package__), word)


def of_a_command(manual, words, command):
    """The policy's flags are documented once, for all the commands that take them."""
    name, pages = " ".join(words), manual.showing(*words)
    if not pages:
        return
    yield name
    for group in command._action_groups:
        flags = {flag for action in group._group_actions for flag in action.option_strings}
        if group.title == "policy":
            yield f"{name} [policy flags]"
            yield from (f"policy flag {flag}" for flag in flags if manual.showing(flag))
        else:
            own = flags - {"-h", "--help"}
            yield from (f"{name} {flag}" for flag in own if pages & manual.showing(flag))
    for action in command._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from of_a_command(manual, [*words, word], inner)


def of_the_routes(manual):
    for module in (cells, files, sessions, kernels, status):
        for route in module.router.routes:
            path = re.sub(r"\{.*?\}", "{}", route.path)
            for method in getattr(route, "methods", ["GET"]):
                if manual.showing(method, *re.findall(r"\w+", path)):
                    yield f"{method} {path}"


async def of_the_tools(manual):
    found = []
    async with running(kp.AsyncPool(warm=0), None, False) as service:
        for tool in await build(service).list_tools():
            if manual.showing(tool.name):
                shown = (e for e in tool.input_schema["properties"] if manual.showing(tool.name, e))
                found += [f"MCP {tool.name}", *(f"MCP {tool.name}({each})" for each in shown)]
    return found


def of_the_settings(manual):
    code = "".join(path.read_text() for top in PACKAGES.values() for path in top.rglob("*.py"))
    names = {
        "setting ": settings._BY_SPELLING,
        "hook ": plugins.names(plugins.HOOKS),
        "pytest ": re.findall(r'"(--[\w-]+)"', inspect.getsource(pytest_plugin)),
        "$": re.findall(r"KPOOL_[A-Z_]+", code),
    }
    for prefix, some in names.items():
        for name in some:
            if manual.showing(name) or manual.showing(f"--{name.replace('_', '-')}"):
                yield prefix + name


def pinned():
    """The lines of public.txt's two parts."""
    released, added = PINNED.read_text().removeprefix(RELEASED).split(ADDED)
    return {*released.strip().splitlines()}, {*added.strip().splitlines()}


def pin(released, shown):
    lines = [RELEASED, *sorted(released), "", ADDED, *sorted(shown - released)]
    PINNED.write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    pin(pinned()[0], surface(Manual.current()))
