"""What the checking hooks add to a cell, and a review beside its tools run one after another."""

import contextlib
import logging
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import kernel_pool as kp
from kernel_pool_analysis.tools import pyright, ruff
from report import describe_machine
from sessions import Stock

CELLS, WINDOW = 500, 50
PACKAGES = ["jinja2", "click", "requests", "tornado", "jupyter_client", "docker"]
SET_UP = "import json, math\nrows = [{'price': n, 'count': n % 7} for n in range(20)]\ntotal_0 = 0"
CELL = """\
def cost_{n}(row: dict[str, int], rate: float = 1.{n}) -> float:
    if row["count"] > 3:
        return row["price"] * rate
    return math.sqrt(row["price"])

total_{n} = total_{before} + sum(cost_{n}(row) for row in rows)
json.dumps({{"total": round(total_{n}, 2)}})
"""


def milliseconds(call, *arguments, **options):
    began = time.perf_counter()
    call(*arguments, **options)
    return (time.perf_counter() - began) * 1000


def clean(session, code):
    result = session.run(code)
    assert result.ok and not result.findings, result


def by_cell(hooks, peer, count):
    """The times of each cell, each unlike the last: with no hook, with them, and for the peer."""
    with kp.Pool(warm=0) as plain, kp.Pool(warm=0, hooks=hooks) as hooked:
        sessions, times = [plain.session(), hooked.session()], []
        for session in sessions:
            clean(session, SET_UP)
        for n in range(1, count + 1):
            code = CELL.format(n=n, before=n - 1)
            times.append([*(milliseconds(clean, each, code) for each in sessions), peer(n, code)])
    return times


def added_and_peer(times):
    peer = statistics.median(row[2] for row in times if row[2])
    return statistics.median(row[1] - row[0] for row in times), peer


def lint_and_security():
    with contextlib.closing(Stock()) as stock:
        stock.run("x = 0")
        stock.subscribe()
        times = by_cell(
            ["lint", "security"], lambda *_: milliseconds(stock.run, "x += 1; x"), CELLS
        )
    return added_and_peer(times[:WINDOW]), added_and_peer(times[-WINDOW:])


def types(folder):
    """The peer is node itself, with no launcher, on a file with just what the cell needs."""

    def peer(n, code):
        if n % 10:
            return None
        (folder / "cell.py").write_text(f"{SET_UP}\ntotal_{n - 1} = 0\n{code}")
        command = [*pyright.command("index.js"), "cell.py"]
        return milliseconds(subprocess.run, command, cwd=folder, capture_output=True, check=True)

    return added_and_peer(by_cell(["types"], peer, 100))


def review(folder):
    for name in PACKAGES:
        source = Path(sysconfig.get_path("purelib"), name)
        shutil.copytree(
            source, folder / name, ignore=shutil.ignore_patterns("*.pyc", "*.js", "*.sh")
        )
    lines = sum(len(path.read_bytes().splitlines()) for path in folder.rglob("*.py"))
    assert lines >= 100_000, lines
    # The same settings as a review's, which are quicker than pyright's own.
    packages = pyright.Packages.of(None)
    for name, text in packages.files({**pyright._DEFAULTS, "include": PACKAGES}).items():
        (folder.parent / "peer" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.parent / "peer" / name).write_text(text)
    for name in PACKAGES:
        shutil.copytree(folder / name, folder.parent / "peer" / name)
    rules = ",".join([*ruff.FAULTS, *ruff.STYLE, *ruff.SECURITY])
    python = [sys.executable, "-P", "-m"]
    tools = [
        [ruff.program(), "check", "--isolated", "--no-cache", "--select", rules, *PACKAGES],
        [*pyright.command("index.js"), "--outputjson"],
        [*python, "radon", "cc", *PACKAGES],
        [*python, "radon", "mi", *PACKAGES],
        [*python, "vulture", *PACKAGES],
    ]

    def timed(command, cwd):
        began = time.perf_counter()
        done = subprocess.run(command, cwd=cwd, capture_output=True)
        assert done.stdout and b"INCOMPLETE" not in done.stdout, done.stderr
        return time.perf_counter() - began

    ours, theirs = [], []
    for _ in range(3):
        theirs.append(sum(timed(each, folder.parent / "peer") for each in tools))
        ours.append(timed([*python, "kernel_pool", "review", "."], folder))
    return lines, statistics.median(ours), statistics.median(theirs)


if __name__ == "__main__":
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ruff", "pyright", "radon", "vulture", "ipykernel")
    early, late = lint_and_security()
    with tempfile.TemporaryDirectory() as name:
        typed = types(Path(name))
        lines, *reviewed = review(Path(name, "project"))
    rows = [
        (f"`lint` and `security`, cells 1 to {WINDOW}", "ms", *early, 1),
        (f"The same, cells {CELLS - WINDOW + 1} to {CELLS}", "ms", *late, 1),
        ("`types`, for a cell", "ms", *typed, 0.1),
        (f"Reviewing {lines:,} lines", "s", *reviewed, 1.5),
    ]
    print("| Measure | Ours | Peer | Ratio | At most |\n|---|---|---|---|---|")
    for measure, unit, ours, peer, most in rows:
        verdict = f"{most}" if ours <= most * peer else f"{most}, missed"
        print(
            f"| {measure} | {ours:.3g} {unit} | {peer:.4g} {unit} | {ours / peer:.2g} | {verdict} |"
        )
    sys.exit(0 if all(ours <= most * peer for _, _, ours, peer, most in rows) else 1)
