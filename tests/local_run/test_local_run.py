"""A notebook gives what a local run would give, or fails with the cause and the remedy."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_pool as kp
from support import (
    ALL_SANDBOXES,
    available,
    by_nbclient,
    cell,
    kpool,
    notebook,
    printed,
    run_json,
    saved,
    statuses,
    tool_python,
    with_streams_joined,
)

GET = "import os; print(os.environ.get('STAGE', 'dev'))"
ASKS = {
    "get": [GET],
    "getenv": ["from os import getenv\nprint(getenv('STA' + 'GE', 'dev'))"],
    "in": ["import os\nprint(os.environ['STAGE'] if 'STAGE' in os.environ else 'dev')"],
    "copy": ["import os; env = os.environ.copy()", "print(env.get('STAGE', 'dev'))"],
    "expanded": ["import os; print(os.path.expandvars('$STAGE').replace('$STAGE', 'dev'))"],
    "module": ["import stage"],
    "script": ["%run stage.py"],
    "child": ["!python stage.py"],
    "child with variables": ["import os, subprocess\nsubprocess.run(['python', 'stage.py'], env={**os.environ});"],
    "thread": [f"import threading\nt = threading.Thread(target=lambda: exec({GET!r})); t.start(); t.join()"],
    "through a library": ["import library; print(library.setting('STAGE', 'dev'))"],
    "library's default": ["import library; library.load_defaults()", GET],
    "in a copy": ["import os; env = os.environ.copy(); print(env['STAGE'] if 'STAGE' in env else 'dev')"],
    "plain copy": ["import os; print({'STAGE': 'dev', **os.environ}['STAGE'])"],
    "prefix": ["import os; print(*[v for k, v in os.environ.items() if k.startswith('STAG')] or ['dev'])"],
    "popped": ["import os; print(os.environ.pop('STAGE', 'dev'))"],
    "worker": ["import os, joblib\nprint(*joblib.Parallel(2)([joblib.delayed(lambda: os.getenv('STAGE', 'dev'))()]))"],
    "pydantic": ["from pydantic_settings import BaseSettings\nclass S(BaseSettings): stage: str = 'dev'\nprint(S().stage)"],
    "click": ["import click\n@click.command()\n@click.option('--stage', envvar='STAGE', default='dev')\ndef main(stage): print(stage)\nmain([], standalone_mode=False)"],
    "dash c": ["import subprocess; subprocess.run(['bash', '-c', 'echo ${STAGE:-dev}']);"],
    "excused": [cell(GET, "raises-exception")],
    "bang": ["!echo ${STAGE:-dev}"],
    "sh": ["%%sh\nSTAGE=${STAGE:-dev}\necho $STAGE"],
    "system": ["import os; os.system('echo ${STAGE:-dev}');"],
    "shell script": ["!sh stage.sh"],
    "bash kernel": ['echo "${STAGE:-dev}"'],
    "bash child": ["python stage.py"],
    "deno kernel": ["console.log(Deno.env.get('STAGE') ?? 'dev')"],
    "deno process": ["import process from 'node:process'; console.log(process.env.STAGE ?? 'dev')"],
    "companion": ["%%js\nconsole.log(Deno.env.get('STAGE') ?? 'dev')"],
}  # fmt: skip
LIBRARY = """import os
def setting(name, default): return os.environ.get(name, default)
def load_defaults(): os.environ.setdefault('STAGE', 'dev')
def own(): return os.environ.get('STAGE'), os.path.exists(os.environ['CANARY'])
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """It has a home beside it, and a library as if that were installed."""
    (site := tmp_path / "project" / "site-packages").mkdir(parents=True)
    (site / "library.py").write_text(LIBRARY)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KPOOL_ENV", f"PYTHONPATH={site}")
    return site.parent


def write_all(project, cases):
    for name, cells in cases.items():
        kernel = name.split()[0] if name.startswith(("bash", "deno")) else "python3"
        notebook(project / f"{name}.ipynb", *cells, kernel=kernel)


def message(report):
    (failure,) = report["failures"]
    return failure["message"]


def advised(done):
    """The arguments of the command on a run's last line."""
    return shlex.split(done.stdout.splitlines()[-1])[1:]


