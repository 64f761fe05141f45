"""Files, network and variables are closed by default. Each denial has a control beside it."""

import contextlib
import errno
import os
import socket
import subprocess
import sys

import pytest

import kernel_pool as kp
from kernel_pool.inside import landlock
from support import LANGUAGES, PATIENCE, succeeds

READ = {
    "python": "print(open('{}').read())",
    "ipykernel": "print(open('{}').read())",
    "deno": "console.log(Deno.readTextFileSync('{}'))",
    "bash": "cat '{}'",
    "sql": "SELECT content FROM read_csv('{}', columns = {{content: 'TEXT'}}, header = false)",
}


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "outside" / "canary.txt"
    path.parent.mkdir()
    path.write_text("tweet")
    return path


@pytest.fixture
def listener():
    with contextlib.ExitStack() as stack:

        def listen(family, kind, address):
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            server.setblocking(False)
            if kind == socket.SOCK_STREAM:
                server.listen()
            return server

        yield listen


def heard(server):
    try:
        if server.type == socket.SOCK_STREAM:
            server.accept()[0].close()
        else:
            server.recv(9)
    except BlockingIOError:
        return False
    return True


def contact(server):
    return (
        f"import socket\nwith socket.socket({int(server.family)}, {int(server.type)}) as s:\n"
        f"    s.connect({server.getsockname()!r}); s.send(b'hi')"
    )


@pytest.mark.parametrize("language", [*LANGUAGES, "ipykernel"])
def test_a_host_file_is_closed_until_granted(open_session, language, canary):
    code = READ[language].format(canary)
    denied = open_session(language).run(code)
    assert denied.status == "error" and "tweet" not in denied.stdout
    assert f"--read {canary}" in denied.message
    granted = succeeds(open_session(language, read=[canary.parent]), code)
    assert "tweet" in granted.stdout + (granted.text or "")


def test_no_side_road_leads_to_a_host_file(open_session, canary, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "link").symlink_to(canary)
    session = open_session(workdir=project)
    roads = [
        "link",
        "../outside/canary.txt",
        *(f"/proc/{p}/root{canary}" for p in (1, os.getpid())),
    ]
    assert [session.run(f"open('{road}').read()").ok for road in roads] == [False] * 4
    assert succeeds(open_session(workdir=project, read=[canary]), "open('link').read()").value


def test_read_does_not_allow_writing_and_write_does(open_session, canary):
    code = f"open('{canary}', 'a').write('!')"
    denied = open_session(read=[canary.parent]).run(code)
    assert f"--write {canary.parent}" in denied.message and canary.read_text() == "tweet"
    with open_session(write=[canary.parent]) as session:
        succeeds(session, code)
    assert canary.read_text() == "tweet!"


def test_files_can_move_between_folders(open_session):
    code = "import os; os.mkdir('a'); open('f', 'w').close(); os.rename('f', 'a/f')"
    assert succeeds(open_session(), code).files == ["a/f"]


def test_a_granted_path_keeps_its_relative_and_home_spellings(sandbox, canary, monkeypatch):
    monkeypatch.chdir(canary.parent.parent)
    monkeypatch.setenv("HOME", str(canary.parent.parent))
    policy = kp.Policy(sandbox=sandbox, read=["outside"])
    result = kp.execute("cat outside/canary.txt ~/outside/canary.txt", "bash", policy=policy)
    assert (result.stdout, result.files) == ("tweettweet", [])


def test_the_interpreter_and_our_own_code_are_read_only(open_session):
    session = open_session()
    for path in (os.__file__, kp.__file__, f"{sys.prefix}/pyvenv.cfg"):
        succeeds(session, f"open('{path}').close()")
        assert session.run(f"open('{path}', 'a').close()").status == "error"


def test_git_and_deep_read_grants_stay_read_only_in_a_writable_folder(open_session, tmp_path):
    for name in (".git", "a/b/frozen"):
        (tmp_path / name).mkdir(parents=True)
    session = open_session(
        "bash", workdir=tmp_path, write=[tmp_path], read=[tmp_path / "a/b/frozen"]
    )
    sandbox = succeeds(session, "touch a/b/free").sandbox
    attempts = ["touch .git/hook", "touch a/b/frozen/x", "mv .git old", "mv a/b a/c"]
    outcomes = [session.run(attempt).ok for attempt in attempts]
    assert outcomes == ["read_only_inside_writable" in sandbox.unenforced] * 4
    assert sandbox.unenforced == [] or sandbox.name == "process"


def test_a_host_variable_is_closed_until_named(sandbox, monkeypatch):
    monkeypatch.setenv("CANARY", "tweet")
    search = "cat /proc/[0-9]*/environ 2>/dev/null | grep -ac CANARY=tweet"
    sentinel = subprocess.Popen(["sleep", str(PATIENCE)])
    try:
        assert kp.execute(search, "bash", policy=kp.Policy(sandbox=sandbox)).stdout == "0\n"
    finally:
        sentinel.kill()
        sentinel.wait()
    assert kp.execute(search, "bash", policy=kp.Policy(sandbox=sandbox, env=["CANARY"])).ok
    denied = kp.execute("import os; os.environ['CANARY']", policy=kp.Policy(sandbox=sandbox))
    assert "--env CANARY" in denied.message


