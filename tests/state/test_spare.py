"""Spare copies, which nobody asked for, give way to all that somebody did."""

import pytest

import kernel_pool as kp
from kernel_pool.sandboxes import cgroups
from kernel_pool.state.state import CHECKPOINT
from support import ALL_SANDBOXES, available, succeeds, wait_for

MIB = 1 << 20
REWRITE = "for at in range(0, len(data), 4096): data[at] = {}"
WRITE = """
with open({!r}, 'wb') as file:
    for _ in range({}): file.write(b'x' * (1 << 20))
"""
THREADS = """
import threading
done, threads = threading.Event(), []
try:
    for _ in range({}):
        (thread := threading.Thread(target=done.wait)).start()
        threads.append(thread)
except RuntimeError: pass
done.set()
for thread in threads: thread.join()
len(threads)
"""
in_one_sandbox = pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)


@pytest.fixture(params=[*ALL_SANDBOXES, "bubblewrap without cgroups"])
def sandbox(request, monkeypatch):
    if request.param.endswith("without cgroups"):
        monkeypatch.setattr(cgroups, "parents", tuple)
    return available(request.param.split()[0])


def on_loop(session, work):
    return session._portal.call(lambda _: work)


@pytest.fixture
def keep(no_sessions_left):
    """Makes spare copies of a session, and closes them after the test."""
    closers = []

    def keep_one(session, worth=1.0, **how):
        state = session._session._state
        saved = on_loop(session, state.fork(CHECKPOINT._replace(worth=worth), **how))
        closers.append(lambda: on_loop(session, saved.close()))
        return saved

    yield keep_one
    for close in closers:
        close()


def restore(session, saved):
    on_loop(session, session._session._state.restore(saved))


def alive(copies):
    return [not each.main.kernel.exited for each in copies]


@pytest.mark.quick
def test_one_is_restored_as_often_as_wanted_and_after_a_crash(open_session, keep):
    session, copies = open_session(), []
    for number in range(3):
        succeeds(session, f"x = {number}; open('a', 'w').write(str(x))")
        copies.append(keep(session))
    for number in (1, 0, 2, 1):
        assert session.run("import os; os._exit(1)").status == "crashed"
        restore(session, copies[number])
        assert succeeds(session, "f'{x} {open(\"a\").read()}'").value == f"{number} {number}"
    assert all(alive(copies))


def test_own_memory_is_what_no_other_has(open_session, keep):
    session = open_session()
    succeeds(session, "data = b'x' * (50 << 20)" + WRITE.format("a", 20))
    first = keep(session)
    assert on_loop(session, first.own_memory()) < 10 * MIB
    succeeds(session, "import os; os.remove('a'); del data")
    keep(session)
    assert 70 * MIB < on_loop(session, first.own_memory()) < 80 * MIB
    on_loop(session, first.close())
    assert on_loop(session, first.own_memory()) == 0


@pytest.mark.parametrize(
    "cell",
    [
        REWRITE.format(1) + "\nmore = b'y' * (130 << 20)",
        "del data; more = b'y' * (330 << 20)",
        "import subprocess, sys; del data\n"
        "subprocess.run([sys.executable, '-c', 'b\"y\" * (320 << 20)'], check=True)",
    ],
    ids=["rewrites", "allocates", "child"],
)
def test_a_cell_that_fits_without_them_succeeds(open_session, keep, cell):
    session = open_session(memory_mb=400)
    copies = [keep(session)]
    succeeds(session, "mine = 1; data = bytearray(b'x') * (190 << 20)")
    copies += [keep(session) for _ in range(4)]
    restore(session, copies[-1])  # it must not keep the score of a spare copy
    assert succeeds(session, cell).usage.peak_memory_mb < 395
    assert succeeds(session, "mine").value == 1
    if "subprocess" not in cell:
        wait_for(lambda: not any(alive(copies[1:])))
        with pytest.raises(kp.CannotFork, match="dropped to make room"):
            restore(session, copies[-1])


