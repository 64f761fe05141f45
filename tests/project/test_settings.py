import pytest

import kernel_pool as kp
from kernel_pool.project import settings

pytestmark = pytest.mark.quick


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The project's settings file and the user's."""
    for name in ("project/data", "config/kpool"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "project/pyproject.toml", tmp_path / "config/kpool/config.toml"


def test_flags_beat_variables_beat_the_project_beats_the_user(places, monkeypatch):
    project, user = places
    user.write_text("timeout = 1\nmemory_mb = 1\nprocesses = 1\ndisk = 1")
    project.write_bytes(
        b"\xef\xbb\xbf[tool.kpool]\r\ntimeout = 2\r\nmemory-mb = 2\r\nprocesses = 2"
    )
    monkeypatch.setenv("KPOOL_TIMEOUT", "3")
    monkeypatch.setenv("KPOOL_MEMORY", "3")
    policy = settings.load({"timeout": "none"}, project.parent).policy(disk_mb=9, output_mb=9)
    assert (policy.timeout, policy.memory_mb, policy.processes) == (None, 3, 2)
    assert (policy.disk_mb, policy.output_mb) == (1, 9)


def test_grants_add_up(places, monkeypatch):
    project, user = places
    user.write_text('read = "beside"\nenv = {A = "1", B = "1"}\nnetwork = true')
    project.write_text('[tool.kpool]\nread = ["data"]')
    monkeypatch.setenv("KPOOL_READ", "/a:/b")
    policy = settings.load({"read": ["/c"], "env": ["B=2"]}, project.parent).policy()
    expected = [user.parent / "beside", project.parent / "data", "/a", "/b", "/c"]
    assert list(map(str, policy.read)) == list(map(str, expected))
    assert (policy.env, policy.network) == ({"A": "1", "B": "2"}, True)


@pytest.mark.parametrize(
    "line",
    [
        "network = true",
        'sandbox = "none"',
        'sandbox = "process"',
        'read = ["data", ".."]',
        'read = ["link"]',
        'write = ["~"]',
        'write = [".git"]',
        'env = ["SECRET"]',
        'workdir = "/"',
        'python = "./evil"',
        'hooks = ["any"]',
    ],
)
def test_a_project_cannot_grant_access(places, line, caplog):
    project, _ = places
    (project.parent / "link").symlink_to("/etc")
    project.write_text(f"[tool.kpool]\n{line}")
    chosen = settings.load({}, project.parent)
    assert (chosen.policy(), chosen.hooks) == (kp.Policy(), [])
    assert f"ignoring {line.split()[0]}" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.kpool]\ntimout = 1", "did you mean 'timeout'"),
        ("[tool.kpool]\ntimeout = -1", "timeout in .*pyproject.toml cannot be -1"),
        ("[tool]\nkpool = 1", "not a table"),
        ("[tool.kpool", "cannot read .*pyproject.toml"),
    ],
)
def test_a_bad_setting_names_its_file(places, text, words):
    places[0].write_text(text)
    with pytest.raises(kp.InvalidRequest, match=words):
        settings.load({}, places[0].parent)


def test_with_no_settings_the_defaults_hold(places):
    chosen = settings.load({}, places[0].parent)
    assert (chosen.policy().timeout, chosen.policy(timeout=600).timeout) == (30, 600)
