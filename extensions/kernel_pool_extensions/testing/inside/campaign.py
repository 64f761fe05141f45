"""The whole search of a module: rounds of growing effort, for the functions that still need it."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import choosing, harvest, isolation
from .hints import NoShape
from .isolation import SLOW, Progress, Send
from .quest import Quest, goals_within
from .recipes import form_of
from .search import Search
from .trials import Bench

_DEATH = {SLOW: 150_000}  # the effort that is charged for a call which kills its fork
_RANDOM_CASES = 12


class Campaign:
    def __init__(self, order: dict[str, Any], bench: Bench, began: float) -> None:
        self._order, self._bench = order, bench
        # Some of the time is left for the stages that follow.
        self._end = began + order["seconds"] - min(3, order["seconds"] / 8)
        self._searching_ends = self._end - min(2, order["seconds"] / 10)
        self._progress, self._finished = Progress(), True
        self._quests: list[Quest] = []
        self._left_out: dict[str, str] = {}
        self._lacking: list[str] = []
        self._results: dict[Any, None] = {}

    def run(self) -> dict[str, Any]:
        for about in self._order["functions"]:
            try:
                self._quests.append(Quest(self._bench, about))
            except NoShape as error:
                self._left_out[about["name"]] = f"a test cannot make the {error} that it takes"
            except (AttributeError, TypeError, ValueError, KeyError):
                self._left_out[about["name"]] = (
                    "the module has no such function once it is imported"
                )
        self._quests.sort(key=lambda each: not each.is_public)
        self._seed()
        for number, (effort, paths) in enumerate(self._order["rounds"]):
            for quest, until in self._turns(is_first=not number):
                if paths:
                    self._solve(quest, paths, (time.monotonic() + until) / 2)
                self._search(quest, effort, until, is_first=not number)
        return self._report(self._shrunk(self._chosen()))

    def _fork(self, work: Callable[[Send], None], until: float) -> tuple[list[Any], str]:
        found = isolation.in_fork(work, until, self._order["memory_mb"])
        self._finished &= time.monotonic() < until
        return found

    def _seed(self) -> None:
        quests = {each.name: each for each in self._quests}
        scripts, progress = list(harvest.scripts(self._bench.tree)), self._progress
        share = time.monotonic() + max(1, (self._searching_ends - time.monotonic()) / 4)

        def read_examples(send: Send) -> None:
            watch, targets = isolation.Watch(), [each.target for each in self._quests]
            for place in range(progress.read()[0], len(scripts)):
                progress.write(place + 1, 0)
                isolation.allow(0.5)
                watch.begin()
                for found in harvest.calls_in(scripts[place], targets, vars(self._bench.module)):
                    send(found)

        for name, case in self._resuming(read_examples, len(scripts), share):
            quests[name].take_example(case)
        for quest in self._quests:
            quest.add_plain_seeds()
        if not importlib.util.find_spec("hypothesis"):
            self._lacking.append("hypothesis")
            return

        def draw(send: Send) -> None:
            from .random_cases import drawn

            for place in range(progress.read()[0], len(self._quests)):
                progress.write(place + 1, 0)
                if (quest := self._quests[place]).is_public:
                    send((quest.name, drawn(quest.shape, _RANDOM_CASES, self._order["seed"])))

        share = time.monotonic() + max(1, (self._searching_ends - time.monotonic()) / 3)
        for name, cases in self._resuming(draw, len(self._quests), share):
            quests[name].seeds += [("random", case) for case in cases]

    def _resuming(self, work: Callable[[Send], None], count: int, until: float) -> list[Any]:
        """Run `work` on `count` items in a fork. If an item kills it, go on from the next."""
        found, place = [], -1
        self._progress.write(0, 0)
        while place < (place := self._progress.read()[0]) < count:
            found += self._fork(work, until)[0]
        return found

    def _turns(self, is_first: bool) -> Iterator[tuple[Quest, float]]:
        """Yield each function that needs more search, with the deadline for its turn."""
        waiting = [each for each in self._quests if is_first or each.missing]
        for place, quest in enumerate(waiting):
            for other in () if quest.is_public else self._quests:
                if other.is_public:
                    quest.goals -= other.corpus.best.keys()
            if not (quest.missing or (is_first and quest.is_public)):
                continue
            now = time.monotonic()
            if now >= self._searching_ends:
                self._finished = False
                return
            yield quest, now + (self._searching_ends - now) * min(1, 2 / (len(waiting) - place))

    def _search(self, quest: Quest, effort: int, until: float, is_first: bool) -> None:
        progress = self._progress
        progress.write(0, 0)

        def work(send: Send) -> None:
            seed = f"{self._order['seed']} {quest.name} {quest.forks}"
            results = [r if type(r) is str else r.decode("latin-1") for r in self._results]
            Search(self._bench, quest, seed, results, progress).run(send, effort, until, is_first)

        while True:
            quest.forks += 1
            messages, death = self._fork(work, until + 1)
            self._hear(quest, messages)
            place, spent, case = progress.read()
            if death and time.monotonic() < until:
                quest.fatal.add(case)
                quest.refused(death, frozenset(), case)
                progress.write(place, spent := spent + _DEATH.get(death, 10_000))
            is_over = spent >= effort and (place >= len(quest.seeds) or spent >= effort + 1_000_000)
            if not death or is_over or time.monotonic() >= until:
                break
        del quest.seeds[:place]

    def _hear(self, quest: Quest, messages: list[Any]) -> None:
        for kind, *about in messages:
            if kind == "kept":
                quest.corpus.add(about[0])
                if about[0].result and about[0].label and len(self._results) < 200:
                    self._results[about[0].result] = None
            elif kind == "refused":
                quest.refused(*about)
            else:
                self._finished = False

    def _solve(self, quest: Quest, paths: int, until: float) -> None:
        if not importlib.util.find_spec("crosshair"):
            self._lacking += ["crosshair-tool"] * ("crosshair-tool" not in self._lacking)
        elif quest.shape.fields:
            from .solving import solve

            cases = self._fork(functools.partial(solve, self._order, quest.name, paths), until)[0]
            quest.seeds += [("solved", case) for case in cases]

    def _chosen(self) -> list[choosing.Choice]:
        """Choose the cases. A private function is called only for what its callers do not reach."""
        helpers = {g for lines in self._order["private"] for g in goals_within(self._bench, lines)}
        chosen: list[choosing.Choice] = []
        for quest in self._quests:
            wanted = quest.goals | helpers if quest.is_public else quest.goals & helpers
            chosen += (mine := choosing.choose(self._bench, quest, wanted))
            for each in mine:
                # It may be shrunk, and must then go on reaching these.
                kept = each.needed | (helpers & each.trial.goals) if each.needed else each.needed
                chosen[chosen.index(each)] = each._replace(needed=kept)
                helpers -= each.trial.goals
        return chosen

    def _shrunk(self, choices: list[choosing.Choice]) -> list[choosing.Choice]:
        work = functools.partial(choosing.shrink, self._bench, choices, self._progress)
        until = max(self._end, time.monotonic() + 1)
        for place, trial in self._resuming(work, len(choices), until):
            choices[place] = choices[place]._replace(trial=trial)
        return choices

    def _report(self, choices: list[choosing.Choice]) -> dict[str, Any]:
        cases = {}
        for quest, label, trial, _ in choices:
            arguments, keywords = quest.target.arranged(trial.case)
            case = {
                "function": quest.name,
                "style": quest.target.style,
                "receiver": form_of(trial.case["self"]) if quest.target.has_self else None,
                "arguments": [*map(form_of, arguments)],
                "keywords": {name: form_of(each) for name, each in keywords.items()},
            }
            cases.setdefault(repr(case), {**case, "label": label})
        return {
            "cases": [*cases.values()],
            "left_out": self._left_out,
            "refusals": {each.name: [*each.refusals] for each in self._quests if each.forks},
            "lacking": self._lacking,
            "finished": self._finished,
        }
