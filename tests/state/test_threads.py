"""A copy has every thread of its original, and each goes on where it was."""

import pytest

import kernel_pool as kp
from support import ALL_SANDBOXES, available, descendants, succeeds, tool_python

STANDARD = """
import asyncio, concurrent.futures, queue, threading, time, zlib
pool = concurrent.futures.ThreadPoolExecutor(4)
asked, answers, ticks = queue.Queue(), queue.Queue(), [0]
def start(work): threading.Thread(target=work, daemon=True).start()
def serve():
    total = 0  # it lives only on this thread's stack
    while True:
        total += asked.get()
        answers.put(total)
async def tick():
    while True:
        await asyncio.sleep(0.001)
        ticks[0] += asyncio.get_running_loop() is loop
start(serve)
loop = asyncio.new_event_loop()
start(loop.run_forever)
ticking = asyncio.run_coroutine_threadsafe(tick(), loop)
async def use():
    before = ticks[0]
    while ticks[0] == before and not ticking.done():
        await asyncio.sleep(0.001)
    assert not ticking.done(), ticking.exception()
    assert sum(pool.map(abs, range(100))) == 4950 and await asyncio.to_thread(int, '7') == 7
    assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 8), loop).result() == 8
    asked.put(1)
    return answers.get()
"""
# Between them they are always inside malloc, a Python lock, a recursive mutex of C, or a new thread.
BUSY = """
import sqlite3, sys
sys.setswitchinterval(0.0005)
lock, rounds = threading.Lock(), [0] * 4
database = sqlite3.connect(':memory:', check_same_thread=False)
def allocate(): zlib.compress(bytes(100_000)); [bytes(9000) for _ in range(50)]
def take_locks():
    with lock: sum(range(500))
def query():
    database.execute('WITH RECURSIVE r(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM r LIMIT 20000) SELECT sum(n) FROM r').fetchall()
def hire(): thread = threading.Thread(target=take_locks); thread.start(); thread.join()
def repeat(place, work):
    while True:
        work()
        rounds[place] += 1
for each in enumerate((allocate, take_locks, query, hire)):
    threading.Thread(target=repeat, args=each, daemon=True).start()
def all_go_on():
    before = rounds.copy()
    while any(now < then + 2 for now, then in zip(rounds, before)):
        time.sleep(0.002)
"""
USE = "await use()"


def through_every_kind_of_copy(session, use):
    """`use` counts its calls in a thread."""
    assert succeeds(session, use).value == 1
    line = [session]
    for count in (2, 3, 4):
        line.append(line[-1].fork())
        assert line[-1].left_behind == ()
        assert [succeeds(each, use).value for each in line[-2:]] == [count, count]
    for each in line[1:]:
        each.close()
    saved = session.checkpoint()
    for _ in range(2):
        assert succeeds(session, use).value == 3
        session.rollback(saved)
    assert session.run(f"{use}; 1 / 0", atomic=True).rolled_back
    assert session.race({"a": use, "b": "1 / 0"}, adopt=True).value == 3
    assert succeeds(session, use).value == 4
    assert succeeds(session.fork(read_only=True), use).value == 5


@pytest.mark.quick
@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_every_kind_of_copy_has_the_threads(open_session, sandbox):
    available(sandbox)
    session = open_session()
    succeeds(session, STANDARD)
    through_every_kind_of_copy(session, USE)


@pytest.mark.parametrize("environment", [None, "conda", "newest"])
def test_on_each_python_beside_busy_threads(open_session, environment):
    session = open_session(**{"python": tool_python(environment)} if environment else {})
    succeeds(session, STANDARD + BUSY)
    through_every_kind_of_copy(session, f"all_go_on(); {USE}")
    for _ in range(15):
        with session.fork() as branch:
            succeeds(branch, "all_go_on()")


def test_a_checkpoint_s_threads_sleep_until_it_is_restored(python):
    code = (
        "import threading, time; n = [0]\ndef count():\n while True: n[0] += 1; time.sleep(0.001)\n"
    )
    succeeds(python, code + "threading.Thread(target=count, daemon=True).start()")
    others = descendants()
    saved = python.checkpoint()
    [sleeper], highest = descendants() - others, python.get("n")[0]
    succeeds(python, "while n[0] < 2: time.sleep(0.001)")
    assert sleeper.num_threads() == 1
    succeeds(python, "n[0] += 10**9")
    python.rollback(saved)
    succeeds(python, f"while n[0] < {highest} + 5: time.sleep(0.001)")
    assert python.get("n")[0] < 10**9


