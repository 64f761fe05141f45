"""Real libraries go on working in a copy, and what a copy lacks works again or raises at once."""

import pytest

from support import succeeds, tool_python

THREADS = dict.fromkeys(
    ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "LOKY_MAX_CPU_COUNT"), "3"
)
# Idle threads that spin would starve a small machine, and OpenBLAS's would count for the library's.
QUIET = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
COUNT_THREADS = "len(__import__('os').listdir('/proc/self/task'))"


@pytest.fixture
def open_libraries(open_session):
    def open_one(**env):
        return open_session(python=tool_python("libraries"), env={**THREADS, **QUIET, **env})

    return open_one


@pytest.fixture(params=[None, "conda", "newest"], ids=["default", "oldest", "newest"])
def each_python(open_session, request):
    return open_session(**{"python": tool_python(request.param)} if request.param else {})


def quietly(session, code):
    result = succeeds(session, code)
    assert result.stderr == ""
    return result.value


def alike_in_every_copy(session, use, left_behind=()):
    """What `use` gives at first, on both sides of three forks, and after each kind of rollback."""
    first, line = quietly(session, use), [session]
    for _ in range(3):
        line.append(line[-1].fork())
        assert line[-1].left_behind == left_behind
        assert [quietly(each, use) for each in (line[-1], line[-2])] == [first, first]
    for each in line[1:]:
        each.close()
    saved = session.checkpoint()
    assert quietly(session, use) == first
    session.rollback(saved)
    assert quietly(session, use) == first
    failed = session.run(f"{use}\n1 / 0", atomic=True)
    assert failed.rolled_back and failed.error.name == "ZeroDivisionError"
    assert quietly(session, use) == first
    return first


# Threads. Each piece of code defines `use`.

TQDM = """
import io, time, tqdm
tqdm.tqdm.monitor_interval = 0.01
def use():
    with tqdm.tqdm(file=io.StringIO(), miniters=1000, maxinterval=0) as bar:
        while bar.miniters != 1:  # the monitor sets that for a bar that has stalled
            time.sleep(0.005)
    return tqdm.tqdm.monitor.is_alive()
"""
POLARS = """
import polars as pl
frame = pl.select(n=pl.int_range(400_000)).with_columns(key=pl.col('n') % 3)
frame.write_parquet('frame.parquet', row_group_size=50_000)
def sums(lazy, engine):
    return lazy.group_by('key').agg(pl.sum('n')).sort('key').collect(engine=engine)['n'].to_list()
def use():
    pl.scan_parquet('frame.parquet').sink_parquet('again.parquet')
    return sums(frame.lazy(), 'in-memory') + sums(pl.scan_parquet('again.parquet'), 'streaming')
"""
DUCKDB = """
import duckdb
database = duckdb.connect(config={'threads': 3})
database.execute('CREATE TABLE t AS FROM range(1000000)')
def use(): return database.execute('SELECT count(DISTINCT range % 1000), sum(range) FROM t').fetchone()
"""
PYARROW = """
import pyarrow as pa, pyarrow.parquet as pq
pa.set_cpu_count(3)
table = pa.table({'n': range(300_000), 'key': [0, 1, 2] * 100_000})
pq.write_table(table, 'table.parquet', row_group_size=30_000)
def use():
    found = pq.read_table('table.parquet').group_by('key').aggregate([('n', 'sum')])
    return sorted(found['n_sum'].to_pylist())
"""
POINTS = """
import numpy as np
points = np.random.default_rng(0).random((3000, 8))
labels = points[:, 0] > points[:, 1]
"""
SCIKIT_LEARN = """
import joblib
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
def use():
    models = (
        HistGradientBoostingClassifier(max_iter=5, random_state=0),  # OpenMP
        RandomForestClassifier(4, n_jobs=2, random_state=0),  # joblib's threads
    )
    scores = [each.fit(points, labels).score(points, labels) for each in models]
    inertia = KMeans(3, n_init=1, random_state=0).fit(points).inertia_
    sums = joblib.Parallel(2, max_nbytes=1000)(joblib.delayed(np.sum)(points) for _ in 'ab')
    return [round(float(each), 4) for each in (*scores, inertia, *sums)]
"""
LIGHTGBM = """
import lightgbm
options = {'num_threads': 3, 'verbose': -1, 'deterministic': True, 'force_row_wise': True}
def train(): return lightgbm.train(options, lightgbm.Dataset(points, labels), 5)
model = train()
def use(): return [round(float(each.predict(points).sum()), 4) for each in (model, train())]
"""
NUMBA = """
import numba
@numba.njit(parallel=True)
def total(count):
    found = 0
    for n in numba.prange(count): found += n * (numba.get_thread_id() + 1)
    return found
def use(): return total(3000), numba.threading_layer()
"""
JAX = """
import jax, jax.numpy as jnp
def loss(x): return (x @ x).sum()
compiled, x = jax.jit(jax.grad(loss)), jnp.ones((300, 300))
def use(): return float(compiled(x)[0, 0]), float(jax.jit(lambda x: loss(x + 1) // 1e6)(x))
"""
TORCH = """
import torch
from torch.utils.data import DataLoader
torch.set_num_threads(3)
weights = torch.ones(300, 300, requires_grad=True)
loader = DataLoader(torch.arange(8), batch_size=2, num_workers=2)
def use():
    [slope] = torch.autograd.grad((weights @ weights).sum(), weights)
    return slope.mean().item(), [batch.sum().item() for batch in loader]
"""
FSSPEC = """
import fsspec.asyn
class Files(fsspec.asyn.AsyncFileSystem):
    async def _cat_file(self, path, **_): return path.upper()
files = Files()
def use(): return files.cat_file('a'), Files().cat_file('b')
"""
SUMS = [sum(range(key, 400_000, 3)) for key in range(3)]
LIBRARIES = {
    "tqdm": (TQDM, 1, True),
    "polars": (POLARS, 3, SUMS * 2),
    "duckdb": (DUCKDB, 2, [1000, sum(range(1_000_000))]),
    "pyarrow": (PYARROW, 2, [sum(range(key, 300_000, 3)) for key in range(3)]),
    "scikit-learn": (POINTS + SCIKIT_LEARN, 3, None),
    "lightgbm": (POINTS + LIGHTGBM, 2, None),
    "jax": (JAX, 2, None),
    "torch": (TORCH, 2, [600, [1, 5, 9, 13]]),
    "fsspec": (FSSPEC, 1, ["A", "B"]),
}


