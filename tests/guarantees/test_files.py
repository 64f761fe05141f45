"""Guarantee 1: only the grants can be read, and only the writable ones changed."""

import os
import subprocess
import sys

import pytest

import kernel_pool as kp
from support import ROOT, succeeds

READ = {
    "deno": "console.log(Deno.readTextFileSync('{}'))",
    "bash": "cat '{}'",
    "sql": "SELECT content FROM read_csv('{}', columns = {{content: 'TEXT'}}, header = false)",
}


@pytest.mark.parametrize("language", READ)
@pytest.mark.quick
def test_a_host_file_is_closed_until_granted(open_session, language, canary):
    granted = canary.with_name("granted.txt")
    granted.write_text("tweet")
    session = open_session(language, read=[granted])
    denied = session.run(READ[language].format(canary))
    assert denied.status == "error" and "tweet" not in denied.stdout
    assert f"--read {canary}" in denied.message
    allowed = succeeds(session, READ[language].format(granted))
    assert "tweet" in allowed.stdout + (allowed.text or "")


def test_no_road_leads_to_a_host_file(open_session, canary, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "link").symlink_to(canary)
    with canary.open() as file:
        roads = [str(canary), "link", "made", "../outside/canary.txt", f"/proc/self/root{canary}"]
        roads += [f"/proc/{os.getpid()}/root{canary}", f"/proc/{os.getpid()}/fd/{file.fileno()}"]
        session = open_session(workdir=project)
        succeeds(session, f"import os; os.symlink('{canary}', 'made')")
        assert [road for road in roads if session.run(f"open('{road}').read()").ok] == []
        assert not session.run(f"os.link('{canary}', 'hard')").ok
        assert not session.run(f"open('/proc/1/root{canary}')").ok

        granted = open_session(workdir=project, read=[canary])
        assert {succeeds(granted, f"open('{road}').read()").value for road in roads[:5]} == {
            "tweet"
        }
        # Those through the host's own process open only with no sandbox at all.
        unconfined = open_session(sandbox="none")
        assert {succeeds(unconfined, f"open('{r}').read()").value for r in roads[5:]} == {"tweet"}

    looked = session.run(f"os.chmod('{canary}', 0o600); os.stat('{canary}').st_size")
    assert looked.ok == ("file_metadata" in looked.sandbox.unenforced)


@pytest.mark.quick
def test_writes_stay_inside_the_writable_grants(open_session, canary, tmp_path):
    for name in ("readable", "writable"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "old").write_text("old")
    session = open_session(read=[tmp_path / "readable"], write=[tmp_path / "writable"])
    (tmp_path / "outside" / "old").write_text("old")
    attempts = ["open('{}/old', 'a').write('!')", "open('{}/new', 'w')", "os.remove('{}/old')"]
    for attempt in attempts:
        for name in ("outside", "readable", "writable"):
            result = session.run("import os; " + attempt.format(tmp_path / name))
            assert result.ok == (name == "writable"), (attempt, name)
            assert (f"--write {tmp_path}/readable" in result.message) == (name == "readable")
    left = {
        path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.glob("*/*")
    }
    untouched = {"outside/canary.txt": "tweet", "outside/old": "old", "readable/old": "old"}
    assert left == {**untouched, "writable/new": ""}
    moving = "os.mkdir('a'); open('f', 'w').close(); os.rename('f', 'a/f')"
    assert succeeds(session, moving).files == ["a/f"]


def test_git_and_the_environment_stay_read_only_in_a_writable_project(open_session, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    for name in (".git", "a/b/frozen"):
        (tmp_path / name).mkdir(parents=True)
    grants = {"write": [tmp_path], "read": [tmp_path / "a/b/frozen"], "python": tmp_path / "env"}
    session = open_session("bash", workdir=tmp_path, **grants)
    gaps = succeeds(session, "touch a/b/free; mv a/b/free moved").sandbox.unenforced
    attempts = ["touch .git/hook", "touch a/b/frozen/x", "touch env/bin/x", "mv .git old"]
    attempts += ["mv a/b a/c", "mv env old2"]
    outcomes = [session.run(f"{each} && echo done").stdout == "done\n" for each in attempts]
    assert outcomes == ["read_only_inside_writable" in gaps] * 6


def test_the_interpreter_and_our_own_code_are_read_only(open_session):
    """Opening a file to append to it changes nothing, even where it works."""
    session, unconfined = open_session(), open_session(sandbox="none")
    paths = [os.__file__, kp.__file__, f"{kp.__path__[0]}/inside/boot.py"]
    paths += [f"{sys.prefix}/pyvenv.cfg", f"/proc/self/root{kp.__file__}"]
    for path in paths:
        succeeds(session, f"open('{path}').close()")
        assert session.run(f"open('{path}', 'a').close()").status == "error"
        assert unconfined.run(f"open('{path}', 'a').close()").ok == os.access(path, os.W_OK)
    assert os.access(kp.__file__, os.W_OK)  # or the file's mode alone would have refused
    assert not session.run(f"open('{ROOT}/pyproject.toml')").ok


def test_a_granted_path_keeps_its_relative_home_and_linked_spellings(sandbox, canary, monkeypatch):
    top = canary.parent.parent
    (top / "alias").symlink_to("outside")
    monkeypatch.chdir(top)
    monkeypatch.setenv("HOME", str(top))
    policy = kp.Policy(sandbox=sandbox, read=["outside", "alias"])
    code = f"cat outside/canary.txt ~/outside/canary.txt {top}/alias/canary.txt"
    result = kp.execute(code, "bash", policy=policy)
    assert (result.stdout, result.files) == ("tweet" * 3, [])
