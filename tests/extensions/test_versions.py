import contextlib
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from checkouts import command, project, snapshot
from kernel_pool_extensions import Workspace, worktree
from kernel_pool_extensions.diffs import differences
from kernel_pool_extensions.evolution.attempts import Runs
from kernel_pool_extensions.versions import schema
from support import wait_for

KILLED = """
import os, signal, sys
from kernel_pool_extensions import worktree
from kernel_pool_extensions.versions import history, journal
root, write, written = worktree.folder(sys.argv[1]), worktree.write, []
if sys.argv[2] == "with its watcher":
    journal.Journal._watched = lambda *_: __import__("contextlib").nullcontext()
def dying(*given):
    if len(written) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    written.append(write(*given))
worktree.write = dying
writes = {n: (worktree.read(root, n), worktree.File(b"new")) for n in ("a.txt", "deep/er/c.txt", "b.txt")}
history.History(root).apply(writes, "three files")
"""


@pytest.fixture
def space(tmp_path):
    return Workspace(project(tmp_path / "work", {"a.txt": "a", "b.txt": "b"}))


def change(space, **files):
    texts = {f"{name}.txt": text for name, text in files.items()}
    return space.apply(space.propose(files=texts, level="low"))


def holds(space):
    return {each.stem: each.read_text() for each in space.root.glob("*.txt")}


def sql(space, statement):
    with contextlib.closing(sqlite3.connect(schema.path_for(space.root))) as connection:
        connection.executescript(statement)


@pytest.mark.quick
def test_versions_are_a_tree_and_each_comes_back_whole(space):
    (space.root / "b.txt").chmod(0o751)
    original = snapshot(space.root)
    first = change(space, a="1", b=None, **{"deep/er/c": "c"})
    changed = snapshot(space.root)
    assert space.rollback().kind == "original" and snapshot(space.root) == original
    assert space.redo() == first and snapshot(space.root) == changed
    space.rollback()
    other = change(space, d="d")
    assert [(e.id, e.parent, e.current) for e in space.versions()] == [
        (1, None, False),
        (2, 1, False),
        (3, 1, True),
    ]
    assert space.rollback(first.id).files == ["a.txt", "b.txt", "deep/er/c.txt"]
    assert snapshot(space.root) == changed
    space.rollback()
    assert space.redo().id == first.id != other.id
    with pytest.raises(kp.InvalidRequest, match="nothing to redo"):
        space.redo()


def test_edits_are_saved_before_they_are_overwritten(space):
    change(space, a="1")
    project(space.root, {"a.txt": "mine", "b.txt": "also mine"})
    status, said = command("evolve", "rollback", cwd=space.root)
    assert (status, said) == (
        0,
        "Your edits to a.txt are kept as version 3.\nUndid version 2 (Change a.txt) in a.txt.\nNow at version 1: before any change\n",
    )
    assert holds(space) == {"a": "a", "b": "also mine"}
    assert (space.redo().kind, space.redo().kind, holds(space)["a"]) == ("change", "edits", "mine")
    project(space.root, {"a.txt": "later"})
    change(space, a="2")
    space.rollback()
    assert holds(space)["a"] == "later"
    assert "* " in command("evolve", "versions", cwd=space.root)[1].split("\n")[3]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blobs SET data = x'00' WHERE data = CAST('b' AS BLOB)",
        "UPDATE files SET mode = 511 WHERE version = 1",
    ],
)
def test_a_version_that_fails_its_hash_is_not_restored(space, damage):
    change(space, a="1", b="2")
    sql(space, damage)
    with pytest.raises(kp.InvalidRequest, match="does not match its SHA-256"):
        space.rollback()
    assert holds(space) == {"a": "1", "b": "2"}


def test_the_oldest_are_evicted_but_never_the_original_or_the_current(space):
    space = Workspace(space.root, keep=4)
    for number in range(7):
        change(space, a=str(number))
    assert [(e.id, e.parent) for e in space.versions()] == [(1, None), (6, 1), (7, 6), (8, 7)]
    space.rollback(6)
    project(space.root, {"a.txt": "mine"})
    space.rollback(6)
    assert [e.id for e in space.versions()] == [1, 6, 8, 9] and holds(space)["a"] == "4"
    space.rollback(1)
    assert holds(space) == {"a": "a", "b": "b"}