def with_threads(session, code, at_least):
    before = quietly(session, COUNT_THREADS)
    succeeds(session, f"{code}\nuse()")
    assert quietly(session, COUNT_THREADS) >= before + at_least
    return alike_in_every_copy(session, "use()")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_gives_the_same_in_every_copy(open_libraries, name):
    code, threads, expected = LIBRARIES[name]
    found = with_threads(open_libraries(), code, threads)
    assert found and expected in (None, found)


@pytest.mark.parametrize(("chosen", "layer"), [("default", "omp"), ("workqueue", "workqueue")])
def test_numba_goes_on_in_each_threading_layer(open_libraries, chosen, layer):
    session = open_libraries(NUMBA_THREADING_LAYER=chosen)
    total, used = with_threads(session, NUMBA, 2)
    assert used == layer and total > sum(range(3000))


STANDARD = """
import logging.handlers, multiprocessing, multiprocessing.pool, queue
records, heard = multiprocessing.Queue(), queue.Queue()
logging.handlers.QueueListener(records, logging.handlers.QueueHandler(heard)).start()
log, pool = logging.getLogger('test'), multiprocessing.pool.ThreadPool(2)
log.addHandler(logging.handlers.QueueHandler(records))
def use():
    log.warning('said')
    get_ipython().run_cell_magic('bash', '--out printed', 'echo hello')
    return heard.get().msg, pool.map(abs, [-1, -2]), printed
"""


def test_a_log_listener_a_thread_pool_and_the_bash_magic_go_on(each_python):
    succeeds(each_python, STANDARD)
    assert alike_in_every_copy(each_python, "use()") == ["said", [1, 2], "hello\n"]
    quietly(each_python, "pool.terminate(); pool.join()")


# Connections.

