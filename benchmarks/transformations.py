"""How many spreadsheet transformations `from_examples` gets right on the rows that it did not see."""

import collections
import functools
import math
import sys
import time

import kernel_pool as kp
import kernel_pool_extensions as extensions
from report import describe_machine
from tasks import check_all, chosen, print_task, reaches

EXAMPLES, SECONDS, TARGET = 3, 10, 60
FEWEST_ROWS = 8
JUDGING_SECONDS = 10
OUTCOMES = RIGHT, FLAGGED, WRONG, NO_ANSWER, BROKE = (
    "right",
    "wrong, ambiguous",
    "wrong, not flagged",
    "no answer",
    "call failed",
)
FORMULA = """\
import calendar, math, re, unicodedata
from datetime import date, datetime, timedelta
from decimal import Decimal

def f(a, b=None, c=None):
    return {}
"""


def same(given, wanted):
    """Text must match exactly. As in a sheet, 2 is 2.0, and a float's last digits do not count."""
    if isinstance(wanted, str):
        return isinstance(given, str) and given == wanted
    return type(given) in (int, float) and math.isclose(given, wanted, rel_tol=1e-12)


def failure(pool, code, rows):
    """Why the code's `f` does not give every row, or None if it does."""
    inputs = [row[:-1] for row in rows]
    with pool.session() as session:
        session.upload(code.encode(), "answer.py")
        cell = f"from answer import f\n[f(*row) for row in {inputs!r}]"
        result = session.run(cell, timeout=JUDGING_SECONDS)
    if not isinstance(result.value, list):
        return result.message or "the results are not plain data"
    for (*arguments, wanted), given in zip(rows, result.value, strict=True):
        if not same(given, wanted):
            return f"{arguments} gave {given!r}, not {wanted!r}"
    return None


def attempt(pool, task):
    examples = [(tuple(row[:-1]), row[-1]) for row in task["rows"][:EXAMPLES]]
    began = time.perf_counter()
    try:
        answer = extensions.from_examples(examples, seconds=SECONDS, pool=pool)
    except kp.KernelPoolError as error:
        return BROKE, time.perf_counter() - began, str(error)
    seconds = time.perf_counter() - began
    if not answer.ok:
        return NO_ANSWER, seconds, ""
    if why := failure(pool, answer.code, task["rows"]):
        return FLAGGED if answer.ambiguous else WRONG, seconds, why
    return RIGHT, seconds, "flagged as ambiguous" if answer.ambiguous else ""


def flaws(pool, _name, task):
    rows = task["rows"]
    if len({tuple(row[:-1]) for row in rows}) < FEWEST_ROWS:
        yield f"fewer than {FEWEST_ROWS} different rows"
    if why := failure(pool, FORMULA.format(task["formula"]), rows):
        yield f"the formula fails: {why}"
    table = {tuple(row[:-1]): row[-1] for row in rows[:EXAMPLES]}
    if not failure(pool, f"def f(*row): return {table!r}.get(row, {rows[0][-1]!r})", rows):
        yield "a table of the examples passes"


def measure(pool, tasks):
    describe_machine("kernel-pool")
    pool.wait_ready()
    results = collections.defaultdict(list)
    for name, task in tasks.items():
        outcome, seconds, detail = attempt(pool, task)
        results[task["category"]].append((outcome, seconds))
        print_task(name, outcome, seconds, detail)
    results["all"] = [each for group in results.values() for each in group]
    print(f"\n| Category | Tasks | {' | '.join(map(str.capitalize, OUTCOMES))} | Longest |")
    print("|---" * (len(OUTCOMES) + 3) + "|")
    for category, group in results.items():
        outcomes, times = zip(*group, strict=True)
        counts = " | ".join(str(outcomes.count(each)) for each in OUTCOMES)
        print(f"| {category} | {len(group)} | {counts} | {max(times):.1f} s |")
    right = sum(outcome == RIGHT for outcome, _ in results["all"])
    return reaches("Right on every row", right, len(tasks), TARGET)


if __name__ == "__main__":
    selected, checking = chosen("transformations", __doc__)
    with kp.Pool() as kernels:
        if checking:
            sys.exit(0 if check_all(selected, functools.partial(flaws, kernels)) else 1)
        sys.exit(0 if measure(kernels, selected) else 1)
