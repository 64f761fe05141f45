"""Decides which templates a run builds, and which of them each notebook may fork from.

A notebook never finds a library loaded that it would not have imported. The templates form a tree,
and one is built only where two notebooks or more share it.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..errors import InvalidRequest, KernelStartError
from ..kernels.family import Preload
from ..kernels.languages import PYTHON
from ..kernels.launcher import Launcher
from ..policy import Policy
from .imports import SAFE_TO_FORK, with_dependencies

Stages = tuple[tuple[str, ...], ...]

_MAX_TEMPLATES = 16
_ORDER = {name: index for index, name in enumerate(SAFE_TO_FORK)}


def plan(wanted: Sequence[frozenset[str]]) -> list[Stages]:
    """The stages of imports for each notebook, given the modules that each may have preloaded."""
    stages: list[Stages] = [()] * len(wanted)
    groups = [list(range(len(wanted)))]
    for _ in range(_MAX_TEMPLATES):
        options = [
            (*best, group) for group in groups if (best := _best_stage(group, wanted, stages))
        ]
        if not options:
            break
        _, module, group = max(options, key=lambda option: option[0])
        members = [index for index in group if module in wanted[index]]
        shared = frozenset.intersection(*(wanted[index] for index in members))
        stage = tuple(sorted(shared - _loaded(stages[group[0]]), key=_ORDER.__getitem__))
        for index in members:
            stages[index] += (stage,)
        group[:] = [index for index in group if module not in wanted[index]]
        groups.append(members)
    return stages


def _best_stage(
    group: list[int], wanted: Sequence[frozenset[str]], stages: list[Stages]
) -> tuple[int, str] | None:
    """The module that saves these notebooks the most time, and how much."""
    if len(group) < 2:
        return None
    loaded = _loaded(stages[group[0]])
    counts = Counter(module for index in group for module in sorted(wanted[index] - loaded))
    savings = [
        (
            (count - 1)
            * sum(SAFE_TO_FORK[m][0] for m in with_dependencies(module) if m not in loaded),
            module,
        )
        for module, count in counts.items()
        if count > 1
    ]
    return max(savings, default=None)


def _loaded(stages: Stages) -> set[str]:
    return {module for stage in stages for module in stage}


async def usable(launcher: Launcher, policy: Policy, stages: Stages) -> Preload:
    """The longest start of `stages` that loads just as it would in the notebook's own cells."""
    for end in range(len(stages), 0, -1):
        preload = Preload(stages[:end])
        try:
            template = await launcher.template(PYTHON, policy, preload)
        except (InvalidRequest, KernelStartError):
            continue  # the notebook meets the same error in its own cell
        if template is None:
            break
        report = template.report
        if not report.noisy and not overridden(policy.workdir, report.names):
            return preload
    return Preload()


def overridden(folder: Path | None, looked_for: frozenset[str]) -> bool:
    """Whether a module or a settings file in the notebook's folder would have been used."""
    if not looked_for:
        return False
    try:
        local = (
            {name.partition(".")[0] for name in os.listdir(folder) if not name.endswith(".ipynb")}
            if folder
            else set()
        )
    except OSError:
        return True
    return bool(local & looked_for) or ("matplotlibrc" in local and "matplotlib" in looked_for)