SERVER = """
import http.server, threading
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def do_GET(self):
        body = f'{self.path} {self.client_address[1]}'.encode()
        self.send_response(200); self.send_header('Content-Length', len(body)); self.end_headers()
        self.wfile.write(body)
    do_POST = do_GET
    def log_message(self, *_): pass
server = http.server.ThreadingHTTPServer(('127.0.0.1', 8123), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
"""
FOR_EVER = "limits=httpx.Limits(keepalive_expiry=None), timeout=None"


@pytest.mark.parametrize(
    ("client", "wait"),
    [
        ("requests.Session()", ""),
        (f"httpx.Client({FOR_EVER})", ""),
        (f"httpx.AsyncClient({FOR_EVER})", "await "),
    ],
    ids=["requests", "httpx", "async-httpx"],
)
def test_an_idle_connection_is_made_again_and_not_named(open_libraries, client, wait):
    server = open_libraries()
    session = server.fork()
    succeeds(server, SERVER)
    succeeds(session, "import httpx, requests; kept, url = [], 'http://127.0.0.1:8123/path'")
    ask = f"({wait}client.post(url)).text.split()"  # no client would send a POST twice
    for _ in ("found at the first copy", "made after it"):
        first, line = quietly(session, f"kept.append(client := {client}); {ask}"), [session]
        for _ in range(3):
            line.append(line[-1].fork())
            assert line[-1].left_behind == ()
            path, port = quietly(line[-1], ask)
            assert path == "/path" and port != first[1]
        assert quietly(session, ask) == first
    assert session.run("1 / 0", atomic=True).rolled_back and session.left_behind == ()
    assert quietly(session, ask)[0] == "/path"
    succeeds(session, f"unread = {wait}" + ("client.get(url, stream=True)" if "requests" in client else "client.send(client.build_request('GET', url), stream=True)"))  # fmt: skip
    assert session.fork().left_behind == ("a socket to 127.0.0.1:8123",)


ZEROMQ = """
import zmq, zmq.asyncio
def pair(context):
    a, b = context.socket(zmq.PAIR), context.socket(zmq.PAIR)
    a.bind('inproc://x'); b.connect('inproc://x')
    return a, b
a, b = pair(context := zmq.Context())
x, y = pair(async_context := zmq.asyncio.Context())
(poller := zmq.Poller()).register(b, zmq.POLLIN)
"""


def test_zeromq_raises_in_a_copy_and_a_new_context_works(each_python):
    use = "a.send(b'1'); await x.send(b'2'); len(poller.poll()), int(b.recv() + await y.recv())"
    succeeds(each_python, ZEROMQ)
    branch = each_python.fork()
    succeeds(branch, "pair(zmq.Context())[0].get(zmq.EVENTS)")
    for code in (
        *("a.send(b'')", "b.recv()", "b.recv_into(bytearray(1))", "b.poll()", "b.events"),
        *("a.bind('inproc://y')", "a.connect('inproc://y')", "context.socket(zmq.PAIR)"),
        *("poller.poll()", "zmq.select([b], [], [])", "zmq.proxy(a, b)"),
        *("zmq.Socket.shadow(b).recv()", "zmq.Socket(context, zmq.PAIR).recv()"),
        *("await y.recv()", "await y.poll()", "await x.send(b'')"),
    ):
        assert "made before a fork" in branch.run(code).message, code
    quietly(branch, "context.term(); async_context.destroy(linger=0)")
    assert quietly(branch, ZEROMQ + use) == quietly(each_python, use) == [1, 12]


