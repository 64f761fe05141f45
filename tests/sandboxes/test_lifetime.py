"""Nothing outlives its owner."""

import os
import subprocess
import sys

import pytest

from support import descendants, kill, running, succeeds, wait_for

DETACH = (
    "import subprocess\n"
    "subprocess.run('setsid sh -c \"(trap : TERM HUP; exec sleep 300) &\"', shell=True)\n"
)
HOST = f"""
import os, sys, time, kernel_pool as kp
sandbox, phase, folder = sys.argv[1:]
preload = ["slow"] if phase == "starting" else []
pool = kp.Pool(kp.Policy(sandbox=sandbox, workdir=folder, timeout=300), preload=preload)
if phase == "starting":
    pool.wait_ready()
pool.session("deno")
session = pool.session()
assert session.run({DETACH!r}).ok
if phase == "forked" and os.fork() == 0:  # this child holds all the host's descriptors
    print(os.getpid(), flush=True)
    time.sleep(300)
session.run("open('there', 'w').close()" + ("\\nwhile True: pass" if phase == "busy" else ""))
time.sleep(300)
"""


def sleepers(processes):
    return [process for process in running(processes) if process.name() == "sleep"]


@pytest.mark.parametrize("phase", ["starting", "idle", "busy", "forked"])
@pytest.mark.parametrize("sandbox", ["bubblewrap", "process", "none"])
def test_sigkill_of_the_host_leaves_nothing(sandbox, phase, tmp_path):
    (tmp_path / "slow.py").write_text(f"{DETACH}open('there', 'w'); import time; time.sleep(300)")
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    command = [sys.executable, "-c", HOST, sandbox, phase, tmp_path]
    env = {**os.environ, "TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as host:
        family = set()
        try:
            wait_for((tmp_path / "there").exists)
            wait_for(lambda: sleepers(descendants(host.pid)))
            fork = int(host.stdout.readline()) if phase == "forked" else None
            family = descendants(host.pid)
            host.kill()
            wait_for(lambda: not [each for each in running(family) if each.pid != fork])
            assert list(temporary.iterdir()) == []
        finally:
            host.kill()
            kill(family)


@pytest.mark.parametrize("ending", ["close", "restart", "crash"])
def test_detached_children_end_with_their_kernel(open_session, ending):
    session = open_session()
    before = descendants()
    succeeds(session, DETACH)
    detached = wait_for(lambda: sleepers(descendants() - before))
    if ending == "crash":
        session.run("import os; os._exit(1)")
    else:
        getattr(session, ending)()
    assert not running(detached)


def test_a_killed_supervisor_takes_its_processes_along(open_session):
    open_session().close()
    before = descendants()
    session = open_session()
    succeeds(session, DETACH)
    wait_for(lambda: sleepers(descendants() - before))
    added = descendants() - before
    kill([process for process in added if process.parent() not in added])
    wait_for(lambda: not running(added))
    result = session.run("1")
    result = result if result.ok else session.run("1")  # the first may race the news
    assert result.ok
