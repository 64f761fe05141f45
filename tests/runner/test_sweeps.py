import random

import pytest

from support import cell, notebook, printed, run_json, saved, statuses

COUNT = "with open('runs', 'a') as runs: runs.write('.')"


def sweep(folder, above, below, *flags, values="1,2,3", share=("--share",), **kind):
    """What each combination printed, how often the cells above ran, and the reports."""
    default = {"sql": "SET VARIABLE n = 0", "bash": "n=0"}.get(kind.get("language"), "n = 0")
    path = notebook(folder / "a.ipynb", *above, cell(default, "parameters"), *below, **kind)
    (folder / "runs").write_text("")
    words = [path.name, "--matrix", f"n={values}", "-o", "out", *share, *flags]
    _, reports = run_json(*words, cwd=folder)
    outputs = [printed(folder / "out" / f"a.n={n}.ipynb") for n in values.split(",")]
    return outputs, len((folder / "runs").read_text()), reports


def notes(reports):
    return " ".join(note for report in reports.values() for note in report["notes"])


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.quick
def test_forks_give_what_separate_runs_give(tmp_path, jobs):
    above = [
        COUNT + "\nimport random, os; random.seed(1); seen = []; print(random.random())",
        "handle = display('before', display_id='shown')\n!false",
        "%%bash\necho from bash",
        "%%sql\nCREATE TABLE t AS SELECT 1 AS a",
    ]
    below = [
        "seen.append(n); handle.update(n); print(seen, random.random(), len(In)); _i1[:4]",
        "%%sql -i n\nINSERT INTO t SELECT getvariable('n'); FROM t",
        "assert n != 2",
        "print('the end')",
    ]
    found = []
    for flags, runs in (([], 1), (["--separate"], 3)):
        _, count, reports = sweep(tmp_path, above, below, "-j", jobs, "--audit", "log", *flags)
        assert count == runs and not notes(reports)
        cells = [saved(tmp_path / "out" / f"a.n={n}.ipynb").cells for n in (1, 2, 3)]
        told = {
            name: [each[key] for key in ("status", "failures", "warnings")]
            for name, each in reports.items()
        }
        found.append((told, [[{**one, "id": 0} for one in each] for each in cells]))
    assert found[0] == found[1]
    assert statuses(reports) == {"a[n=1]": "passed", "a[n=2]": "failed", "a[n=3]": "passed"}


def test_by_default_each_combination_runs_every_cell_and_has_its_libraries_preloaded(tmp_path):
    notebook(tmp_path / "setup.ipynb", "import random; random.seed(0)")
    above = [
        "import gc, numpy, os, uuid",
        "%run setup.ipynb",
        f"{COUNT}\nrun = f'r/{{uuid.uuid4()}}'",
    ]
    below = [
        "os.makedirs(run); open(f'{run}/result', 'w').write(str(n))",
        "print(random.random(), id(numpy) not in map(id, gc.get_objects()))",  # a template's own
    ]
    outputs, runs, _ = sweep(tmp_path, above, below, share=())
    assert (outputs, runs) == ([f"{random.Random(0).random()} True\n"] * 3, 3)
    assert sorted(each.read_text() for each in tmp_path.glob("r/*/result")) == ["1", "2", "3"]


GENERATORS = {  # how it is made, and whether that seeds it
    "random.Random()": False,
    "random.Random(1)": True,
    "after(random.Random(1), lambda g: g.seed())": False,
    "after(random.Random(), lambda g: g.setstate(random.Random(1).getstate()))": True,
    "after(random.Random(), lambda g: (s := g.getstate(), g.seed(1), g.setstate(s)))": False,
    "copy.deepcopy(random.Random())": False,
    "copy.deepcopy(random.Random(1))": True,
    "r.default_rng()": False,
    "r.default_rng(1)": True,
    "r.default_rng(3**75)": True,
    "r.default_rng().spawn(1)[0]": False,
    "r.Generator(r.Philox())": False,
    "r.Generator(r.SFC64(1))": True,
    "r.Generator(r.PCG64(1).jumped())": True,
    "r.Generator(r.PCG64().jumped())": False,
    "copy.deepcopy(r.default_rng())": False,
    "copy.deepcopy(r.default_rng(1))": True,
    "r.RandomState()": False,
    "r.RandomState(1)": True,
    "after(r.RandomState(1), lambda g: g.seed())": False,
    "after(r.RandomState(), lambda g: g.set_state(r.RandomState(1).get_state()))": True,
    "after(r.RandomState(), lambda g: (s := g.get_state(), g.seed(1), g.set_state(s)))": False,
    "copy.deepcopy(r.RandomState(1))": True,
}


def columns(outputs):
    return list(zip(*map(str.split, outputs), strict=True))