def test_a_wait_of_zeromq_that_was_under_way_ends_in_a_copy(python):
    succeeds(
        python,
        ZEROMQ
        + """
import concurrent.futures as futures, threading, time
from zmq.utils.garbage import gc as collector
sent = a.send(frame := zmq.Frame(bytes(100_000), track=True, copy=False), track=True)
b.recv()  # for a message that is not copied, pyzmq has started a thread of its own
pool, awaited = futures.ThreadPoolExecutor(9), y.recv()
def wait(work):
    job = pool.submit(work)
    while not job.running(): time.sleep(0.005)
    return job
def polls(thread): return open(f'/proc/self/task/{thread.native_id}/syscall').read().split()[0] in ('7', '73')
jobs = [wait(a.recv), wait(poller.poll)]
while not all(map(polls, [*pool._threads, collector.thread])): time.sleep(0.005)
""",
    )
    for _ in ("begun before the first copy", "and after it"):
        with python.fork() as branch:
            errors = quietly(branch, "collector.thread.join(); [str(j.exception()) for j in jobs]")
            errors += [branch.run(code).message for code in ("await awaited", "sent.wait()")]
            assert all("made before a fork" in each for each in errors), errors
        succeeds(python, "jobs.append(wait(context.socket(zmq.PULL).recv))")
    finish = "await x.send(b'5'); int(await awaited), any(each.done() for each in jobs)"
    assert quietly(python, finish) == [5, False]
    succeeds(python, "threading.Thread(target=context.term, daemon=True).start(); pool.shutdown()")


# Child processes.

# Waits until the kernel's other threads have ended, so that none spins or prints later.
SETTLE = """
import threading, time
while any('handle' in repr(vars(each).get('_target')) or 'Manager' in type(each).__name__ for each in threading.enumerate()):
    time.sleep(0.005)
"""


def end_with_exit_handlers(branch):
    """As the last session of a sandbox does."""
    quietly(branch, "import atexit, threading; calls = threading._threading_atexits")
    quietly(branch, "atexit.unregister(get_ipython().atexit_operations)")  # it would end the shell
    quietly(branch, "[call() for call in calls[::-1]]; atexit._run_exitfuncs()")
    branch.close()


def test_joblib_keeps_its_workers_in_the_original_and_starts_new_ones_in_a_copy(open_libraries):
    session = open_libraries()
    succeeds(session, "import joblib, multiprocessing as mp, os")
    use = "assert joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in (1, 2)) == [1, 2]\n"
    use += "sorted(each.pid for each in mp.active_children())"
    first = quietly(session, use)
    assert succeeds(session, use, atomic=True).value == first
    for code in (use, SETTLE + use):
        with session.fork() as branch:
            assert branch.left_behind == () and not {*quietly(branch, code)} & {*first}
    assert len(first) == 2 and quietly(session, use) == first
    kept = "kept(joblib.delayed(abs)(-n) for n in range(3))"
    quietly(session, f"kept = joblib.Parallel(2).__enter__(); {kept}")
    assert quietly(session.fork(), kept) == [0, 1, 2]


def test_a_child_counts_as_killed_and_gets_no_signal(each_python):
    session = each_python
    succeeds(
        session,
        """
import os, subprocess, threading, time
polled, waited, killed, awaited = (subprocess.Popen('cat', stdin=-1) for _ in range(4))
leader = subprocess.Popen('cat', stdin=-1, start_new_session=True)
living = polled, waited, killed, awaited, leader
ended = [subprocess.Popen(f'exit {code}', shell=True) for code in (0, 3)]
for each in ended: os.waitid(os.P_PID, each.pid, os.WEXITED | os.WNOWAIT)
(thread := threading.Thread(target=awaited.wait)).start()
while not awaited._waitpid_lock.locked(): time.sleep(0.005)
""",
    )
    branch = session.fork()
    for each in (branch.fork(), branch):
        codes = "polled.poll(), waited.wait(), killed.returncode, awaited.returncode"
        assert quietly(each, f"killed.kill(); thread.join(); {codes}") == [-9] * 4
        assert quietly(each, "ended[0].wait(), ended[1].poll()") == [0, 3]
        for code in ("os.kill(polled.pid, 9)", "os.killpg(leader.pid, 9)", "os.killpg(os.getpgid(polled.pid), 9)"):  # fmt: skip
            assert each.run(code).error.name == "ProcessLookupError"
        signal = "import psutil; psutil.Process(polled.pid).kill()"
        assert each.run(signal).error.name == "NoSuchProcess"
        if quietly(each, "hasattr(os, 'pidfd_open')"):
            assert each.run("os.pidfd_open(polled.pid)").error.name == "ProcessLookupError"
        own = "own = subprocess.Popen('cat', stdin=-1); own.terminate()"
        assert quietly(each, f"{own}; own.wait(), subprocess.call('true')") == [-15, 0]
    finish = "[each.stdin.close() for each in living]; [each.wait() for each in (*living, *ended)]"
    assert quietly(session, finish) == [0, 0, 0, 0, 0, 0, 3]