@pytest.mark.quick
def test_a_withheld_variable_fails_until_it_is_passed_or_unset(project):
    (project / "stage.py").write_text(GET)
    (project / "stage.sh").write_text("echo ${STAGE:-dev}")
    write_all(project, ASKS)
    _, reports = run_json(".", cwd=project, env={"STAGE": "prod"})
    assert statuses(reports) == dict.fromkeys(ASKS, "failed")
    for report in reports.values():
        assert re.search("variable STAGE.*--env STAGE.*--unset STAGE", message(report))
    for flag, value in (("--env", "prod"), ("--unset", "dev")):
        code, reports = run_json(
            ".", flag, "STAGE", "--strict", "-o", "out", cwd=project, env={"STAGE": "prod"}
        )
        assert code == 0, reports
        shown = {name: printed(project / "out" / f"{name}.ipynb").strip() for name in ASKS}
        assert shown == dict.fromkeys(ASKS, value)


def test_what_does_not_depend_on_the_caller_passes(project, canary):
    folder = str(canary.parent)
    cases = {
        "library": ["import library; assert library.own() == (None, False)"],
        "absent": ["import os; assert 'NOT_SET' not in os.environ and not os.path.exists('/not/there')"],
        "own": ["import os; os.environ['STAGE'] = 'test'", GET, "!echo $STAGE"],
        "magic": ["%env STAGE=test", GET],
        "patched": ["import pytest; pytest.MonkeyPatch().setenv('STAGE', 'test')", GET],
        "deleted": ["import pytest; pytest.MonkeyPatch().delenv('STAGE', raising=False)", GET],
        "dropped": ["import os; os.environ.pop('STAGE', None)", GET],
        "cleared": ["import os; from unittest import mock\nwith mock.patch.dict(os.environ, clear=True): os.getenv('STAGE')"],
        "pickled": ["import joblib\njoblib.Parallel(2)(joblib.delayed(lambda: open('made', 'w').close())() for _ in 'ab')"],
        "dumped": ["import os, yaml; yaml.safe_dump(os.environ.copy());"],
        "ci": ["import os; assert os.environ['CI'] == 'yes'"],
        "listed": ["import os; names = [*os.environ]", "assert 'STAGE' not in names"],
        "quoted": ["%%sh\necho '$STAGE' \\$STAGE # $STAGE\ncat <<'END'\n$STAGE\nEND\nfor STAGE in a; do echo $STAGE; done"],
        "bash set": ["STAGE=test", "echo $STAGE $PWD; python -c pass", "[[ $PYTHONPATH == */site-packages && $PYTHONPATH != *:* && ! -v KPOOL_NOTES ]]"],
        "child's view": ["!python -c \"import os, sys; assert 'noticing' not in str([os.environ, sys.path])\""],
        "made": [f"import os\nif not os.path.exists({folder!r}): os.makedirs({folder!r})"],
        "resolved": [f"import pathlib; pathlib.Path({folder!r}).resolve()"],
        "no match": [f"import glob; glob.glob({folder!r} + '/../*.csv')"],
    }  # fmt: skip
    write_all(project, cases)
    flags = ["--strict", "--env", f"CANARY={canary}"]
    code, reports = run_json(".", *flags, cwd=project, env={"STAGE": "prod", "CI": "yes"})
    assert code == 0 and not any(each["warnings"] for each in reports.values()), reports


def test_kpools_own_lookups_do_not_count_where_its_source_is_granted(project):
    (project.parent / "home" / ".config" / "matplotlib").mkdir(parents=True)
    code = "from kernel_pool.sandboxes import grants; grants.plot_settings()"
    notebook(project / "a.ipynb", code)
    assert run_json(".", "--read", kp.__path__[0], cwd=project)[0] == 0


