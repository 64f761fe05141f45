import os

import pytest

import kernel_pool as kp
from kernel_pool import sdk


@pytest.mark.parametrize("language", ["python", "bash"])
@pytest.mark.quick
def test_an_upload_to_a_trial_stays_in_its_copy(open_session, tmp_path, language):
    (tmp_path / "run.sh").write_text("echo old")
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "link.txt").symlink_to(tmp_path / "run.sh")
    session = open_session(language, write=[tmp_path], workdir=tmp_path)

    async def tried(_):
        async with sdk.trial(session._session) as trial:
            for name in ("run.sh", "link.txt", "new/a.txt"):
                await trial.upload(b"echo new", name)
            ran = await trial.run("!./run.sh" if language == "python" else "./run.sh")
            return ran.stdout.strip(), await trial.download("new/a.txt")

    assert session._portal.call(tried) == ("new", b"echo new")
    assert sorted(os.listdir(tmp_path)) == ["link.txt", "run.sh"]
    assert (tmp_path / "link.txt").read_text() == "echo old"


@pytest.mark.parametrize(
    ("language", "enter", "read"),
    [
        ("ipykernel", "import os; os.chdir('sub')", "print(open('a.txt').read())"),
        ("deno", "Deno.chdir('sub')", "console.log(Deno.readTextFileSync('a.txt'))"),
        ("bash", "cd sub", "cat a.txt"),
    ],
)
def test_an_upload_to_a_trial_goes_where_its_cells_are(pool, language, enter, read):
    async def tried(session, _):
        async with sdk.trial(session) as trial:
            assert (await trial.run(enter)).ok
            await trial.upload(b"new", "a.txt")
            return await trial.run(read)

    with pool.session(language) as session:
        session.upload(b"old", "sub/a.txt")
        assert sdk.run_async(session, tried).stdout.strip() == "new"
        assert session.download("sub/a.txt") == b"old"


def test_both_kinds_of_copy_hold_the_same_and_write_through_no_link(open_session, tmp_path):
    entries = [
        ("taken", str(tmp_path)),
        ("taken/a.sh", sdk.File(b"a", 0o755)),
        ("out", str(tmp_path)),
        ("out/below", "x"),
    ]
    session = open_session(write=[tmp_path])
    session._portal.call(lambda _: sdk.upload_files(session._session, entries, "to"))
    look = "import os; [os.stat('to/taken/a.sh').st_mode & 0o777, os.readlink('to/out')]"
    assert session.run(look).value == [0o755, str(tmp_path)]
    with sdk.private_folder(entries) as top:
        assert (top / "taken/a.sh").stat().st_mode & 0o777 == 0o755
        assert (top / "out").readlink() == tmp_path
    assert not top.exists() and not os.listdir(tmp_path)


def test_a_name_outside_the_copy_is_refused():
    with (
        pytest.raises(kp.InvalidRequest, match="not a relative path"),
        sdk.private_folder([("../a", sdk.File(b""))]),
    ):
        pass
