"""Packages for a session that has no network, and `%pip` in one that has or has not."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernel_pool as kp
from index import npm_registry, python_index, source_distribution, wheel
from support import ALL_SANDBOXES, available, kpool, notebook, printed, succeeds, web_server

WHEELS = [
    wheel("top", "1.0", {"top.py": "from under import version"}, ["under<2", "idna"]),
    wheel("under", "1.0", {"under.py": "version = 1"}),
    wheel("under", "2.0", {"under.py": "version = 2"}),
    wheel("iniconfig", "99.0", {"iniconfig/__init__.py": "ours = True"}),
]
BLOCK = '# /// script\n# dependencies = ["top"]\n# ///\n'


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("NPM_CONFIG_USERCONFIG", os.devnull)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def index(monkeypatch):
    with python_index(*WHEELS) as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/simple")
        yield server


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_they_are_added_read_only_and_fetched_once(sandbox, index):
    policy = kp.Policy(sandbox=available(sandbox), packages=["top", "iniconfig>50"])
    with kp.Pool(policy, preload=["top"], warm=0) as pool, pool.session() as session:
        code = "import top, iniconfig, idna; [top.version, iniconfig.ours, 'packages/python-' in idna.__file__]"
        assert succeeds(session, code).value == [1, True, False]
        assert not session.run("open(top.__file__, 'a')").ok
        assert not session.run(
            f"import socket; socket.create_connection({index.server_address})"
        ).ok
        assert "already satisfied" in succeeds(session, "%pip install top 'under<2'").stdout
    index.heard.clear()
    child = kp.execute("python -c 'import top; print(top.version)'", "bash", policy=policy)
    assert (child.stdout, index.heard) == ("1\n", [])


def test_a_package_that_cannot_be_had_is_named(index):
    with pytest.raises(kp.InvalidRequest, match=r"cannot fetch under>5: .*No solution.*check"):
        kp.execute("1", policy=kp.Policy(packages=["under>5"]))


def test_a_wheel_by_its_path(tmp_path, index):
    name, data = wheel("local", "1.0", {"local.py": "x = 3"}, ["under"])
    (tmp_path / name).write_bytes(data)
    policy = kp.Policy(packages=[str(tmp_path / name)])
    assert kp.execute("import local, under; local.x + under.version", policy=policy).value == 5


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"], ids=["sandboxed", "control"])
def test_a_build_reaches_no_file_port_or_password(sandbox, canary, monkeypatch):
    with (
        web_server({"/": b""}) as other,
        python_index(source_distribution(canary, other.url)) as index,
    ):
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://me:tweet@{index.place}/simple")
        policy = kp.Policy(sandbox=sandbox, packages=["built"])
        found = kp.execute("import built; built.found", policy=policy).value
    assert found == {"secret": [], "file": sandbox == "none", "port": False}
    assert (canary.read_text() == "tweet") == (sandbox != "none") and other.heard == []
    assert "Authorization" in index.heard[0].headers  # the fetch that runs no code has it


def test_a_build_does_not_change_where_the_other_packages_come_from(canary, tmp_path, monkeypatch):
    public = [WHEELS[2], source_distribution(canary, "unknown:")]
    with python_index(WHEELS[1]) as private, python_index(*public) as default:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{default.url}/simple")
        policy = kp.Policy(packages=["under", "built"])
        assert kp.execute("import under; under.version", policy=policy).value == 2
        (tmp_path / "uv.toml").write_text(
            f'[[index]]\nurl = "http://me:tweet@{private.place}/simple"'
        )
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        assert kp.execute("import under; under.version", policy=policy).value == 1
        assert "Authorization" not in private.heard[-1].headers


def test_a_pool_outlives_the_removal_of_the_cache_and_a_killed_fetch_is_removed(index):
    naming = "from kernel_pool.inside import owner; print(owner.new_name())"
    dead = subprocess.check_output([sys.executable, "-c", naming], text=True).strip()
    with kp.Pool(kp.Policy(packages=["top"]), warm=0) as pool:
        folder = Path(succeeds(pool.session(), "import top; top.__file__").value).parent
        shutil.rmtree(folder)
        succeeds(pool.session(), "import top")
    (folder.parent / dead).mkdir()
    assert kp.execute("true", "bash").ok and not (folder.parent / dead).exists()


def test_start_up_code_of_a_package_is_sandboxed_and_limited(canary, monkeypatch):
    start_up = f"""
