"""A candidate sees all of a folder that is too large to copy, as an ordinary cell does."""

import os
import shutil

import pytest

import kernel_pool as kp
from kernel_pool.inside.workdir.mirror import MAX_BYTES, MAX_ENTRIES
from support import ALL_SANDBOXES, PATIENCE, available, succeeds

DEEP = ".venv/a/b/c/d/e/f/g"
FILES = MAX_ENTRIES + 6
LOOK = r"""
import glob, os, pathlib, subprocess
def sh(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    return done.stderr or int(done.stdout)
{
    "walk": sum(len(files) for _, _, files in os.walk(".")),
    "fwalk": sum(len(files) for _, _, files, _ in os.fwalk(".")),
    "rglob": sum(path.is_file() for path in pathlib.Path().rglob("*")),
    "links": [str(path) for path in pathlib.Path().rglob("*") if path.is_symlink()],
    "size": os.lstat("big.bin").st_size,
    "find": sh("find . -type f | wc -l"),
    "named": sh("find data -type f | wc -l"),
    "grep": sh("grep -rl needle . | wc -l"),
    "tar": sh("tar c . | tar tv | grep -c ^-"),
    "beside": sh("find .. -name beside.txt -type f | wc -l"),
}
"""
SEEN = {
    **dict.fromkeys(("walk", "fwalk", "rglob"), FILES + 1),
    **dict.fromkeys(("find", "grep", "tar"), FILES),
    "links": ["link"],
    "size": MAX_BYTES + 1,
    "named": MAX_ENTRIES + 1,
    "beside": 1,
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large") / "project"
    names = [f"data/{n}" for n in range(MAX_ENTRIES + 1)]
    names += ["small", "big.bin", f"{DEEP}/1", f"node_modules/{DEEP}/1", "sub/venv/1"]
    for name in (*names, "../beside.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("needle\n")
    os.truncate(folder / "big.bin", MAX_BYTES + 1)
    (folder / "link").symlink_to("small")
    return folder


def policy_for(project, sandbox="bubblewrap"):
    grants = {"write": [project.parent], "workdir": project}
    return kp.Policy(sandbox=available(sandbox), timeout=PATIENCE, **grants)


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_a_search_finds_what_was_not_copied(pool, project, sandbox):
    with pool.session(policy=policy_for(project, sandbox)) as session:
        assert succeeds(session, LOOK).value == SEEN
        for _ in range(2):  # the second race is that of an adopted winner
            race = session.race({"a": LOOK}, adopt=True)
            assert race.value == SEEN, race


def test_what_was_not_copied_can_be_copied_and_moved_but_not_changed(pool, project):
    code = "import os, subprocess\n"
    code += "subprocess.run('cp -r sub copy && mv sub moved', shell=True, check=True)\n"
    code += "[files for _, _, files in os.walk('moved')]"
    candidates = {"a": code, "b": "1", "c": "open('data/0', 'w')", "d": "os.remove('big.bin')"}
    with pool.session(policy=policy_for(project)) as session:
        succeeds(session, "import os")
        race = session.race(candidates, select="all")
    try:
        assert race.value == [[], ["1"]], race
        assert all("Read-only" in race.results[name].message for name in "cd")
        for name in ("copy", "moved"):
            assert not (project / name / "venv").is_symlink()
            assert (project / name / "venv/1").read_text() == "needle\n"
    finally:
        shutil.rmtree(project / "copy")
        (project / "moved").rename(project / "sub")


def test_without_ptrace_a_folder_that_does_not_fit_is_refused(project):
    (project / "no_ptrace.py").write_text(  # a preload runs before the supervisor does
        "import sys; sys.modules['_kpool_inside.tracing.stops'].OLDEST_LINUX = (999,)"
    )
    with (
        kp.Pool(policy_for(project), preload=["no_ptrace"], warm=0) as pool,
        pool.session() as session,
    ):
        with pytest.raises(kp.CannotFork, match=r"big\.bin does not fit.*smaller folder"):
            session.race({"a": "1"})
        succeeds(session, "import os; os.chdir('sub')")
        assert session.race({"a": "1"}).value == 1
