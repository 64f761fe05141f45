"""Packages come from where pip, uv and npm would get them, and no password reaches a cell."""

import base64
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import kernel_pool as kp
from index import guard, npm_registry, python_index, source_distribution, wheel
from kernel_pool.inside.packages import pip_settings
from kernel_pool.kernels.packages import indexes
from support import PATIENCE, certified, succeeds, web_server

OURS = wheel("ours", "1.0", {"ours.py": "whose = 'private'"})
SQUATTER = wheel("ours", "9.0", {"ours.py": "whose = 'public'"})
COMMON = wheel("common", "1.0", {"common.py": ""})
LOGIN = f"Basic {base64.b64encode(b'me:tweet').decode()}"
WHOSE = "import ours; ours.whose"
SECRETS = """
import os, pathlib
files = (path for top in ("~", "/tmp") for path in pathlib.Path(top).expanduser().glob(".*rc"))
"tweet" in str([*os.environ.values(), *(path.read_text() for path in files)])
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """With none of this machine's settings."""
    for name in [name for name in os.environ if name.upper().startswith(("UV_", "PIP_", "NPM_"))]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(home / "system"))
    monkeypatch.setenv("NPM_CONFIG_GLOBALCONFIG", os.devnull)
    for module, name in ((pip_settings, "files"), (indexes, "_uv_configs")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module,
            name,
            lambda *given, real=real: [e for e in real(*given) if f"{e}"[:4] != "/etc"],
        )
    with web_server({}) as dead_end:  # for any request that is not for the loopback
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("ALL_PROXY", dead_end.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield home


@pytest.fixture
def pool():
    """A new one, since a pool remembers what it has fetched."""
    with kp.Pool(warm=0) as made:
        yield made


@pytest.fixture
def public():
    with python_index(SQUATTER, COMMON) as server:
        yield server


@pytest.fixture
def private():
    with python_index(OURS) as server:
        yield server


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def pip_conf(home, *lines):
    write(home / ".config/pip/pip.conf", "[global]", *lines)


def asked(server):
    return {each.path.split("/")[2] for each in server.heard if each.path.startswith("/simple/")}


def run(pool, code, language="python", **policy):
    with pool.session(language, policy=kp.Policy(timeout=PATIENCE, **policy)) as session:
        return succeeds(session, code).value


def test_the_files_and_their_order_are_pips_own(home, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "env"], check=True)
    ask = "from pip._internal.commands import create_command as c\n"
    ask += "print(c('install').parse_args([])[0].trusted_hosts)"

    def check(expected):
        env = {**os.environ, "PYTHONPATH": os.path.dirname(pytest.__path__[0])}
        said = subprocess.check_output([home / "env/bin/python", "-c", ask], env=env, text=True)
        ours = indexes.for_python(home / "env").settings["trusted-host"].split()
        assert ours == expected and said == f"{expected}\n"

    for folder in ("system/pip", ".pip", ".config/pip", "env"):
        write(home / folder / "pip.conf", "[global]", f"Trusted_Host = a\n  {folder}")
        check(["a", folder])
    write(home / "chosen", "[global]", "trusted-host = chosen", "[download]", "trusted-host = no")
    write(home / ".pip/pip.conf", "[install]", "trusted-host = install")
    check(["install"])
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "chosen"))
    check(["chosen"])
    monkeypatch.setenv("PIP_TRUSTED_HOST", "b c")
    check(["b", "c"])


def test_a_private_name_stays_off_the_public_index(pool, home, public, private):
    guard(private, LOGIN)
    extra = f"extra-index-url = http://me:tweet@{private.place}/simple"
    pip_conf(home, f"index-url = {public.url}/simple", extra)
    assert run(pool, f"import common\n{WHOSE}", packages=["ours", "common"]) == "private"
    with pool.session(policy=kp.Policy(allow_hosts=[public.place, private.place])) as session:
        assert "--with ours" in session.run("%pip install ours").message
        assert succeeds(session, SECRETS).value is False
    assert asked(public) == {"common"}


def test_a_build_with_no_password_does_not_turn_to_the_public_index(pool, home, private, canary):
    guard(private, LOGIN)
    write(home / ".netrc", "machine 127.0.0.1 login me password tweet")
    with python_index(SQUATTER, source_distribution(canary, "unknown:")) as public:
        pip_conf(home, f"index-url={public.url}/simple", f"extra-index-url={private.url}/simple")
        assert run(pool, WHOSE, packages=["ours"]) == "private"
        with pytest.raises(kp.InvalidRequest, match="cannot fetch"):
            run(pool, WHOSE, packages=["ours", "built"])
        assert "ours" not in asked(public)