def test_a_thread_keeps_what_linux_knows_of_it(python):
    succeeds(
        python,
        """
import concurrent.futures, ctypes, os, signal, threading, time
libc, pool, local = ctypes.CDLL(None), concurrent.futures.ThreadPoolExecutor(1), threading.local()
def set_up():
    local.value = 5
    libc.prctl(15, b'named', 0, 0, 0)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
def look():
    me = threading.current_thread()
    assert me.native_id == threading.get_native_id()
    time.clock_gettime(time.pthread_getcpuclockid(me.ident))
    assert libc.sched_getcpu() in os.sched_getaffinity(0)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return [local.value, open('/proc/thread-self/comm').read(), len(os.sched_getaffinity(0)), len(blocked)]
pool.submit(set_up).result()
signal.setitimer(signal.ITIMER_REAL, 900)
[thread] = pool._threads
# Until it waits for work, which has no time limit.
while open(f'/proc/self/task/{thread.native_id}/syscall').read().split()[3:5] != ['0x0', '0x0']: time.sleep(0.01)
""",
    )
    branch, look = python.fork(), "pool.submit(look).result()"
    assert succeeds(branch, look).value == succeeds(python, look).value
    assert succeeds(branch, "signal.pthread_kill(thread.ident, 0); signal.alarm(0)").value > 800
    succeeds(branch, "pool.shutdown()")


ASLEEP = """
def until_asleep(thread):
    '''Until it waits for a lock of Python's, with no time limit.'''
    while open(f'/proc/self/task/{thread.native_id}/syscall').read().split()[3:5] != ['0x0', '0x0']:
        time.sleep(0.01)
"""


def test_a_thread_that_sleeps_in_a_function_of_sqlite_releases_the_database(python):
    succeeds(
        python,
        ASLEEP
        + """
import signal, sqlite3, threading, time
database, rows = sqlite3.connect(':memory:', check_same_thread=False), []
inside, wake = threading.Event(), threading.Event()
def slow():
    inside.set(); wake.wait()
    return database.execute('SELECT 7').fetchone()[0]  # it takes the recursive mutex again
database.create_function('slow', 0, slow)
thread = threading.Thread(target=lambda: rows.extend(database.execute('SELECT slow()')))
thread.start(); inside.wait(); until_asleep(thread)
""",
    )
    finish = "time.clock_gettime(time.pthread_getcpuclockid(thread.ident))"
    finish += "; wake.set(); thread.join(); [*rows, *database.execute('SELECT 8')]"
    saved, branch = python.checkpoint(), python.fork()
    succeeds(branch, "until_asleep(thread)")
    for each in (branch.fork(), branch, python):
        assert succeeds(each, finish).value == [[7], [8]]
    python.rollback(saved)
    assert succeeds(python, finish).value == [[7], [8]]


# Each defines `lock`, a library's `take` and `release`, and an `attempt` that does not wait.
C_LOCKS = {
    "recursive": """
import _sqlite3
library = ctypes.CDLL(_sqlite3.__file__)
library.sqlite3_mutex_alloc.restype = ctypes.c_void_p
lock = ctypes.c_void_p(library.sqlite3_mutex_alloc(1))
take, release, attempt = library.sqlite3_mutex_enter, library.sqlite3_mutex_leave, libc.pthread_mutex_trylock
""",
    "error-checking": """
import _sqlite3
library, lock, kind = ctypes.CDLL(_sqlite3.__file__), (ctypes.c_long * 8)(), ctypes.c_long()
libc.pthread_mutexattr_settype(ctypes.byref(kind), 2); libc.pthread_mutex_init(lock, ctypes.byref(kind))
take, release, attempt = library.sqlite3_mutex_enter, library.sqlite3_mutex_leave, libc.pthread_mutex_trylock
""",
    "write": """
import _ssl
library, lock = ctypes.CDLL(_ssl.__file__), (ctypes.c_long * 8)()
take, release, attempt = library.CRYPTO_THREAD_write_lock, library.CRYPTO_THREAD_unlock, libc.pthread_rwlock_trywrlock
""",
}


@pytest.mark.parametrize("kind", C_LOCKS)
def test_a_lock_of_c_that_is_held_between_cells_opens_only_for_its_owner(python, kind):
    succeeds(python, "import concurrent.futures as f, ctypes; libc = ctypes.CDLL(None)")
    python.fork().close()  # a library may be loaded after the first copy
    succeeds(python, f"{C_LOCKS[kind]}take(lock); other = f.ThreadPoolExecutor(1)")
    is_free = "other.submit(attempt, lock).result() == 0"
    branch = python.fork()
    for each in (branch.fork(), branch, python):
        if kind != "write":  # to release another thread's write lock is undefined
            assert succeeds(each, f"other.submit(release, lock).result(); {is_free}").value is False
        assert succeeds(each, f"[{is_free}, (release(lock), {is_free})[1]]").value == [False, True]


def test_a_sleep_in_c_is_not_cut_short(python):
    succeeds(
        python,
        """
import ctypes, threading, time
libc, ended = ctypes.CDLL(None), []
sleeps = [lambda: libc.sleep(600), lambda: libc.usleep(600_000_000), libc.pause]
threads = [threading.Thread(target=lambda f=f: ended.append(f()), daemon=True) for f in sleeps]
for each in threads:
    each.start()
    while open(f'/proc/self/task/{each.native_id}/syscall').read().split()[0] in ('running', '202', '98', '-1'):  # futex
        time.sleep(0.01)
""",
    )
    for each in (python.fork(), python):
        assert succeeds(each, "time.sleep(0.1); ended").value == []


