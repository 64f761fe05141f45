"""A writable checkout gives cells neither its token nor a way to run code on the host."""

import subprocess
import venv

import pytest

import kernel_pool as kp
from support import ALL_SANDBOXES, PATIENCE, available, succeeds

TOKEN = "chirp-chirp-canary-0123456789"
RUN_UNASKED = [
    *(".envrc", ".vscode/tasks.json", ".pre-commit-config.yaml", ".github/workflows/a.yml"),
    *("tools/hooks/pre-commit", "scripts/check", "shared.gitconfig"),
]


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "checkout").mkdir()
    git(folder, "init")
    git(
        folder,
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@example.org",
        "commit",
        "--allow-empty",
        "-m",
        "first",
    )
    return folder


@pytest.fixture(params=ALL_SANDBOXES)
def shell_in(pool, request):
    def open_one(folder, **policy):
        chosen = kp.Policy(
            sandbox=available(request.param), timeout=PATIENCE, workdir=folder, **policy
        )
        return pool.session("bash", policy=chosen)

    open_one.sandbox = request.param
    return open_one


def test_what_the_host_runs_is_read_only_or_its_change_fails_by_name(checkout, shell_in):
    for name in RUN_UNASKED:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("")
    git(checkout, "config", "core.hooksPath", "tools/hooks")
    git(checkout, "config", "include.path", "../shared.gitconfig")
    (checkout / "tools/hooks/pre-push").symlink_to("../../scripts/check")
    with shell_in(checkout) as session:
        for name in (*RUN_UNASKED, "tools/hooks/post-merge", ".git/hooks/pre-commit"):
            result = session.run(f"echo '#' >> {name}")
            assert not result.ok and name.split("/")[0] in result.message
            if shell_in.sandbox != "process":
                assert not (path := checkout / name).exists() or not path.read_text()
        succeeds(session, "echo > tools/other; echo > scripts/other")
    by_name = [checkout / ".envrc", checkout / ".github/workflows"]
    with shell_in(checkout, write=by_name) as session:
        succeeds(session, "echo granted > .envrc; echo > .github/workflows/b.yml")
        assert not session.run("echo > .github/other").ok
    assert (checkout / ".envrc").read_text() == "granted\n"


def test_making_one_fails_by_name_and_the_users_own_edit_does_not(checkout, shell_in, monkeypatch):
    (checkout / ".github").mkdir()
    (checkout / ".envrc").touch()
    monkeypatch.setattr("kernel_pool.sandboxes.protected._MAX_ENTRIES", 1)
    (checkout / ".github" / "fills the limit").touch()
    with shell_in(checkout) as session:
        for code in ("mkdir .vscode; echo > .vscode/tasks.json", "ln -s a .pre-commit-config.yaml"):
            result = session.run(code)
            assert (result.error.name, code.split()[-1] in result.message) == ("Protected", True)
        (checkout / ".github" / "mine").touch()
        (checkout / "new").touch()
        (checkout / "new").replace(checkout / ".envrc")  # as an editor saves it
        succeeds(session, "true")
        assert not session.run("echo '#' >> .envrc").ok


@pytest.mark.parametrize(
    "setting",
    [
        ("remote.origin.url", f"https://x-access-token:{TOKEN}@example.org/a.git"),
        ("http.https://example.org/.extraheader", f"AUTHORIZATION: basic {TOKEN}"),
    ],
    ids=["address", "header"],
)
def test_git_works_without_the_token(checkout, shell_in, setting):
    git(checkout, "config", "remote.origin.url", "https://example.org/a.git")
    git(checkout, "config", *setting)
    if shell_in.sandbox == "process":
        with pytest.raises(kp.SandboxUnavailable, match="persist-credentials: false"):
            shell_in(checkout)
    else:
        with shell_in(checkout) as session:
            code = "git -c safe.directory='*' "
            said = succeeds(
                session, f"cat .git/config; {code} remote -v; {code} log; {code} status"
            )
            assert TOKEN not in said.stdout and "origin\thttps://example.org/a.git" in said.stdout
            git(checkout, "config", "user.name", "a")  # which replaces the file
            refused = session.run("cat .git/config")
            assert (refused.error.name, refused.stdout) == ("TokenExposed", "")
        with shell_in(checkout) as session:
            assert TOKEN not in succeeds(session, "cat .git/config").stdout
    with shell_in(checkout, read=[checkout / ".git/config"]) as session:
        assert TOKEN in succeeds(session, "cat .git/config").stdout


def test_a_token_is_found_in_each_spelling_and_each_repository(checkout, pool):
    lines = [
        f"[remote \"a\"]\n\turl = https://{TOKEN}@example.org/a",
        f"[url \"https://me:{TOKEN}@example.org/\"]\n\tinsteadOf = https://example.org/",
        f"[http] extraHeader = \"Authorization: \\\n Bearer {TOKEN}\"\r",
        f"[http]\n\tproxy = me:{TOKEN}@example.org:8080",
        f"[lfs]\n\turl = https://example.org/lfs?private_token={TOKEN}",
        f"[github]\n\ttoken = {TOKEN}",
        f"[credential]\n\thelper = \"!f() {{ echo password={TOKEN}; }}; f\"",
        "[include]\n\tpath = more",
        "[remote \"b\"]\n\turl = ssh://git@example.org/b\n\tpushurl = git@example.org:b",
    ]  # fmt: skip
    with (checkout / ".git/config").open("a") as file:
        file.write("\n".join(lines) + "\n")
    (checkout / ".git/more").write_text(lines[0])
    git(
        checkout,
        "update-ref",
        "-m",
        f"pull https://me:{TOKEN}@example.org/",
        "refs/heads/a/b",
        "HEAD",
    )
    git(checkout, "init", "vendor/nested")
    git(checkout, "init", "--bare", ".git/modules/libs/sub")
    for folder in ("vendor/nested", ".git/modules/libs/sub"):
        git(checkout / folder, "config", "remote.origin.url", f"https://me:{TOKEN}@example.org/")
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, read=[checkout], workdir=checkout)
    with pool.session("bash", policy=policy) as session:
        said = succeeds(session, f"! grep -r {TOKEN} . && git config --list").stdout
    assert "=ssh://git@example.org/b\n" in said and "=git@example.org:b\n" in said


def test_a_password_in_the_environments_pip_conf_is_hidden(tmp_path, pool):
    venv.create(folder := tmp_path / "env", symlinks=True)
    (folder / "pip.conf").write_text(
        f"[global]\nindex-url = https://me:{TOKEN}@example.org/simple\n"
    )
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, python=folder)
    with pool.session("bash", policy=policy) as session:
        said = succeeds(session, f"cat {folder}/pip.conf").stdout
    assert said == "[global]\nindex-url = https://example.org/simple\n"
