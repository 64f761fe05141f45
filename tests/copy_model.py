"""Drives sessions through random copies and restores, beside a plain model of what each must hold.

`state/test_model.py` takes a few steps, and `benchmarks/copies.py` takes many.
"""

import copy
import math
import random
from dataclasses import dataclass, field

import kernel_pool as kp

TOPS = ("$PWD/a", "$PWD/b", "$HOME/a", "$TMPDIR/a")
MAX_SESSIONS, MAX_CHECKPOINTS = 4, 3

# Every change goes through threads, and three more work all the time. The pipe and the temporary
# file hold a byte for each unit of the worker's total.
SET_UP = """
import concurrent.futures, os, pathlib, queue, tempfile, threading, time, zlib
get_ipython().displayhook.cache_size = 10**6  # or it warns after 1,000 results
values, pool = {}, concurrent.futures.ThreadPoolExecutor(2)
asked, answers, (reader, writer) = queue.Queue(), queue.Queue(), os.pipe()
file, lock, accounts, rounds = tempfile.TemporaryFile(buffering=0), threading.Lock(), [100, 0, 0], [0, 0]
def serve():
    total = 0
    while True:
        total += (more := asked.get())
        file.write(b'.' * more)
        answers.put(total)
def transfer():
    while True:
        with lock:
            accounts[0] -= 1
            zlib.compress(bytes(20_000))
            accounts[1] += 1
        rounds[0] += 1
        time.sleep(0.001)
def pump():
    while True:
        os.write(writer, sent := os.urandom(8))
        time.sleep(0.001)
        assert os.read(reader, 99) == sent
        rounds[1] += 1
for work in (serve, transfer, pump):
    threading.Thread(target=work, daemon=True).start()
def record():
    while True:
        with lock:
            accounts[2] += 1
            log.write(b'.')
        time.sleep(0.001)
log = open('log', 'wb', 0)
threading.Thread(target=record, daemon=True).start()
def write(path, text):
    os.makedirs(os.path.dirname(path := os.path.expandvars(path)), exist_ok=True)
    with open(path, 'w') as file:
        file.write(text)
def files():
    tops = {top: pathlib.Path(os.path.expandvars(top)) for top in ('$PWD/a', '$PWD/b', '$HOME/a', '$TMPDIR/a')}
    return {f'{top}/{each.name}': each.read_text() for top, path in tops.items() for each in path.glob('*')}
def change(name, number):
    pool.submit(values.__setitem__, name, number).result()
    asked.put(number)
    answers.get()
def look():
    before = rounds.copy()
    while any(now < then + 2 for now, then in zip(rounds, before)):
        time.sleep(0.001)
    asked.put(0)
    with lock:
        assert os.path.getsize('log') == log.tell() == accounts[2] and sum(accounts[:2]) == 100
        return [values, files(), answers.get(), file.tell(), os.fstat(file.fileno()).st_size]
"""


@dataclass(eq=False)
class Expected:
    values: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    total: int = 0


@dataclass(eq=False)
class Tracked:
    session: kp.Session
    expected: Expected
    generation: int = 0
    saved: list = field(default_factory=list)


