"""Reads a notebook's cells for the libraries that could be imported ahead with no effect.

A library counts only if the notebook imports it itself, at the top level, before anything that
could change how it loads. In doubt the scan stops: the cost is only time.
"""

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator

_SCIPY = (
    "cluster fft integrate interpolate io linalg ndimage optimize signal sparse spatial special "
    "stats"
)
_SKLEARN = (
    "cluster compose datasets decomposition ensemble impute linear_model manifold metrics "
    "model_selection naive_bayes neighbors pipeline preprocessing svm tree"
)

SAFE_TO_FORK: dict[str, tuple[int, tuple[str, ...]]] = {
    # module: (rough cost of its import, what importing it is sure to import first)
    "numpy": (2, ()),
    "pandas": (6, ("numpy",)),
    "matplotlib": (3, ("numpy",)),
    "matplotlib.pyplot": (6, ("matplotlib",)),
    "scipy": (1, ("numpy",)),
    **{f"scipy.{name}": (8 if name == "stats" else 3, ("scipy",)) for name in _SCIPY.split()},
    "sklearn": (12, ("scipy",)),
    **{f"sklearn.{name}": (1, ("sklearn",)) for name in _SKLEARN.split()},
    "seaborn": (8, ("pandas", "matplotlib.pyplot")),
    "sympy": (6, ()),
    "networkx": (2, ()),
    "ipywidgets": (1, ()),
}

# Importing any of the standard library is harmless. Using it is harmless only for these.
_INERT = {
    *("__future__", "abc", "array", "bisect", "calendar", "cmath", "collections", "copy", "csv"),
    *("dataclasses", "datetime", "decimal", "enum", "fractions", "functools", "hashlib", "heapq"),
    *("itertools", "json", "math", "numbers", "pprint", "random", "re", "statistics", "string"),
    *("textwrap", "time", "typing", "unicodedata", "IPython", "PIL", "mpl_toolkits"),
}
# What an import changes in other packages. Once one of those has been used, it is too late for it.
_CHANGES = {
    "matplotlib": {"PIL"},  # it loads their parts
    # It adds colour maps, and keeps the settings as it found them. The others draw through those.
    "seaborn": {"matplotlib", "mpl_toolkits", "networkx", "pandas", "scipy", "sklearn", "sympy"},
}
_RISKY_BUILTINS = {
    *("open", "exec", "eval", "getattr", "setattr", "globals", "vars", "get_ipython"),
    *("__import__", "__builtins__"),
}
_HARMLESS_MAGIC = re.compile(
    r"%(%(time|timeit|capture)( -?\w+)*|matplotlib inline|config InlineBackend\.[^()]*"
    r"|load_ext autoreload|autoreload \d)\s*$"
)
_TIMED_LINE = re.compile(r"^(\s*)%time(it)? ")
_HAZARD = re.compile(r"environ|matplotlibrc|\.mplstyle|\.py\b|get_ipython|seterr|tzset")


def preloadable(cells: Iterable[str]) -> frozenset[str]:
    found: set[str] = set()
    packages = dict.fromkeys(_RISKY_BUILTINS, "builtins")  # where each imported name is from
    used: set[str] = set()
    for statement, text in _statements(cells):
        nodes = list(ast.walk(statement))
        imported = [pair for node in nodes for pair in _imported(node)]
        packages.update((bound, _package(module)) for bound, module in imported)
        names = {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
        used.update(packages[name] for name in names if name in packages)
        # A module that is not known may set variables as it loads.
        unknown = {_package(module) for _, module in imported} - set(sys.stdlib_module_names)
        if _HAZARD.search(text) or (used | unknown) - _INERT - set(SAFE_TO_FORK):
            break
        for _, module in _imported(statement):
            while module and module not in SAFE_TO_FORK:
                module = module.rpartition(".")[0]
            new = set(with_dependencies(module) if module else ()) - found
            # What was done with a package may depend on its other parts not being there yet.
            if not any(used & {each, *_CHANGES.get(each, ())} for each in map(_package, new)):
                found |= new
    return frozenset(found)


def with_dependencies(module: str) -> list[str]:
    first = [name for needed in SAFE_TO_FORK[module][1] for name in with_dependencies(needed)]
    return list(dict.fromkeys([*first, module]))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _imported(node: ast.AST) -> list[tuple[str, str]]:
    """For each name that an import statement binds, that name and the dotted name imported."""
    if isinstance(node, ast.Import):
        return [(alias.asname or _package(alias.name), alias.name) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        origin = f"{'.' * node.level}{node.module}"
        return [(alias.asname or alias.name, f"{origin}.{alias.name}") for alias in node.names]
    return []


def _statements(cells: Iterable[str]) -> Iterator[tuple[ast.stmt, str]]:
    """The top-level statements and their text, up to the first cell that is not understood."""
    for cell in cells:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse("\n".join(map(_without_magic, cell.splitlines()))).body
            statements = [(statement, ast.unparse(statement)) for statement in body]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        yield from statements


def _without_magic(line: str) -> str:
    """Python that stands for a harmless magic. Any other is left to be a syntax error."""
    if _HARMLESS_MAGIC.match(line):
        return "import matplotlib.pyplot" if line.startswith("%matplotlib") else "pass"
    return _TIMED_LINE.sub(r"\1if 1: ", line)  # an import there is being timed, so is not counted
