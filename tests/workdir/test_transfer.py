"""Listing, removing and moving files and folders, here and through a gateway."""

import asyncio
import io
import os
import tarfile
import tracemalloc

import pytest

import kernel_pool as kp
from front_ends import TOKEN
from kernel_pool import sdk
from kernel_pool.inside.workdir import trees
from kernel_pool.workdir import archives
from kernel_pool.workdir.landing import Landing
from support import ALL_SANDBOXES, PATIENCE, available, cell, notebook, succeeds

pytestmark = pytest.mark.xdist_group("gateway")

NOT_UTF8 = os.fsdecode(b"caf\xe9")


@pytest.fixture(params=ALL_SANDBOXES)
def sandbox(request):
    return available(request.param)


@pytest.fixture
def project(tmp_path):
    (top := tmp_path / "project").joinpath("src", "empty").mkdir(parents=True)
    (top / "src" / "é.bin").write_bytes(bytes(range(251)) * 9000)
    (top / NOT_UTF8).write_bytes(b"")
    (top / "run.sh").write_text("#!/bin/sh\necho ran")
    (top / "run.sh").chmod(0o755)
    (top / "src" / "again").symlink_to("../run.sh")
    return top


@pytest.fixture(params=["local", "remote"])
def either(request, pool):
    if request.param == "local":
        with pool.session("bash", policy=kp.Policy(timeout=PATIENCE, disk_mb=64)) as session:
            yield session
    else:
        with kp.connect(request.getfixturevalue("server").url, TOKEN) as remote:
            yield remote.session("bash", policy=kp.Policy(disk_mb=64))


def tree(top):
    def about(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), os.access(path, os.X_OK))

    return {str(path.relative_to(top)): about(path) for path in top.rglob("*")}


def names(session, path="."):
    return [each.name for each in session.list_files(path)]


def refused(words, call, *arguments):
    with pytest.raises(kp.InvalidRequest, match=words):
        call(*arguments)


def test_folders_go_in_and_out(either, project, tmp_path):
    assert either.upload(project) == "project"
    ran = succeeds(either, "project/src/again; touch -d @1000 project/run.sh")
    assert (ran.stdout, ran.files) == ("ran\n", ["project/run.sh"])
    assert names(either, "project") == [NOT_UTF8, "run.sh", "src"]
    [script] = either.list_files("project/run.sh")
    assert script == kp.FileInfo("run.sh", "file", 18, 1000, 0o755, None)
    assert either.list_files("project/src")[0].target == "../run.sh"
    assert tree(either.download("project", tmp_path / "back")) == tree(project)
    assert os.access(either.download("project/run.sh", tmp_path), os.X_OK)
    refused("it is a folder", either.download, "project")

    either.upload(b"stays", "/tmp/p/mine")
    either.upload(project, "/tmp/p")
    assert succeeds(either, "cat /tmp/p/mine; /tmp/p/run.sh").stdout == "staysran\n"
    either.remove("project/src/again")
    either.remove(f"project/{NOT_UTF8}")
    assert names(either, "project") == ["run.sh", "src"]
    either.remove("project")
    for call in (either.remove, either.list_files, either.download):
        refused("No such file", call, "project")
    refused("the session needs", either.remove, ".")
    either.upload(project, ".")
    assert tree(either.download(".", tmp_path / "all")) == tree(project)


