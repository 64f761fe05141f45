"""Many sessions at once, with random faults. Nothing may hang, get mixed up or be left behind.

Docker is included when tests/engine.sh has started an engine for it.
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import docker
import psutil

import kernel_pool as kp
from kernel_pool.sandboxes import cgroups
from report import describe_machine

AT_ONCE = 32
HUNG = 180  # seconds
# What may be added to each. The allocators keep more than is in use, above all after many threads.
SLACK = {"MB in use": 2, "Python objects": 2000, "MB resident": 16}
LANGUAGES = {"python": 14, "bash": 3, "sql": 2, "deno": 1}
SAY = {
    "python": "print('{}', flush=True)",
    "bash": "echo {}",
    "sql": "COPY (SELECT '{}') TO '/dev/stdout' (HEADER false);",
    "deno": "console.log('{}');",
}
SPIN = {
    "python": "while True: pass",
    "bash": "while :; do :; done",
    "sql": "SELECT sum(hash(range)) FROM range(1_000_000_000_000)",
    "deno": "while (true) {}",
}
FAULTS = {
    "none": 10,
    "timeout": 2,
    "cancel": 2,
    "interrupt": 1,
    "restart": 1,
    "kill": 2,
    "memory": 0.3,
}


class Soak:
    def __init__(self, sandbox, pool, seed):
        self.sandbox, self.pool, self.seed = sandbox, pool, seed
        self.counts = Counter()
        self.wrong = []

    async def session(self, number):
        chance = random.Random(f"{self.seed} {number}")
        language = pick(chance, LANGUAGES)
        opening = asyncio.create_task(self.pool.session(language, timeout=None))
        if chance.random() < 0.05:
            await asyncio.sleep(chance.random() * 0.3)
            opening.cancel()
        await asyncio.wait([opening])
        if opening.cancelled():
            self.counts["cancelled"] += 1
            return
        async with opening.result() as session:
            for cell in range(chance.randint(1, 3)):
                await self.cell(session, f"cell-{number}-{cell}", chance)
            await self.cell(session, f"cell-{number}-last", None)

    async def cell(self, session, mark, chance):
        fault = pick(chance, FAULTS) if chance else "none"
        code = SAY[session.language].format(mark)
        if fault == "memory" and session.language == "python":
            code += "\nhoard = b'x' * 400_000_000"
        elif fault not in ("none", "memory"):
            code += f"\n{SPIN[session.language]}"
        limit = chance.uniform(0.01, 0.3) if fault == "timeout" else 1 if fault == "kill" else 60
        running = asyncio.create_task(session.run(code, timeout=limit))
        if fault in ("cancel", "interrupt", "restart", "kill"):
            await asyncio.sleep(chance.random() * 0.2)
        if fault == "cancel":
            running.cancel()
        elif fault == "interrupt":
            await session.interrupt()
        elif fault == "restart":
            await session.restart()
        elif fault == "kill":
            await asyncio.to_thread(self.kill_something, chance)
        await asyncio.wait([running])
        if running.cancelled():
            self.counts["cancelled"] += 1
            return
        result = running.result()
        self.counts[result.status] += 1
        marks = set(re.findall(r"cell-\d+-\w+", result.model_dump_json()))
        whole = result.stdout == f"{mark}\n"
        # A cell with no fault of its own can fail only by a kill that was aimed at random.
        allowed = ("ok", "crashed") if fault == "none" else (result.status,)
        if marks - {mark} or (result.ok and not whole) or result.status not in allowed:
            self.wrong.append((mark, fault, result))

    def kill_something(self, chance):
        """Any process of a session: a supervisor, a kernel or a child. Now and then, a template."""
        found = []
        with contextlib.suppress(psutil.Error, docker.errors.APIError, IndexError):
            if self.sandbox == "docker":
                with contextlib.closing(docker.from_env()) as client:
                    box = chance.choice(our_containers(client.api))
                    first = client.api.inspect_container(box["Id"])["State"]["Pid"]
                found = [psutil.Process(first)] if first else []
                found += found[0].children(recursive=True)
            else:
                found = psutil.Process().children(recursive=True)
                if chance.random() > 0.05:
                    found = [each for each in found if is_of_a_session(each)]
            chance.choice(found).kill()
            self.counts["kills"] += 1

    async def work(self, numbers):
        for number in numbers:
            try:
                async with asyncio.timeout(HUNG):
                    await self.session(number)
            except (kp.KernelStartError, kp.SandboxUnavailable):  # it was killed as it started
                self.counts["start failed"] += 1
            except TimeoutError:
                self.wrong.append((number, "hung"))


def is_of_a_session(process):
    """Below a keeper and its child, only supervisors and their children lead Unix sessions."""
    with contextlib.suppress(psutil.Error, ProcessLookupError, ValueError):
        family = [process, *process.parents()]
        depth = [each.pid for each in family].index(os.getpid())
        below_keeper = family[: max(0, depth - 2)]
        return any(os.getsid(each.pid) == each.pid for each in below_keeper)
    return False


def pick(chance, weights):
    return chance.choices(list(weights), list(weights.values()))[0]


def our_containers(api):
    found = api.containers(all=True, filters={"label": "kpool.owner"})
    return [each for each in found if f"-{os.getpid()}-" in each["Labels"]["kpool.owner"]]


async def soak(sandbox, sessions, seed):
    async with kp.AsyncPool(
        kp.Policy(sandbox=sandbox, memory_mb=300), warm=2, max_sessions=AT_ONCE
    ) as pool:
        run, numbers = Soak(sandbox, pool, seed), iter(range(sessions))
        await asyncio.gather(*(run.work(numbers) for _ in range(AT_ONCE)))
        return run.counts, run.wrong


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in NAMES.split()]


def holdings(sandbox):
    containers = 0
    if sandbox == "docker":
        with contextlib.closing(docker.from_env()) as client:
            containers = len(our_containers(client.api))
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = MallocInfo
    heap = libc.mallinfo2()
    me, ours = psutil.Process(), f"kpool-*-{os.getpid()}-*"
    places = [Path(tempfile.gettempdir()), *(parent.path for parent in cgroups.parents())]
    return {
        "processes": len(me.children(recursive=True)),
        "threads": threading.active_count(),
        "descriptors": me.num_fds(),
        "folders, cgroups and containers": containers + sum(len([*p.glob(ours)]) for p in places),
        "MB in use": round((heap.uordblks + heap.hblkhd) / 2**20, 1),
        "Python objects": sys.getallocatedblocks(),
        "MB resident": round(me.memory_info().rss / 2**20, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandboxes", nargs="*")
    parser.add_argument("--sessions", type=int, help="default: 2,000, and 400 in Docker")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    engine = os.environ.get("TEST_DOCKER_HOST")
    os.environ.update({"DOCKER_HOST": engine} if engine else {})
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ipykernel", "docker")
    sound = True
    for sandbox in options.sandboxes or ["bubblewrap", "process", *(["docker"] if engine else [])]:
        asyncio.run(soak(sandbox, 2 * AT_ONCE, -options.seed))  # what loads on first use
        sessions = options.sessions or (400 if sandbox == "docker" else 2000)
        before, began = holdings(sandbox), time.perf_counter()
        counts, wrong = asyncio.run(soak(sandbox, sessions, options.seed))
        seconds, after = time.perf_counter() - began, holdings(sandbox)
        print(f"{sandbox}: {sessions} sessions in {seconds:.0f} s: {dict(counts.most_common())}")
        print("  " + "; ".join(f"{name} {before[name]} -> {after[name]}" for name in before))
        print(f"  {len(wrong)} wrong or hung", *wrong[:5], sep="\n  ", flush=True)
        sound &= not wrong and all(after[n] <= before[n] + SLACK.get(n, 0) for n in before)
        sound &= counts["start failed"] <= counts["kills"]
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
