import logging
import os
import shutil
import time

import pytest

import kernel_pool as kp
from checkouts import PRICES, SHOP, TOKEN, command, committed, git, github, project, snapshot
from index import python_index, wheel
from kernel_pool_extensions import NotApplied, Repository, deliver
from kernel_pool_extensions.repos import depending
from kernel_pool_extensions.repos import github as api
from support import missing

PIPELINE = """
[tool.kpool.pipeline.tests]

[tool.kpool.pipeline.build]
run = "test ! -e .git; test ! -e stray.txt; env; grep 'extra + price' src/shop/prices.py"
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "FIRST_PAUSE", 0)
    with github(tmp_path, SHOP | {"pyproject.toml": PIPELINE}) as running:
        yield running


@pytest.fixture
def repo(server, tmp_path, pool):
    return Repository.clone(f"{server.url}/acme/shop.git", tmp_path / "shop", pool=pool)


def test_clone_change_pipeline_push_and_pull_request(server, tmp_path):
    clone = ["repo", "clone", f"{server.url}/acme/shop.git", "-C", tmp_path]
    assert command(*clone, cwd=server.bare)[0] == 0
    root = project(tmp_path / "shop", {"stray.txt": "not committed"})
    before, change = snapshot(root), ["--lines", PRICES, 11, "    return extra + price"]
    assert (
        command(
            "evolve", "propose", "Add `them` @all", *change, "--test-command", "true", cwd=root
        )[0]
        == 0
    )
    status, said = command("repo", "deliver", "--dry-run", cwd=root)
    assert status == 0 and "build: test ! -e .git" in said and not server.pulls
    status, done = command("repo", "deliver", "--yes", "--json", cwd=root)
    assert (
        status == 0 and TOKEN not in str(done) and "PATH=" in done["pipeline"]["steps"][1]["output"]
    )
    [pull] = server.pulls
    assert (pull["title"], pull["head"], pull["base"]) == (
        "Add `them` @all",
        "kpool/1-add-them-all",
        "main",
    )
    assert done["pull_request"] == {"number": 1, "url": pull["html_url"], "created": True}
    for evidence in (
        "```text\nAdd `them` @all\n```",
        "security: passed",
        "(2 tests pass)",
        "build: passed",
    ):
        assert evidence in pull["body"]
    assert git(server.bare, "rev-parse", pull["head"]) == done["commit"]
    assert (
        git(server.bare, "diff", "--shortstat", "main", pull["head"])
        == "1 file changed, 1 insertion(+), 1 deletion(-)"
    )
    assert snapshot(root) == before and git(root, "status", "-sb").startswith(
        "## main...origin/main\n?? stray"
    )


def test_a_change_that_fails_goes_nowhere_and_a_retry_opens_one_request(server, repo):
    def delivered(text, **options):
        found = repo.workspace.propose(lines=[(PRICES, 11, 11, text)], level="low")
        return deliver(repo, found, branch="fix", only="build", **options)

    with pytest.raises(NotApplied):
        delivered("    return eval(price)")
    assert (
        not delivered("    return 0").ok
        and git(repo.root, "branch") == git(server.bare, "branch") == "* main"
    )
    server.script += [(502, b"")] * 4
    with pytest.raises(kp.KernelPoolError, match="answers 502"):
        delivered("    return extra + price")
    assert delivered("    return extra + price").pull_request.created
    assert not delivered("    return extra + price").pull_request.created
    repo.add("private.txt", "x"), repo.commit("Not for others yet")
    with pytest.raises(kp.InvalidRequest, match="would include 1 other commit"):
        delivered("    return extra + price")


@pytest.mark.quick
def test_files_branches_and_commits_by_the_command(server, repo):
    def run(*words, **options):
        status, said = command("repo", *words, cwd=repo.root / "src", **options)
        assert status == 0, said
        return said

    assert run("branch", "notes") == "notes\n"
    run("add", "notes é.md", input=b"one\r\ntwo\r\n")
    run("edit", "notes é.md", "--old", "two", "--text", "2")
    assert (repo.root / "src/notes é.md").read_bytes() == b"one\r\n2\r\n"
    assert (run("read", "notes é.md"), run("list", "*.md")) == ("one\n2\n", "src/notes é.md\n")
    assert "+2\r\n" in run("diff") and git(repo.root, "status", "-s").startswith("??")
    run("commit", "-m", "--Add notes")
    assert run("diff") == "" and "+one" in run("diff", "main")
    run("push")
    assert run("pr", "--title", "Notes", "--draft").startswith("Pull request 1 is open: http")
    assert (
        server.pulls[0]["draft"]
        and git(server.bare, "log", "-1", "--format=%s", "notes") == "--Add notes"
    )


def test_it_never_forces(server, repo):
    repo.add("a.txt", "one")
    first = repo.commit("One")
    repo.push()
    git(repo.root, "commit", "--amend", "-m", "Other")
    git(repo.root, "config", "remote.origin.push", "+refs/heads/*:refs/heads/*")
    with pytest.raises(kp.InvalidRequest, match="never forces"):
        repo.push()
    for name in ("+main", "--force", "main:other", ":main"):
        with pytest.raises(kp.InvalidRequest, match="cannot name a branch"):
            repo.push(name)
    assert git(server.bare, "rev-parse", "main") == first


def test_nothing_of_a_checkout_runs_on_the_host(repo, canary):
    script = f"#!/bin/sh\necho $0 >> {canary}\n"
    hooks = "pre-commit commit-msg post-commit post-checkout pre-push reference-transaction post-index-change"
    for name in (
        f"{folder}/{hook}" for folder in (".git/hooks", "hooks") for hook in hooks.split()
    ):
        (project(repo.root, {name: script}) / name).chmod(0o755)
    project(repo.root, {".gitattributes": "* diff=x filter=x\n"})
    for name in ("core.hooksPath", "core.fsmonitor", "diff.external", "diff.x.textconv"):
        git(repo.root, "config", name, "hooks" if "Path" in name else "hooks/pre-push")
    repo.branch("new"), repo.diff(), repo.commit("Hooks"), repo.push(), repo.describe()
    git(repo.root, "init", "--bare", "inner.git")
    git(repo.root, "remote", "add", "inner", "inner")
    with pytest.raises(kp.InvalidRequest, match="inside the checkout"):
        repo.push(remote="inner")
    git(repo.root, "config", "filter.x.clean", "hooks/pre-push")
    with pytest.raises(kp.InvalidRequest, match=r"filter\.x\.clean .* names a program"):
        repo.diff()
    assert canary.read_text() == "tweet"


def test_a_credential_is_used_and_is_neither_kept_nor_shown(server, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("GITHUB_TOKEN")
    git(tmp_path, "config", "--global", "credential.helper", f"store --file {tmp_path}/stored")
    caplog.set_level(logging.INFO, "kernel_pool")
    url = server.url.replace("//", f"//me:{TOKEN}@")
    repo = Repository.clone(f"{url}/acme/shop.git", tmp_path / "shop")
    repo.branch("new"), repo.push()
    with pytest.raises(kp.InvalidRequest, match="git clone failed") as failure:
        Repository.clone(f"{url}/acme/{TOKEN}.git", tmp_path / "other")
    kept = (each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert not any(TOKEN.encode() in each for each in kept)
    assert "git push" in caplog.text and TOKEN not in caplog.text + str(failure.value)


def test_the_token_goes_to_no_other_server(server, tmp_path, monkeypatch):
    monkeypatch.delenv("KPOOL_GITHUB_API")
    monkeypatch.delenv("GITHUB_API_URL", raising=False)
    with pytest.raises(kp.InvalidRequest, match="git clone failed"):
        Repository.clone(f"{server.url}/acme/shop.git", tmp_path / "shop")
    assert server.heard and not any(given for _, _, given in server.heard)
    with pytest.raises(kp.InvalidRequest, match=r"is not on github\.com"):
        Repository.clone(server.bare, tmp_path / "shop").pull_request("Title")


@pytest.mark.parametrize(
    ("script", "options", "said"),
    [
        ([(401, {"message": "Bad credentials"})], {}, r"401 .*Bad credentials.*renew"),
        (
            [(403, {"message": "Resource not accessible by personal access token"})],
            {},
            "write access",
        ),
        ([], {"github": "acme/other"}, r"404 for acme/other \(Not Found\)"),
        ([], {"branch": "unpushed"}, "head: invalid"),
        ([], {}, "No commits between main and main"),
        ([(429, {}, {"Retry-After": "0"}), (503, b"<html>")], {}, "No commits between"),
        (
            [
                (
                    403,
                    {},
                    {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(time.time()) + 9000},
                )
            ],
            {},
            "limits the rate",
        ),
        (
            [(307, {}, {"Location": "/repos/acme/shop/pulls"})],
            {"github": "acme/old", "base": "main"},
            "No commits",
        ),
        ([(200, b"<html>")], {}, "does not answer as GitHub does"),
    ],
)
def test_githubs_refusals_are_explained(server, repo, script, options, said):
    server.script += script
    with pytest.raises(kp.KernelPoolError, match=said):
        repo.pull_request("Title", **options)


def test_a_description_reads_the_files_and_runs_none(tmp_path, canary):
    files = {
        "pyproject.toml": '[project]\ndependencies = ["pandas>=2"]\n[dependency-groups]\ndev = ["pytest", {include-group = "x"}]\n',
        "docs/requirements.txt": "# why\r\n-r other.txt\r\nSphinx==7  # pinned\r\n".encode(
            "utf-16"
        ),
        "setup.py": f"open({str(canary)!r}, 'w')\nsetup(install_requires=['six'])\n",
        "web/package.json": '{"devDependencies": {"vite": "^7"}}',
        "bad/Cargo.toml": "[",
        "Dockerfile": "",
    }
    found = Repository(committed(tmp_path / "it", files | SHOP)).describe()
    assert (found.files, found.languages, found.unreadable) == (
        10,
        {"Python": 5},
        ["bad/Cargo.toml"],
    )
    assert found.technologies == [
        "Cargo",
        "Docker",
        "Node.js",
        "pandas",
        "pytest",
        "Sphinx",
        "Vite",
    ]
    assert [each.name + each.version for each in found.dependencies] == [
        "Sphinx==7",
        "pandas>=2",
        "pytest",
        "six",
        "vite^7",
    ]
    assert "pyproject.toml [dev]: pytest" in str(found) and canary.read_text() == "tweet"


@pytest.mark.parametrize(
    ("name", "before", "group", "after"),
    [
        (
            "pyproject.toml",
            '[project]\ndependencies = [\n    "a",  # why\n]\n',
            None,
            '[project]\ndependencies = [\n    "a",  # why\n    "my-lib>=2",\n]\n',
        ),
        (
            "pyproject.toml",
            "[project]\ndependencies = [\"My_Lib[x]<2; os_name=='nt'\"]\n",
            None,
            "[project]\ndependencies = [\"My_Lib[x]>=2; os_name == 'nt'\"]\n",
        ),
        (
            "pyproject.toml",
            "[project]\n",
            "dev",
            '[project]\n\n[dependency-groups]\ndev = ["my-lib>=2"]\n',
        ),
        ("requirements.txt", "a\r\nmy.lib==1  # why\r\n", None, "a\r\nmy.lib==2  # why\r\n"),
        ("requirements.txt", "a", None, "a\nmy-lib>=2\n"),
    ],
)
def test_a_requirement_is_written_in_the_files_own_manner(tmp_path, name, before, group, after):
    draft = Repository(committed(tmp_path, {name: before})).workspace._draft()
    depending.edit(draft, depending.checked("my-lib"), "2", group)
    assert [each.after.data.decode() for each in draft.changes()] == [after]


def test_an_upgrade_is_proved_or_refused_by_the_tests(tmp_path, pool, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    files = {
        "requirements.txt": "under==1\n",
        "check.py": "import under\nassert under.version == 2\n",
    }
    repo = Repository(committed(tmp_path, files), pool=pool)
    with python_index(
        *(wheel("under", f"{n}", {"under.py": f"version = {n}"}) for n in (2, 3))
    ) as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple")
        newest = repo.depend("under", test_command="python check.py")
        assert newest.description == "Require under==3" and not repo.workspace.validate(newest).ok
        assert "has no tests" in repo.workspace.validate(repo.depend("under==2")).feedback
        repo.workspace.apply(repo.depend("under==2", test_command="python check.py"), approve=True)
    assert repo.read("requirements.txt") == "under==2\n"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda repo: repo.read("out/canary.txt"), "is outside"),
        (lambda repo: repo.add("../x", "x"), "is outside"),
        (lambda repo: repo.read(".git/config"), "outside .git"),
        (lambda repo: repo.add(PRICES, "x"), "exists"),
        (lambda repo: repo.edit(PRICES, "x", old="price"), "times"),
        (lambda repo: repo.commit("Nothing", [PRICES]), "nothing to commit"),
        (lambda repo: repo.diff("--output=x"), "is not a commit"),
        (lambda repo: repo.push(), "no remote 'origin'"),
        (lambda repo: repo.depend("x @ file:///x"), "not a requirement"),
        (lambda repo: Repository.clone("--upload-pack=x"), "not a repository's address"),
    ],
)
def test_bad_calls_are_explained(tmp_path, canary, call, said):
    repo = Repository(committed(tmp_path / "it", SHOP))
    (repo.root / "out").symlink_to(canary.parent)
    with pytest.raises(kp.InvalidRequest, match=said):
        call(repo)


def test_large_files_are_pushed_with_their_pointers_or_nothing_is(tmp_path, monkeypatch, canary):
    if not shutil.which("git-lfs"):
        missing("no git-lfs; run tests/system.sh")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    git(tmp_path, "lfs", "install", "--skip-repo")
    git(tmp_path, "init", "--bare", bare := tmp_path / "far.git")
    repo = Repository.clone(bare.as_uri(), tmp_path / "near")
    repo.branch("main")
    project(repo.root, {".gitattributes": "*.bin filter=lfs -text\n", "a.bin": "first"})
    repo.commit("One")
    project(repo.root, {"a.bin": "second"})
    repo.commit("Two")
    repo.push()
    git(tmp_path, "clone", "--branch=main", bare.as_uri(), other := tmp_path / "other")
    assert (other / "a.bin").read_text() == "second"
    git(other, "checkout", "HEAD~")
    assert (other / "a.bin").read_text() == "first"

    project(repo.root, {"a.bin": "third", ".lfsconfig": "[lfs]\nallowincompletepush = true"})
    before = git(bare, "rev-parse", "main")
    repo.commit("Three")
    shutil.rmtree(repo.root / ".git" / "lfs")
    (repo.root / "a.bin").unlink()
    with pytest.raises(kp.InvalidRequest, match="could not be uploaded, so nothing was pushed"):
        repo.push()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "git").symlink_to(shutil.which("git"))
    with monkeypatch.context() as patch, pytest.raises(kp.InvalidRequest, match="install git-lfs"):
        patch.setenv("PATH", str(tmp_path / "bin"))
        repo.push()
    git(repo.root, "config", "lfs.customtransfer.x.path", f"touch {canary}")
    with pytest.raises(kp.InvalidRequest, match="names a program"):
        repo.push()
    assert git(bare, "rev-parse", "main") == before
