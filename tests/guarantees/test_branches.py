"""Branches keep the sandbox's limits, and those that are held to it change no file."""

import os

import pytest

import kernel_pool as kp
from support import succeeds

OPEN = """
import ctypes, mmap, os, shutil, subprocess, tempfile
file = open('file', 'r+b', 0)
mapped = mmap.mmap(file.fileno(), 0)
folder = os.open('.', os.O_RDONLY)
"""
CHANGES = [
    "open('file', 'a').write('x')",
    "open('new', 'x')",
    "file.write(b'x')",
    "file.truncate(1)",
    "mapped[0] = mapped[0] + 1; mapped.flush()",
    "open(f'/proc/self/fd/{file.fileno()}', 'w')",
    "os.open('file', os.O_RDONLY | os.O_TRUNC)",
    "os.truncate('file', 0)",
    "os.chmod('file', 0o600)",
    "os.fchmod(file.fileno(), 0o640)",
    "os.utime('file', (1, 1))",
    "os.mkdir('made', dir_fd=folder)",
    "os.symlink('file', 'soft')",
    "os.link('file', 'hard')",
    "subprocess.run('echo x >> file', shell=True)",
    "os.rename('file', 'moved')",
    "os.unlink('other')",
]


def state(folder):
    stats = {path: path.lstat() for path in folder.rglob("*")}
    return {
        str(path.relative_to(folder)): (
            info.st_mode,
            info.st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path, info in stats.items()
    }


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("file", "other"):
        (folder / name).write_text("text")
    return folder


def test_a_read_only_branch_changes_no_file(open_session, project):
    session, before = open_session(workdir=project), state(project)
    succeeds(session, OPEN)
    with session.fork(read_only=True) as trial, trial.fork() as child:
        for branch in (trial, child):
            assert branch.read_only
            for code in CHANGES:
                branch.run(code)
                assert state(project) == before, code
        assert "read-only" in trial.run(CHANGES[0]).message
        with pytest.raises(kp.InvalidRequest, match="read-only"):
            trial.upload(b"", "new")
        own = "with tempfile.TemporaryFile() as f: f.write(b'x')\nopen('file').read(), mapped[:]"
        assert succeeds(trial, own).text == "('text', b'uext')"
        trial.restart()
        assert not trial.run(CHANGES[0]).ok
    with session.fork() as control:
        for code in CHANGES:
            (project / "file").write_text("text")
            before = state(project)
            succeeds(control, code)
            assert state(project) != before, code


def test_the_losers_of_a_race_leave_no_files(open_session, project, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    session, before = open_session(workdir=project, write=[elsewhere]), state(project)
    succeeds(session, f"{OPEN}\nhere, elsewhere = os.getcwd(), {str(elsewhere)!r}")
    session.run("1 / 0")  # a kernel's first traceback is slow, and each path would have one
    losing = [
        *CHANGES,
        "open(f'{here}/file', 'w')",
        "open(f'{here}/absolute', 'w')",
        "shutil.rmtree(here)",
        "os.makedirs(f'{elsewhere}/a/b'); open(f'{elsewhere}/a/b/c', 'w')",
        "subprocess.run(['touch', f'{elsewhere}/child', '/tmp/child'])",
    ]
    race = session.race({code: f"{code}\n1 / 0" for code in losing}, select="all")
    assert race.winner is None and state(project) == before and not state(elsewhere)
    assert succeeds(session, "os.path.exists('/tmp/child')").value is False

    def path(name):
        return (
            f"open('out', 'w').write('{name}'); open(f'{{elsewhere}}/{name}', 'w').close()\n"
            f"mapped[0] = ord('{name}'); os.unlink('other'); ord('{name}')"
        )

    race = session.race({name: path(name) for name in "ab"}, select="best", adopt=True)
    assert race.winner == "b" and os.listdir(elsewhere) == ["b"]
    succeeds(session, "mapped[1] = 66; open(f'{here}/out', 'a').write('!')")
    assert {name: mark[2] for name, mark in state(project).items()} == {
        "file": b"bBxt",
        "out": b"b!",
    }


def test_running_out_of_memory_costs_only_the_cell(open_session):
    session = open_session(memory_mb=400)
    succeeds(session, "data = bytearray(b'x') * (220 << 20)")
    saved, idle = session.checkpoint(), session.fork()
    for code in (
        "data[0] = 0; more = [b'y' * (10 << 20) for _ in range(100)]",
        "for at in range(0, len(data), 4096): data[at] = 0\nimport time; time.sleep(30)",
        "del data; more = [b'y' * (10 << 20) for _ in range(100)]",
    ):
        result = session.run(code, atomic=True)
        assert (result.status, result.rolled_back) == ("out_of_memory", True), result.message
        assert succeeds(session, "data.count(b'x') >> 20").value == 220
    assert session.run("more = [b'y' * (10 << 20) for _ in range(100)]").status == "out_of_memory"
    session.rollback(saved)
    assert [succeeds(each, "len(data) >> 20").value for each in (session, idle)] == [220, 220]
    idle.close()


def test_a_branch_is_as_confined_as_its_parent(open_session, canary, listen):
    listener = listen()
    status = "[line for line in open('/proc/self/status') if line.startswith(('Cap', 'NoNew', 'Seccomp:', 'Uid'))]"
    session = open_session()
    rights = succeeds(session, status).value
    session.rollback(session.checkpoint())
    with session.fork() as branch:
        session.close()
        assert succeeds(branch, status).value == rights
        assert not branch.run(f"open({str(canary)!r})").ok
        branch.run(listener.contact)
        assert not listener.heard()