@pytest.mark.parametrize("how", ["alone", "with its watcher"])
def test_a_kill_in_the_middle_leaves_the_files_as_they_were(space, how):
    before = snapshot(space.root)
    assert subprocess.run([sys.executable, "-c", KILLED, space.root, how]).returncode == -9
    if how == "alone":
        wait_for(lambda: holds(space)["a"] == "a" and not (space.root / "deep").exists())
    else:
        assert holds(space)["a"] == "new"
    assert len(space.versions()) == 1 and snapshot(space.root) == before


def test_a_write_that_fails_undoes_the_others(space, monkeypatch):
    def write(root, name, file, real=worktree.write):
        if name == "b.txt":
            raise OSError(28, "No space left on device")
        real(root, name, file)

    before = snapshot(space.root)
    monkeypatch.setattr(worktree, "write", write)
    with pytest.raises(kp.InvalidRequest, match=r"cannot write b\.txt: No space"):
        change(space, a="1", b="2")
    assert snapshot(space.root) == before


def test_of_changes_at_once_each_is_kept_or_refused(space):
    def apply(modification):
        with contextlib.suppress(kp.InvalidRequest):
            return Workspace(space.root).apply(modification)

    rivals = [space.propose(files={"a.txt": str(n)}, level="low") for n in range(3)]
    others = [space.propose(files={f"{n}.txt": "x"}, level="low") for n in range(3)]
    with ThreadPoolExecutor(6) as threads:
        done = [*threads.map(apply, rivals + others)]
    [winner] = [n for n in range(3) if done[n]]
    assert holds(space) == {"a": str(winner), "b": "b", "0": "x", "1": "x", "2": "x"}
    assert [each.parent for each in space.versions()] == [None, 1, 2, 3, 4]


def test_python_does_not_run_the_bytecode_of_a_version_that_is_gone(space):
    def value():
        env = {name: text for name, text in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        words = [sys.executable, "-S", "-c", "import m; print(m.x)"]
        return int(subprocess.check_output(words, cwd=space.root, env=env))

    project(space.root, {"m.py": "x = 1\n"})
    space._history.apply(
        {"m.py": (worktree.read(space.root, "m.py"), worktree.File(b"x = 2\n"))}, ""
    )
    assert value() == 2
    space.rollback()
    assert value() == 1


def test_the_first_format_opens_and_a_later_one_is_refused(tmp_path):
    space = Workspace(project(tmp_path, {"a.txt": "two\n"}))
    (tmp_path / "a.txt").chmod(0o644)
    schema.path_for(space.root).parent.mkdir(parents=True, exist_ok=True)
    sql(space, (Path(__file__).parents[1] / "samples/versions-v1.sql").read_text())
    assert space.rollback().id == 1 and holds(space) == {"a": "one\n"}
    assert space.proposal(1).verdict.ok and "+two" in space.proposal(1).diff
    [(run, problem)] = rows(space, "SELECT id, problem FROM runs")
    assert [each.state for each in Runs(space._history.database).latest(problem)[2]] == [
        "scored"
    ] * run
    sql(space, "PRAGMA user_version = 99")
    with pytest.raises(kp.InvalidRequest, match="version 99 of the format"):
        space.versions()


def rows(space, query):
    with contextlib.closing(sqlite3.connect(schema.path_for(space.root))) as connection:
        return connection.execute(query).fetchall()


@given(
    st.lists(st.sampled_from("abcdefgh"), max_size=30),
    st.lists(st.sampled_from("abcdxyz"), max_size=30),
    st.integers(0, 1),
)
@settings(max_examples=60)
def test_differences_lead_from_one_text_to_the_other(old, new, is_long):
    filler = [*map(str, range(250 * is_long))]
    old, new = old + filler + new, new + filler[::2] + old
    made = [*old]
    for i1, i2, j1, j2 in reversed(differences(old, new)):
        made[i1:i2] = new[j1:j2]
    assert made == new
