"""Guarantee 6: each limit holds, and the session next door does not notice."""

import re

import pytest

from kernel_pool.sandboxes import cgroups
from support import LANGUAGES, PATIENCE, succeeds, wait_for

# Each takes {} times 10 MB, and keeps it.
HOARD = {
    "python": "kept = [b'x' * 10_000_000 for _ in range({})]",
    "deno": "var kept = Array.from({{length: {}}}, () => new Uint8Array(1e7).fill(1)); 0",
    "bash": "LC_ALL=C; printf -v piece %10000000s; for n in $(seq {}); do kept[n]=$piece; done",
    "sql": "SELECT len(list(repeat('x', 10000) || range)) FROM range({} * 1000)",
}
FORKS = """
import os, time
made = 0
try:
    while made < 40:
        if not os.fork(): time.sleep(60); os._exit(0)
        made += 1
finally: print(made, flush=True)
time.sleep({})
"""
SHARE = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() < cpu + 0.5: pass
(time.process_time() - cpu) / (time.monotonic() - wall)
"""
FILL = """
import os, time
for n in range(12):
    with open(['.', os.environ['HOME'], os.environ['TMPDIR']][n % 3] + f'/part{{n}}', 'wb') as file:
        file.write(bytes({} << 20))
"""


@pytest.fixture(autouse=True)
def neighbour(shared_session, sandbox):
    """One with the default limits, which is also the control."""
    session = shared_session(sandbox)
    session.restart()
    succeeds(session, "mine = 42")
    yield session
    assert succeeds(session, "mine").value == 42
    session.restart()


@pytest.mark.parametrize("language", LANGUAGES)
def test_memory(open_session, language, neighbour):
    limit = 400 if language in ("deno", "sql") else 200  # these two need more for themselves
    session = open_session(language, memory_mb=limit)
    succeeds(session, HOARD[language].format(3))
    result = session.run(HOARD[language].format(70))
    assert result.status == "out_of_memory", result
    words = rf"peak of (\d+) MB, with a limit of {limit} MB; raise --memory"
    peak = int(re.search(words, result.message)[1])
    assert abs(peak - result.usage.peak_memory_mb) <= 0.5
    # DuckDB stops by itself, at half of the limit, and so keeps its tables.
    assert (peak >= limit, result.state_lost) == (language != "sql",) * 2
    succeeds(session, HOARD[language].format(1))
    if language == "python":
        succeeds(neighbour, HOARD[language].format(70))


def test_memory_of_children_and_of_private_files_counts(open_session, sandbox):
    session = open_session("bash", memory_mb=150)
    child = "python -c \"import time; kept = [b'x' * 10**7 for _ in range(6)]; time.sleep(60)\" &"
    result = session.run(f"{child} {child} {child} wait")
    assert result.status == "out_of_memory"
    # Only a cgroup stops it at the limit itself. This many bytes would show if it did not.
    marks = session.run(
        "python -uc \"k = [print(n) or b'x' * 10**7 for n in range(60)]; import time; time.sleep(60)\""
    )
    assert marks.status == "out_of_memory", marks.stderr
    assert int(marks.stdout.split()[-1]) <= 15 or "hard_memory_limit" in marks.sandbox.unenforced
    if sandbox != "process":  # whose private folders are on disk
        succeeds(session, "echo kept > small")
        result = session.run("head -c 300M /dev/zero > big; sleep 60")
        assert result.status == "out_of_memory" and result.message.endswith("removed: big")
        assert succeeds(session, "cat small; ls").stdout == "kept\nsmall\n"


def test_a_child_that_is_starting_does_not_count_its_parents_memory_again(open_session):
    """It shares that memory until it execs. Here it waits for a pipe before it does."""
    code = """
import os, subprocess
kept = b'x' * (180 << 20)
os.mkfifo('pipe')
subprocess.Popen('sleep 0.5; : > pipe', shell=True)
wait = (os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0)
os.waitpid(os.posix_spawnp('true', ['true'], {}, file_actions=[wait]), 0)
"""
    assert succeeds(open_session(memory_mb=300), code).usage.peak_memory_mb < 280


def test_a_request_for_far_too_much_memory_keeps_the_state(open_session):
    session = open_session()
    result = session.run("kept = 1; bytearray(1 << 50)")
    assert (result.status, result.state_lost) == ("out_of_memory", False)
    assert "limit of 2048 MB" in result.message and succeeds(session, "kept").value == 1


def test_processes(open_session, neighbour):
    result = open_session(processes=20).run(FORKS.format(PATIENCE))
    assert "--processes" in result.message
    if "hard_process_limit" in result.sandbox.unenforced:
        assert result.status == "crashed"
    else:
        assert (result.status, result.stdout, result.state_lost) == ("error", "19\n", False)
    assert succeeds(neighbour, FORKS.format(0)).stdout == "40\n"


def test_cpu(open_session, sandbox, neighbour):
    session = open_session(cpus=0.25)
    result = succeeds(session, SHARE)
    assert result.value < 0.38
    held = sandbox == "docker" or any("cpu" in each.controllers for each in cgroups.parents())
    assert ("hard_cpu_limit" in result.sandbox.unenforced) == (not held)
    assert session.run("while True: pass", timeout=0.5).status == "timeout"
    wait_for(lambda: succeeds(neighbour, SHARE).value > 0.38)


def test_disk(open_session, neighbour):
    session = open_session(disk_mb=20)
    succeeds(session, FILL.format(1))
    result = session.run(FILL.format(3) + "time.sleep(60)")
    assert "--disk" in result.message
    sampled = "hard_disk_limit" in result.sandbox.unenforced
    assert (result.status, result.state_lost) == (
        ("crashed", True) if sampled else ("error", False)
    )
    succeeds(session, "1")
    succeeds(neighbour, FILL.format(3))


def test_output(open_session, neighbour):
    flood = "import os\nfor _ in range(1000): os.write(1, b'x' * 999 + b'\\n')"
    result = succeeds(open_session(output_mb=0.1), flood)
    assert result.truncated and len(result.stdout) < 110_000
    assert len(succeeds(neighbour, flood).stdout) == 1_000_000