def test_many_small_ones_are_killed_and_no_cell_is_blamed(open_session, keep):
    session = open_session(memory_mb=300)
    for number in range(30):
        succeeds(session, f"x = {number}")
        keep(session)
    assert succeeds(session, "more = b'y' * (235 << 20); x").value == 29


def test_a_cell_that_does_not_fit_is_blamed_and_costs_no_checkpoint(open_session, keep):
    session = open_session(memory_mb=400)
    keep(session)
    succeeds(session, "data = bytearray(b'x') * (220 << 20)")
    hoard = "more = [b'y' * (10 << 20) for _ in range(100)]"
    for code in (hoard, f"del data; {hoard}"):
        keep(session)
        result = session.run(code, atomic=True)
        assert (result.status, result.rolled_back) == ("out_of_memory", True), result.message
        assert "checkpoints" not in result.message
    saved = session.checkpoint()
    keep(session)
    assert session.run(f"del data; {hoard}").status == "out_of_memory"
    session.rollback(saved)
    assert succeeds(session, "len(data) >> 20").value == 220


def test_they_hold_at_most_half_of_the_memory_and_the_oldest_go_first(open_session, keep):
    session, copies = open_session(memory_mb=600), []
    succeeds(session, "data = bytearray(b'x') * (60 << 20)")
    checkpoint = session.checkpoint()
    for number in range(9):
        succeeds(session, REWRITE.format(number))
        copies.append(keep(session))
    succeeds(session, REWRITE.format(99))
    wait_for(lambda: sum(alive(copies)) <= 4)
    assert alive(copies) == sorted(alive(copies)) and sum(alive(copies)) >= 2
    restore(session, copies[-2])
    assert succeeds(session, "data[4096]").value == 7
    session.rollback(checkpoint)
    assert succeeds(session, "chr(data[4096])").value == "x"


@in_one_sandbox
def test_the_least_worth_for_its_size_goes_first(open_session, keep):
    session, copies = open_session(memory_mb=800), []
    for size, worth in [(0, 0.1), (150, 50), (150, 5), (150, 50)]:
        succeeds(session, f"data = None; data = b'x' * ({size} << 20)")
        copies.append(keep(session, worth))
    succeeds(session, "del data")
    wait_for(lambda: not all(alive(copies)))
    assert alive(copies) == [True, True, False, True]


@in_one_sandbox
def test_pages_that_several_share_count_until_all_of_them_are_gone(open_session, keep):
    session = open_session(memory_mb=500)
    small = keep(session, worth=100)
    succeeds(session, "data = b'x' * (300 << 20)")
    copies = [keep(session) for _ in range(5)]
    assert all(alive(copies))
    succeeds(session, "del data")
    wait_for(lambda: not any(alive(copies)))
    assert alive([small]) == [True]


def test_with_no_room_the_fork_is_refused_and_harms_nothing(open_session, keep):
    session = open_session(memory_mb=300, disk_mb=100)
    earlier = keep(session)
    succeeds(session, WRITE.format("big", 30))
    with pytest.raises(kp.CannotFork, match="no room for a spare copy of its private files"):
        keep(session)
    assert alive([earlier]) == [True]
    succeeds(session, "import os; os.remove('big')")
    keep(session)
    succeeds(session, "data = b'x' * (235 << 20)")
    if "hard_memory_limit" not in session.run("").sandbox.unenforced:
        with pytest.raises(kp.CannotFork, match="no room for a spare copy of its memory"):
            keep(session)
    assert succeeds(session, "len(data) >> 20").value == 235


