"""Looks, in a fork, for cases that reach more of one function.

Effort is counted in lines run, not in seconds, so that the same seed gives the same cases.
"""

from __future__ import annotations

import contextlib
import math
import random
import re
import time

from . import probes
from .drawing import Drawer
from .isolation import Progress, Send
from .mutating import Mutator, Steerer
from .quest import Quest
from .recipes import NoRecipe, recipe_of
from .shapes import fits, replaced
from .trials import LAST, LONG, Bench, Case, Trial

_CALL = 80  # what a call costs besides its lines
_MAX_SIZE = 3000
_UGLY = re.compile(r"\\|[^ -~]|\d{5}|\bnan\b|\binf\b")


def priced(trial: Trial, quest: Quest, text: str) -> Trial:
    """Set a trial's cost. A cheap case is short, is well typed, and raises only on purpose."""
    trial.fits = fits(quest.shape, trial.case)
    trial.cost = len(text) + 4 * len(_UGLY.findall(text)) + trial.steps / 500
    trial.cost += 5000 * (not trial.fits) + 3500 * trial.is_accident
    return trial


class Search:
    def __init__(
        self, bench: Bench, quest: Quest, seed: str, results: list[str], progress: Progress
    ) -> None:
        self._bench, self._quest, self._progress = bench, quest, progress
        self._chance = random.Random(seed)
        self._drawer = Drawer(self._chance, quest.constants, results)
        self._mutator = Mutator(quest.shape, self._drawer)
        self._steerer = Steerer(self._mutator, self._drawer)
        self._place, self._effort, _ = progress.read()
        self._tried, self._long_tries = set(quest.fatal), 2
        self._take_stock()

    def run(self, send: Send, effort: int, until: float, is_first: bool) -> None:
        """Search. The first search goes on past the goals, for boundaries and smaller cases."""
        self._send, self._long = send, max(100_000, min(effort, 1_000_000))
        self._bench.enter()
        while self._place < len(self._quest.seeds) and time.monotonic() < until:
            label, case = self._quest.seeds[self._place]
            self._place += 1
            self._try(case, label)
        while self._effort < effort and (is_first or self._missing):
            if time.monotonic() > until:
                send(("late",))
                break
            # A value that the changes have made absurd is not worth a guard in each of them.
            with contextlib.suppress(OverflowError):
                self._step()
            self._effort += _CALL // 2
        self._progress.write(self._place, self._effort)

    def _take_stock(self) -> None:
        corpus, self._missing = self._quest.corpus, self._quest.missing
        self._steps = corpus.usual_steps()
        self._forks = sorted({a for a, _ in self._missing if (0, a) in corpus.best})

    def _step(self) -> None:
        chance, corpus, mutator = self._chance, self._quest.corpus, self._mutator
        if not corpus.pool or chance.random() < 0.2:
            self._drawer.restyle()
            self._try(self._drawer.value(self._quest.shape))
            return
        parent, aim = self._parent()
        pick, trial = chance.random(), None
        sites = [aim // 3] if aim is not None and aim // 3 in parent.seen else list(parent.seen)
        if pick < 0.03 and sites:
            self._solve(parent, chance.choice(sites))
        elif pick < 0.05:
            self._repair(parent, 30)
        elif pick < 0.3 and sites:
            case = self._steerer.steered(parent.case, *parent.seen[chance.choice(sites)])
            trial = self._try(case, is_steered=True)
        elif pick > (0.9 if self._quest.constants.checks_types else 0.98):
            self._try(mutator.mistyped(parent.case))
        else:
            case = parent.case
            for _ in range(chance.choice((1, 1, 1, 2, 2, 3))):
                case = mutator.changed(case)
            trial = self._try(case)
        # The change may have spoilt a length or a checksum.
        if trial and len(trial.goals) < len(parent.goals) and chance.random() < 0.15:
            self._repair(trial, 2)

    def _repair(self, trial: Trial, tries: int) -> None:
        """Keep flipping the last condition that the call tested, while the call gets no shorter."""
        failures = 0
        while (tries := tries - 1) >= 0 and failures < 4:
            if LAST not in _made_plain(trial).seen:
                return
            new = self._try(self._steerer.steered(trial.case, *trial.seen[LAST]), is_steered=True)
            if new and new.steps >= trial.steps:
                trial, failures = new, failures + 1 if new.steps == trial.steps else 0
            else:
                failures += 1

    def _parent(self) -> tuple[Trial, int | None]:
        """Choose a case to mutate, mostly one that nearly took a missing branch, and its aim."""
        chance, corpus, lines = self._chance, self._quest.corpus, self._bench.site_lines
        pick, aims = chance.random(), list(corpus.nearest)
        if pick > 0.85 and self._forks:
            line = chance.choice(self._forks)
            if inside := [aim for aim in corpus.furthest if -3 <= lines[aim // 3] - line <= 20]:
                return corpus.furthest[chance.choice(inside)], None
        if pick < 0.5 and aims:
            urgent = [aim for aim in aims if lines[aim // 3] in self._forks]
            aim = chance.choice(urgent if urgent and chance.random() < 0.7 else aims)
            others = [each for each in chance.choices(corpus.pool, k=8) if aim in each.near]
            return others[0] if others and pick < 0.2 else corpus.nearest[aim], aim
        if pick < 0.68 and self._forks:
            goal = 0, chance.choice(self._forks)
            others = [each for each in chance.choices(corpus.pool, k=8) if goal in each.goals]
            return (*others, corpus.best[goal])[0], None
        return chance.choice(corpus.pool), None

    def _solve(self, parent: Trial, site: int) -> None:
        """Move one number, by the secant method, to where the two sides of a comparison meet."""
        if self._chance.random() < 0.5:  # there may be no whole answer with the others as they are
            parent = self._try(self._mutator.changed(parent.case)) or parent
        numbers = [
            (p, v) for p, _, v in self._mutator.parts(parent.case) if type(v) in (int, float)
        ]
        if not numbers or (y0 := _difference(parent, site)) is None:
            return
        path, x0 = self._chance.choice(numbers)
        x1 = x0 + self._chance.choice((1, -1, 1, 10, 100, 1000))
        for _ in range(12):
            trial = self._try(replaced(parent.case, path, x1), is_steered=True, again=True)
            y1 = _difference(trial, site) if trial else None
            if y1 is None or y1 == y0:
                return
            step = (x0 - x1) * y1 / (y1 - y0) or self._chance.choice((1, -1))
            if not math.isfinite(step):
                return
            if type(x1) is int:
                step = round(step) or (1 if step > 0 else -1)
            x0, y0, x1 = x1, y1, round(x1 + step, 9)

    def _try(
        self, case: Case, label: str = "", is_steered: bool = False, again: bool = False
    ) -> Trial | None:
        quest, text = self._quest, ascii(case)
        if len(text) > _MAX_SIZE or text in (quest.fatal if again or label else self._tried):
            return None
        is_trusted = label == "example" or (is_steered and quest.digits > 6)
        if re.search(rf"(?<![.\d'])\d{{{60 if is_trusted else quest.digits}}}", text) and not label:
            return None
        self._tried.add(text)
        self._progress.write(self._place, self._effort, text)
        trial = self._bench.run(quest.target, case, self._steps)
        self._effort += 0 if label else _CALL + trial.work
        if trial.why == LONG and self._deserves_longer(trial, label):
            trial = self._bench.run(quest.target, case, self._long)
            self._long_tries -= 1 if trial.why else 0 if label or self._is_new(trial) else 0.25
        if trial.why:
            self._note_refusal(trial, text)
            return None
        self._consider(trial, label, text)
        return trial

    def _consider(self, trial: Trial, label: str, text: str) -> None:
        quest = self._quest
        trial.label, trial.cost = label, len(text) + 3500 * trial.is_accident
        is_drift = trial.near and self._chance.random() < 0.03 and len(text) < 300
        if label or is_drift or quest.corpus.may_want(trial):
            priced(trial, quest, text)
            if label or (is_drift and trial.fits) or quest.corpus.wants(trial):
                self._keep(trial)

    def _is_new(self, trial: Trial) -> bool:
        return not trial.goals <= self._quest.corpus.best.keys()

    def _deserves_longer(self, trial: Trial, label: str) -> bool:
        if self._long_tries <= 0:
            return False
        is_worth_a_look = self._missing and self._chance.random() < 0.02
        return label == "example" or self._is_new(trial) or bool(is_worth_a_look)

    def _note_refusal(self, trial: Trial, text: str) -> None:
        quest = self._quest
        before = len(quest.refusals), len(quest.blocked), quest.digits
        quest.refused(trial.why, trial.goals, text)
        if before != (len(quest.refusals), len(quest.blocked), quest.digits):
            self._send(("refused", trial.why, trial.goals, text))
            self._take_stock()

    def _keep(self, trial: Trial) -> None:
        _made_plain(trial)
        is_new = self._is_new(trial)
        self._quest.corpus.add(trial)
        self._send(("kept", trial))
        if is_new:
            self._take_stock()


_PLAIN = (int, float, str, bytes, list, tuple, dict, bool, type(None))


def _made_plain(trial: Trial) -> Trial:
    """Turn the operands into recipes, since the user's objects must not outlive the call."""
    seen, trial.seen = trial.seen, {}
    for site, (how, a, b) in seen.items():
        with contextlib.suppress(NoRecipe):
            b = probes.members(b) if how[-2:] == "In" else b
            if all(type(each) in _PLAIN and _is_small(each) for each in (a, b)):
                trial.seen[site] = how, recipe_of(a), recipe_of(b)
    return trial


def _is_small(value: object) -> bool:
    if isinstance(value, int):
        return value.bit_length() < 200
    return not isinstance(value, (str, bytes, list, tuple, dict)) or len(value) <= 1000


def _difference(trial: Trial, site: int) -> float | None:
    _, a, b = trial.seen.get(site, ("", None, None))
    return a - b if type(a) in (int, float) and type(b) in (int, float) else None
