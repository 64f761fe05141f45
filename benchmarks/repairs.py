"""How many one-line faults `kpool debug` fixes with no model, judged on cases that it did not see."""

import ast
import collections
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kernel_pool as kp
from report import describe_machine
from tasks import check_all, chosen, print_task, reaches

BUDGET, TARGET = 60, 55
OVERRUN = 30  # seconds past the budget after which the command is ended
DRAWS, FEWEST_HIDDEN = 200, 15
JUDGING = kp.Policy(timeout=5, memory_mb=512)  # a correct program needs a small part of either
OUTCOMES = CORRECT, PLAUSIBLE, NOT_FIXED, BROKE = (
    "correct",
    "plausible but wrong",
    "not fixed",
    "command failed",
)


class Draw:
    """Seeded makers of inputs, for a task's `inputs` expression."""

    def __init__(self, seed):
        source = random.Random(seed)
        self.n, self.pick, self.sample = source.randint, source.choice, source.sample

    def ints(self, count, low, high):
        return [self.n(low, high) for _ in range(count)]

    def text(self, length, alphabet):
        return "".join(self.pick(alphabet) for _ in range(length))

    def shuffled(self, items):
        return self.sample(items, len(items))

    def grid(self, height, width, alphabet):
        return [self.text(width, alphabet) for _ in range(height)]

    def edges(self, nodes, count):
        return [tuple(self.sample(range(nodes), 2)) for _ in range(count)]

    def spans(self, count):
        return [(start, start + self.n(1, 8)) for start in self.ints(count, 0, 20)]

    def tree(self, keys):
        if not keys:
            return None
        root = self.n(0, len(keys) - 1)
        return self.tree(keys[:root]), keys[root], self.tree(keys[root + 1 :])

    def nested(self, depth):
        return {
            key: self.nested(depth - 1) if depth and self.n(0, 1) else self.n(0, 9)
            for key in self.sample("abcde", self.n(0, 3))
        }


def faulty(task):
    lines = task["program"].splitlines(keepends=True)
    matches = [index for index, line in enumerate(lines) if line.strip() == task["right"]]
    at = matches[task.get("occurrence", 1) - 1]
    lines[at] = lines[at].replace(task["right"], task["wrong"]) if task["wrong"] else ""
    return "".join(lines)


def hidden_cases(name, task):
    """Assertions of what the correct program gives. Only the task's own code runs on the host."""
    draw, program = Draw(name), {}
    makers = {each: getattr(draw, each) for each in dir(draw) if not each.startswith("_")}
    exec(task["program"], program)  # kpool: ignore[S102]
    cases = {}
    for _ in range(DRAWS):
        arguments = [repr(each) for each in eval(task["inputs"], makers)]  # kpool: ignore[S307]
        call = task.get("call", f"{name}({', '.join('{}' for _ in arguments)})").format(*arguments)
        cases[call] = eval(call, program)  # kpool: ignore[S307]
    return [f"{call} == {result!r}" for call, result in cases.items()]


def visible_tests(task):
    defined = {getattr(node, "name", None) for node in ast.parse(task["program"]).body}
    nodes = ast.walk(ast.parse("\n".join(task["visible"])))
    used = defined & {node.id for node in nodes if isinstance(node, ast.Name)}
    tests = [f"def test_{n}():\n    assert {case}\n" for n, case in enumerate(task["visible"], 1)]
    return "\n\n".join([f"from program import {', '.join(sorted(used))}\n", *tests])


def failure(pool, code, cases):
    """Why the code does not pass every case, or None if it does."""
    assertions = "\n".join(f"assert {case}, {case!r}" for case in cases)
    with pool.session() as session:
        session.upload(code.encode(), "program.py")
        result = session.run(f"from program import *\n{assertions}\n'passed'")
    return None if result.value == "passed" else result.message or "it ended early"


def debug(task):
    """What the command prints as JSON. It raises `ChildProcessError` if that is no answer."""
    command = [sys.executable, "-P", "-m", "kernel_pool", "debug", "program.py"]
    command += ["--test", "test_program.py", "--json", "--budget", str(BUDGET)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(faulty(task))
        Path(folder, "test_program.py").write_text(visible_tests(task))
        try:
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=BUDGET + OVERRUN
            )
        except subprocess.TimeoutExpired as error:
            raise ChildProcessError(f"no answer in {error.timeout:.0f} s") from None
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        raise ChildProcessError(f"exit {done.returncode}: {done.stderr[-100:]}") from None
    if done.returncode != (0 if answer.get("fixed") else 1):
        raise ChildProcessError(f"exit {done.returncode} with fixed = {answer.get('fixed')}")
    return answer


def judge(pool, name, task, answer):
    if not answer["fixed"]:
        return NOT_FIXED, ""
    why = failure(pool, answer["code"], task["visible"] + hidden_cases(name, task))
    return (PLAUSIBLE, why) if why else (CORRECT, "")


def attempt(pool, name, task):
    began = time.perf_counter()
    try:
        answer = debug(task)
    except ChildProcessError as error:
        return BROKE, time.perf_counter() - began, str(error)
    seconds = time.perf_counter() - began
    outcome, detail = judge(pool, name, task, answer)
    return outcome, seconds, detail


def flaws(pool, name, task):
    hidden, broken = hidden_cases(name, task), faulty(task)
    compile(broken, name, "exec")
    if not 8 <= len(task["program"].splitlines()) <= 35:
        yield "the program is not 8 to 35 lines long"
    if not 4 <= len(task["visible"]) <= 8 or len(hidden) < FEWEST_HIDDEN:
        yield f"{len(task['visible'])} visible and {len(hidden)} hidden cases"
    outcome, why = judge(pool, name, task, {"fixed": True, "code": task["program"]})
    if outcome != CORRECT:
        yield f"the correct program fails: {why}"
    for kind, cases in (("visible", task["visible"]), ("hidden", hidden)):
        if not failure(pool, broken, cases):
            yield f"the faulty program passes every {kind} case"


def measure(pool, tasks):
    describe_machine("kernel-pool", "pytest")
    times = collections.defaultdict(list)
    for name, task in tasks.items():
        outcome, seconds, detail = attempt(pool, name, task)
        times[outcome].append(seconds)
        print_task(name, outcome, seconds, detail)
    print("\n| Outcome | Tasks | Median | Longest |\n|---|---|---|---|")
    for outcome in filter(times.get, OUTCOMES):
        each = times[outcome]
        print(f"| {outcome} | {len(each)} | {statistics.median(each):.1f} s | {max(each):.1f} s |")
    return reaches("Fixed correctly", len(times[CORRECT]), len(tasks), TARGET)


if __name__ == "__main__":
    selected, checking = chosen("repairs", __doc__)
    for variable in ("KPOOL_MODEL", "KPOOL_MODEL_URL"):
        os.environ.pop(variable, None)
    with kp.Pool(JUDGING, warm=0) as judges:
        if checking:
            sys.exit(0 if check_all(selected, functools.partial(flaws, judges)) else 1)
        sys.exit(0 if measure(judges, selected) else 1)
