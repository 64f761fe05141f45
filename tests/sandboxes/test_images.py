"""Images, which are all that macOS, Windows and remote engines can run."""

import io
import json
import os
import shutil
import subprocess
import sys

import pytest

import base_image
import kernel_pool as kp
from index import npm_registry, python_index, wheel
from support import certified, engine, fresh_kpool, notebook, printed, succeeds

pytestmark = [pytest.mark.xdist_group("images"), pytest.mark.timeout(600)]

ANSWER = {"python": "print(42)", "deno": "console.log(42)", "bash": "echo 42", "sql": "SELECT 42"}
# What a system lacks, taken away once the libraries that choose by the real one have loaded.
PRETEND = """
import asyncio, os, select, socket, subprocess, sys
import docker, jupyter_client.kernelspec, nbclient, nbformat, psutil, pydantic
sys.platform = system = sys.argv.pop(1)
absent = ["O_PATH", "pipe2", "sched_getaffinity", "memfd_create", "pidfd_open"]
modules = ["pyseccomp", "kernel_pool.inside.linux"]
if system == "win32":
    absent += ["getuid", "getgid", "getgroups", "sysconf", "O_NOFOLLOW", "O_NONBLOCK", "killpg", "uname"]
    modules += ["fcntl", "resource", "pwd"]
    os.supports_dir_fd = set()
for name in absent:
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys(modules))
from kernel_pool.cli.main import main
sys.exit(main())
"""
FORWARD = """
import asyncio, ssl, sys
async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()
async def forward(reader, writer):
    from_engine, to_engine = await asyncio.open_unix_connection(sys.argv[1])
    await asyncio.gather(copy(reader, to_engine), copy(from_engine, writer), return_exceptions=True)
async def main():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="ca.pem")
    context.load_cert_chain("cert.pem", "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED  # so that nobody else on this machine can use it
    server = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    with engine() as api:
        base_image.make(api, "kpool-test-base", folder)
    (folder / "pyproject.toml").write_text('[project]\ndependencies = ["idna"]')
    (folder / "inner.txt").write_text("iniconfig  # a comment\r\n", encoding="utf-16")
    (folder / "needs.txt").write_text("-e .\n-r inner.txt\n")
    command = ["image", "build", "pyproject.toml", "needs.txt", "--base", "kpool-test-base"]
    done = fresh_kpool(*command, cwd=folder)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    assert "started its four kernels" in done.stdout and "leaving out '-e .'" in done.stderr
    return "kpool:latest"


@pytest.fixture
def remote_engine(monkeypatch, tmp_path):
    """The private engine behind TLS on a TCP port, as one on another machine would be."""
    certified(tmp_path)
    shutil.copy(tmp_path / "cert.pem", tmp_path / "ca.pem")
    command = [sys.executable, "-c", FORWARD, os.environ["DOCKER_HOST"].removeprefix("unix://")]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as forwarder:
        try:
            monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{int(forwarder.stdout.readline())}")
            monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
            monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", os.devnull)  # which is not for the engine
            yield
        finally:
            forwarder.kill()


def test_it_has_the_kernels_and_the_packages_and_nothing_of_the_host(image, pool):
    policy = kp.Policy(image=image)
    for language, code in ANSWER.items():
        with pool.session(language, policy=policy) as session:
            result = succeeds(session, code)
            assert "42" in result.stdout + (result.text or "")
            assert (result.sandbox.name, result.sandbox.unenforced) == ("docker", [])
    with pool.session(policy=policy) as session:
        assert succeeds(session, "import idna, iniconfig, os; os.getuid()").value > 0
        succeeds(session, "open('/opt/kpool/boot.py').close()")
        attempts = ["import pandas", f"open('{kp.__file__}')", "open('/data/x', 'w')"]
        attempts.append("open('/opt/kpool/boot.py', 'a')")
        assert [session.run(attempt).ok for attempt in attempts] == [False] * 4


def test_an_image_without_the_kernels_gets_the_remedy(image):
    with pytest.raises(kp.KernelStartError, match=r"has no ipykernel; .*kpool image build --base"):
        kp.execute("1", policy=kp.Policy(image="kpool-test-base"))


def test_a_kernelspec_is_looked_for_in_the_image(image):
    with pytest.raises(kp.KernelStartError, match=r"no kernelspec 'ir'; use one of .*'python3'"):
        kp.execute("1", "ir", policy=kp.Policy(image=image))


def test_packages_become_a_layer_of_the_image(image):
    policy = kp.Policy(image=image, packages=["pluggy"])
    assert kp.execute("import pluggy, idna", policy=policy).ok


def test_a_layer_follows_the_hosts_indexes_and_gets_no_password(image, monkeypatch, tmp_path):
    with (
        engine() as api,
        python_index(wheel("ours", "1.0", {"ours.py": "x = 3"})) as index,
        npm_registry("@ours/seven", "module.exports = 7", "true") as registry,
    ):
        unset = b"FROM kpool:latest\nRUN : > /etc/pip.conf"
        list(api.build(fileobj=io.BytesIO(unset), tag="kpool-test-unset", network_mode="none"))
        (tmp_path / "npmrc").write_text(f"@ours:registry={registry.url}\n//x/:_authToken=tweet")
        monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        policy = kp.Policy(image="kpool-test-unset", packages=["ours", "npm:@ours/seven"])
        code = "import ours; ours.x, 'tweet' in open('/opt/kpool-indexes/.npmrc').read()"
        assert kp.execute(code, policy=policy).value == [3, False]
        code = 'import seven from "npm:@ours/seven"; seven'
        assert kp.execute(code, "deno", policy=policy).value == 7
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:tweet@{index.place}/simple")
        with pytest.raises(kp.InvalidRequest, match="puts in no image"):
            kp.execute("1", policy=policy)


def test_a_pool_follows_a_tag_to_its_new_image(image):
    def build(stage):
        text = f"FROM {image}\nENV STAGE={stage}".encode()
        with engine() as api:
            list(api.build(fileobj=io.BytesIO(text), tag="kpool-test-moving"))

    build("old")
    with kp.Pool(kp.Policy(image="kpool-test-moving")) as pool:
        pool.wait_ready()
        build("new")
        assert succeeds(pool.session(), "import os; os.environ['STAGE']").value == "new"


def test_a_remote_engine_uses_the_image_and_mounts_nothing(image, remote_engine, tmp_path):
    data = os.urandom(3_000_000)
    with kp.Pool(kp.Policy(sandbox="docker"), warm=0) as pool:
        with pool.session() as session:
            session.upload(data, "in")
            succeeds(session, "import idna, shutil; shutil.copy('in', 'out')")
            assert session.download("out") == data and not session.run("import pandas").ok
        with pytest.raises(kp.InvalidRequest, match=r"another machine.*use upload"):
            pool.session(policy=kp.Policy(sandbox="docker", read=[tmp_path]))


def pretending(system, *arguments, **options):
    command = [sys.executable, "-c", PRETEND, system, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_another_system_imports_the_package_and_picks_docker(image, system, tmp_path):
    """A pretence, on Linux: it finds a use of what they lack, and no more."""
    done = pretending(system, "exec", "import idna; 6 * 7", "--json", "--audit", tmp_path / "audit")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["value"], result["sandbox"]["name"]) == (42, "docker")

    no_engine = {**os.environ, "DOCKER_HOST": f"unix://{tmp_path}/none"}
    report = pretending(system, "doctor", env=no_engine)
    assert report.returncode == 3 and "Install Docker Desktop" in report.stdout, report.stderr
    if system == "darwin":  # whose paths are like ours
        (tmp_path / "data.txt").write_text("from the host")
        path = notebook(tmp_path / "a.ipynb", "print(open('data.txt').read())")
        done = pretending(system, "run", path, "--inplace")
        assert (done.returncode, printed(path)) == (0, "from the host\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("needs.txt", "not a requirement", "is not a requirement"),
        ("needs.txt", "-r needs.txt", "includes itself"),
        ("needs.txt", "-r gone.txt", "cannot read"),
        ("pyproject.toml", "[tool.poetry]", "no list of dependencies"),
    ],
)
def test_a_bad_file_is_refused_before_the_build(tmp_path, name, text, words, capsys):
    from kernel_pool.cli.main import main

    (tmp_path / name).write_text(text)
    assert main(["image", "build", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err
