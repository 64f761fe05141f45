"""Which notebooks run, and in what order."""

import subprocess
from pathlib import Path

import pytest

from kernel_pool.errors import InvalidRequest
from kernel_pool.runner.discovery import discover
from kernel_pool.runner.options import Options
from kernel_pool.runner.planning import Planner
from support import cell, fresh_kpool, notebook, run_json, statuses


def found(*paths, exclude=()):
    return {target.shown.removesuffix(".ipynb") for target in discover(paths, None, False, exclude)}


def test_it_leaves_out_the_folders_that_git_ignores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    Path(".gitignore").write_bytes(b"\xef\xbb\xbfbuild/\r\n/top\nout/*\n!out/keep/\n*.tmp\n[\n")
    Path(".git/info/exclude").write_text("mine\n")
    folders = (
        "a build a/build top a/top out/x out/keep b.tmp mine docs/old docs/build build/sub/build"
    )
    for folder in folders.split():
        notebook(tmp_path / folder / "n.ipynb", "1")
    Path("docs/.gitignore").write_text("old\n!build\n")
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True)
    kept = {line.removesuffix(".ipynb") for line in listed.split() if line.endswith(".ipynb")}
    assert found(".") == kept == {"a/n", "a/top/n", "out/keep/n", "docs/build/n"}
    assert found("a") == {"a/n", "a/top/n"}
    assert found("build") == {"build/n", "build/sub/build/n"}


def test_exclude_takes_patterns_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "slow/b", "x/slow/c", "x/draft é"):
        notebook(tmp_path / f"{name}.ipynb", "1")
    assert found(".", exclude=["slow", "draft e\u0301*"]) == {"a"}
    assert found(".", exclude=["./slow/", f"{tmp_path}/a.ipynb"]) == {"x/slow/c", "x/draft é"}
    with pytest.raises(InvalidRequest, match="exclude fewer"):
        found("a.ipynb", exclude=["*.ipynb"])


def test_shards_are_complete_disjoint_and_stable(tmp_path):
    def shards(folder, count):
        for number in range(count):
            notebook(folder / f"{number}.ipynb", cell("n = 0", "parameters") if number < 3 else "1")
        (folder / "broken.ipynb").touch()
        targets = discover([str(folder)], None, False)
        planners = [Planner(Options(shard=(i, 3), matrix={"n": "12"}), 1) for i in (1, 2, 3)]
        return [
            [(job.relative, job.label) for target in targets for job in each.jobs_for(target)]
            for each in planners
        ]

    few, more = shards(tmp_path / "one", 30), shards(tmp_path / "elsewhere", 40)
    every = [job for shard in few for job in shard]
    assert len(every) == len(set(every)) == 34 and all(few)
    assert all(set(before) <= set(after) for before, after in zip(few, more, strict=True))


def test_an_empty_shard_passes(tmp_path):
    notebook(tmp_path / "a.ipynb", "1 / 0")
    # As on separate machines, the shards have no hash seed in common.
    shards = [fresh_kpool("run", ".", "--shard", f"{i}/2", cwd=tmp_path) for i in range(4)]
    codes = [done.returncode for done in shards]
    assert codes in ([2, 0, 1, 2], [2, 1, 0, 2])


def test_the_longest_start_first(tmp_path):
    def first_two():
        reports = run_json(".", "-j", "2", cwd=tmp_path)[1]
        return set(sorted(reports, key=lambda name: reports[name]["start"])[:2])

    for name in "ab":
        notebook(tmp_path / f"{name}.ipynb", *[f"'{name}'"] * 5)
    notebook(tmp_path / "y.ipynb", cell("1", papermill={"duration": 60}))
    notebook(tmp_path / "z.ipynb", "import select; select.select([], [], [], 2)")
    assert first_two() == {"y", "a"}  # by the time saved in it, and by its looks
    assert "z" in first_two()


def test_fail_fast_stops_the_others(tmp_path):
    notebook(tmp_path / "a.ipynb", "open('there', 'w'); import time; time.sleep(100)")
    notebook(
        tmp_path / "b.ipynb",
        "import os, time\nwhile not os.path.exists('there'): time.sleep(0.01)",
        "1 / 0",
    )
    notebook(tmp_path / "c.ipynb", "'fail fast'")
    code, reports = run_json(".", "-j", "2", "--fail-fast", cwd=tmp_path)
    assert (code, statuses(reports)) == (1, {"a": "interrupted", "b": "failed", "c": "not_run"})


def test_a_read_only_project_can_still_be_saved_into(tmp_path, sandbox):
    notebook(tmp_path / "docs/a.ipynb", "open('a.ipynb'); open('made', 'w')")
    code, reports = run_json(".", "--read-only", "-o", "out", "--sandbox", sandbox, cwd=tmp_path)
    assert code == 1 and "--write" in reports["docs/a"]["failures"][0]["message"]
    assert (tmp_path / "out/docs/a.ipynb").exists() and not (tmp_path / "docs/made").exists()
