"""The advice after a denial is safe to follow."""

from pathlib import Path

import pytest

import kernel_pool as kp
from kernel_pool.jupyter import local
from kernel_pool.project import settings
from kernel_pool.sandboxes import denials
from support import PATIENCE, kpool, notebook


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home" / ".ssh").mkdir(parents=True)
    (folder.parent / "keys").symlink_to(folder)
    monkeypatch.setenv("HOME", str(folder.parent))
    return folder.parent


@pytest.mark.parametrize(
    "name",
    [
        "",
        "..",
        "/",
        ".ssh",
        ".ssh/key",
        "keys",
        ".aws/config",
        ".local",
        "/etc",
        "/home/other",
        "/srv/.ssh",
    ],
)
@pytest.mark.quick
def test_no_grant_of_a_home_the_root_or_credentials_is_advised(home, name):
    path = str((home / name).absolute())
    assert denials.for_reading(path).flags == ()
    assert ("--write", path) not in denials.for_writing(f"{path}/a.txt").flags


def test_a_denied_write_beside_a_project_names_the_file_alone(home, sandbox):
    (home / "a.txt").touch()
    notebook(home / "project" / "a.ipynb", f"open({str(home / 'a.txt')!r}, 'w')")
    notebook(home / "project" / "b.ipynb", f"open({str(home / '.ssh/key')!r}, 'w')")
    notebook(home / "project" / "c.ipynb", "open('/a.txt', 'w')")
    said = kpool("run", ".", "--sandbox", sandbox, cwd=home / "project").stdout
    assert "3 failed" in said and said.endswith(f" --write {home}/a.txt\n")
    assert not [path for path in (home, home / ".ssh", "/") if f"--write {path} " in said]


def test_a_path_in_the_private_home_is_advised_by_the_hosts_name(python):
    result = python.run("import os; open(os.path.expanduser('~/data/a.csv'))")
    assert f"--read {Path.home()}/data/a.csv" in result.message


def test_jupyter_is_given_no_line_with_a_placeholder(python):
    result = python.run("import not_installed_anywhere")
    assert "(packages=)" in result.message
    assert local.advice_for(result, (), kp.Policy(timeout=PATIENCE), {}) == ""


def test_a_project_cannot_grant_itself_what_the_host_runs(tmp_path, caplog):
    (tmp_path / ".github").mkdir()
    (tmp_path / "pyproject.toml").write_text('[tool.kpool]\nwrite = [".github"]\nunset = ["A"]')
    assert settings.load({}, tmp_path).policy() == kp.Policy(unset=["A"])
    assert "ignoring write" in caplog.text


def test_the_upper_source_decides_between_env_and_unset(monkeypatch):
    monkeypatch.setenv("KPOOL_ENV", "A=1")
    monkeypatch.setenv("KPOOL_UNSET", "B")
    policy = settings.load({"unset": ["A"], "env": ["B=2"]}, None).policy()
    assert (policy.env, policy.unset) == ({"B": "2"}, ("A",))
    with pytest.raises(kp.InvalidRequest, match="also given with --env"):
        settings.load({"unset": ["A"], "env": ["A=1"]}, None)
