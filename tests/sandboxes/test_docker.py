"""The docker sandbox on this machine's own files, under runc and under gVisor."""

import asyncio
import dataclasses
import errno
import os
import socket
import subprocess
import sys

import pytest

import kernel_pool as kp
from kernel_pool.sandboxes.docker import daemon
from support import (
    LANGUAGES,
    PATIENCE,
    available,
    container_of,
    containers_of,
    engine,
    succeeds,
    wait_for,
    web_server,
)

ANSWER = {"python": "print(42)", "deno": "console.log(42)", "bash": "echo 42", "sql": "SELECT 42"}


@pytest.fixture(autouse=True)
def sandbox():
    return available("docker")


def test_what_the_engine_is_told(open_session, monkeypatch):
    monkeypatch.setenv("CANARY", "tweet")
    session = open_session(memory_mb=300, cpus=1.5, processes=50, env=["CANARY"])
    found = container_of(session)
    host = found["HostConfig"]
    assert (host["NetworkMode"], host["ReadonlyRootfs"], host["CapDrop"]) == ("none", True, ["ALL"])
    assert (host["Memory"], host["NanoCpus"], host["PidsLimit"]) == (300 << 20, 1.5e9, 51)
    assert not any(mount["RW"] for mount in found["Mounts"])
    assert f"-{os.getpid()}-" in found["Config"]["Labels"]["kpool.owner"]
    assert "tweet" not in str(found)
    code = "import os, pandas; [os.getuid() > 0, pandas.__file__, os.environ['CANARY']]"
    result = succeeds(session, code)
    assert result.value[::2] == [True, "tweet"] and result.value[1].startswith(sys.prefix)
    assert result.sandbox.unenforced == []


def test_warm_containers_are_preloaded_used_once_and_removed():
    with kp.Pool(kp.Policy(sandbox="docker"), preload=["numpy"], warm=2) as pool:
        pool.wait_ready()
        sessions = [pool.session(), pool.session()]
        ids = {container_of(session)["Id"] for session in sessions}
        code = "import sys; sys.modules['numpy'].random.rand()"
        assert len({succeeds(session, code).value for session in sessions}) == len(ids) == 2
        assert pool.stats().warm_hits == 2
        label = {
            "label": f"kpool.owner={container_of(sessions[0])['Config']['Labels']['kpool.owner']}"
        }
        sessions[0].close()
        wait_for(lambda: len(ids & {each["Id"] for each in containers_of(os.getpid())}) == 1)
    with engine() as api:
        assert api.containers(all=True, filters=label) == []


def test_a_preload_that_is_missing_is_named():
    pool = kp.Pool(kp.Policy(sandbox="docker"), preload=["no_such_module"], warm=0)
    with pool, pytest.raises(kp.InvalidRequest, match="cannot preload no_such_module"):
        pool.session()


def test_start_up_code_that_prints_does_not_break_the_link(open_session, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "real"], check=True)
    (tmp_path / "env").symlink_to("real")
    (site,) = (tmp_path / "real").glob("lib/*/site-packages")
    ours = os.path.dirname(os.path.dirname(pytest.__file__))
    (site / "noisy.pth").write_text(f"{ours}\nimport os; os.write(1, b'hello')")
    session = open_session(python=tmp_path / "env")
    assert succeeds(session, "import sys; sys.prefix").value == str(tmp_path / "env")


def test_an_engine_with_no_seccomp_profile_is_given_ours(monkeypatch):
    real = daemon._abilities
    monkeypatch.setattr(
        daemon, "_abilities", lambda api: dataclasses.replace(real(api), security=frozenset())
    )
    monkeypatch.setattr("kernel_pool.sandboxes.docker.config._own_filter", lambda: None)
    code = (
        "import ctypes; libc = ctypes.CDLL(None, use_errno=True)\n"
        "[(call(*rest), ctypes.get_errno())[1] for call, *rest in"
        " [(libc.ptrace, 2, -1, 0, 0), (libc.ioctl, -1, 0x5412, 0), (libc.ioctl, -1, 1, 0)]]"
    )
    result = kp.execute(code, policy=kp.Policy(sandbox="docker"))
    assert (result.value, result.sandbox.unenforced) == (
        [errno.EPERM, errno.EPERM, errno.EBADF],
        [],
    )


