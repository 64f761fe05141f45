"""The model-labelled task sets, and what the benchmarks that run them share."""

import argparse
import logging
import tomllib
from pathlib import Path

from kernel_pool.formats import terminal


def chosen(task_set, description):
    """The tasks named on the command line, else all of the set, and whether --check was given."""
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    tasks = tomllib.loads(Path(__file__).with_name(f"{task_set}.toml").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="TASK", help="run only these")
    parser.add_argument("--check", action="store_true", help="validate the tasks and the judge")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in tasks]:
        parser.error(f"tasks/{task_set}.toml has no task {', '.join(unknown)}")
    return {name: tasks[name] for name in options.names or tasks}, options.check


def print_task(name, outcome, seconds, detail=""):
    line = f"{name:<26} {outcome:<20} {seconds:5.1f} s  {terminal.one_line(detail)[:120]}"
    print(line.rstrip(), flush=True)


def check_all(tasks, flaws_of):
    """Print what `flaws_of(name, task)` yields for each task. True if it yields nothing."""
    sound = 0
    for name, task in tasks.items():
        flaws = list(flaws_of(name, task))
        sound += not flaws
        print(f"{name:<26} {'; '.join(flaws) or 'sound'}", flush=True)
    print(f"\n{sound} of {len(tasks)} tasks are sound")
    return sound == len(tasks)


def reaches(measure, count, total, percent):
    met = 100 * count >= percent * total
    verdict = "reached" if met else "missed"
    print(f"\n{measure}: {count} of {total}, {count / total:.1%}. Target {percent}%, {verdict}")
    return met