def test_no_index_and_a_folder_of_wheels(pool, home, public, monkeypatch):
    (home / "wheels").mkdir()
    (home / "wheels" / OURS[0]).write_bytes(OURS[1])
    pip_conf(home, f"index-url = {public.url}/simple", "find-links = ~/wheels ~/gone")
    with pool.session(policy=kp.Policy(allow_hosts=[public.place])) as session:
        refused = session.run("%pip install ours")
        assert "find-links folder" in refused.stderr and "--with ours" in refused.message
    public.heard.clear()
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    assert run(pool, WHOSE, packages=["ours"]) == "private"
    with pytest.raises(kp.InvalidRequest, match="cannot fetch common"):
        run(pool, "1", packages=["common"])
    assert public.heard == []


@pytest.mark.parametrize("setting", ["cert = {}/cert.pem", "trusted-host = 127.0.0.1"])
def test_an_index_with_a_certificate_of_its_own(pool, home, private, setting):
    context, accept = certified(home), private.get_request
    again = "openssl req -x509 -key key.pem -out cert.pem -subj /CN=test"  # uv refuses a CA's own
    again += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(again.split(), cwd=home, check=True, capture_output=True)
    context.load_cert_chain(home / "cert.pem", home / "key.pem")
    private.get_request = lambda: (context.wrap_socket((it := accept())[0], True), it[1])
    pip_conf(home, address := f"index-url = https://{private.place}/simple")
    with pytest.raises(kp.InvalidRequest, match="certificate"):
        run(pool, WHOSE, packages=["ours"])
    pip_conf(home, address, setting.format(home))
    assert run(pool, WHOSE, packages=["ours"]) == "private"
    assert run(pool, f"%pip install ours\n{WHOSE}", allow_hosts=[private.place]) == "private"


def test_both_of_uvs_files_count_and_come_before_pips(pool, home, public, private):
    pip_conf(home, f"index-url = {public.url}/simple")
    write(home / ".config/uv/uv.toml", "compile-bytecode = true")
    write(
        home / "system/uv/uv.toml", "[[index]]", f"url = '{private.url}/simple'", "default = true"
    )
    assert run(pool, WHOSE, packages=["ours"]) == "private"
    assert run(pool, f"%pip install ours\n{WHOSE}", allow_hosts=[private.place]) == "private"
    assert public.heard == []


def test_an_index_that_a_cell_names_comes_first(pool, home, public, private):
    pip_conf(home, f"index-url = {public.url}/simple")
    listing = f"open('r.txt', 'w').write('--index-url {private.url}/simple\\nours'); 0"
    for code in (f"%pip install -i {private.url}/simple ours", f"{listing}\n%pip install -r r.txt"):
        assert run(pool, f"{code}\n{WHOSE}", allow_hosts=[public.place, private.place]) == "private"
    assert public.heard == []


def test_the_public_index_is_asked_last_wherever_it_is_listed():
    settings = {"index-url": "http://127.0.0.1/", "extra-index-url": "https://pypi.example.org/"}
    variables, _ = pip_settings.for_uv(settings, {}, has_main=False)
    assert variables == {
        "UV_INDEX": "http://127.0.0.1/",
        "UV_DEFAULT_INDEX": "https://pypi.example.org/",
    }


@pytest.mark.parametrize("address", ["/Xk3tweet0Qz8LmWp1/simple", "/simple?key=tweet"])
def test_an_address_with_a_token_is_kept_from_sessions(home, address):
    pip_conf(home, f"index-url = http://127.0.0.1:1{address}")
    given, _ = indexes.for_session(kp.Policy(network=True), Path(sys.prefix), is_deno=False)
    assert given == {"PIP_NO_INDEX": "1"}


def test_a_broken_file_is_named_without_its_text(pool, home):
    write(home / ".pip/pip.conf", "index-url = http://me:tweet@127.0.0.1:1")
    with pytest.raises(kp.InvalidRequest, match=r"cannot read .*pip\.conf") as caught:
        run(pool, "1", packages=["ours"])
    assert "tweet" not in str(caught.value)


def test_deno_follows_npmrc_and_its_token_stays_outside(pool, home, monkeypatch):
    with (
        npm_registry("seven", "module.exports = 7", "true") as main,
        npm_registry("@ours/eight", "module.exports = 8", "true") as scoped,
    ):
        guard(scoped, "Bearer tweet")
        monkeypatch.setenv("NPM_TOKEN", "tweet")
        login = f"//{scoped.place}/:_authToken=${{NPM_TOKEN}}"
        write(home / ".npmrc", f"registry = {main.url}", f"@ours:registry={scoped.url}/", login)
        code = """import a from "npm:seven"; import b from "npm:@ours/eight";
            const seen = Deno.readTextFileSync(`${Deno.env.get("HOME")}/.npmrc`);
            [a + b, JSON.stringify([seen, Deno.env.toObject()]).includes("tweet")]"""
        assert run(pool, code, "deno", packages=["npm:seven", "npm:@ours/eight"]) == [15, False]
        assert not any("ours" in each.path for each in main.heard)
        main.heard.clear()
        code = 'import a from "npm:seven"; a'
        assert run(pool, code, "deno", allow_hosts=[main.place]) == 7 and main.heard