class Model:
    def __init__(self, session, seed, ballast=0):
        """With a `ballast` of many files, branches in bubblewrap are overlays."""
        self._max_generation = math.inf if session.policy.sandbox == "bubblewrap" else 10
        self._random, self._all = random.Random(seed), [Tracked(session, Expected())]
        self.trail = []
        self._run(session, f"{SET_UP}\nfor n in range({ballast}): write(f'$PWD/ballast/{{n}}', '')")

    def step(self):
        steps = (
            self._change,
            self._write,
            self._remove,
            self._rename,
            self._fork,
            self._checkpoint,
            self._roll_back,
            self._fail,
            self._kill,
            self._race,
        )
        step, one = self._random.choice(steps), self._random.choice(self._all)
        self.trail.append(step.__name__)
        step(one)
        self._check(one if one in self._all else self._all[0])
        self._check(self._random.choice(self._all))

    def close(self):
        for each in self._all:
            each.session.close()

    def _run(self, session, code, **options):
        result = session.run(code, **options)
        assert result.ok and not result.stderr, (result.message, result.stderr, self.trail[-20:])
        return result.value

    def _check(self, one):
        values, total = one.expected.values, one.expected.total
        found = self._run(one.session, "look()")
        assert found == [values, one.expected.files, total, total, total], (
            found,
            one.expected,
            self.trail[-20:],
        )
        assert one.session.left_behind == ()

    def _change(self, one):
        name, number = self._random.choice("abcde"), self._random.randint(1, 9)
        self._run(one.session, f"change({name!r}, {number})", atomic=self._random.random() < 0.3)
        one.expected.values[name] = number
        one.expected.total += number

    def _write(self, one):
        path = f"{self._random.choice(TOPS)}/{self._random.randrange(3)}"
        one.expected.files[path] = text = str(self._random.randrange(100))
        self._run(one.session, f"pool.submit(write, {path!r}, {text!r}).result()")

    def _remove(self, one):
        if one.expected.files:
            del one.expected.files[path := self._random.choice(sorted(one.expected.files))]
            self._run(one.session, f"os.unlink(os.path.expandvars({path!r}))")

    def _rename(self, one):
        """Swap two folders."""
        code = "[os.makedirs(each, exist_ok=True) for each in 'ab']"
        self._run(
            one.session, f"{code}; os.rename('a', 'c'); os.rename('b', 'a'); os.rename('c', 'b')"
        )
        other = {"$PWD/a": "$PWD/b", "$PWD/b": "$PWD/a"}
        files = one.expected.files.items()
        one.expected.files = {
            other.get(path[:6], path[:6]) + path[6:]: text for path, text in files
        }

    def _fork(self, one):
        if one.generation >= self._max_generation:
            return
        self._all.append(
            Tracked(one.session.fork(), copy.deepcopy(one.expected), one.generation + 1)
        )
        if len(self._all) > MAX_SESSIONS:
            self._all.pop(self._random.randrange(len(self._all))).session.close()

    def _checkpoint(self, one):
        one.saved.append((one.session.checkpoint(), copy.deepcopy(one.expected)))
        if len(one.saved) > MAX_CHECKPOINTS:
            one.saved.pop(0)[0].release()

    def _roll_back(self, one):
        if one.saved:
            checkpoint, expected = self._random.choice(one.saved)
            one.session.rollback(checkpoint)
            one.expected = copy.deepcopy(expected)

    def _fail(self, one):
        ending = self._random.choice(["1 / 0", "os._exit(1)", "os.kill(os.getpid(), 9)"])
        result = one.session.run(
            f"change('a', 50); write('$PWD/a/0', 'no'); write('$HOME/a/9', 'no'); {ending}",
            atomic=True,
        )
        assert result.rolled_back and not result.state_lost, (result.message, self.trail[-20:])

    def _race(self, one):
        path, text = f"{self._random.choice(TOPS)}/{self._random.randrange(3)}", "won"
        codes = {
            "loses": f"change('a', 50); write({path!r}, 'no'); write('$HOME/a/9', 'no'); 1 / 0",
            "wins": f"change('b', 2); write({path!r}, {text!r}); lock.release()",
        }
        self._run(one.session, "lock.acquire()")  # or the session would add to the log meanwhile
        race = one.session.race(codes, select="best", score="1", adopt=True)
        assert race.winner == "wins", (race, self.trail[-20:])
        one.expected.files[path], one.expected.values["b"] = text, 2
        one.expected.total += 2

    def _kill(self, one):
        if not one.saved:
            self._checkpoint(one)
        assert one.session.run("os.kill(os.getpid(), 9)").status == "crashed"
        self._roll_back(one)
