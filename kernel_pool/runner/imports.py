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

_HARMLESS_PACKAGES = {*sys.stdlib_module_names, *SAFE_TO_FORK, "IPython", "mpl_toolkits", "PIL"}
_HARMLESS_MAGIC = re.compile(
    r"%(?:%?(?:time|timeit|capture)|config|precision|xmode|autoreload|matplotlib"
    r"|load_ext autoreload)\b"
)
_HAZARD = re.compile(
    r"environ|putenv|unsetenv|chdir|(?<!\bos)\.path\b|from sys import|\.modules\b|meta_path"
    r"|path_hooks|addsitedir|matplotlibrc|\.py\b|builtins|__import__|importlib|runpy|get_ipython"
    r"|\b(exec|eval|getattr|setattr|system|subprocess|shutil|zipfile|tarfile|ctypes)\b"
    r"|filterwarnings|simplefilter|resetwarnings|basicConfig|setLevel|setlocale|tzset|setaffinity"
)


def preloadable(cells: Iterable[str]) -> frozenset[str]:
    found: set[str] = set()
    for statement, text in _statements(cells):
        if _HAZARD.search(text):
            break
        names = [name for node in ast.walk(statement) for name in _imported(node)]
        if any(name.partition(".")[0] not in _HARMLESS_PACKAGES for name in names):
            break  # any other module may set variables as it loads
        for name in _imported(statement):
            while name and name not in SAFE_TO_FORK:
                name = name.rpartition(".")[0]
            found.update(with_dependencies(name) if name else ())
    return frozenset(found)


def with_dependencies(module: str) -> list[str]:
    first = [name for needed in SAFE_TO_FORK[module][1] for name in with_dependencies(needed)]
    return list(dict.fromkeys([*first, module]))


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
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
    if not _HARMLESS_MAGIC.match(line) or _HAZARD.search(line) or "import" in line:
        return line
    return "import matplotlib.pyplot" if line.split() == ["%matplotlib", "inline"] else "pass"