def test_a_failed_transfer_changes_nothing(either, project, tmp_path, canary):
    either.upload(b"old", "p/run.sh")
    either.upload(b"", "p/src/é.bin/in the way")
    refused("'src/é.bin': a folder is in its place", either.upload, project, "p")
    assert (names(either, "p"), names(either, "p/src")) == (["run.sh", "src"], ["é.bin"])
    with (tmp_path / "large").open("wb") as file:
        file.truncate(65 << 20)
    refused("raise disk_mb", either.upload, tmp_path / "large", "p/run.sh")
    assert either.download("p/run.sh") == b"old"

    traps = {
        f"ln -s {canary} a": "lead out",
        "ln -s ../x a": "lead out",
        "mkdir d; ln -s .. d/up; ln -s d/up/.. a": "lead out",
        "mkfifo a": "not a regular file",
        "truncate -s 65M a": "over 64 MB",
        f"mkdir -p {'d/' * 65}": "64 folders deep",
        "mkdir linked; echo > linked/canary.txt": "a link is in its place",
    }
    (project / "linked").symlink_to(canary.parent)
    before = tree(project)
    for trap, words in traps.items():
        succeeds(either, f"rm -rf project; mkdir project; (cd project; echo > run.sh; {trap})")
        refused(words, either.download, "project", tmp_path)
        assert tree(project) == before
    refused("that is a link", either.download, "p", project / "linked")
    assert tree(canary.parent) == {"canary.txt": (b"tweet", False)}


def test_large_files_stream(either, tmp_path):
    (top := tmp_path / "data").mkdir()
    with (top / "large").open("wb") as file:
        file.truncate(size := 40 << 20)  # which is over the gateway's --max-request
    tracemalloc.start()
    try:
        for source in (top, top / "large"):
            either.download(either.upload(source, "it"), tmp_path / f"{source.name}.copy")
            either.remove("it")
        assert tracemalloc.get_traced_memory()[1] < size // 2
    finally:
        tracemalloc.stop()
    copies = tmp_path / "data.copy" / "large", tmp_path / "large.copy"
    assert [each.stat().st_size for each in copies] == [size, size]


def test_absolute_paths_reach_no_more_than_cells(open_session, project, tmp_path, canary):
    (out := tmp_path / "out").joinpath("kept").mkdir(parents=True)
    (out / "kept" / "f").write_text("f")
    session = open_session(read=[project, out / "kept"], write=[out])
    where = "import os, tempfile; tempfile.gettempdir(), os.getcwd()"
    tmp, work = succeeds(session, where).value
    session.upload(b"first", f"{tmp}/a")
    branch, frozen = session.fork(), session.fork(read_only=True)
    its_tmp, its_work = succeeds(branch, "os.environ['TMPDIR'], os.getcwd()").value
    branch.upload(b"branch", f"{its_tmp}/a")
    assert succeeds(branch, f"open('{its_tmp}/a').read()").value == "branch"
    assert session.download(f"{tmp}/a") == b"first"
    root = os.path.dirname(work)
    closed = [f"{root}/.family/all", f"{root}/scratch", "/proc/self/environ", "/dev/zero"]
    succeeds(session, f"os.symlink('/proc/self', '{tmp}/me')")
    for path in (*closed, f"{tmp}/me/environ", *{its_work} - {work}):
        for call in (session.download, session.list_files, session.remove):
            refused("not among the session's files", call, path)
    for path in {tmp, work} - {its_tmp, its_work}:
        refused("not among the session's files", branch.list_files, path)
    refused("cannot download", session.download, canary)
    refused("cannot remove", session.remove, canary)

    before = tree(tmp_path)
    for each in (session, branch):
        assert each.download(project / "run.sh").endswith(b"ran")
        for path in (project / "run.sh", out / "kept" / "f"):
            refused("(?i)read-only", each.upload, b"", path)
            refused("read-only", each.remove, path)
        refused("(?i)read-only|needs", each.remove, out / "kept")
    refused("read-only", session.upload, b"", out / ".envrc")
    refused("read-only", frozen.upload, b"", out / "new")
    refused("read-only", frozen.remove, "a")
    assert tree(tmp_path) == before
    branch.upload(project, out / "copy")
    assert tree(out / "copy") == tree(project) == tree(branch.download(out / "copy", out / "2"))
    branch.remove(out / "copy")
    assert not (out / "copy").exists()