def test_only_seeded_generators_repeat_their_numbers(tmp_path):
    above = [
        f"import copy, random, numpy.random as r\n{COUNT}\ndef after(g, do): do(g); return g",
        f"made = [{', '.join(GENERATORS)}]; [g.random() for g in made]",
        "odd = r.RandomState(); odd.normal(); parent = r.default_rng()",
        "twins = [parent, copy.deepcopy(parent)]; shown = r.SeedSequence(); seed = shown.entropy",
    ]
    below = [
        "print(*(g.random() for g in made), odd.normal(), parent.spawn(1)[0].random())",
        "assert twins[0].random() == twins[1].random() and shown.entropy == seed",
    ]
    outputs, runs, reports = sweep(tmp_path, above, below)
    [alone], *_ = sweep(tmp_path, above, below, values="1")
    assert runs == 1 and set(statuses(reports).values()) == {"passed"}
    expected = {**GENERATORS, "in reserve": False, "spawned later": False}
    for name, numbers, own in zip(expected, columns(outputs), alone.split(), strict=True):
        assert numbers == (own,) * 3 if expected[name] else len(set(numbers)) == 3, name


@pytest.mark.parametrize(
    ("above", "different"),
    [
        ("def seed(n): pass\nseed(0); random.random(); numpy.random.rand()", [3, 3]),
        ("%run setup.ipynb", [1, 3]),
        ("import sys; sys.path.append('site-packages'); import package", [3, 1]),
    ],
)
def test_a_global_generator_is_seeded_wherever_that_is_done(tmp_path, above, different):
    notebook(tmp_path / "setup.ipynb", "import random; random.seed(0)")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/package.py").write_text("from numpy.random import seed as s; s(0)")
    cells = [f"{COUNT}\nimport random, numpy.random", above]  # after `open`, nothing is preloaded
    outputs, runs, _ = sweep(tmp_path, cells, ["print(random.random(), numpy.random.rand())"])
    assert runs == 1 and [len(set(column)) for column in columns(outputs)] == different


@pytest.mark.parametrize(
    ("above", "different"), [("SELECT random()", 3), ("SELECT setseed(.5)", 1)]
)
def test_duckdb_repeats_its_numbers_only_after_setseed(tmp_path, above, different):
    above = [COUNT, f"%%sql\n{above}; SELECT random()"]
    below = ["%%sql -o drawn\nSELECT random() AS a, uuid()::TEXT AS b", "print(*drawn.iloc[0])"]
    outputs, runs, _ = sweep(tmp_path, above, below)
    assert runs == 1 and len({*columns(outputs)[0]}) == different
    separate, *_ = sweep(tmp_path, above, below, values="1,2", share=())
    for shared, own in zip(columns(outputs), columns(separate), strict=True):
        assert set(shared) == set(own) if len(set(own)) == 1 else len(set(shared)) == 3


def test_a_shell_that_has_seeded_random_runs_on_its_own(tmp_path):
    (tmp_path / "seed.sh").write_text("RANDOM=7")
    above, below = ["printf . >> runs; . ./seed.sh"], ["echo $RANDOM $RANDOM"]
    outputs, runs, reports = sweep(tmp_path, above, below, kernel="bash", language="bash")
    assert (len(set(outputs)), runs) == (1, 3) and "cells use RANDOM" in notes(reports)


@pytest.mark.parametrize(
    ("above", "below", "why"),
    [
        (
            "import subprocess; child = subprocess.Popen(['sleep', '600'])",
            "print(child.poll(), n); child.kill()",
            "would lose the child process 'sleep'",
        ),
        ("log = open('log', 'w')", "print(n)", "log open for writing"),
        (
            "import tempfile; up = tempfile.mkdtemp()",
            "open(f'{up}/a', 'x'); print(n)",
            "private folders",
        ),
        ("%atomic on", "print(n)", "%checkpoint or %atomic"),
    ],
    ids=["child", "open file", "temporary", "atomic"],
)
def test_where_a_fork_would_differ_each_runs_on_its_own(tmp_path, above, below, why):
    outputs, runs, reports = sweep(tmp_path, [COUNT, above], [below], "-j", 1)
    assert [each.split()[-1] for each in outputs] == ["1", "2", "3"]
    assert runs == 3 and why in notes(reports)


def test_the_shared_cells_threads_are_in_each_combination(tmp_path):
    above = (
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int).result()"
    )
    outputs, runs, _ = sweep(tmp_path, [COUNT, above], ["print(pool.submit(int, n).result())"])
    assert ([each.split()[-1] for each in outputs], runs) == (["1", "2", "3"], 1)


