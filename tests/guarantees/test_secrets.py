"""Guarantee 2: the host's variables and descriptors reach no process in a sandbox."""

import os
import subprocess

import pytest

import kernel_pool as kp
from support import PATIENCE, succeeds

SEARCH = """
import glob
def found():
    for path in glob.glob('/proc/[0-9]*/environ') + glob.glob('/proc/[0-9]*/cmdline'):
        try: yield {secret!r}[::-1].encode() in open(path, 'rb').read()
        except OSError: pass
import subprocess; child = subprocess.Popen(['sleep', '60'])
any(found())
"""
KINDS = """
import os, stat
kinds = []
for fd in range(1024):
    try: kinds.append(stat.filemode(os.fstat(fd).st_mode)[0].replace('?', '-'))
    except OSError: pass
''.join(sorted(kinds))
"""


@pytest.mark.quick
def test_a_variable_and_a_descriptor_stay_with_the_host(sandbox, canary, monkeypatch):
    secret = os.urandom(8).hex()
    monkeypatch.setenv("CANARY", secret)
    search = SEARCH.format(secret=secret[::-1])
    sentinel = subprocess.Popen(["sleep", str(PATIENCE)])  # a host process that has it too
    try:
        with canary.open() as file:
            os.set_inheritable(file.fileno(), True)
            with kp.Pool(kp.Policy(sandbox=sandbox), warm=0) as pool, pool.session() as session:
                # Its input, its event loop, three ends of the output pipes, its requests and two
                # wake-up pairs. So it has no link, no cgroup and nothing of the template's either.
                assert succeeds(session, KINDS).value == "--pppsssss"
                assert succeeds(session, f"f = open('/dev/null')\n{KINDS}").value == "--cpppsssss"
                assert succeeds(session, search).value is False
                assert "--env CANARY" in session.run("os.environ['CANARY']").message
    finally:
        sentinel.kill()
        sentinel.wait()
    assert kp.execute(search, policy=kp.Policy(sandbox=sandbox, env=["CANARY"])).value is True