def test_a_trial_changes_only_its_own_files(sandbox, project, tmp_path):
    (work := tmp_path / "work").joinpath("old").mkdir(parents=True)
    (work / "old" / "f").write_text("f")
    (work / "run.sh").write_text("old")
    before = tree(work)

    async def main():
        async with (
            kp.AsyncPool(kp.Policy(sandbox=sandbox, workdir=work), warm=0) as pool,
            pool.session() as session,
            sdk.trial(session) as trial,
        ):
            await trial.upload(project, work)
            await trial.remove("old")
            seen = await trial.run("import os; len(os.listdir()), open('run.sh').read()[-3:]")
            assert seen.value == [3, "ran"]
            assert tree(await trial.download(".", tmp_path / "back")) == tree(project)
            with pytest.raises(kp.InvalidRequest, match="not among"):
                await trial.download("/proc/self/environ")

    asyncio.run(main())
    assert tree(work) == before


def test_undo_and_resuming_notice_a_removal(project, tmp_path):
    path = notebook(tmp_path / "a.ipynb", cell("x = 1"), cell("open('project/run.sh').read()"))
    with kp.Pool(warm=0, undo=2) as pool, pool.session() as session:
        session.upload(project)
        session.run("1")
        session.remove("project")
        session.run("2")
        session.undo()
        assert names(session) == []
        assert "remove" in session.undo().message and names(session) == ["project"]
        assert session.run_notebook(path).ok
        session.remove("project")
        run = session.run_notebook(path)
        assert (run.ok, names(session)) == (False, [])
        session.upload(project)
        assert session.run_notebook(path).ok


@pytest.mark.parametrize("has_workdir", [False, True])
def test_resuming_keeps_what_is_uploaded_outside_the_working_folder(pool, tmp_path, has_workdir):
    code = "import os; open('/tmp/log', 'a').write('x'); seen = sorted(os.listdir('/tmp/in'))"
    path = notebook(tmp_path / "a.ipynb", cell(code), cell("y = 1"))
    with pool.session(policy=kp.Policy(workdir=tmp_path if has_workdir else None)) as session:
        session.upload(b"", "/tmp/in/a")
        assert session.run_notebook(path).ran == 2
        session.upload(b"", "/tmp/in/b")
        session.remove("/tmp/in/a")
        assert "/tmp/in/a has changed" in session.run_notebook(path).reason
        assert (session.get("seen"), session.download("/tmp/log")) == (["b"], b"x")
        assert session.run_notebook(path).ran == 0


def test_a_long_listing_comes_in_pages(python):
    succeeds(python, "for n in range(3000): open(f'{n:0200}', 'w').close()")
    assert names(python) == [f"{n:0200}" for n in range(3000)]


def member(name, kind=tarfile.REGTYPE, **fields):
    made = tarfile.TarInfo(name)
    made.type = kind
    for field, value in fields.items():
        setattr(made, field, value)
    return made.tobuf()


END = bytes(1024)
HOSTILE = {
    "above": (member("../x") + END, "no name of a file"),
    "absolute": (member("/x") + END, "no name of a file"),
    "through a link": (
        member("l", tarfile.SYMTYPE, linkname=".") + member("l/x") + END,
        "same name",
    ),
    "hard link": (member("h", tarfile.LNKTYPE, linkname="../x") + END, "not a regular file"),
    "device": (member("d", tarfile.CHRTYPE) + END, "not a regular file"),
    "many": (b"".join(member(f"{n}") for n in range(6)) + END, "entries"),
    "huge header": (member("x", tarfile.XHDTYPE, size=1 << 30), "header is too large"),
    "cut in a file": (member("x", size=600) + b"x", "no whole"),
    "cut between files": (member("x"), "cut off"),
}


@pytest.mark.quick
@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_tar_file_leaves_nothing(case, tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_ENTRIES", 5)
    data, words = HOSTILE[case]
    with pytest.raises(OSError, match=words), Landing(tmp_path / "to", 1000).whole() as landing:
        asyncio.run(archives.unpack(io.BytesIO(member("fine") + data), landing))
    assert tree(tmp_path) == {}
