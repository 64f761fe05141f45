"""What the benchmarks share: the machine's description and the table."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

SANDBOXES = ("bubblewrap", "process")


def describe_machine(*packages):
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{cores} cores of {cpu[1] if cpu else platform.machine()}, Linux {platform.release()}")
    print(f"Python {platform.python_version()}, {versions}\n")


def print_table(rows):
    """Each row is (measure, unit, target ratio, {contestant: figure}). True if all are reached."""
    print(f"| Measure | Peer | {' | '.join(SANDBOXES)} | Target |")
    print("|---" * (len(SANDBOXES) + 3) + "|")
    reached = True
    for measure, unit, target, figures in rows:
        peer = figures["peer"]
        ours = [f"{figures[n]:.3g} {unit} ({peer / figures[n]:.3g}x)" for n in SANDBOXES]
        met = peer / figures[SANDBOXES[0]] >= target
        reached &= met
        verdict = f"{target}x" if met else f"{target}x, missed"
        print(f"| {measure} | {peer:.4g} {unit} | {' | '.join(ours)} | {verdict} |")
    return reached