def test_a_thread_that_keeps_running_commands_never_sees_a_false_success(python):
    succeeds(
        python,
        """
import contextlib, subprocess, threading, time
codes = []
def repeat():
    while True:
        with contextlib.suppress(ConnectionError): codes.append(subprocess.call('false'))
threading.Thread(target=repeat, daemon=True).start()
""",
    )
    look = "count = len(codes)\nwhile len(codes) < count + 2: time.sleep(0.001)\n[*{*codes}]"
    for _ in range(20):
        with python.fork() as branch:
            assert {*quietly(branch, look)} <= {1, -9}
    assert quietly(python, look) == [1]


def test_an_asyncio_child_has_ended_in_a_copy(each_python):
    start = "child = await asyncio.create_subprocess_exec('cat', stdin=-1, stdout=-1)"
    talk = "(await child.communicate(b'a'))[0].decode(), child.returncode"
    succeeds(each_python, f"import asyncio, contextlib; {start}")
    branch = each_python.fork()
    succeeds(branch, "with contextlib.suppress(ProcessLookupError): child.kill()")
    assert quietly(branch, "await child.wait()") == -9
    assert branch.run("await child.stdout.read()").error.name == "ConnectionResetError"
    assert quietly(branch, f"{start}; {talk}") == quietly(each_python, talk) == ["a", 0]


POOLS = """
import concurrent.futures as futures, multiprocessing as mp, time
def make():
    global pool, executor, manager, shared, process
    pool, executor, manager = mp.Pool(2), futures.ProcessPoolExecutor(2), mp.Manager()
    shared, process = manager.list([1]), mp.Process(target=time.sleep, args=[600], daemon=True)
    process.start()
def use(): return pool.map(abs, [-1]), executor.submit(abs, -2).result(), shared[:], process.is_alive()
def raised(work):
    try: work()
    except Exception as error: return type(error).__name__
make()
"""
USED = [[1], 2, [1], True]


def test_process_pools_raise_in_a_copy_and_new_ones_work(each_python):
    session = each_python
    assert quietly(session, f"{POOLS}use()") == USED
    branch = session.fork()
    assert branch.left_behind
    for each in (branch.fork(), branch):
        for code, error in {
            "pool.map(abs, [1])": "ProcessError",
            "executor.submit(int).result()": "BrokenProcessPool",
            "shared.append(2)": "BrokenPipeError",
            "futures.ThreadPoolExecutor().submit(shared.append, 2).result()": "ConnectionResetError",
            "manager.dict()": "ConnectionResetError",
        }.items():
            assert quietly(each, f"raised(lambda: {code})") == error, code
        quietly(each, SETTLE)
        assert quietly(each, "process.kill(); process.join(); process.exitcode") == -9
        quietly(each, "pool.terminate(); pool.join(); executor.shutdown(); manager.shutdown()")
        assert quietly(each, "make(); use()") == USED
    end_with_exit_handlers(session.fork())
    assert quietly(session, "use()") == USED
    assert session.run("1 / 0", atomic=True).rolled_back
    assert quietly(session, "make(); use()") == USED


def test_jobs_that_were_under_way_fail_in_a_copy(each_python):
    succeeds(
        each_python,
        POOLS
        + """
one, many = pool.apply_async(time.sleep, [600]), pool.map_async(time.sleep, [600] * 9)
stream, future = pool.imap(len, [bytes(100_000)] * 9), executor.submit(time.sleep, 600)
""",
    )
    branch = each_python.fork()
    errors = quietly(branch, "[*map(raised, (one.get, many.get, future.result, stream.next))]")
    assert errors[:3] == ["ProcessError", "ProcessError", "BrokenProcessPool"]
    assert errors[3] in ("ProcessError", "BrokenPipeError")
    quietly(branch, "pool.close(); pool.join(); executor.shutdown()")
    assert quietly(each_python, "one.ready(), future.done()") == [False, False]


