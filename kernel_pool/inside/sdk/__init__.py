"""The sandbox's side of `sdk.load`: it imports loaded code from memory, and calls it.

The host sends this package as text, with the first code that it loads into a kernel. So it imports
nothing else of kpool's, and it works in any IPython kernel. Loaded code knows it as
`kernel_pool.sdk.inside`, where its public names are listed.
"""

from __future__ import annotations

import importlib.util
import json
import sys
from types import ModuleType
from typing import Any

FILENAME = "<kpool>"
"""What tracebacks and tracers see as the file of all loaded code."""

ANSWER_TYPE = "text/x-kpool-answer"

INSTALL = """
import sys
if (sdk := sys.modules.get(name)) is None:
    sdk = sys.modules[name] = type(sys)(name)
    vars(sdk).update(__path__=[], __package__=name)
    exec(compile(sources[name + '.__init__'], '<kpool>', 'exec'), vars(sdk))
    sys.meta_path.insert(0, sdk.Importer)
sdk.Importer.sources.update(sources)
"""
"""Makes the `sources` importable in an interpreter, where this package is called `name`."""

_START = """
import sys
if sys.path[0] == '': del sys.path[0]
import json, os
with open(sys.argv[-1]) as file: order = json.load(file)
os.remove(sys.argv.pop())
exec(order['install'], order)
sys.exit(order['sdk'].find(order['function'])(*order['arguments']))
"""
_HOMES = {"Fork": "forks", "PytestRun": "pytest_run"}
_SHORT = 16 << 10  # bytes

_answer: list[bytes] = []


class Importer:
    """A finder and a loader for the modules that the host has sent. It writes no file."""

    sources: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> Any:
        is_package = f"{name}.__init__" in cls.sources
        if is_package or name in cls.sources:
            loader: Any = cls
            return importlib.util.spec_from_loader(name, loader, is_package=is_package)
        return None

    @staticmethod
    def create_module(spec: Any) -> None:
        return None

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        name = module.__name__ + ".__init__" * ("__path__" in vars(module))
        exec(compile(cls.sources[name], FILENAME, "exec", dont_inherit=True), vars(module))


def find(name: str) -> Any:
    """The object that a dotted name stands for, such as `package.module.function`."""
    module, *rest = name.split(".")
    while rest and Importer.find_spec(f"{module}.{rest[0]}"):
        module += "." + rest.pop(0)
    found = importlib.import_module(module)
    for attribute in rest:
        found = getattr(found, attribute)
    return found


def call(function: str, arguments: str, is_asked: bool) -> None:
    """Call a function with a JSON list of arguments, and keep its answer if that `is_asked` for.

    A short answer is also shown as an output, which saves the host from fetching a file.
    """
    answer = find(function)(*json.loads(arguments))
    if is_asked:
        # A lone surrogate, as in a file name that is not UTF-8, would get all the answer refused.
        _answer[:] = [data := json.dumps(answer, ensure_ascii=False).encode(errors="replace")]
        if len(data) <= _SHORT:
            shell = sys.modules["IPython"].get_ipython()
            shell.display_pub.publish({ANSWER_TYPE: data.decode() + "\n"})


def save_answer(path: str) -> None:
    with open(path, "wb") as file:
        file.write(_answer.pop())


def python_command(function: str, *arguments: Any) -> list[str]:
    """A command that calls a loaded function in a new interpreter. It can be run once.

    `function` is a full name, such as `f"{__name__}.main"`, and the arguments must fit JSON. What
    it returns is the exit code. The working folder is not on that interpreter's `sys.path`.
    """
    import tempfile

    loaded = {"install": INSTALL, "name": __name__, "sources": Importer.sources}
    with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
        file.write(json.dumps({**loaded, "function": function, "arguments": arguments}))
    return [sys.executable, "-c", _START, file.name]


def __getattr__(name: str) -> Any:
    """Import a module on first use, so that a kernel loads no library that it does not need."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