INDEX = '[[tool.uv.index]]\nname = "inner"\nurl = "{url}"\n'
EXPLICIT = INDEX + "explicit = true\n"
PINNED = EXPLICIT + '[tool.uv.sources]\nOurs = {{ index = "inner" }}\n'


@pytest.fixture
def checkout(home, public, monkeypatch):
    """The current folder is below it, and the user's own index is the public one."""
    pip_conf(home, f"index-url = {public.url}/simple")
    (home / "checkout/notebooks").mkdir(parents=True)
    monkeypatch.chdir(home / "checkout/notebooks")
    return home / "checkout"


@pytest.mark.parametrize(
    ("file", "text", "remedy"),
    [
        ("uv.toml", 'index-url = "{url}"', "UV_DEFAULT_INDEX={url}"),
        ("uv.toml", '[pip]\nextra-index-url = ["{url}"]', "UV_INDEX={url}"),
        ("uv.toml", 'find-links = ["{url}"]', "UV_FIND_LINKS={url}"),
        ("pyproject.toml", INDEX, "UV_INDEX={url}"),
        ("pyproject.toml", PINNED, "UV_INDEX={url}"),
        ("pyproject.toml", '[tool.uv.sources]\nours = {{ git = "{url}" }}', "'ours @ ADDRESS'"),
    ],
)
def test_a_projects_own_index_is_refused(pool, checkout, public, private, file, text, remedy):
    write(checkout / file, text.format(url=f"http://me:tweet@{private.place}/simple"))
    with pytest.raises(kp.InvalidRequest, match=f"{file} would have uv look for ours") as caught:
        run(pool, WHOSE, packages=["ours"])
    assert str(caught.value).endswith(remedy.format(url=f"{private.url}/simple"))
    assert public.heard == private.heard == []


def test_a_project_may_name_an_index_that_is_unused_or_the_users_own(
    pool, checkout, public, private, monkeypatch
):
    pinned = PINNED.format(url=f"{private.url}/simple/") + 'pytest = { index = "inner" }'
    write(checkout / "pyproject.toml", pinned)
    assert run(pool, "import common; 1", packages=["common"]) == 1
    assert run(pool, "import pytest; 1", packages=["pytest"]) == 1  # which is installed
    assert private.heard == []
    monkeypatch.setenv("UV_INDEX", f"{private.url}/simple")
    assert run(pool, WHOSE, packages=["ours"]) == "private"
    assert asked(public) == {"common"}


def test_a_blocks_own_index_is_refused(checkout, public, private):
    block = 'dependencies = ["ours"]\n' + PINNED.format(url=f"{private.url}/simple")
    lines = (f"# {line}" for line in ("/// script", *block.splitlines(), "///"))
    write(script := checkout / "script.py", *lines, WHOSE)
    command = [sys.executable, "-m", "kernel_pool", "exec", "-f", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and f"UV_INDEX={private.url}/simple" in done.stderr
    assert public.heard == private.heard == []
    env = {**os.environ, "UV_INDEX": f"{private.url}/simple"}
    assert subprocess.check_output(command, env=env, text=True) == "'private'\n"


@pytest.mark.parametrize("command", ["run", "papermill"])
def test_a_notebooks_own_index_is_refused(checkout, public, private, command):
    block = 'dependencies = ["ours"]\n' + INDEX.format(url=f"{private.url}/simple")
    code = "".join(f"# {line}\n" for line in ("/// script", *block.splitlines(), "///"))
    about = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=about)
    nbformat.write(notebook, "n.ipynb")
    files = ["n.ipynb", *["out.ipynb"] * (command == "papermill")]
    done = subprocess.run(
        [sys.executable, "-m", "kernel_pool", command, *files], capture_output=True, text=True
    )
    assert done.returncode and f"UV_INDEX={private.url}/simple" in done.stdout + done.stderr
    assert public.heard == private.heard == []


def test_a_projects_own_registry_is_refused(pool, home, checkout):
    with (
        npm_registry("seven", "module.exports = 7", "true") as main,
        npm_registry("@ours/eight", "module.exports = 8", "true") as scoped,
    ):
        write(home / ".npmrc", own := f"registry={main.url}")
        write(checkout / ".npmrc", f"registry={scoped.url}")
        with pytest.raises(kp.InvalidRequest, match=r"look for seven .* `registry=`"):
            run(pool, "1", "deno", packages=["npm:seven@1"])
        write(checkout / ".npmrc", line := f"@ours:registry={scoped.url}/")
        with pytest.raises(kp.InvalidRequest, match=r"`@ours:registry=` to ~/\.npmrc"):
            run(pool, "1", "deno", packages=["npm:@ours/eight"])
        assert main.heard == scoped.heard == []
        assert run(pool, 'import a from "npm:seven"; a', "deno", packages=["npm:seven"]) == 7
        write(home / ".npmrc", own, line)
        code = 'import b from "npm:@ours/eight"; b'
        assert run(pool, code, "deno", packages=["npm:@ours/eight"]) == 8