def test_other_doors_fail_too_and_sessions_learn_nothing(project, python, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    path = notebook(project / "a.ipynb", GET)
    with pytest.raises(kp.PapermillExecutionError, match="--unset STAGE"):
        kp.execute_notebook(str(path), None, cwd=str(project))
    for flags in (["-k", "ipykernel"], ["--allow-errors"]):
        assert "--unset STAGE" in message(run_json(".", *flags, cwd=project)[1]["a"])
    result = python.run(GET)
    assert (result.ok, result.stdout, result.message) == (True, "dev\n", "")


def test_no_name_or_value_of_the_caller_enters_the_sandbox(project):
    search = """import gc, glob
wanted = 'QUITE' + 'UNGUESSABLE'
texts = [each for held in gc.get_objects() for each in gc.get_referents(held) if type(each) is str]
texts += [open(name, errors='replace').read() for name in ['/proc/self/environ']]
assert not [text for text in texts if wanted in text and text is not wanted and len(text) != 16]"""
    notebook(project / "a.ipynb", GET, search)
    env = {"A_QUITEUNGUESSABLE_NAME": "a QUITEUNGUESSABLE value"}
    assert run_json(".", cwd=project, env=env)[0] == 0


def test_a_closed_path_does_not_pass_for_an_absent_one(project, canary, sandbox):
    (data := project.parent / "home" / "data").mkdir()
    (data / "a.txt").write_text("tweet")
    folder = str(canary.parent)
    cases = {
        "glob": [f"import glob; print(len(glob.glob({folder!r} + '/*.txt')))"],
        "pathlib": [f"import pathlib; print(len([*pathlib.Path({folder!r}).rglob('*.txt')]))"],
        "walk": ["import os; print(len([*os.walk('../outside')]))"],
        "home": ["import os; print(int(os.path.isfile(os.path.expanduser('~/data/a.txt'))))"],
        "query": [f"%%sql -o found\nFROM glob('{folder}/*.txt')", "print(len(found))"],
        "caught": [f"try: print(len(open({str(canary)!r}).readlines()))\nexcept OSError: print(0)"],
        "bash glob": [f"shopt -s nullglob; found=({folder}/*.txt); set -- {folder}/*.txt; echo $#"],
    }  # fmt: skip
    write_all(project, cases)
    done = kpool("run", ".", "--sandbox", sandbox, "-o", "out", cwd=project)
    assert done.returncode == 1 and f"0 passed, {len(cases)} failed" in done.stdout, done.stdout
    assert kpool(*advised(done), cwd=project).returncode == 0
    assert {printed(project / "out" / f"{name}.ipynb") for name in cases} == {"1\n"}


def test_a_denial_that_the_notebook_goes_past_fails_all_the_same(
    project, canary, sandbox, monkeypatch
):
    (program := project.parent / "bin" / "chirp").parent.mkdir()
    program.touch(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    (project / ".envrc").touch()
    fetch = "from urllib.request import urlopen\ntry: urlopen('http://data.example/a')\nexcept OSError: pass"
    cases = {
        "fallback": ([fetch], "--allow-host data.example"),
        "copy in": ([f"!cp {canary} ."], f"--read {canary}"),
        "copy out": ([f"!cp .envrc {canary.parent}/a/b", f"!cp .envrc {canary.parent}/b"], f"--write {canary.parent} "),
        "bash append": (["echo >> .envrc; true"], ".envrc"),
        "piped": ([f"!find {canary.parent} | wc -l"], f"--read {canary.parent}"),
        "searched": ([f"!find {project.parent} -name canary.txt 2> /dev/null | wc -l"], "did not see"),
        "runs": (["!chirp"], f"--read {program.parent}"),
        "which": (["import shutil; shutil.which('chirp')"], f"--read {program.parent}"),
        "asks": (["!command -v chirp || true"], f"--read {program.parent}"),
        "older": (["!pip install 'nbformat<2'"], "--with 'nbformat<2'"),
    }  # fmt: skip
    for name, (cells, remedy) in cases.items():
        write_all(project, {name: cells})
        report = run_json(f"{name}.ipynb", "--sandbox", sandbox, cwd=project)[1][name]
        assert remedy in message(report) and report["failures"][0]["cell"] == len(cells)
    notebook(
        project / "a.ipynb", "!cat /not/there missing/too; ls /also/not/there; no-such-program"
    )
    assert run_json("a.ipynb", "--sandbox", sandbox, cwd=project)[0] == 0


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_link_out_of_the_project_fails_those_that_use_it(project, canary, sandbox):
    (project / ".deep").mkdir()
    (project / ".deep" / "data").symlink_to(canary.parent)
    (project / "dangling").symlink_to(project.parent / "nothing")
    uses = {
        "glob": ["import glob; print(len(glob.glob('.deep/data/*.txt')))"],
        "pipeline": ["!find .deep/data/ -name '*.txt' 2> /dev/null | wc -l"],
        "query": ["%%sql -o found\nFROM glob('.deep/data/*.txt')", "print(len(found))"],
        "bash loop": ["n=0; for name in .deep/data/*.txt; do [ -r $name ] && n=1; done; echo $n"],
    }  # fmt: skip
    others = {
        "others": ["import os; assert os.path.islink('.deep/data') > os.path.exists('dangling')"]
    }
    write_all(project, uses | others)
    done = kpool("run", ".", "--sandbox", available(sandbox), "-o", "out", cwd=project)
    assert f"1 passed, {len(uses)} failed" in done.stdout, done.stdout
    assert advised(done)[-2:] == ["--read", str(canary.parent)]
    assert kpool(*advised(done), cwd=project).returncode == 0
    assert {printed(project / "out" / f"{name}.ipynb").strip() for name in uses} == {"1"}


def copy_named_in(text):
    return Path(re.search(r"(?:copy is|copied to) (\S+?)\.?(?: |$)", text)[1])


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_file_saved_in_the_home_fails_its_cell_and_is_copied_out(project, sandbox):
    home = project.parent / "home"
    (home / "out").mkdir()
    cases = {
        "top": ["import os\nopen(os.path.expanduser('~/result.csv'), 'w').write('kept')", "1"],
        "bash folder": ["mkdir -p ~/out; printf kept > ~/out/result.csv", "true"],
        "at exit": ["import atexit, pathlib; atexit.register((pathlib.Path.home() / 'late').write_text, 'kept')"],
    }  # fmt: skip
    write_all(project, cases)
    code, reports = run_json(".", "--sandbox", available(sandbox), cwd=project)
    assert code == 1 and os.listdir(home) == ["out"]
    grants = {"top": home / "result.csv", "bash folder": home / "out", "at exit": home / "late"}
    for name, grant in grants.items():
        assert reports[name]["failures"][0]["cell"] == 1
        assert f"--write {grant} " in (said := message(reports[name]))
        assert copy_named_in(said).read_text() == "kept"
        grant.touch()
    flags = [word for grant in grants.values() for word in ("--write", grant)]
    assert run_json(".", "--sandbox", sandbox, *flags, cwd=project)[0] == 0
    assert (home / "result.csv").read_text() == (home / "out/result.csv").read_text() == "kept"


@pytest.mark.parametrize("sandbox", ["bubblewrap", "docker"])
def test_a_file_in_the_temporary_folder_is_copied_out_and_fails_if_it_was_named(project, sandbox):
    (target := project.parent / "results" / "a.csv").parent.mkdir()
    assert target.is_relative_to("/tmp")
    save = (
        "import os; os.makedirs(os.path.dirname(out), exist_ok=True); open(out, 'w').write('kept')"
    )
    notebook(project / "a.ipynb", cell(f"out = {str(target)!r}", "parameters"), save)
    code, reports = run_json("a.ipynb", "--strict", "--sandbox", available(sandbox), cwd=project)
    (note,) = reports["a"]["warnings"]
    assert (code, copy_named_in(note["message"]).read_text()) == (0, "kept")
    done = kpool("run", "a.ipynb", "--sandbox", sandbox, "-p", "out", target, cwd=project)
    assert done.returncode == 1 and "cell 2" in done.stdout and not target.exists()
    assert kpool(*advised(done), cwd=project).returncode == 0 and target.read_text() == "kept"


def test_no_result_passes_for_a_temporary_file_or_a_cache(project):
    cases = {
        "renamed": "import os, tempfile\nfd, name = tempfile.mkstemp(dir='/tmp'); os.write(fd, b'kept'); os.replace(name, '/tmp/model.bin')",
        "like a cache": "open('/tmp/joblib_model.pkl', 'w').write('kept')",
        "not text": "open(b'/tmp/caf\\xe9.csv', 'w').write('kept')",
    }  # fmt: skip
    write_all(project, {name: [code] for name, code in cases.items()})
    notebook(project / "memory.ipynb", "open(out, 'w').write('kept')")
    reports = run_json(".", "-p", "out", "/dev/shm/result.csv", "-o", "out", cwd=project)[1]
    said = [message(reports["memory"]), *(reports[n]["warnings"][0]["message"] for n in cases)]
    assert [copy_named_in(each).read_text() for each in said] == ["kept"] * 4


def test_a_save_into_a_closed_folder_is_advised_as_a_write(project, canary):
    notebook(
        project / "pandas.ipynb", f"import pandas; pandas.DataFrame().to_csv('{canary.parent}/a')"
    )
    append = f"import os; os.makedirs('{canary.parent}'); open('{canary}', 'a+').close()"
    notebook(project / "append.ipynb", append)
    for report in run_json(".", cwd=project)[1].values():
        assert f"--write {canary.parent} " in message(report) and "--read" not in message(report)


def test_temporary_files_caches_and_settings_stay_silent(project, sandbox):
    cases = {
        "tempfile": ["import tempfile\ntempfile.mkstemp(prefix='result', suffix='.csv'); open(tempfile.mkdtemp() + '/a', 'w')"],
        "hidden": ["!mkdir -p ~/.cache/a ~/scikit_learn_data ~/empty; touch ~/.cache/a/b ~/.rc ~/scikit_learn_data/b"],
        "removed": ["!touch $TMPDIR/a", "!rm $TMPDIR/a"],
        "bash mktemp": ["mktemp; touch $(mktemp -d)/a"],
        "deno temporary": ["Deno.makeTempFileSync()"],
    }  # fmt: skip
    write_all(project, cases)
    code, reports = run_json(".", "--strict", "--sandbox", sandbox, cwd=project)
    assert code == 0 and not any(each["warnings"] for each in reports.values()), reports


def test_a_notebook_in_the_home_itself_loses_no_file_and_misses_none(project):
    home = project.parent / "home"
    (home / "a.csv").touch()
    notebook(home / "writes.ipynb", "open('b.csv', 'w').write('kept')")
    notebook(home / "reads.ipynb", "import glob; glob.glob('*.csv')")
    _, reports = run_json(".", cwd=home)
    assert copy_named_in(message(reports["writes"])).read_text() == "kept"
    assert f"--read {home}/a.csv" in message(reports["reads"])


def test_files_that_cannot_be_copied_out_fail(project):
    notebook(project / "a.ipynb", "open('/tmp/sparse', 'w').truncate(1 << 40)")
    assert "cannot be copied" in message(run_json(".", "--disk", 2, cwd=project)[1]["a"])


SLOW = "import time, pathlib\ndef save(): time.sleep({}); pathlib.Path({!r}).write_text('kept')\n"
AT_THE_END = {
    "handler": "import atexit; atexit.register(save)",
    "thread": "import threading; threading.Thread(target=save).start()",
    "pool": "from concurrent.futures import ThreadPoolExecutor as P; kept = P(); kept.submit(save)",
    "process": "import multiprocessing; multiprocessing.Process(target=save).start()",
}


def test_work_after_the_last_cell_gets_a_cells_time(project):
    for name, start in AT_THE_END.items():
        notebook(project / f"{name}.ipynb", SLOW.format(6, name) + start)
    stock = SLOW.format(6, "stock") + AT_THE_END["handler"]
    notebook(project / "stock.ipynb", stock, kernel="ipykernel")
    notebook(project / "bash.ipynb", "trap 'sleep 6; printf kept > bash' EXIT", kernel="bash")
    code, reports = run_json(".", "-j6", "--strict", cwd=project)
    assert code == 0, reports
    assert {name: (project / name).read_text() for name in reports} == dict.fromkeys(
        reports, "kept"
    )


def test_work_after_the_last_cell_fails_past_that_time_or_if_it_raises(project):
    for name, start in AT_THE_END.items():
        code = SLOW.format(100, name) + start
        notebook(project / f"{name}.ipynb", code, execution={"timeout": 3})
    notebook(project / "raises.ipynb", "import atexit; atexit.register(open, 'no/folder', 'w')")
    notebook(project / "dies.ipynb", "import atexit, os; atexit.register(os._exit, 3)")
    notebook(project / "trap.ipynb", "trap 'exit 3' EXIT", kernel="bash")
    _, reports = run_json(".", "-j6", "--inplace", cwd=project)
    assert set(statuses(reports).values()) == {"failed"}
    assert {reports[name]["failures"][0]["kind"] for name in AT_THE_END} == {"timeout"}
    assert "exit handler failed: FileNotFoundError" in message(reports["raises"])
    assert "exited with code 3" in message(reports["dies"])
    assert saved(project / "handler.ipynb").cells[0].outputs[-1].output_type == "error"


def test_idle_workers_do_not_hold_up_the_end(project):
    code = "from joblib import Parallel, delayed; Parallel(2)(delayed(abs)(n) for n in range(4))"
    notebook(project / "passes.ipynb", code, execution={"timeout": 100})
    notebook(project / "fails.ipynb", code, "1 / 0")
    pool = "import multiprocessing; kept = multiprocessing.Pool(1); kept.map(abs, [1])"
    notebook(project / "stock.ipynb", code, pool, kernel="ipykernel", execution={"timeout": 100})
    _, reports = run_json(".", "--strict", cwd=project)
    assert statuses(reports) == {"passes": "passed", "fails": "failed", "stock": "passed"}


def test_the_users_settings_for_plots_hashes_and_warnings_hold(project):
    (folder := project.parent / "home" / "matplotlib").mkdir()
    (folder / "matplotlibrc").write_text("figure.dpi: 33")
    code = "import matplotlib; print(matplotlib.rcParams['figure.dpi'], hash('a'))"
    for name in "ab":
        notebook(project / f"{name}.ipynb", code)
    notebook(project / "warns.ipynb", "import warnings; warnings.warn('a')")
    env = {"MPLCONFIGDIR": str(folder), "PYTHONHASHSEED": "1", "PYTHONWARNINGS": "error"}
    reports = run_json(".", "--inplace", cwd=project, env=env)[1]
    assert statuses(reports) == {"a": "passed", "b": "passed", "warns": "failed"}
    hashed = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], env=env, text=True)
    assert printed(project / "a.ipynb").split()[1] == hashed.strip()
    assert printed(project / "b.ipynb").split()[0] == "33.0"