RUN = "import atexit, os, subprocess, time, uuid; run = f'runs-{uuid.uuid4()}'; os.mkdir(run)"
BOTH_BEGIN = """open(f'{run}/began-{n}', 'w').close()
while len(os.listdir(run)) < 2: time.sleep(0.01)"""


@pytest.mark.parametrize(
    ("below", "jobs", "said"),
    [
        (["open(f'{run}/r', 'w').write(str(n))"], 1, "/r, and so did the combination n=1"),
        ([BOTH_BEGIN, "!echo {n} >> {run}/r"], 2, "/r, and so did the combination n="),
        (["open('part' + str(n), 'w'); os.replace(f'part{n}', f'{run}/r')"], 1, "/r, and so did"),
        (["import tempfile; open(f'{tempfile.gettempdir()}/r', 'w')"], 1, "tmp/r, and so did"),
        (["%%sql\nCOPY (SELECT 1) TO 'r.csv'"], 1, "r.csv, and so did"),
        ([BOTH_BEGIN, "atexit.register(open, f'{run}/r', 'w')"], 2, "/r, and so did"),
        (["os.path.exists(f'{run}/r') or open(f'{run}/r', 'w')"], 1, "/r, which the combination"),
        (["open(f'{run}/{n}', 'w'); os.listdir(run)"], 1, "which the combination n=1 listed"),
    ],
    ids=["write", "at once", "move", "temporary", "sql", "exit", "skip", "list"],
)
def test_combinations_that_use_one_file_fail(tmp_path, below, jobs, said):
    _, _, reports = sweep(tmp_path, [RUN], below, "-j", jobs, values="1,2")
    [message] = [
        f["message"] for r in reports.values() for f in r["failures"] if f["kind"] == "clash"
    ]
    assert said in message and message.endswith("or leave out --share")


def test_combinations_with_files_of_their_own_pass(tmp_path):
    above = [RUN, COUNT, "with open('data', 'w') as file: file.write('shared')"]
    above += [
        "import sqlite3; (db := sqlite3.connect('db')).execute('CREATE TABLE t (a)'); db.close()"
    ]
    below = [
        "import matplotlib.pyplot as plt; os.makedirs(f'{run}/plots', exist_ok=True)",
        "plt.plot([n]); plt.savefig(f'{run}/plots/{n}.png'); plt.close()",
        "%%bash\necho ignored > /dev/null; cat data > $(mktemp)",
        "!cat data",
        "sqlite3.connect('db').execute('SELECT * FROM t').fetchall()",
        "%%sql\nSELECT 1",
        "atexit.register(open, f'{run}/exit-{n}', 'w');",
    ]
    outputs, runs, reports = sweep(tmp_path, above, below, "-j", 3, "--strict")
    assert (outputs, runs, notes(reports)) == (["shared"] * 3, 1, "")
    assert set(statuses(reports).values()) == {"passed"}
    assert len([*tmp_path.glob("runs-*/exit-*")]) == 3


def test_a_failure_above_fails_each_combination(tmp_path):
    _, runs, reports = sweep(tmp_path, [COUNT, "1 / 0"], ["print(n)"], "-j", 2)
    assert runs == 3 and [each["failures"][0]["cell"] for each in reports.values()] == [2, 2, 2]


def test_a_fork_that_runs_out_of_memory_says_that_it_was_shared(tmp_path):
    above = [f"{COUNT}\ndata = bytearray(b'x') * (150 << 20)"]
    below = ["data[::4096] = bytes(len(data) >> 12); import time; time.sleep(1)"]
    _, _, reports = sweep(tmp_path, above, below, "--memory", 260, values="1,2")
    assert "one limit of memory" in notes(reports)


def test_the_shared_cells_count_towards_each_notebook_s_time(tmp_path):
    nap = "import time; time.sleep(0.6)"
    _, _, reports = sweep(tmp_path, [nap], [nap], "--notebook-timeout", 1, "-j", 2, values="1,2")
    assert set(statuses(reports).values()) == {"failed"}


def test_bash_and_sql_share_too(tmp_path):
    above, below = ["printf . >> runs; total=10"], ["total=$((total + n)); echo $total"]
    outputs, runs, _ = sweep(tmp_path, above, below, kernel="bash", language="bash")
    assert (outputs, runs) == (["11\n", "12\n", "13\n"], 1)
    above = ["CREATE TABLE t AS SELECT now() AS made"]
    below = ["INSERT INTO t FROM t; SELECT count(*), min(made)::TEXT FROM t"]
    sweep(tmp_path, above, below, kernel="sql", language="sql")
    shown = {str(saved(path).cells[-1].outputs) for path in (tmp_path / "out").iterdir()}
    assert len(shown) == 1 and "execute_result" in shown.pop()
