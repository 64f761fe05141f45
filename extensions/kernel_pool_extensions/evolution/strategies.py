"""The ways to make a candidate from those that have done best so far."""

import functools
import random
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from kernel_pool import InvalidRequest
from kernel_pool.sdk import mask

from ..changes.from_model import FORM, replacements
from ..diffs import differences, lines_of
from ..edits import Space, nudging
from ..model import Budget, Model, fenced
from .program import Program

_WORD = re.compile(r"\d[\w.]*|\w+|\s+|.", re.DOTALL)
_SYSTEM = f"You improve a program so that it scores higher. Make one good change. {FORM}"


@dataclass(frozen=True)
class Member:
    code: str
    score: float


@dataclass(frozen=True)
class Advice:
    """What the strategy `llm` needs."""

    model: Model
    budget: Budget
    secrets: Sequence[str]
    goal: str
    failures: Sequence[str]


@dataclass(frozen=True)
class Situation:
    """What a strategy is given."""

    population: Sequence[Member]
    """The best programs so far, in order."""
    rng: random.Random
    _program: Program
    _advice: Advice | None = None

    def mutate(self, code: str, numbers: float = 0.5) -> str:
        """The code with one random edit. `numbers` is the chance that the edit moves a number."""
        space, lines, found = _parsed(self._program, code)
        if not (found and self.rng.random() < numbers) and (edit := space.pick(self.rng, lines)):
            changed = edit.applied(code)
            return changed if changed.count("#") == code.count("#") else code
        return nudging.nudged(code, found, self.rng) if found else code

    def _select(self) -> Member:
        """Choose a parent by a tournament of three."""
        return self.population[min(self.rng.choices(range(len(self.population)), k=3))]


def random_edits(now: Situation) -> str:
    """one or two random edits of the best program's syntax tree"""
    code = now.mutate(now.population[0].code, 0.2)
    return now.mutate(code, 0.2) if now.rng.random() < 0.2 else code


def evolutionary(now: Situation) -> str:
    """mutants of a population's tournament winners; the best are always kept"""
    parent = now._select()
    if now.rng.random() < 0.3 and (child := _differential(now, parent)) != parent.code:
        return child
    return now.mutate(parent.code, 0.75)


def crossover(now: Situation) -> str:
    """the start of one parent and the end of another"""
    cut = now.rng.random()
    return _crossed(now, lambda index, count: index > cut * (count - 1))


def uniform_crossover(now: Situation) -> str:
    """each difference between two parents, from either at random"""
    return _crossed(now, lambda *_: now.rng.random() < 0.5)


async def llm(now: Situation) -> str | None:
    """changes by the model, which sees the best program and why others failed"""
    advice, program, best = now._advice, now._program, now.population[0]
    assert advice
    parts = [f"{program.name}\n{fenced(best.code)}", f"It scores {best.score:.6g}. {advice.goal}"]
    if program.has_blocks:
        parts.append("Change only the lines between the EVOLVE-BLOCK markers.")
    if advice.failures:
        said = "\n- ".join(["How your last changes came out:", *advice.failures[-5:]])
        parts.append(mask(said, advice.secrets))
    reply = await advice.model.chat(_SYSTEM, advice.budget, advice.secrets).ask("\n\n".join(parts))
    if found := [*replacements(reply)]:
        return functools.reduce(lambda code, each: each.applied(code), found, best.code)
    return reply.code("python" if program.is_python else program.name.rpartition(".")[2])


Strategy = Callable[[Situation], str | Awaitable[str | None] | None]
STRATEGIES: dict[str, Strategy] = {
    "random": random_edits,
    "llm": llm,
    "evolutionary": evolutionary,
    "crossover": crossover,
    "uniform-crossover": uniform_crossover,
}
"""The strategies by name. Each gives a candidate's code. An async one runs beside the others."""
NEED_PYTHON = (random_edits, evolutionary, crossover, uniform_crossover)


@functools.lru_cache(32)
def _parsed(
    program: Program, code: str
) -> tuple[Space, frozenset[int] | None, list[nudging.Number]]:
    space, lines = Space(code), program.open_lines(code)
    space.of = functools.lru_cache(256)(space.of)
    return space, lines, nudging.numbers(space.source, lines)


def _differential(now: Situation, parent: Member) -> str:
    """Move the parent's numbers by the difference between a worse member's and a better one's."""
    ranks = sorted(now.rng.choices(range(len(now.population)), k=2))
    codes = (parent.code, *(now.population[each].code for each in ranks))
    own, better, worse = (_parsed(now._program, code)[2] for code in codes)
    if not len(own) == len(better) == len(worse):
        return parent.code
    size = now.rng.choice((0.5, 1, 2))
    values = [
        nudging.moved(each.value, size * (to.value - origin.value))
        for each, to, origin in zip(own, better, worse, strict=True)
    ]
    return nudging.with_values(parent.code, own, values)


def _crossed(now: Situation, takes_second: Callable[[int, int], bool]) -> str:
    """Cross two parents. If they are too much alike to give anything new, mutate the child."""
    first, second = now._select().code, now.rng.choice(now.population).code
    genes = [*_genes(lines_of(first), lines_of(second))]
    count, index, parts = sum(one != other for one, other in genes), 0, []
    for one, other in genes:
        parts.append(other if one != other and takes_second(index, count) else one)
        index += one != other
    if (child := "".join(parts)) not in (first, second) and now.rng.random() < 0.8:
        return child
    try:
        return now.mutate(child)
    except InvalidRequest:  # the halves do not fit together
        return now.mutate(first)


def _genes(a: list[str], b: list[str]) -> Iterator[tuple[str, str]]:
    """Align two programs as pairs of texts: by line, or by word where the lines match in shape."""
    done = 0
    for i1, i2, j1, j2 in differences(a, b):
        yield (same := "".join(a[done:i1])), same
        done = i2
        if i2 - i1 != j2 - j1:
            yield "".join(a[i1:i2]), "".join(b[j1:j2])
            continue
        for one, other in zip(a[i1:i2], b[j1:j2], strict=True):
            words = _WORD.findall(one), _WORD.findall(other)
            yield from (
                zip(*words, strict=True) if len(words[0]) == len(words[1]) else [(one, other)]
            )
    yield (same := "".join(a[done:])), same
