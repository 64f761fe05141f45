"""A sandbox from another package: the example in docs/reference/plugins.md, installed for real."""

import re

import pytest

import kernel_pool as kp
from kernel_pool.sandboxes import choice
from support import LANGUAGES, ROOT, succeeds

BROKEN = """
class Broken(Plain):
    def command(self, grants, command):
        return ["sh", "-c", "echo no licence >&2; exit 1"]
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/reference/plugins.md").read_text(), re.DOTALL
    )
    (tmp_path / "my_sandbox.py").write_text(example[1] + BROKEN)
    info = tmp_path / "my_sandbox-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-sandbox\nVersion: 1")
    entries = "plain = my_sandbox:Plain\nbroken = my_sandbox:Broken\nodd = os:sep"
    (info / "entry_points.txt").write_text(f"[kernel_pool.sandboxes]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    choice.registered.cache_clear()


@pytest.mark.parametrize("language", LANGUAGES[:2])
def test_it_runs_sessions_with_the_grants_and_the_limits(pool, canary, language):
    granted = canary.with_name("granted")
    granted.write_text("open")
    read = {"python": "open('{}').read()", "deno": "Deno.readTextFileSync('{}')"}[language]
    policy = kp.Policy(sandbox="plain", read=[granted], memory_mb=200, env={"A": "b"})
    with pool.session(language, policy=policy) as session:
        result = succeeds(session, read.format(granted))
        assert (result.value, result.sandbox.name) == ("open", "plain")
        assert "namespaces" in result.sandbox.unenforced
        assert not session.run(read.format(canary)).ok
        if language == "python":
            assert succeeds(session, "import os; os.environ['A']").value == "b"
            assert session.run("kept = b'x' * 600_000_000").status == "out_of_memory"
            succeeds(session, "1")


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("broken", kp.SandboxUnavailable, r"broken: no licence \(install bubblewrap\)"),
        ("odd", kp.InvalidRequest, "lacks command"),
        ("plian", kp.InvalidRequest, "did you mean 'plain'"),
    ],
)
def test_one_that_does_not_work_is_named(name, error, words):
    with pytest.raises(error, match=words):
        kp.execute("1", policy=kp.Policy(sandbox=name))


def test_a_kill_by_its_cgroup_between_two_samples_is_for_want_of_memory(pool):
    """The cell stops its supervisor, which a helper lets go on once the kernel has been killed."""
    code = """
import os, signal, subprocess
supervisor = os.getppid()
helper = subprocess.Popen(f"read end; kill -CONT {supervisor}", shell=True, stdin=subprocess.PIPE)
os.kill(supervisor, signal.SIGSTOP)
kept = b'x' * 600_000_000
helper.communicate()  # where there is no cgroup
"""
    with pool.session(policy=kp.Policy(sandbox="plain", memory_mb=200)) as session:
        assert session.run(code).status == "out_of_memory"
        assert session.run("import os; os.kill(os.getpid(), 9)").status == "crashed"