def test_no_descriptor_of_the_host_or_the_template_reaches_a_cell(sandbox, canary):
    code = (
        "import os, stat\nkinds = []\nfor fd in range(1024):\n"
        "    try: kinds.append(stat.filemode(os.fstat(fd).st_mode)[0])\n"
        "    except OSError: pass\n''.join(sorted(kinds))"
    )
    with canary.open() as file:
        os.set_inheritable(file.fileno(), True)
        kinds = kp.execute(code, policy=kp.Policy(sandbox=sandbox)).value
    # Its input, its event loop, three ends of the output pipes, its requests and two wake-up pairs.
    assert sorted(kinds.replace("?", "-")) == sorted("--pppsssss")


@pytest.mark.parametrize("language", ["python", "ipykernel"])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_the_network_is_closed_until_opened(open_session, listener, language, kind):
    server = listener(socket.AF_INET, kind, ("127.0.0.1", 0))
    denied = open_session(language).run(contact(server))
    assert not heard(server)
    assert denied.ok or "--network" in denied.message  # a datagram can just vanish
    succeeds(open_session(language, network=True), contact(server))
    assert heard(server)


@pytest.mark.parametrize("abstract", [False, True])
def test_unix_sockets_of_the_host_are_closed(open_session, listener, tmp_path_factory, abstract):
    path = str(tmp_path_factory.mktemp("s") / "s")
    server = listener(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{path}" if abstract else path)
    assert not open_session().run(contact(server)).ok and not heard(server)
    succeeds(open_session(sandbox="none"), contact(server))
    assert heard(server)


@pytest.mark.parametrize("abi", [1, 3, 4, 6])
def test_an_older_landlock_still_closes_files_and_sockets(abi, monkeypatch, listener, canary):
    assert landlock.abi_version() >= 1
    abi = min(abi, landlock.abi_version())
    monkeypatch.setattr(landlock, "abi_version", lambda: abi)
    unix = listener(socket.AF_UNIX, socket.SOCK_STREAM, str(canary.parent / "s"))
    tcp = listener(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    with kp.Pool(kp.Policy(sandbox="process"), warm=0) as pool:
        with pool.session() as session:
            assert ("signals" in succeeds(session, "1").sandbox.unenforced) == (abi < 6)
            for code in (contact(unix), contact(tcp), f"open('{canary}')"):
                assert session.run(code).error.name == "PermissionError"
        with pool.session("deno") as session:
            assert succeeds(session, "1 + 1").value == 2
            assert not session.run(f"await Deno.connect({{port: {tcp.getsockname()[1]}}})").ok
    assert not heard(unix) and not heard(tcp)


def test_a_host_process_and_the_supervisor_cannot_be_signalled(open_session):
    session = open_session()
    unenforced = succeeds(session, "import os; os.kill(os.getpid(), 0)").sandbox.unenforced
    assert session.run(f"os.kill({os.getpid()}, 0)").ok == ("signals" in unenforced)
    if "signals" not in unenforced:
        session.run("os.kill(os.getppid(), 9)")
        assert not succeeds(session, "os").state_lost
    assert not session.run("open(f'/proc/{os.getppid()}/mem', 'rb')").ok


def test_one_session_cannot_reach_the_folder_of_another(open_session):
    one, two = open_session(), open_session()
    path = succeeds(one, "import os; open('mine', 'w').close(); os.path.abspath('mine')").value
    succeeds(one, f"open('{path}')")
    assert not two.run(f"open('{path}')").ok


def test_dangerous_system_calls_are_refused(open_session):
    """With arguments that the kernel would reject anyway, by another errno."""
    code = (
        "import ctypes; libc = ctypes.CDLL(None, use_errno=True)\n"
        "calls = [(libc.unshare, 1), (libc.setns, -1, 0), (libc.chroot, None),"
        " (libc.ptrace, 2, -1, 0, 0), (libc.syscall, 425, 0, None), (libc.ioctl, -1, 0x5412, 0)]\n"
        "[(call(*arguments), ctypes.get_errno())[1] for call, *arguments in calls]"
    )
    assert succeeds(open_session(), code).value == [errno.EPERM] * 6
    assert errno.EPERM not in succeeds(open_session(sandbox="none"), code).value[:4]


def test_a_cell_has_no_capability(open_session):
    status = succeeds(open_session("bash"), "grep -E 'Cap(Prm|Eff)|NoNewPrivs' /proc/self/status")
    assert status.stdout.split()[1::2] == ["0" * 16, "0" * 16, "1"]
    assert not open_session("bash").run("test -w /proc/sys/kernel/hostname && : >> $_").ok