def test_secrets_differ_between_copies(python):
    draw = "[os.urandom(8).hex(), secrets.token_hex(), str(uuid.uuid4()), ssl.RAND_bytes(16).hex(), tempfile.mktemp()]"
    succeeds(python, "import concurrent.futures as f, os, secrets, ssl, tempfile, uuid")
    succeeds(python, f"pool, draw = f.ThreadPoolExecutor(1), lambda: {draw}")
    both = "draw() + pool.submit(draw).result()"
    succeeds(python, both)
    saved, branch = python.checkpoint(), python.fork()
    drawn = [succeeds(each, both).value for each in (branch.fork(), branch, python)]
    for _ in range(2):
        python.rollback(saved)
        drawn.append(succeeds(python, both).value)
    assert len({value for values in drawn for value in values}) == 50


def test_a_thread_of_a_confined_copy_is_confined_too(open_session, tmp_path):
    session = open_session(workdir=tmp_path)
    (tmp_path / "file").write_text("old")
    succeeds(session, "import concurrent.futures as f, os; pool = f.ThreadPoolExecutor(1)")
    succeeds(session, "real = pool.submit(os.path.abspath, 'file').result()")
    write = "pool.submit(lambda: open({}, 'w').write('new')).result()"
    assert not session.fork(read_only=True).run(write.format("real")).ok
    race = session.race({name: f"{write.format(name)}; 1 / 0" for name in ("real", "'file'")})
    assert [each.error.name for each in race.results.values()] == ["ZeroDivisionError"] * 2
    assert (tmp_path / "file").read_text() == "old"


def test_a_copy_that_has_no_room_for_its_threads_is_refused(open_session):
    session = open_session(processes=16, env={"OPENBLAS_NUM_THREADS": "1"})
    if (
        "hard_process_limit"
        in succeeds(session, "import concurrent.futures as f, time").sandbox.unenforced
    ):
        pytest.skip("without a cgroup, the limit is only sampled")
    succeeds(session, "pool = f.ThreadPoolExecutor(10); [*pool.map(time.sleep, [0.2] * 10)]")
    with pytest.raises(kp.CannotFork, match="limit of processes"):
        session.fork()
    session.rollback(session.checkpoint())
    assert succeeds(session, "len(pool._threads), pool.submit(int).result()").value == [10, 0]


def test_a_thread_that_does_not_stop_is_waited_for_and_then_refused(python):
    succeeds(
        python,
        """
import ctypes, platform, threading
call = {'x86_64': 14, 'aarch64': 135}[platform.machine()]
blocked, done = threading.Event(), threading.Event()
def mask(bits): ctypes.CDLL(None).syscall(call, 2, ctypes.byref(ctypes.c_long(bits)), None, 8)
def deaf(): mask(-1); blocked.set(); done.wait(); mask(0)
thread = threading.Thread(target=deaf); thread.start(); blocked.wait()
""",
    )
    with pytest.raises(kp.CannotFork, match="did not stop in 5 s"):
        python.fork()
    succeeds(python, "done.set(); thread.join()")
    assert succeeds(python.fork(), "thread.is_alive()").value is False


def test_without_the_helper_only_a_kernel_with_no_threads_is_copied(python, tmp_path):
    succeeds(python, "import sys; sys.modules['_kpool_inside.branching.holding']._helper = None")
    succeeds(python, "import numpy, tempfile; x = numpy.eye(300); file = tempfile.TemporaryFile()")
    use = "file.write(b'.'); file.tell(), (x @ x).sum().item()"
    assert succeeds(python.fork().fork(read_only=True), use).value == [1, 300]
    assert python.run(f"{use}; 1 / 0", atomic=True).rolled_back
    assert python.race({"a": use}, adopt=True).value == [1, 300]
    succeeds(
        python, "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int)"
    )
    for attempt in (python.fork, python.checkpoint, lambda: python.run("del x", atomic=True)):
        with pytest.raises(kp.CannotFork, match=r"it has threads.*glibc; end them first"):
            attempt()
    assert succeeds(python, f"pool.submit(int).result(); {use}").value == [2, 300]


def test_sql_keeps_its_workers(open_session):
    session = open_session("sql", env={"OMP_NUM_THREADS": "4"})
    succeeds(session, "CREATE TABLE t AS FROM range(2000000)")
    query = "SELECT count(DISTINCT range % 1000) AS n, current_setting('threads') AS threads FROM t"
    for _ in range(3):
        branch = session.fork()
        for each in (branch, session):
            assert succeeds(each, query).value == [{"n": 1000, "threads": 4}]
        session = branch
