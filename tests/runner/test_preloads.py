"""An automatic preload must never change a result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_pool.runner import imports, preloads
from support import kpool, notebook, printed


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["import numpy as np, os", "x = np.ones(3)", "import pandas"], "numpy pandas"),
        (["from matplotlib import pyplot"], "numpy matplotlib matplotlib.pyplot"),
        (["%matplotlib inline\n%time x = 1"], "numpy matplotlib matplotlib.pyplot"),
        (["from scipy.stats.mstats import gmean"], "numpy scipy scipy.stats"),
        (["import numpy", "import os; os.environ['A'] = '1'", "import pandas"], "numpy"),
        (["from os import environ as e\nimport numpy"], ""),
        (["import sys as s; s.path.insert(0, '..'); import numpy"], ""),
        (["from sys import path as p; p.pop()", "import numpy"], ""),
        (["%env A=1", "import numpy"], ""),
        (["%cd ..", "import numpy"], ""),
        (["!cp ../numpy.py .", "import numpy"], ""),
        (["%%writefile matplotlibrc\na: 1", "import matplotlib"], ""),
        (["import settings_of_mine", "import numpy"], ""),
        (["from . import mine", "import numpy"], ""),
        (["import warnings; warnings.simplefilter('ignore')", "import numpy"], ""),
        (["try:\n    import numpy\nexcept ImportError: pass", "def f(): import pandas"], ""),
        (["%precision 2", "import numpy"], ""),
        (["import logging as l", "l.root.level = 10", "import numpy"], ""),
        (["from warnings import *", "import numpy"], ""),
        (["open('x', 'w')", "import numpy"], ""),
        (["%time import numpy"], ""),
        (["%%time\nimport math, time; math.sqrt(time.time())", "import numpy"], "numpy"),
        (["import matplotlib", "matplotlib.pyplot", "import seaborn"], "numpy matplotlib"),
        (
            ["import pandas as p", "p.Series([1]).plot(cmap='rocket')", "import seaborn"],
            "numpy pandas",
        ),
        (
            ["from matplotlib import pyplot as p; p.colormaps()", "import seaborn"],
            "numpy matplotlib matplotlib.pyplot",
        ),
        (["import PIL; PIL.Image", "import matplotlib"], ""),
        (["x = (", "import numpy"], ""),
        (["x = " + "(" * 500, "import numpy"], ""),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_what_is_imported_before_any_hazard_counts(cells, expected):
    assert imports.preloadable(cells) == set(expected.split())


@given(st.lists(st.sets(st.sampled_from(list(imports.SAFE_TO_FORK)), max_size=5), max_size=30))
def test_a_notebook_gets_only_its_own_imports_and_shares_each_template(direct):
    wanted = [frozenset(m for name in s for m in imports.with_dependencies(name)) for s in direct]
    planned = preloads.plan(wanted)
    for modules, stages in zip(wanted, planned, strict=True):
        assert set(sum(stages, ())) <= modules and all(stages)
        assert not stages or sum(other[: len(stages)] == stages for other in planned) >= 2


def test_the_dearest_shared_import_is_shared():
    sets = ["pandas sklearn", "matplotlib sklearn", "matplotlib", "sympy"]
    wanted = [imports.preloadable([f"import {names.replace(' ', ', ')}"]) for names in sets]
    heavy = (("numpy", "scipy", "sklearn"),)
    assert preloads.plan(wanted) == [heavy, heavy, (), ()]


def test_a_run_preloads_except_where_the_result_would_change(tmp_path):
    stack = "import gc, numpy, matplotlib"  # the collector does not list what a template loaded
    tell = "print(id(numpy) not in map(id, gc.get_objects()), matplotlib.rcParams['lines.linewidth'], end=' ')"
    for name in ("plain/a", "plain/b", "settings/a", "shadow/a"):
        notebook(tmp_path / f"{name}.ipynb", stack, tell, "import cycler; print(cycler.__name__)")
    (tmp_path / "settings/matplotlibrc").write_text("lines.linewidth: 7")
    (tmp_path / "shadow/numpy.py").write_text("raise SystemExit('the local module won')")
    first = "import os; os.environ['MPLBACKEND'] = 'pdf'"
    notebook(tmp_path / "plain/c.ipynb", first, stack, "print(matplotlib.get_backend())")

    done = kpool("run", ".", "--inplace", cwd=tmp_path)
    assert "4 passed, 1 failed" in done.stdout and "the local module won" in done.stdout
    assert printed(tmp_path / "plain/a.ipynb") == "True 1.5 cycler\n"
    assert printed(tmp_path / "settings/a.ipynb") == "False 7.0 cycler\n"
    assert printed(tmp_path / "plain/c.ipynb") == "pdf\n"


def test_a_library_that_prints_or_fails_as_it_loads_is_left_to_the_notebook(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "sympy.py").write_text("print('hello from the import')")
    (site / "networkx.py").write_text("raise OSError('broken install')")
    for name in "ab":
        notebook(tmp_path / f"work/{name}.ipynb", "import sympy")
        notebook(tmp_path / f"work/{name}2.ipynb", "import networkx")
    grants = ["--read", site, "--env", f"PYTHONPATH={site}"]
    done = kpool("run", "work", "--inplace", *grants, cwd=tmp_path)
    assert printed(tmp_path / "work/a.ipynb") == "hello from the import\n"
    assert done.stdout.count("cell 1, line 1: import networkx") == 2
