"""Writes 35 notebooks shaped like a tutorial repository: 600 cells, a third on the science stack."""

import random

from nbformat import v4, write

NOTEBOOKS = 35
CELLS = 600

LESSONS = [
    "total = sum(n * n for n in range({n}_000))\nprint('sum of squares:', total)",
    "words = 'the quick brown fox jumps over the lazy dog'.split() * {n}\nsorted(set(words))",
    "from collections import Counter\nCounter('mississippi' * {n}).most_common(3)",
    "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n\n\n[fib(n) for n in range(21)]",
    "for n in range({n}):\n    print(f'{{n:3d}} {{n ** 2:5d}} {{n ** 0.5:8.3f}}')",
    "import json\nprint(json.dumps({{'n': {n}, 'odd': list(range(1, {n}, 2))}}, indent=2))",
    "import re\nre.findall(r'\\b\\w{{4}}\\b', 'some text with four long words in each line ' * {n})[:8]",
    "from dataclasses import dataclass\n\n\n@dataclass\nclass Point:\n    x: int\n    y: int\n\n\nPoint({n}, 2)",
    "try:\n    int('{n}x')\nexcept ValueError as error:\n    print(error)",
    "import itertools\nlist(itertools.islice(itertools.permutations(range(5)), {n}))",
    "primes = [n for n in range(2, {n}00) if all(n % d for d in range(2, int(n ** 0.5) + 1))]\nlen(primes)",
    "import datetime\ndatetime.date(2020, 1, 1) + datetime.timedelta(days={n})",
    "from IPython.display import Markdown\nMarkdown('**Exercise {n}**: try it yourself.')",
    "import random\nrandom.seed({n})\nvalues = [random.random() for _ in range(50_000)]\nsorted(values)[:3]",
]

# For each library: how a notebook imports it, and cells that use it.
SCIENCE = {
    "numpy": (
        "import numpy as np\nrng = np.random.default_rng(0)",
        [
            "a = rng.normal(size=({n}0, {n}0))\n(a @ a.T).trace().round(2)",
            "x = np.linspace(0, {n}, 12)\nnp.sin(x).round(3)",
            "np.sort(rng.integers(0, 100, 200_000))[::{n}000]",
        ],
    ),
    "pandas": (
        "import pandas as pd\n"
        "df = pd.DataFrame({'key': rng.choice(list('abcde'), 20_000), 'x': rng.normal(size=20_000)})",
        [
            "df.head({n})",
            "df.groupby('key')['x'].agg(['mean', 'std', 'count'])",
            "df.assign(y=df.x.rolling({n}).mean()).describe()",
        ],
    ),
    "pyplot": (
        "%matplotlib inline\nimport matplotlib.pyplot as plt",
        [
            "x = np.linspace(0, {n}, 200)\nplt.plot(x, np.sin(x))\nplt.title('A wave');",
            "plt.hist(rng.normal(size=2000), bins={n});",
        ],
    ),
    "scipy": (
        "from scipy import stats",
        ["stats.ttest_ind(rng.normal(size={n}0), rng.normal(size={n}0)).pvalue"],
    ),
    "sklearn": (
        "from sklearn.linear_model import LogisticRegression\n"
        "from sklearn.model_selection import cross_val_score",
        [
            "X = rng.normal(size=({n}0, 4))\n"
            "cross_val_score(LogisticRegression(), X, X[:, 0] > 0).mean()"
        ],
    ),
}
# Real repositories do not import the same libraries in every notebook.
MIXES = [
    "numpy pyplot",
    "numpy pandas",
    "numpy pandas pyplot",
    "numpy pyplot scipy",
    "numpy pandas pyplot",
    "numpy pandas pyplot sklearn",
]


def write_all(folder, count=NOTEBOOKS):
    choose = random.Random(1)
    for index in range(count):
        size = CELLS // NOTEBOOKS + (index < CELLS % NOTEBOOKS)
        sources, lessons = [], LESSONS
        if index % 3 == 0:
            libraries = [SCIENCE[name] for name in MIXES[index // 3 % len(MIXES)].split()]
            sources = ["\n".join(imports for imports, _ in libraries)]
            lessons = [cell for _, cells in libraries for cell in cells]
        while len(sources) < size:
            sources.append(choose.choice(lessons).format(n=choose.randint(10, 40)))
        notebook = v4.new_notebook(cells=[v4.new_markdown_cell(f"# Lesson {index + 1}")])
        notebook.cells += [v4.new_code_cell(source) for source in sources]
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        write(notebook, folder / f"lesson-{index + 1:02}.ipynb")
