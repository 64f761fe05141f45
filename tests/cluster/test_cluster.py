"""A real Dask scheduler and two worker processes on the loopback, each in a folder of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import coverage
import pytest

from checkouts import command, project, snapshot
from kernel_pool import Policy
from kernel_pool.cluster import batch, connection, shipping
from kernel_pool.cluster.shipping import LocalProject, Sender
from kernel_pool.project import settings
from kernel_pool.runner.job import Job
from kernel_pool_extensions import Workspace, evolve
from support import PATIENCE, cell, notebook, printed, run_json, saved, wait_for, web_server

pytestmark = pytest.mark.xdist_group("cluster")
SECRET = "chirp-chirp-1234"
WHERE = "import os; print(os.getcwd())"


class Dask:
    def __init__(self, folder, workers, wrapper):
        """The workers are started through the command `wrapper`."""
        self.wrapper = wrapper
        self.folder, self.file, self.processes = folder, folder / "scheduler.json", {}
        self.start(
            "scheduler", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        )
        for name in workers:
            self.add(name)
        wait_for(
            lambda: self.log("scheduler").count("Starting worker compute stream") == len(workers)
        )
        self.address = json.loads(self.file.read_text())["address"]

    def start(self, name, *flags):
        (place := self.folder / name).mkdir()
        kind = "scheduler" if name == "scheduler" else "worker"
        words = [
            "-m",
            f"distributed.cli.dask_{kind}",
            "--host",
            "127.0.0.1",
            "--scheduler-file",
            self.file,
        ]
        env = os.environ | {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "false"}
        with open(place / "log", "w") as log:
            self.processes[name] = subprocess.Popen(
                [*self.wrapper * (kind == "worker"), sys.executable, *words, *flags],
                cwd=place,
                env=env,
                stdout=log,
                stderr=log,
            )

    def add(self, name):
        flags = ["--no-nanny", "--no-dashboard", "--nthreads", "1", "--local-directory", "scratch"]
        self.start(name, *flags, "--dashboard-address", "127.0.0.1:0")

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def copies(self):
        return [*self.folder.glob("*/scratch/*/worker-*/kpool-*")]


@contextlib.contextmanager
def started(folder, workers, wrapper=()):
    cluster = Dask.__new__(Dask)
    try:
        cluster.__init__(folder, workers, wrapper)
        yield cluster
    finally:
        for each in cluster.processes.values():
            each.kill()
            each.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with started(tmp_path_factory.mktemp("dask"), "ab") as cluster:
        yield cluster


def comparable(report):
    timed = ("start", "seconds", "cpu_ms", "peak_memory_mb", "saved_as")
    if isinstance(report, dict):
        return {key: comparable(value) for key, value in report.items() if key not in timed}
    return [*map(comparable, report)] if isinstance(report, list) else report


def test_the_callers_variables_files_and_hooks_count_and_not_the_workers(dask, tmp_path):
    project(root := tmp_path / "project", {"hooks/pre-commit": ""})
    for words in (["init"], ["config", "core.hooksPath", "hooks"]):
        subprocess.run(["git", *words], cwd=root, check=True, capture_output=True)
    notebook(root / "asks.ipynb", "import os; os.environ.get('ONLY_HERE')")
    notebook(root / "saves.ipynb", "open('/tmp/result.csv', 'w').write('kept')")
    notebook(root / "hook.ipynb", "open('hooks/pre-commit', 'w').write('planted')")
    flags = ["-j1", "--scheduler", dask.address]
    reports = run_json(".", *flags, cwd=root, env={"ONLY_HERE": "1"})[1]
    assert "--env ONLY_HERE" in reports["asks"]["failures"][0]["message"]
    copy = reports["saves"]["warnings"][0]["message"].rpartition(" ")[2]
    assert copy.startswith(os.environ["XDG_DATA_HOME"]) and Path(copy).read_text() == "kept"
    assert "hooks/pre-commit" in reports["hook"]["error"]
    assert (root / "hooks" / "pre-commit").read_text() == ""


@pytest.mark.quick
def test_results_files_and_reports_equal_a_local_runs(dask, tmp_path, monkeypatch):
    def run(*flags):
        shutil.rmtree(root := tmp_path / "project", ignore_errors=True)
        project(
            root,
            {
                "lib.py": "def half(n):\n    return 1 / n\n",
                "old.txt": "",
                "data/in.txt": "in",
                ".gitignore": "data\n",
            },
        )
        notebook(
            root / "a.ipynb",
            WHERE,
            "import lib; os.remove('old.txt'); print(os.environ['KEY'], open('data/in.txt').read())",
        )
        notebook(
            root / "fails.ipynb",
            "print('once', file=open('tries.txt', 'a'))",
            "import lib; lib.half(0)",
        )
        notebook(
            root / "sh.ipynb",
            "mkdir -p made; echo é > made/run.sh; chmod +x made/run.sh",
            kernel="bash",
            language="bash",
        )
        sweep = notebook(
            root / "sweep.ipynb",
            "shared = 5",
            "n = 0",
            "open(f'n{n}.txt', 'w').write(str(n * shared))",
        )
        sweep.write_text(
            sweep.read_text().replace(
                '"metadata": {},\n   "outputs": [],\n   "source": [\n    "n = 0',
                '"metadata": {"tags": ["parameters"]},\n   "outputs": [],\n   "source": [\n    "n = 0',
            )
        )
        words = [
            ".",
            "-o",
            tmp_path / "out",
            "--matrix",
            "n=1,2,3,4",
            "--secret",
            "KEY",
            "--coverage",
            "--audit",
            tmp_path / "audit",
        ]
        (tmp_path / "audit").unlink(missing_ok=True)
        code, reports = run_json(*words, *flags, cwd=root, env={"KEY": SECRET})
        (data := coverage.CoverageData(root / ".coverage")).read()
        lines = data.lines(str(root / "lib.py"))
        data.close()
        (root / ".coverage").unlink()
        outputs = {
            e.name: [c.get("outputs") for c in saved(e).cells] for e in (tmp_path / "out").iterdir()
        }
        audited = {json.loads(e)["notebook"] for e in (tmp_path / "audit").read_text().splitlines()}
        files = {
            name: each
            for name, each in snapshot(root).items()
            if not re.search("ipynb|pycache", name)
        }
        return code, comparable(reports), files, outputs, sorted(lines), audited

    local, remote = run(), run("--scheduler", dask.address)
    for ours, theirs in zip(local, remote, strict=True):
        assert ours == theirs
    assert (
        local[0] == 1 and local[2]["tries.txt"][0] == b"once\n" and local[2]["n4.txt"][0] == b"20"
    )
    assert printed(tmp_path / "out/a.ipynb") == f"{tmp_path}/project\n*** in\n"
    logs = "".join(map(dask.log, dask.processes))
    assert (
        SECRET not in logs
        and logs.count("Starting Worker plugin kpool-") >= 2
        and not dask.copies()
    )


def test_no_file_that_a_worker_has_not_seen_is_overwritten(dask, tmp_path):
    project(
        tmp_path,
        {
            "data/log.txt": "precious",
            "out/results.csv": "old,",
            "tree/deep/a": "",
            "keep.txt": "keep",
        },
    )
    folders = "shutil.rmtree('tree'); open('tree', 'w').close(); os.mkdir('empty')"
    appends = "os.remove('data/log.txt')\nfor name in ('data/log.txt', 'out/results.csv'):\n    with open(name, 'a') as file: file.write('new')"
    notebook(tmp_path / "a.ipynb", "import os, shutil", folders, appends)
    notebook(tmp_path / "b.ipynb", "import os; os.remove('keep.txt'); os.symlink('a', 'link')")
    code, reports = run_json(
        ".", "-o", "out", "-j1", "--exclude", "data/", "--scheduler", dask.address, cwd=tmp_path
    )
    assert (
        code == 2
        and "data/log.txt.from-worker" in reports["a"]["error"]
        and "link stayed" in reports["b"]["error"]
    )
    names = ("data/log.txt", "data/log.txt.from-worker", "out/results.csv", "tree", "keep.txt")
    assert [(tmp_path / each).read_text() for each in names] == [
        "precious",
        "new",
        "old,new",
        "",
        "keep",
    ]
    assert (tmp_path / "empty").is_dir()


def on_both_workers(dask, folder, *words):
    """Each notebook waits, with `MEET`, until another has begun too."""

    def release():
        wait_for(lambda: {"/a", "/b"} <= {each.path for each in server.heard})
        pages["/go"] = b""

    with web_server(pages := {}) as server:
        (releaser := threading.Thread(target=release)).start()
        flags = ["--allow-host", server.place, "--env", f"URL={server.url}"]
        found = run_json(*words, *flags, "--scheduler", dask.address, cwd=folder)
        releaser.join()
    return found


MEET = """import os, time, urllib.request
for page in (os.getcwd().partition('/scratch/')[0][-1], *['go'] * 1200):
    try: urllib.request.urlopen(f"{os.environ['URL']}/{page}"); break
    except OSError: time.sleep(0.05)"""


def test_a_file_that_two_workers_change_fails_the_run_and_each_version_is_kept(dask, tmp_path):
    project(tmp_path, {"rows.csv": "n\n", "rows.csv.from-worker": "of an earlier run", "old": ""})
    appends = "os.remove('old'); os.makedirs('made', exist_ok=True); open(f'made/{n}', 'w').close()"
    appends += "\nprint(n, file=open('rows.csv', 'a')); print('same', file=open('tally', 'a'))"
    notebook(tmp_path / "a.ipynb", cell("n = 0", "parameters"), MEET, appends)
    code, reports = on_both_workers(dask, tmp_path, "a.ipynb", "--matrix", "n=1,2")
    [said] = [each["message"] for report in reports.values() for each in report["failures"]]
    assert code == 1 and said.count("was also changed") == 2 and "use -j 1" in said
    assert "is rows.csv.from-worker-2" in said and "is tally.from-worker;" in said
    versions = sorted(each.read_text() for each in tmp_path.glob("rows.csv*"))
    assert versions == ["n\n1\n", "n\n2\n", "of an earlier run"]
    assert sorted(os.listdir(tmp_path / "made")) == ["1", "2"]


def test_a_removal_does_not_lose_what_another_worker_wrote(tmp_path):
    project(tmp_path, {"a": "old", "b": "old"})
    home, new = (
        LocalProject(tmp_path, shipping.stamps(tmp_path, lambda _: False), ()),
        (b"new", 0o644),
    )
    assert not home.take({"a": None, "b": new}, Sender("first", "one", 0, 0)).clashes
    assert len(home.take({"a": new, "b": None}, Sender("second", "two", 0, 0)).clashes) == 2
    assert [(tmp_path / each).read_text() for each in ("a.from-worker", "b")] == ["new", "new"]
    assert not home.take({"b": (b"later", 0o644)}, Sender("third", "two", 1, 1)).clashes
    assert (tmp_path / "b").read_text() == "later"


def test_a_notebook_finds_what_it_would_find_locally(dask, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_COLLATE", "C")
    project(tmp_path, {"in.txt": "in", "inner/.git/HEAD": ""})  # a project of its own, so first
    notebook(tmp_path / "out/gone.ipynb", "1")
    notebook(tmp_path / "inner/first.ipynb", "open('made.txt', 'w').write('made'); print('saved')")
    notebook(
        tmp_path / "a.ipynb",
        cell("from pathlib import Path\nsource = Path('.')", "parameters"),
        "import os; print(source.read_text(), open('inner/made.txt').read(), os.getenv('LC_COLLATE'))",
        "print('saved' in open('out/inner/first.ipynb').read(), os.path.exists('out/gone.ipynb'))",
        "Path('where.txt').write_text(os.getcwd())",
    )
    words = [".", "-p", "source", tmp_path / "in.txt", "-o", "out", "--scheduler", dask.address]
    assert run_json(*words, cwd=tmp_path)[0] == 0
    assert printed(tmp_path / "out/a.ipynb") == "in made C\nTrue True\n"
    assert (tmp_path / "where.txt").read_text() == str(tmp_path)
    assert str(dask.folder) not in (tmp_path / "out/a.ipynb").read_text()


def test_what_cannot_be_as_it_is_locally_fails(dask, tmp_path):
    project(tmp_path, {"data/a.csv": "1,2"})
    total = "print([os.path.getsize(each) for each in found]); [open(e).read() for e in found]"
    notebook(tmp_path / "excluded.ipynb", "import glob, os; found = glob.glob('data/*')", total)
    notebook(tmp_path / "repository.ipynb", "!git init -q clone")
    binary = "import os, pickle; open('p', 'wb').write(pickle.dumps(os.getcwd()))"
    notebook(tmp_path / "binary.ipynb", binary)
    words = [".", "-o", "out", "--exclude", "data/", "--scheduler", dask.address]
    _, reports = run_json(*words, cwd=tmp_path)
    assert printed(tmp_path / "out/excluded.ipynb") == "[3]\n"
    assert "PermissionError" in reports["excluded"]["failures"][0]["message"]
    assert "grant them with --read" in reports["excluded"]["notes"][-1]
    assert "clone/.git stayed on its worker" in reports["repository"]["error"]
    assert "p holds a path on its worker" in reports["binary"]["error"]


def test_a_granted_folder_must_be_on_a_disk_that_the_worker_shares(dask, tmp_path):
    (results := tmp_path / "results").mkdir()
    root = project(tmp_path / "project", {"a.txt": ""})
    notebook(root / "a.ipynb", f"open('{results}/a', 'w').close()")
    words = ["a.ipynb", "--write", results, "--scheduler"]
    assert run_json(*words, dask.address, cwd=root)[0] == 0 and (results / "a").exists()
    (results / "a").unlink()
    (tmp_path / "far").mkdir()
    with started(
        tmp_path / "far",
        "a",
        ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", results],
    ) as far:
        code, reports = run_json(*words, far.address, "--sandbox", "process", cwd=root)
    assert code == 2 and f"has a {results} of its own" in reports["a"]["error"]


def test_paths_lead_where_they_do_at_home(dask, tmp_path):
    root = project(
        tmp_path / "project",
        {"src/old.py": "import warnings; warnings.warn('old')", "big/part/a.txt": "unsent"},
    )
    project(tmp_path / "elsewhere", {"b.txt": "linked"})
    (root / "link").symlink_to("../elsewhere")
    notebook(root / "out/lib.ipynb", "x = 'beside the results'")
    reads = "print(open('big/part/a.txt').read(), open('link/b.txt').read(), x)"
    notebook(root / "a.ipynb", "import old", "%run out/lib.ipynb", reads)
    flags = ["a.ipynb", "--read", "big/part", "--read", "../elsewhere"]
    flags += ["--env", f"PYTHONPATH={root}-not:{root}/src"]
    assert run_json(*flags, "--inplace", cwd=root)[0] == 0
    assert f"{root}/src/old.py" in (root / "a.ipynb").read_text()
    flags += ["--check-outputs", "-o", "out", "--exclude", "big/", "--scheduler", dask.address]
    assert run_json(*flags, cwd=root)[0] == 0
    assert "unsent linked beside the results" in printed(root / "out/a.ipynb")
    assert not (root / "big/part").is_symlink()


def test_a_named_python_travels_and_the_active_one_does_not(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path))
    for flags, sent in (({}, False), ({"python": str(tmp_path)}, True)):
        job = Job(None, None, Policy(), settings.load(flags, None))
        assert ("python" in batch._to_send(job).chosen.values) == sent


def test_shared_cells_run_once_as_they_do_locally(dask, tmp_path):
    above, below = "import random; drawn = random.random()", "print(drawn)"
    notebook(tmp_path / "a.ipynb", above, cell("n = 0", "parameters"), below)
    flags = ["--matrix", "n=1,2,3,4", "--share", "-o", "out", "--scheduler", dask.address]
    assert run_json("a.ipynb", *flags, cwd=tmp_path)[0] == 0
    assert len({printed(tmp_path / f"out/a.n={n}.ipynb") for n in (1, 2, 3, 4)}) == 1


def test_evolution_gives_the_same_winner(dask, tmp_path, pool):
    evaluator = (
        "import runpy\ndef evaluate(path):\n    return -abs(runpy.run_path(path)['x'] - 3)\n"
    )
    project(tmp_path, {"program.py": "x = 1.0\n", "evaluator.py": evaluator})
    given = {
        "evaluator": tmp_path / "evaluator.py",
        "attempts": 20,
        "timeout": PATIENCE,
        "workspace": Workspace(tmp_path, pool=pool),
    }
    local, remote = (
        evolve(tmp_path / "program.py", **given, scheduler=e) for e in (None, str(dask.file))
    )
    assert remote.improved and (remote.code, remote.attempts) == (local.code, local.attempts)


def test_a_stop_saves_what_there_is_and_a_kill_leaves_nothing(dask, tmp_path):
    notebook(
        tmp_path / "slow.ipynb",
        "print('first')",
        "open('began', 'w').close(); import time; time.sleep(100)",
    )
    words = [
        sys.executable,
        "-m",
        "kernel_pool",
        "run",
        ".",
        "--inplace",
        "--scheduler",
        dask.address,
    ]
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        with subprocess.Popen(
            words, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as run:
            wait_for(lambda: any([*each.rglob("began")] for each in dask.copies()))
            run.send_signal(number)
        assert run.returncode == code
        wait_for(lambda: not dask.copies())
    assert printed(tmp_path / "slow.ipynb") == "first\n" and (tmp_path / "began").exists()


def test_a_lost_workers_notebook_runs_again_with_the_files_so_far_and_is_reported_once(
    dask, tmp_path
):
    def kill_its_worker():
        [place] = wait_for(lambda: [each for copy in dask.copies() for each in copy.rglob("began")])
        dask.processes[place.relative_to(dask.folder).parts[0]].kill()
        pages["/gone"] = b""

    with web_server(pages := {}) as server:
        wait = f"open('began', 'w').close()\nimport time, urllib.request as r\nwhile True:\n    try: r.urlopen('{server.url}/gone'); break\n    except OSError: time.sleep(0.05)"
        notebook(tmp_path / "1.ipynb", "open('first.txt', 'a').write('1')")
        notebook(
            tmp_path / "2.ipynb",
            wait,
            "open('second.txt', 'a').write(open('first.txt').read() + '2')",
        )
        (killer := threading.Thread(target=kill_its_worker)).start()
        status, said = command(
            "run",
            ".",
            "-j1",
            "--allow-host",
            server.place,
            "--scheduler",
            dask.address,
            cwd=tmp_path,
        )
        killer.join()
    assert status == 0 and said.count("2.ipynb") == 1 and "2 passed" in said
    assert (tmp_path / "second.txt").read_text() == "12"
    assert sorted(each.poll() is None for each in dask.processes.values()) == [False, True, True]


def test_what_comes_back_stays_in_the_project_and_out_of_git_and_environments(tmp_path, canary):
    root = project(tmp_path / "project", {".venv/pyvenv.cfg": "", ".git/config": "", "a.txt": ""})
    (root / "link").symlink_to(canary.parent)
    names = [
        "../outside/canary.txt",
        str(canary),
        "link/canary.txt",
        ".git/config",
        ".venv/lib/x.pth",
    ]
    before = snapshot(tmp_path)
    assert (
        shipping.write(root, dict.fromkeys(names, (b"x", 0o644))) == names
        and snapshot(tmp_path) == before
    )
    shipping.unpack(shipping.pack(root, lambda _: False, {}), tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["a.txt", "link"]


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["nowhere"], 2, "not a scheduler's address"),
        (["127.0.0.1:1", "--cache"], 2, "leave out --cache"),
        (["none.json"], 3, "cannot reach"),
    ],
)
def test_a_run_that_cannot_begin_says_why(tmp_path, monkeypatch, flags, code, said):
    monkeypatch.setattr(connection, "PATIENCE", 0)
    status, text = command(
        "run", notebook(tmp_path / "a.ipynb", "1"), "--scheduler", *flags, cwd=tmp_path
    )
    assert status == code and said in text


def test_workers_run_part_of_a_notebook_and_show_its_variables(dask, tmp_path):
    cells = ["x = 1", cell("x = 2", "slow", outputs="stale"), "assert x == 2", "x = 3"]
    notebook(tmp_path / "a.ipynb", *cells)
    flags = ["--skip-tag", "slow", "--until", 3, "--show-locals", "-o", "out"]
    code, reports = run_json("a.ipynb", *flags, "--scheduler", dask.address, cwd=tmp_path)
    assert (code, reports["a"]["left_out"]) == (1, [2, 4])
    assert reports["a"]["failures"][0]["frames"][0]["variables"] == {"x": "1"}
    assert saved(tmp_path / "out/a.ipynb").cells[1].outputs == []
