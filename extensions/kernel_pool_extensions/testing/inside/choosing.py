"""Chooses the few cases that become tests, and makes them as small as they can be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import probes
from .isolation import Progress, Send
from .quest import Quest, features, path_of
from .search import priced
from .shapes import Key, Shape, narrowed, parts_of, replaced
from .trials import Bench, Case, Goal, Trial

_MAX_CONDITIONS = 5
_TRIES = 120


class Choice(NamedTuple):
    quest: Quest
    label: str
    trial: Trial
    needed: frozenset[Any]
    """The features that it was chosen for, which a smaller case must keep."""


def choose(bench: Bench, quest: Quest, wanted: set[Goal]) -> list[Choice]:
    """Choose cases that cover the `wanted` goals, and for a public function a few more."""
    corpus, chosen = quest.corpus, []

    def take(label: str, trials: list[Trial], most: int, needed: Any = ()) -> None:
        known = {repr(each.trial.case) for each in chosen}
        new = {repr(each.case): each for each in trials if repr(each.case) not in known}
        chosen.extend(
            Choice(quest, label, each, frozenset(needed)) for each in [*new.values()][:most]
        )

    if quest.is_public:
        take("normal", _normal(quest), 2)
        take("edge", _varied(quest, "edge"), 3)
        take("random", [each for each in _varied(quest, "random") if each.cost < 150], 2)
    reached = {feature for each in chosen for feature in features(each.trial)}
    for trial, needed in _cover(corpus.best, wanted - reached):
        take("branch" if trial.fits else "wrong_type", [trial], 1, needed)
    for label, more in _extras(bench, quest).items() if quest.is_public else ():
        reached = {feature for each in chosen for feature in features(each.trial)}
        for trial, needed in _cover(corpus.best, more - reached)[:_MAX_CONDITIONS]:
            if trial.cost < 200 or label == "edge":
                take(label, [trial], 1, needed)
    return chosen


def _extras(bench: Bench, quest: Quest) -> dict[str, set[Any]]:
    """The features beyond branches: each side of a condition, its boundary, and a few errors."""
    best, own = quest.corpus.best, [line for start, line in quest.goals if not start]
    aims = [aim for aim in best if type(aim) is int and bench.site_lines[aim // 3] in own]
    errors = [each for each in best if type(each) is tuple and type(each[0]) is str]
    return {
        "branch": {aim for aim in aims if aim % 3 != probes.EQUAL},
        "boundary": {aim for aim in aims if aim % 3 == probes.EQUAL},
        "edge": {*errors[:2]} if quest.is_typed else set(),
    }


def _normal(quest: Quest) -> list[Trial]:
    """Choose ordinary cases: the code's own examples, then those that run most of the function."""

    def shown(trial: Trial) -> float:
        return trial.cost / 40 - len(trial.goals)

    def usable(trials: list[Trial], label: str | None) -> list[Trial]:
        fit = [t for t in trials if t.fits and not t.raised and t.cost < 500]
        return sorted((each for each in fit if label in (None, each.label)), key=shown)

    labelled, found = quest.corpus.labelled, usable(quest.corpus.pool, None)[:1]
    return usable(labelled, "example") or usable(labelled, "normal")[:1] + found


def _varied(quest: Quest, label: str) -> list[Trial]:
    """Choose a case for each path. Without annotations, skip cases that fail by accident."""
    found: dict[int, Trial] = {}
    for each in quest.corpus.labelled:
        if each.label == label and each.fits and (quest.is_typed or not each.is_accident):
            found.setdefault(path_of(each), each)
    return sorted(found.values(), key=lambda each: label == "random" and bool(each.raised))


def _cover(best: dict[Any, Trial], wanted: set[Any]) -> list[tuple[Trial, set[Any]]]:
    """Cover the features greedily. A trial covers one only if it costs about as little as any."""
    offers = {}
    for trial in dict.fromkeys(each for feature, each in best.items() if feature in wanted):
        mine = wanted.intersection(features(trial))
        offers[trial] = {
            each
            for each in mine
            if trial.cost < 4 * best[each].cost + 60 and trial.cost - best[each].cost < 1000
        }
    left, taken = wanted & best.keys(), []
    while left:
        taken.append(max(offers, key=lambda each: (len(offers[each] & left), -each.cost)))
        left -= offers[taken[-1]]
    for trial in [*taken]:
        if offers[trial] <= {f for other in taken if other is not trial for f in offers[other]}:
            taken.remove(trial)
    return [(trial, offers[trial]) for trial in taken]


def shrink(bench: Bench, choices: list[Choice], progress: Progress, send: Send) -> None:
    """Shrink the cases, in a fork. Send each smaller trial with the index of its choice."""
    bench.enter()
    for place in range(progress.read()[0], len(choices)):
        progress.write(place + 1, 0)
        quest, _, trial, needed = choices[place]
        tried: set[str] = set()
        waiting = _simpler_cases(quest.shape, trial.case) if needed else iter(())
        while len(tried) * (trial.steps + 1000) < _TRIES * 2000 and (case := next(waiting, None)):
            if (text := ascii(case)) in tried:
                continue
            tried.add(text)
            new = priced(bench.run(quest.target, case, 2 * trial.steps + 500), quest, text)
            if not new.why and new.cost < trial.cost and needed <= {*features(new)}:
                trial, waiting = new, _simpler_cases(quest.shape, case)
                trial.seen = {}
                send((place, trial))


def _simpler_cases(shape: Shape, case: Case) -> Iterator[Case]:
    for name in sorted(shape.about & case.keys()):
        yield {key: value for key, value in case.items() if key != name}
    for path, part, value in parts_of(shape, case):
        for simpler in _simpler(narrowed(part, value), value):
            if type(path[-1]) is not Key or type(value) in (int, str):
                yield replaced(case, path, simpler)


def _simpler_numbers(value: float) -> list[float]:
    found: list[float] = [0, 1, 2, -1]
    if math.isfinite(value):
        found += [round(value, digits) for digits in (-3, -1, 0, 1)]
        found += [value // 10, value // 2, abs(value)]
    return [type(value)(each) for each in found if len(str(each)) < len(str(value))]


def _simpler(shape: Shape, value: Any) -> list[Any]:
    kind = shape.kind
    if kind in ("int", "float"):
        return _simpler_numbers(value)
    if kind in ("dict", "record"):
        gone = [key for key in value if kind == "dict" or key in shape.about]
        return [{k: v for k, v in value.items() if k is not key} for key in gone]
    if kind not in ("str", "bytes", "list", "tuple"):
        return []
    half, places = len(value) // 2, range(min(len(value), 30))
    found = [value[:half], value[half:], *(value[:at] + value[at + 1 :] for at in places)]
    if kind == "str":
        found.append(
            "".join(each if " " <= each <= "~" and each != "\\" else "a" for each in value)
        )
    elif kind == "list" and all(type(row) is list for row in value):
        found.insert(0, [row[:-1] for row in value[:-1]])
    return found