def test_a_cell_can_fill_the_folders_after_deleting_what_they_hold(open_session, keep):
    session = open_session(disk_mb=400)
    succeeds(session, WRITE.format("old", 90))
    copies = [keep(session), keep(session)]
    result = succeeds(session, "import os; os.remove('old')" + WRITE.format("new", 390))
    assert [str(each) for each in result.files] == ["new"]
    wait_for(lambda: not any(alive(copies)))
    assert succeeds(session, "os.path.getsize('new') >> 20").value == 390


def test_their_files_take_a_quarter_of_the_disk(open_session, keep):
    session, copies = open_session(disk_mb=400), []
    for number in range(5):
        succeeds(session, f"open('a', 'wb').write(bytes([{number}]) * (30 << 20))")
        copies.append(keep(session))
    assert alive(copies) == [False, False, True, True, True]
    restore(session, copies[2])
    assert succeeds(session, "open('a', 'rb').read(1)[0]").value == 2


def test_their_files_leave_room_for_an_upload_and_a_checkpoint(open_session, keep):
    session = open_session(disk_mb=400)
    succeeds(session, WRITE.format("old", 90))
    keep(session)
    succeeds(session, "import os; os.remove('old')" + WRITE.format("new", 170))
    session.checkpoint().release()
    succeeds(session, "os.remove('new')" + WRITE.format("old", 90))
    keep(session)
    succeeds(session, "os.remove('old')" + WRITE.format("new", 170))
    for number in range(4):
        session.upload(bytes(50 * MIB), f"part{number}")


def test_they_take_none_of_a_cells_processes(open_session, keep):
    session = open_session(processes=20)
    is_hard = "hard_process_limit" not in session.run("").sandbox.unenforced
    copies = [keep(session) for _ in range(30)]
    assert succeeds(session, THREADS.format(19)).value == 19
    session.checkpoint().release()
    assert all(alive(copies))
    if is_hard:  # which they raise by no more than they use, or in a container a little more
        assert succeeds(session, THREADS.format(60)).value < 19 + 16


@in_one_sandbox
def test_they_take_no_place_of_a_branch_and_are_not_endless(open_session, keep, monkeypatch):
    monkeypatch.setattr("kernel_pool.state.state.MAX_KERNELS", 2)
    session = open_session()
    copies = [keep(session, worth=9), *(keep(session) for _ in range(122))]
    assert alive(copies) == [True, False, False, False] + [True] * 119
    with pytest.raises(kp.CannotFork, match="dropped to make room"):
        keep(session, worth=0)
    with session.fork():
        keep(session)
    succeeds(session, "1", atomic=True)


def test_they_change_no_usage_and_save_no_child(open_session, keep):
    session = open_session()
    succeeds(session, "data = bytearray(b'x') * (100 << 20)" + WRITE.format("a", 40))
    pause = "import time; time.sleep(0.2)"
    before = succeeds(session, pause).usage.peak_memory_mb
    copies = [keep(session) for _ in range(3)]
    succeeds(session, REWRITE.format(1))
    assert succeeds(session, pause).usage.peak_memory_mb == pytest.approx(before, abs=8)
    detach = "import os; int(os.popen('setsid sleep 600 > /dev/null & echo $!').read())"
    child = succeeds(session, detach).value
    session.restart()
    assert session.run(f"import os; os.kill({child}, 0)").error.name == "ProcessLookupError"
    assert all(alive(copies))


@in_one_sandbox
def test_a_copy_with_a_companion_is_whole_or_gone(open_session, keep):
    session = open_session()
    succeeds(session, "%%sql\nCREATE TABLE t AS SELECT 1 AS n")
    saved = keep(session)
    succeeds(session, "%%sql\nDROP TABLE t")
    restore(session, saved)
    succeeds(session, "%%sql\nSELECT * FROM t")
    on_loop(session, saved.slots[1].kernel.end(0))
    assert saved.main.kernel.exited


@in_one_sandbox
def test_a_kernel_that_cannot_fork_has_none(open_session, keep):
    with pytest.raises(kp.CannotFork, match="has no spare copies"):
        keep(open_session("deno"), replay=True)