SHARED = """
import concurrent.futures as futures, ctypes, multiprocessing, os, threading, time
from multiprocessing.connection import wait
mp = multiprocessing.get_context('fork')
queue, full, simple, joinable = mp.Queue(), mp.Queue(1), mp.SimpleQueue(), mp.JoinableQueue()
event, lock, condition, barrier = mp.Event(), mp.Lock(), mp.Condition(), mp.Barrier(2)
(near, far), (reader, writer), ready = mp.Pipe(), mp.Pipe(False), mp.Event()
counter = mp.Value('i')
def work():
    with lock, counter: ready.set(); queue.put(far.recv())
mp.Process(target=work, daemon=True).start(); ready.wait()
def later(value): time.sleep(0.3); queue.put(value)
def wait_in_c():
    libc, thread = ctypes.CDLL(None), ctypes.c_long()
    libc.pthread_create(ctypes.byref(thread), None, libc.usleep, 300_000); libc.pthread_join(thread, None)
mp.Process(target=(stop := mp.Event()).wait, daemon=True).start()
while not stop._cond._sleeping_count.get_value(): time.sleep(0.005)
queue.put('kept'); full.put(0); joinable.put(0)
idle = futures.ThreadPoolExecutor(1); idle.submit(int).result()
"""


def test_a_wait_that_only_a_lost_process_could_end_raises(each_python):
    succeeds(each_python, SHARED)
    branch = each_python.fork().fork()
    assert quietly(branch, "queue.get(), event.wait(0.01), lock.acquire(False)") == ["kept", False, False]  # fmt: skip
    for code in (
        *("queue.get()", "full.put(1)", "simple.get()", "joinable.join()", "event.wait()"),
        *("lock.acquire()", "with lock: pass", "with condition: condition.wait()"),
        *("barrier.wait()", "near.recv()", "near.poll(None)", "wait([near, reader])"),
        *("writer.send(bytes(1_000_000))", "counter.value"),
    ):
        assert "ProcessError: this would wait for ever" in branch.run(code).message, code
    assert quietly(branch, "stop.set(); stop.set(); stop.wait()") is True
    assert quietly(each_python, "queue.get(), near.send(5), queue.get()") == ["kept", None, 5]


def test_a_wait_goes_on_for_a_thread_or_a_new_child_of_the_copy(each_python):
    succeeds(each_python, f"{SHARED}queue.get(); listening = idle.submit(simple.get)")
    branch = each_python.fork()
    for value, start in enumerate((
        "threading.Timer(0.3, queue.put, [0]).start()",
        "mp.Process(target=later, args=[1]).start()",
        "threading.Thread(target=lambda: queue.put(sum(range(20_000_000)) and 2)).start()",
        "threading.Thread(target=lambda: (wait_in_c(), queue.put(3))).start()",
    )):  # fmt: skip
        assert succeeds(branch, f"{start}\nqueue.get()").value == value
    bare = "if not os.fork(): time.sleep(0.3); writer.send(4); os._exit(0)"
    assert succeeds(branch, f"{bare}\nreader.recv()").value == 4
    assert branch.run("queue.get()").error.name == "ProcessError"
    assert quietly(branch, "simple.put(bytes(1_000_000)); len(listening.result())") == 1_000_000
    succeeds(each_python, "simple.put(0)")


def test_a_wait_for_a_thread_that_waits_for_a_lost_process_raises(each_python):
    succeeds(each_python, f"{SHARED}import asyncio; queue.get(); unused = mp.Queue()")
    succeeds(each_python, "(old := threading.Thread(target=event.wait, daemon=True)).start()")
    for code in (
        "await asyncio.to_thread(queue.get)",
        "await asyncio.get_running_loop().run_in_executor(None, queue.get)",
        "await asyncio.gather(asyncio.sleep(0.01), asyncio.to_thread(queue.get))",
        "futures.ThreadPoolExecutor().submit(queue.get).result()",
        "futures.wait([idle.submit(queue.get)])",
        "(thread := threading.Thread(target=queue.get)).start(); thread.join()",
        "old.join()",
        "queue.put(bytes(1_000_000)); queue.close(); queue.join_thread()",
        "unused.put(bytes(1_000_000)); unused.close(); unused.join_thread()",
    ):
        with each_python.fork() as branch:
            assert "ProcessError: this would wait for ever" in branch.run(code).message, code
    branch = each_python.fork()
    assert not branch.run("await asyncio.wrap_future(job := idle.submit(queue.get))").ok
    assert (
        quietly(branch, "queue.put(1); job.result(); await asyncio.sleep(0.01); job.result()") == 1
    )


