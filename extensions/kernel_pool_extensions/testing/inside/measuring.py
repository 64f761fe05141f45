"""Runs the written file with pytest, under coverage.py."""

from __future__ import annotations

import json
import os
from typing import Any

import coverage
import pytest  # noqa: F401  (before the counting starts)

from kernel_pool.sdk.inside import PytestRun


def measure(order: dict[str, Any]) -> dict[str, Any]:
    """Run the written tests under coverage.py, without the project's settings or plugins."""
    path, report = (os.path.join(order["scratch"], name) for name in ("test_kpool.py", "report"))
    with open(path, "w", encoding="utf-8") as file:
        file.write(order["code"])
    tests = PytestRun()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    counter = coverage.Coverage(
        data_file=None, config_file=False, branch=True, include=_glob(order["file"])
    )
    words = ["-q", "--tb=line", "--assert=plain", "--noconftest", "-p", "no:cacheprovider"]
    counter.start()
    if order["code"]:
        tests.run([*words, "-c", os.devnull, "--rootdir", order["scratch"], path])
    counter.stop()
    counter.get_data().add_arcs({order["file"]: [(-1, -1)]})  # in case nothing of it ran
    counter.json_report([order["file"]], outfile=report)
    with open(report, encoding="utf-8") as file:
        counted = next(iter(json.load(file)["files"].values()))
    names = ("executed_lines", "missing_lines", "executed_branches", "missing_branches")
    statuses = {name.rpartition("::")[2]: status for name, (status, _) in tests.outcomes.items()}
    passed = [name for name, status in statuses.items() if status == "passed"]
    failed = [name for name, status in statuses.items() if status != "passed"]
    return {"passed": passed, "failed": failed, **{name: counted[name] for name in names}}


def _glob(path: str) -> list[str]:
    return ["".join("?" if each in "[]*" else each for each in path)]