@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        ({"oci_runtime": "runcs"}, kp.SandboxUnavailable, "no runtime 'runcs'.*did you mean"),
        ({"image": "127.0.0.1:1/none"}, kp.SandboxUnavailable, "cannot be pulled"),
        ({"image": "any", "sandbox": "process"}, kp.InvalidRequest, "is for the docker sandbox"),
        ({"sandbox": "docker", "memory_mb": 15}, kp.KernelStartError, "raise --memory"),
    ],
)
def test_what_cannot_work_is_named(policy, error, words):
    with pytest.raises(error, match=words):
        kp.execute("1", policy=kp.Policy(**policy))


@pytest.mark.parametrize("language", LANGUAGES)
def test_gvisor_runs_each_language(open_session, language):
    result = succeeds(open_session(language, oci_runtime="runsc"), ANSWER[language])
    assert "42" in result.stdout + (result.text or "")
    assert result.sandbox.unenforced == ["hard_process_limit"]


def test_gvisor_contains_and_limits(open_session, canary):
    with web_server({"/": b"named"}) as named, web_server({}) as other:
        session = open_session(
            oci_runtime="runsc", memory_mb=250, processes=20, allow_hosts=[named.place]
        )
        assert container_of(session)["HostConfig"]["Runtime"] == "runsc"
        assert succeeds(session, "import os; os.uname().release").value != os.uname().release
        get = "import urllib.request; urllib.request.urlopen('{}').read().decode()"
        assert succeeds(session, get.format(named.url)).value == "named"
        direct = f"import socket; socket.create_connection({other.server_address})"
        for denied in (get.format(other.url), direct, f"open('{canary}')", "open('/x', 'w')"):
            assert session.run(denied).status == "error"
        assert other.heard == []
    assert session.run("while True: pass", timeout=1).status == "timeout"
    result = session.run("os = [b'x' * 10**7 for _ in range(100)]", atomic=True)
    assert (result.status, result.rolled_back) == ("out_of_memory", True)
    with pytest.raises(kp.CannotFork, match=r"need Landlock.*files='shared'"):
        session.fork()
    with session.fork(files="shared") as branch:
        succeeds(branch, "os.getpid()")
    for attempt in (
        lambda: session.fork(files="shared", read_only=True),
        lambda: session.race({"a": "1"}),
    ):
        with pytest.raises(kp.CannotFork, match="without gVisor"):
            attempt()
    forks = "import subprocess; [p.wait() for p in [subprocess.Popen(['sleep', '60']) for _ in range(30)]]"
    assert "--processes" in session.run(forks, timeout=PATIENCE).message
    succeeds(session, "1")


def test_closing_does_not_wait_for_an_engine_that_never_answers(monkeypatch):
    async def give_up(silent):
        async with kp.AsyncPool(kp.Policy(sandbox="docker"), warm=1):
            return (await asyncio.to_thread(silent.accept))[0]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{silent.getsockname()[1]}")
        with asyncio.run(give_up(silent)) as connection:
            connection.recv(65536)
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):  # the pool has closed, and its request still waits
                connection.recv(1)


def test_gvisor_carries_threads(open_session):
    session = open_session(oci_runtime="runsc")
    succeeds(session, "import concurrent.futures as f, asyncio; pool = f.ThreadPoolExecutor(2)")
    use = "sum(pool.map(abs, range(100))) + await asyncio.to_thread(int)"
    assert succeeds(session, use).value == 4950
    assert session.run("1 / 0", atomic=True).rolled_back
    assert [succeeds(each, use).value for each in (session.fork(files="shared"), session)] == [
        4950
    ] * 2
    sql = open_session("sql", oci_runtime="runsc")
    succeeds(sql, "CREATE TABLE t AS FROM range(1000000)")
    assert succeeds(sql.fork(files="shared"), "SELECT count(DISTINCT range) AS n FROM t").value == [
        {"n": 10**6}
    ]