try: open({str(canary)!r}, 'a').write('!')
except OSError: pass
where = open('/proc/self/cgroup').read()
"""
    # A path in a .pth file of the user's own environment would be granted.
    files = {"sly.py": start_up, "sly.pth": f"{canary.parent}\nimport sly"}
    with python_index(wheel("sly", "1.0", files)) as index:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple")
        with kp.Pool(kp.Policy(sandbox="process", packages=["sly"]), warm=0) as pool:
            session = pool.session()
            result = succeeds(session, "import sys; sys.modules['sly'].where")
            assert not session.run(f"open('{canary}')").ok and canary.read_text() == "tweet"
    assert ("-templates" in result.value) == ("hard_memory_limit" not in result.sandbox.unenforced)


def test_scripts_and_notebooks_declare_their_own(index, tmp_path):
    (tmp_path / "script.py").write_text(f"{BLOCK}import top; print(top.version)", newline="\r\n")
    assert kpool("exec", "-f", tmp_path / "script.py").stdout == "1\n"
    declaring = notebook(tmp_path / "a.ipynb", BLOCK, "import top; print(top.version)")
    notebook(tmp_path / "b.ipynb", "import top")
    notebook(tmp_path / "c.ipynb", '# /// script\n# requires-python = ">=4"\n# ///', "1")
    report = kpool("run", tmp_path, "--inplace").stdout
    assert printed(declaring) == "1\n" and "1 passed, 1 failed, 1 not run" in report
    assert "No module named 'top'" in report and "needs Python >=4" in report


@pytest.mark.parametrize("language", ["python", "ipykernel"])
def test_pip_with_no_network(pool, language, tmp_path):
    with pool.session(language) as session:
        session.upload(
            "idna>=1 # a comment\r\nnope; python_version < '3'".encode("utf-16"), "r.txt"
        )
        for code in (
            "%pip install -qU idna 'docker[ssh]!=0; os_name == \"x\"'",
            "%pip install -r r.txt",
        ):
            succeeds(session, code)
        assert succeeds(session, "name = 'idna'\n!pip install {name}\n_exit_code").value == 0
        for noise in ("> /dev/null", "&>/dev/null", "2>&1 | tail -1", "-I --log x -q"):
            assert succeeds(session, f"%pip install idna>=1 {noise}").stdout == ""
        chain = "!pip install -q idna && pip install top || echo instead"
        assert succeeds(session, chain).stdout.strip() == "instead"
        refused = session.run("%pip install idna top 'pytest<1' docker[ssh]")
        assert "--with top --with 'pytest<1' --with 'docker[ssh]' (packages=)" in refused.message
        shell = succeeds(session, "!pip install top\n_exit_code")
        assert shell.value == 1 and "--with top" in shell.stderr


def test_pip_installs_for_the_session_alone_where_it_may_reach_an_index(open_session, index):
    grants = {"allow_hosts": [index.place], "env": ["UV_DEFAULT_INDEX"]}
    session, other = open_session(**grants), open_session(**grants)
    assert succeeds(session, "%pip install -q top\nimport top; top.version").value == 1
    assert succeeds(session, "!python -c 'import top; print(top.version)'").stdout.strip() == "1"
    session.restart()
    succeeds(session, "import top")
    assert not other.run("import top").ok
    assert "--with 'under>5'" in other.run("%pip install 'under>5'").message


def test_deno_imports_are_fetched_ahead(tmp_path, monkeypatch):
    script = tmp_path / "script.ts"
    script.write_text(
        '// import "npm:not-this"\nimport seven from "npm:seven@1"; console.log(seven)'
    )
    ran = f"touch {shlex.quote(str(tmp_path))}/ran"
    with npm_registry("seven", "module.exports = 7", ran) as registry:
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", registry.url)
        assert (
            "--with npm:seven@1"
            in kp.execute(script.read_text().partition("\n")[2], "deno").message
        )
        done = kpool("exec", "-f", script, "--sandbox", "none")
        assert done.stdout == "7\n", done.stderr
    assert not (tmp_path / "ran").exists()
    for more in ({}, {"allow_hosts": ["kpool.invalid"]}):  # the registry is gone
        policy = kp.Policy(packages=["npm:seven@1"], **more)
        assert kp.execute(script.read_text(), "deno", policy=policy).stdout == "7\n"
    both = 'import "npm:seven@1"; import "npm:eight"'
    assert (
        "--with npm:eight"
        in kp.execute(both, "deno", policy=kp.Policy(packages=policy.packages)).message
    )
