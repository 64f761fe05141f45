"""The tables of docs/reference/security.md say what `unenforced` says, and older Landlocks behave as listed."""

import os
import re
import socket

import pytest

import kernel_pool as kp
from kernel_pool.inside import landlock
from kernel_pool.sandboxes import cgroups
from kernel_pool.sandboxes.gaps import GAPS
from support import ROOT, available, succeeds

ROWS = [
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in (ROOT / "docs/reference/security.md").read_text().splitlines()
    if line.startswith("| ")
]


def listed(column):
    header = next(row for row in ROWS if row[0] == "Guarantee")
    numbered = [row for row in ROWS if re.match(r"\d+\. ", row[0])]
    assert len(numbered) == 11
    return {gap for row in numbered for gap in re.findall(r"`(\w+)`", row[header.index(column)])}


def of_this_host(sandbox):
    """The gaps that depend on cgroups and on the user, which the page lists apart."""
    if sandbox == "docker":
        return set() if os.getuid() else {"root_user"}
    held = {name for parent in cgroups.parents() for name in parent.controllers}
    held |= {"pids"} if sandbox == "bubblewrap" and os.getuid() else set()
    names = {"memory": "hard_memory_limit", "pids": "hard_process_limit", "cpu": "hard_cpu_limit"}
    return {gap for name, gap in names.items() if name not in held}


def widest(sandbox, project, proxy=True):
    """A policy that brings out every gap."""
    (project / ".git").mkdir(parents=True)
    hosts = ["kpool.invalid"] if proxy else []
    return kp.Policy(sandbox=available(sandbox), workdir=project, cpus=2, allow_hosts=hosts)


def test_every_gap_is_explained():
    explained = {gap for row in ROWS for gap in re.findall(r"`(\w+)`", row[0])}
    assert explained == set(GAPS)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "docker"])
def test_bubblewrap_and_docker_give_them_all(sandbox, tmp_path):
    gaps = kp.execute("1", policy=widest(sandbox, tmp_path)).sandbox.unenforced
    assert listed(f"`{sandbox}`") == set() and set(gaps) == of_this_host(sandbox)


@pytest.mark.parametrize(
    ("abi", "column"), [(1, "1, 2"), (3, "3"), (4, "4, 5"), (6, "6 and later"), (99, "6 and later")]
)
def test_the_process_sandbox_by_landlock_abi(abi, column, monkeypatch, tmp_path, listen, canary):
    assert landlock.abi_version() >= min(abi, 6), "this kernel is too old to test the later ABIs"
    abi = min(abi, landlock.abi_version())
    monkeypatch.setattr(landlock, "abi_version", lambda: abi)
    readable = canary.with_name("readable")
    readable.write_text("whole")
    policy = widest("process", tmp_path / "project", proxy=abi >= 4)
    policy = policy.model_copy(update={"read": (readable,)})
    tcp, unix = listen(), listen(socket.AF_UNIX, address=f"\0{os.urandom(8).hex()}")
    named = listen(socket.AF_UNIX, address=str(canary.with_name("s")))
    with kp.Pool(policy, warm=0) as pool:
        with pool.session("deno") as session:
            gaps = set(succeeds(session, "1 + 1").sandbox.unenforced)
            assert not session.run(f"await Deno.connect({{port: {tcp.address[1]}}})").ok
        assert gaps == listed(f"`process`, ABI {column}") | of_this_host("process")
        with pool.session() as session:
            for code in (tcp.contact, unix.contact, named.contact, f"open('{canary}')"):
                assert session.run(code).error.name == "PermissionError"
            assert session.run(f"import os; os.kill({os.getpid()}, 0)").ok == ("signals" in gaps)
            session.run(f"os.open('{readable}', os.O_RDONLY | os.O_TRUNC)")
        if abi < 4:
            with pytest.raises(kp.SandboxUnavailable, match=r"Linux 6\.7"):
                pool.session(policy=kp.Policy(sandbox="process", allow_hosts=["kpool.invalid"]))
    assert (readable.read_text() == "") == ("truncation" in gaps)
    assert not (tcp.heard() or unix.heard() or named.heard())
