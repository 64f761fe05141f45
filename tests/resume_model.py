"""Makes random edits to a notebook and its project, and compares each resumed run with a clean one.

The clean run is on a copy of the project, in a new session, and uses only `Session.run`.
"""

import os
import random
import shutil

from support import cell, notebook, with_streams_joined

TOP = """\
import concurrent.futures, itertools, os, pathlib, random, shutil, subprocess, sys, tempfile
items = [0]; alias = items; table = {'items': items}
counter = itertools.count()
def squares():
    for n in itertools.count():
        yield n * n + len(items)
lazy = squares()
random.seed(1)
pool = concurrent.futures.ThreadPoolExecutor(2)
scratch = open(os.path.join(tempfile.gettempdir(), 'scratch'), 'w+', buffering=1)"""

# Each has a number at {n}. Those that end what can be kept are rarer, or little would be.
USUAL = [
    "alias.append({n}); print(items)",
    "table['items'][0] += {n}; table",
    "items = [{n}]; print(alias, items)",
    "print(next(lazy), next(counter) + {n})",
    "random.seed({n})",
    "print(random.random(), {n})",
    "list(pool.map(lambda each: each + len(alias), range({n} % 5)))",
    "pool.submit(lambda: alias.append(open('data/a.txt').read())).result(); alias",
    "print({n}, file=scratch); scratch.tell()",
    "with open(os.path.expanduser('~/notes'), 'a') as f: f.write('{n}')",
    "d = pathlib.Path(tempfile.gettempdir(), 'made{k}'); print(d.exists()); d.mkdir(exist_ok=True)",
    "print(open('data/a.txt').read(), {n})",
    "alias.append(os.path.exists('data/maybe.txt') and os.path.getsize('data/maybe.txt')); alias",
    "print(sorted(os.listdir('data')))",
    "import helper; alias.append(helper.value({n})); alias",
    "subprocess.run(['cat', 'data/b.txt'], capture_output=True, text=True).stdout",
    "alias.append(subprocess.check_output([sys.executable, '-BSI', 'script.py'])); alias",
    "pathlib.Path('out{k}.txt').write_text(repr(alias))",
    "shutil.copy('data/b.txt', 'copy{k}.txt')",
    "print([p.read_text() for p in map(pathlib.Path, ['out{k}.txt']) if p.exists()])",
]
RARE = [
    "with open('log.txt', 'a') as f: f.write('{n} ')",
    "subprocess.run('echo {n} >> log.txt', shell=True).returncode",
    "p = pathlib.Path('data/b.txt'); p.write_text(p.read_text()[-20:] + '{n}')",
    "pathlib.Path('out{k}.txt').unlink(missing_ok=True)",
    "pathlib.Path('data/made{k}').touch()",
    "late = open('late.txt', 'w', buffering=1)",
    "'late' in globals() and print({n}, file=late)",
    "with open('data/a.txt', 'r+') as f: f.write('{k}')",
]
FAILING = "alias.append('failed'); raise ValueError({n})"
PROBE = """\
home, tmp = pathlib.Path.home(), pathlib.Path(tempfile.gettempdir())
found = [*home.glob('notes'), *tmp.glob('scratch'), *tmp.glob('made*')]
print(sorted((p.name, p.is_file() and p.read_text()) for p in found), items, alias, table)
print(next(counter), next(lazy), random.random(), pool.submit(len, alias).result())"""


class Model:
    def __init__(self, open_session, folder, seed):
        """`open_session(workdir=...)` gives a new session."""
        self.random, self.open_session = random.Random(seed), open_session
        self.project, self.copy = folder / "project", folder / "copy"
        (self.project / "data").mkdir(parents=True)
        self.copy.mkdir()
        for name in ("data/a.txt", "data/b.txt", "helper.py", "script.py"):
            self.write(name)
        self.cells = [self.new_cell() for _ in range(6)]
        self.session = open_session(workdir=self.project)
        self.kept = self.ran = 0
        self.edits = []

    def step(self):
        self.edits.append(self.edit())
        cells = [TOP, *self.cells]
        notebook(self.project / "a.ipynb", *map(cell, cells))
        expected = self.clean_run(cells)
        run = self.session.run_notebook(self.project / "a.ipynb")
        outputs = [brief(each.outputs) for each in run.notebook.cells[: run.kept + run.ran]]
        found = run.ok, outputs, files(self.project), self.session.run(PROBE).stdout
        for ours, clean in zip(found, expected, strict=True):
            assert ours == clean, (ours, clean, self.edits[-5:], self.cells, run)
        self.kept += run.kept
        self.ran += run.ran

    def edit(self):
        cells, draw = self.cells, self.random
        kinds = ["change"] * 4 + ["file"] * 3 + ["move", "fail", "nothing"]
        kinds += ["insert"] * (len(cells) < 12) * 2 + ["delete"] * (len(cells) > 3) * 2
        failing = [index for index, code in enumerate(cells) if "raise" in code]
        kind, index = draw.choice(kinds + ["mend"] * 12 * len(failing)), draw.randrange(len(cells))
        if kind == "change":
            cells[index] = self.new_cell()
        elif kind == "insert":
            cells.insert(index + 1, self.new_cell())
        elif kind == "delete":
            del cells[index]
        elif kind == "move":
            cells.insert(draw.randrange(len(cells)), cells.pop(index))
        elif kind == "fail":
            cells[index] = FAILING.format(n=index)
        elif kind == "mend":
            cells[failing[0]] = self.new_cell()
        elif kind == "file":
            names = ["data/a.txt", "data/b.txt", "helper.py", "script.py"]
            index = draw.choice([*names, "data/maybe.txt", "out0.txt", "copy1.txt"])
            if index not in names and (self.project / index).exists():
                (self.project / index).unlink()
            else:
                self.write(index)
        return kind, index

    def new_cell(self):
        draw = self.random
        form = draw.choice(RARE if draw.random() < 0.12 else USUAL)
        return form.replace("{n}", str(draw.randrange(100))).replace("{k}", str(draw.randrange(2)))

    def write(self, name):
        """Always with the same size, so that only the content tells."""
        n = self.random.randrange(100, 1000)
        texts = {"helper.py": f"def value(x): return x + {n}", "script.py": f"print({n})"}
        (self.project / name).write_text(texts.get(name, str(n)))

    def clean_run(self, cells):
        for each in self.copy.iterdir():
            shutil.rmtree(each) if each.is_dir() else each.unlink()
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(self.project, self.copy, dirs_exist_ok=True, ignore=skipped)
        outputs = []
        with self.open_session(workdir=self.copy) as session:
            for code in cells:
                outputs.append(brief((result := session.run(code)).outputs))
                if not result.ok:
                    break
            return result.ok, outputs, files(self.copy), session.run(PROBE).stdout


def brief(outputs):
    return [
        (each.get("text"), each.get("data"), each.get("execution_count"), each.get("evalue"))
        for each in with_streams_joined(outputs)
    ]


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {os.path.relpath(p, folder): p.is_file() and p.read_text() for p in found}