def test_exit_handlers_run_beside_a_worker_that_waits_for_a_lost_process(open_session, tmp_path):
    session = open_session(write=[tmp_path])
    succeeds(session, SHARED)
    session.rollback(session.checkpoint())
    succeeds(session, f"import atexit; atexit.register(open, '{tmp_path}/ran', 'w')")
    succeeds(session, "idle.submit(simple.get); queue.put(bytes(1_000_000))")
    session.close()
    assert (tmp_path / "ran").exists()


def test_a_wait_for_a_thread_goes_on_while_anything_could_end_it(each_python):
    succeeds(each_python, f"{SHARED}import asyncio, signal, socket; queue.get()")
    branch = each_python.fork()
    succeeds(branch, "async def soon(value): await asyncio.sleep(0.3); queue.put(value)")
    for value, start in enumerate((
        "threading.Timer(0.3, queue.put, [0]).start()",
        "mp.Process(target=later, args=[1]).start()",
        "signal.signal(signal.SIGALRM, lambda *_: queue.put(2)); signal.setitimer(0, 0.3)",
        "import _thread; _thread.start_new_thread(later, (3,))",
    )):  # fmt: skip
        for wait in ("await asyncio.to_thread(queue.get)", "idle.submit(queue.get).result()", "queue.get()"):  # fmt: skip
            assert quietly(branch, f"{start}\n{wait}") == value
    assert quietly(branch, "task = asyncio.create_task(soon(4)); await asyncio.to_thread(queue.get)") == 4  # fmt: skip


def test_a_wait_goes_on_for_a_process_that_a_child_has_left_running(each_python):
    succeeds(each_python, f"{SHARED}import signal; queue.get(); idle.submit(simple.get)")
    branch = each_python.fork()
    twice = "if not os.fork():\n    if not os.fork(): time.sleep(0.3); writer.send(4)\n"
    assert succeeds(branch, f"{twice}    os._exit(0)\nos.wait(); reader.recv()").value == 4
    succeeds(branch, "done = threading.Event(); signal.signal(10, lambda *_: done.set())")
    job = "os.system(f'(sleep 0.3; kill -10 {os.getpid()}) &')"
    assert succeeds(branch, f"{job}; done.wait()").value is True
    assert branch.run("queue.get()").error.name == "ProcessError"


def test_a_copy_cannot_pass_the_original_s_lock_to_a_spawned_process(each_python):
    succeeds(each_python, "import multiprocessing; mp = multiprocessing.get_context('spawn')")
    succeeds(each_python, "event = mp.Event()")
    use = "process = mp.Process(target=event.set); process.start(); process.join(); event.is_set()"
    branch = each_python.fork()
    assert "made before a fork" in branch.run(use).message
    assert quietly(branch, f"event = mp.Event(); {use}") is quietly(each_python, use) is True


def test_a_data_loader_starts_its_persistent_workers_again(open_libraries):
    session = open_libraries()
    use = "[batch.sum().item() for batch in loader]"
    succeeds(session, "import torch; from torch.utils.data import DataLoader")
    succeeds(
        session, "def make(**how): return DataLoader(torch.arange(8), 2, num_workers=2, **how)"
    )
    succeeds(session, f"loader = make(persistent_workers=True); {use}")
    succeeds(session, "begun = iter(make()); next(begun)")
    branch = session.fork()
    for _ in range(2):
        assert "left behind by a fork" in branch.run("[*begun]").message
    assert quietly(branch, f"del begun; {use}") == [1, 5, 9, 13]
    end_with_exit_handlers(session.fork())
    assert quietly(session, f"len([*begun]), {use}") == [3, [1, 5, 9, 13]]
    assert session.run("1 / 0", atomic=True).rolled_back
    assert quietly(session, use) == [1, 5, 9, 13]