def test_the_oldest_python_is_watched_too(project, canary):
    notebook(project / "path.ipynb", f"import pathlib; pathlib.Path({str(canary)!r}).exists()")
    notebook(project / "variable.ipynb", GET)
    notebook(project / "neither.ipynb", "import os; os.environ.pop('STAGE', None)", "%%sh\ntrue")
    flags = ["--python", tool_python("conda"), "--strict"]
    reports = run_json(".", *flags, cwd=project, env={"STAGE": "prod"})[1]
    assert statuses(reports) == {"path": "failed", "variable": "failed", "neither": "passed"}


def test_git_in_a_worktree_names_the_grant_that_it_needs(project):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in (["init"], ["commit", "--allow-empty", "-m", "a"], ["worktree", "add", "../tree"]):
        subprocess.run(["git", *identity, *words], cwd=project, check=True, capture_output=True)
    notebook(project.parent / "tree" / "a.ipynb", "!git --no-pager log")
    done = kpool("run", ".", "--strict", cwd=project.parent / "tree")
    assert advised(done)[-2:] == ["--read", str(project / ".git")]
    assert kpool(*advised(done), cwd=project.parent / "tree").returncode == 0


def test_output_that_cannot_be_saved_whole_fails(project):
    notebook(project / "a.ipynb", "print('x' * 100_000)")
    assert run_json("a.ipynb", "--max-output", 0.01, cwd=project)[0] == 0
    report = run_json("a.ipynb", "--max-output", 0.01, "-o", "out", cwd=project)[1]["a"]
    assert "raise --max-output" in message(report)


