"""Guarantee 10: nothing outlives its owner."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys

import docker
import psutil
import pytest

import kernel_pool as kp
from kernel_pool.inside import owner
from kernel_pool.sandboxes import cgroups
from support import (
    ALL_SANDBOXES,
    available,
    cgroups_of,
    container_of,
    containers_of,
    descendants,
    engine,
    kill,
    running,
    succeeds,
    wait_for,
)

DETACH = (
    "import subprocess\n"
    "subprocess.run('setsid sh -c \"(trap : TERM HUP; exec sleep 300) &\"', shell=True)\n"
)
HOST = f"""
import os, sys, time, kernel_pool as kp
sandbox, phase, folder = sys.argv[1:]
preload = ["slow"] if phase == "starting" else []
pool = kp.Pool(kp.Policy(sandbox=sandbox, workdir=folder, timeout=300), preload=preload, warm=0)
if phase == "idle":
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


def everything_of(pid, sandbox):
    found = descendants(pid)
    for container in containers_of(pid) if sandbox == "docker" else ():
        # That of an earlier test may be going.
        with engine() as api, contextlib.suppress(docker.errors.NotFound, psutil.NoSuchProcess):
            if first := api.inspect_container(container["Id"])["State"]["Pid"]:
                found |= {psutil.Process(first), *descendants(first)}
    return found


@contextlib.contextmanager
def host_in(phase, sandbox, tmp_path):
    """A program that uses kpool, and all the processes behind it."""
    (tmp_path / "slow.py").write_text(f"{DETACH}open('there', 'w'); import time; time.sleep(300)")
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", HOST, available(sandbox), phase, tmp_path]
    env = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as host:
        family = set()
        try:
            wait_for((tmp_path / "there").exists)
            wait_for(lambda: sleepers(everything_of(host.pid, sandbox)))
            fork = int(host.stdout.readline()) if phase == "forked" else None
            family = everything_of(host.pid, sandbox)
            yield host, [each for each in family if each.pid != fork]
        finally:
            host.kill()
            kill(family)


@pytest.mark.parametrize(
    ("sandbox", "phase"),
    [*itertools.product(ALL_SANDBOXES, ["starting", "idle", "busy", "forked"]), ("none", "busy")],
)
def test_sigkill_of_the_host_leaves_nothing(sandbox, phase, tmp_path):
    with host_in(phase, sandbox, tmp_path) as (host, family):
        if sandbox == "docker":
            assert containers_of(host.pid)
        elif phase != "starting":
            assert bool(cgroups_of(host.pid)) == bool(cgroups.parents())
        host.kill()
        wait_for(lambda: not running(family))
        assert list((tmp_path / "tmp").iterdir()) == cgroups_of(host.pid) == []
        wait_for(lambda: sandbox != "docker" or not containers_of(host.pid))


def test_containers_are_removed_after_a_signal_to_every_descendant(tmp_path):
    with host_in("forked", "docker", tmp_path) as (host, family):
        (janitor,) = (each for each in running(family) if "janitor.py" in str(each.cmdline()))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            janitor.send_signal(number)
        assert containers_of(host.pid)
        host.kill()
        wait_for(lambda: not containers_of(host.pid))
        wait_for(lambda: not running([janitor]))


def test_the_next_start_removes_the_folders_and_cgroups_of_a_dead_host(tmp_path, monkeypatch):
    with host_in("busy", "process", tmp_path) as (host, family):
        for process in family:
            process.suspend()  # as if the power had failed, none of them gets to clean up
        host.kill()
        kill(family)
    (left,) = (tmp_path / "tmp").iterdir()
    living = left.with_name(owner.new_name())
    living.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(left.parent))
    assert kp.execute("1").ok
    assert list(left.parent.iterdir()) == [living] and cgroups_of(host.pid) == []


@pytest.mark.parametrize("sandbox", ["docker"], indirect=True)
def test_the_next_start_removes_the_containers_of_a_dead_host(open_session):
    living = open_session()
    naming = "from kernel_pool.inside import owner; print(owner.new_name())"
    dead = subprocess.check_output([sys.executable, "-c", naming], text=True).strip()
    with engine() as api:
        api.create_container(container_of(living)["Image"], "true", labels={"kpool.owner": dead})
    assert kp.execute("true", "bash", policy=kp.Policy(sandbox="docker")).ok
    assert containers_of(dead.split("-")[2]) == [] and not succeeds(living, "1").state_lost


def test_detached_children_end_with_their_kernel(open_session, sandbox):
    session = open_session()
    for ending in (session.restart, lambda: session.run("import os; os._exit(1)"), session.close):
        before = everything_of(os.getpid(), sandbox)
        succeeds(session, DETACH)
        detached = wait_for(lambda b=before: sleepers(everything_of(os.getpid(), sandbox) - b))
        ending()
        assert not running(detached)


def test_a_killed_supervisor_takes_its_processes_along(open_session, sandbox):
    if sandbox == "docker":
        session = open_session()
        supervisor = psutil.Process(container_of(session)["State"]["Pid"])
    else:
        open_session().close()  # the template is not part of what follows
        before = descendants()
        session = open_session()
        added = descendants() - before
        (supervisor,) = (process for process in added if process.parent() not in added)
    succeeds(session, DETACH)
    wait_for(lambda: sleepers(descendants(supervisor.pid)))
    below = descendants(supervisor.pid)
    kill([supervisor])
    wait_for(lambda: not running(below))
    result = session.run("1")
    result = result if result.ok else session.run("1")  # the first may race the news
    assert result.ok
