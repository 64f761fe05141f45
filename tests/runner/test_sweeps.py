import pytest

from kernel_pool import Policy
from kernel_pool.runner.written import Written
from support import cell, notebook, printed, run_json, saved, statuses

COUNT = "with open('runs', 'a') as runs: runs.write('.')"


def sweep(folder, above, below, *flags, values="1,2,3", **kind):
    """What each combination printed, how often the cells above ran, and the reports."""
    default = {"sql": "SET VARIABLE n = 0", "bash": "n=0"}.get(kind.get("language"), "n = 0")
    path = notebook(folder / "a.ipynb", *above, cell(default, "parameters"), *below, **kind)
    (folder / "runs").write_text("")
    _, reports = run_json(path.name, "--matrix", f"n={values}", "-o", "out", *flags, cwd=folder)
    outputs = [printed(folder / "out" / f"a.n={n}.ipynb") for n in values.split(",")]
    return outputs, len((folder / "runs").read_text()), reports


def notes(reports):
    return " ".join(note for report in reports.values() for note in report["notes"])


@pytest.mark.parametrize("jobs", [1, 2])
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


@pytest.mark.parametrize(
    ("above", "different"),
    [
        ("SEED = random_state = 1; random.random(); numpy.random.rand()", [3, 3, 3]),
        ("numpy.random.seed(0)", [3, 1, 3]),
        ("random.seed(0); rng = numpy.random.default_rng(1)", [1, 3, 1]),
        ("import helper; helper.prepare()", [1, 3, 3]),
    ],
)
def test_only_seeded_generators_repeat_their_numbers(tmp_path, above, different):
    (tmp_path / "helper.py").write_text("import random\ndef prepare(): random.seed(0)")
    cells = [f"import random, numpy.random\n{COUNT}\nrng = numpy.random.default_rng()\n{above}"]
    below = "print(random.random(), numpy.random.rand(), rng.random())"
    outputs, runs, _ = sweep(tmp_path, cells, [below])
    columns = zip(*map(str.split, outputs), strict=True)
    assert runs == 1 and [len(set(column)) for column in columns] == different


@pytest.mark.parametrize(
    ("above", "below", "why"),
    [
        (
            "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1, 'w'); pool.submit(int).result()",
            "print(pool.submit(int, n).result())",
            "would lose the thread 'w_0'",
        ),
        ("log = open('log', 'w')", "print(n)", "log open for writing"),
        (
            "import tempfile; up = tempfile.mkdtemp()",
            "open(f'{up}/a', 'x'); print(n)",
            "private folders",
        ),
        ("import os", "os.mkdir(os.path.expanduser('~/a')); print(n)", "mentions 'expanduser'"),
        ("import random; mine = random.Random()", "print(n)", "mentions 'Random()'"),
        (
            "open('data', 'w').close()",
            "print(n, file=open('data', 'a'), flush=True); print(open('data').read(), end='')",
            "made data, which has changed",
        ),
        (
            "import os, shutil; shutil.rmtree('work', True); os.mkdir('work')",
            "os.mkdir('work/a'); print(n)",
            "mention 'rmtree'",
        ),
        ("import os, uuid; run = uuid.uuid4().hex", "os.mkdir(run); print(n)", "found a file"),
    ],
    ids=["thread", "open file", "temporary", "home", "generator", "file", "clean-up", "name"],
)
def test_where_a_fork_would_differ_each_runs_on_its_own(tmp_path, above, below, why):
    outputs, runs, reports = sweep(tmp_path, [f"{COUNT}\n{above}"], [below], "-j", 1)
    assert (outputs, runs) == (["1\n", "2\n", "3\n"], 3) and why in notes(reports)


def test_what_the_run_itself_writes_is_not_the_notebook_s(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    for path in (out / "a.ipynb", tmp_path / "data"):
        path.touch()
    with open(tmp_path / "log", "w") as log:
        written = Written(Policy(workdir=tmp_path), 0, [log.fileno(), out / "a.ipynb", out])
        log.write("ok")
    (out / "b.ipynb").touch()
    assert written.changed() is None
    (tmp_path / "data").write_text("changed")
    assert written.changed() == "data"


def test_a_failure_above_fails_each_combination(tmp_path):
    _, runs, reports = sweep(tmp_path, [COUNT, "1 / 0"], ["print(n)"], "-j", 2)
    assert runs == 3 and [each["failures"][0]["cell"] for each in reports.values()] == [2, 2, 2]


def test_a_fork_that_runs_out_of_memory_runs_again_alone(tmp_path):
    above = [f"{COUNT}\ndata = bytearray(b'x') * (150 << 20)"]
    below = ["data[::4096] = bytes(len(data) >> 12); import time; time.sleep(0.3); print(n)"]
    outputs, _, reports = sweep(tmp_path, above, below, "--memory", 260, values="1,2")
    assert outputs == ["1\n", "2\n"] and "out of memory together" in notes(reports)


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