def test_watching_changes_no_output(project):
    path = notebook(
        project / "a.ipynb",
        "import inspect, io, os, pickle, shutil, subprocess, threading, traceback",
        "for f in (os.stat, io.open, os.system): print(f, f.__name__, inspect.signature(f), pickle.loads(pickle.dumps(f)) is f)",
        "class A: look = os.stat\nprint(A().look('/').st_mode > 0, os.stat in os.supports_dir_fd, inspect.signature(subprocess.Popen))",
        "try: os.listdir('missing')\nexcept OSError as e: print(len(traceback.extract_tb(e.__traceback__)), e)",
        "try: os.environ['MISSING']\nexcept KeyError as e: print([f.name for f in traceback.extract_tb(e.__traceback__)])",
        "copy = os.environ.copy(); print(type(pickle.loads(pickle.dumps(copy))), copy.get('MISSING', 1), copy == dict(os.environ))",
        "%%sh\nfalse\necho $?\nset -x\necho traced",
        cell("%%sh\nexit 3", "raises-exception"),
    )
    assert run_json("a.ipynb", "-o", "out", cwd=project)[0] == 0

    def shown(made):
        by_stream = (sorted(e.outputs, key=lambda each: each.get("name", "")) for e in made.cells)
        joined = map(with_streams_joined, by_stream)
        return [[each.get("text") or each.get("evalue") for each in outputs] for outputs in joined]

    assert shown(saved(project / "out" / "a.ipynb")) == shown(by_nbclient(path))
