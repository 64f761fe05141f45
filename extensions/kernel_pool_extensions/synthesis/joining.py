"""Builds the results out of pieces and constants, as a shortest path.

A state is an offset into each result, and an edge is a piece or a constant that continues them
all at once. Work that two pieces share is paid for once, so each state keeps a few paths.
"""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import takewhile
from typing import Any, NamedTuple

from .problem import Problem
from .terms import CONCAT, ITEM, LITERAL, Operator, Term, cost_of, literal

State = tuple[int, ...]

_BEAM = 14
_MAX_STATES = 4000
_MAX_PIECES = 40
_MAX_LAG = 1.8
"""How much more a path may cost than the best to the same state, and still be kept."""
_STEP = 0.2
_AROUND = Operator(
    '{1} + {0} + {2} if {0} else ""', lambda text, a, b: a + text + b if text else "", "optional"
)
_FOLLOWED = Operator('{0} + {1} if {0} else ""', lambda text, b: text and text + b, "optional")
_PRECEDED = Operator('{1} + {0} if {0} else ""', lambda text, a: text and a + text, "optional")


class _Path(NamedTuple):
    cost: float
    pieces: tuple[Term, ...]
    paid: frozenset[Term]
    moment: Term | None = None
    """The date or time that the last computed piece is a part of."""


class _Edge(NamedTuple):
    piece: Term
    max_cost: float = math.inf
    moment: Term | None = None


def join(pieces: Iterable[Term], problem: Problem) -> list[Term]:
    """The cheapest few concatenations that give every result."""
    starts = _by_start(_cheapest(pieces, problem), problem.outputs[0])
    first, goal = (0,) * problem.count, tuple(map(len, problem.outputs))
    paths: dict[State, list[_Path]] = {first: [_Path(-_STEP, (), frozenset())]}
    waiting = [(0, first)]
    for _ in range(_MAX_STATES):
        if not waiting:
            break
        problem.deadline.check()
        state = heapq.heappop(waiting)[1]
        boundary = _cost_of_boundary(state, problem)
        for edge in _edges(state, starts, problem) if paths[state] else ():
            after = tuple(map(int.__add__, state, map(len, edge.piece.values)))
            if after not in paths:
                paths[after] = []
                heapq.heappush(waiting, (sum(after), after))
            _extend(paths[state], edge, boundary, paths[after])
    return [_program(path, problem) for path in paths.get(goal, ()) if path.pieces]


def cost_of_constant(text: str, problem: Problem) -> float:
    """Price a constant text. Letters cost most, above all if the arguments have them too."""
    cost = 0.1 + 0.05 * len(text)
    for word in re.findall(r"[^\W\d_]+|\d+", text):
        whole = r"(?<!\d){}(?!\d)" if word.isdigit() else r"(?i)(?<![^\W\d_]){}(?![^\W\d_])"
        given = all(re.search(whole.format(word), each) for each in problem.inputs)
        cost += 0.35 + (0.35 if word.isdigit() else 0.12) * min(len(word), 6)
        cost += 1.5 if given and (len(word) > 1 or word.isdigit()) else 0.0
        if problem.count == 1 and word.lower() in problem.inputs[0].lower():
            cost += 1.0
    return cost


def _cheapest(pieces: Iterable[Term], problem: Problem) -> list[Term]:
    """Keep the cheapest few pieces for each value. A costlier one may share subterms."""
    groups: dict[tuple[str, ...], list[Term]] = defaultdict(list)
    for piece in pieces:
        if problem.count == 1 or len(set(piece.values)) > 1 or piece.values[0][:1].isalnum():
            groups[piece.values].append(piece)
    kept = []
    for group in groups.values():
        group.sort(key=cost_of)
        limit = min(group[0].cost + 2.0, max_cost(group[0].values) + 2.0)
        kept += [piece for piece in group[:20] if piece.cost <= limit]
    kept = sorted(kept, key=cost_of)[:4000]
    optional = [piece for piece in kept if "" in piece.values][:60]
    return kept + [each for piece in optional for each in _with_affixes(piece, problem) if each]


def _with_affixes(piece: Term, problem: Problem) -> Iterator[Term | None]:
    """Add the punctuation around an optional piece, so that it appears only if the piece does."""
    value, output = next(p for p in zip(piece.values, problem.outputs, strict=True) if p[0])
    before, _, after = output.partition(value)
    lefts = [before[-n:] for n in (1, 2) if re.fullmatch(r"\W+", before[-n:])]
    rights = [after[:n] for n in (1, 2) if re.fullmatch(r"\W+", after[:n])]
    yield from (piece.then(_PRECEDED, 0.5, left) for left in lefts)
    yield from (piece.then(_FOLLOWED, 0.5, right) for right in rights)
    yield from (piece.then(_AROUND, 0.7, left, right) for left in lefts for right in rights)


def _by_start(pieces: list[Term], output: str) -> dict[int, list[_Edge]]:
    starts: dict[int, list[_Edge]] = defaultdict(list)
    for piece in pieces:
        moment = next((node for node in piece.walk() if isinstance(node.values[0], date)), None)
        edge = _Edge(piece, max_cost(piece.values) + 0.3, moment)
        at = output.find(piece.values[0])
        while at >= 0:
            starts[at].append(edge)
            at = output.find(piece.values[0], at + 1)
    return starts


def _edges(state: State, starts: dict[int, list[_Edge]], problem: Problem) -> Iterator[_Edge]:
    for edge in starts.get(state[0], ()):
        if all(map(str.startswith, problem.outputs, edge.piece.values, state)):
            yield edge
    rests = [output[at:] for output, at in zip(problem.outputs, state, strict=True)]
    agreed = takewhile(lambda chars: len(set(chars)) == 1, zip(*rests, strict=False))
    common = "".join(chars[0] for chars in agreed)
    for size in range(1, len(common) + 1):
        if size == len(common) or (size <= 200 and state[0] + size in starts):
            text = common[:size]
            yield _Edge(literal(text, cost_of_constant(text, problem), problem.count))


def _cost_of_boundary(state: State, problem: Problem) -> float:
    """The penalty for joining two pieces inside a number or a word, which is often luck."""
    cost = 0.0
    for output, given, at in zip(problem.outputs, problem.inputs, state, strict=True):
        pair = output[at - 1 : at + 1] if 0 < at < len(output) else ""
        if pair.isdigit():
            cost = max(cost, 0.7)
        elif pair.isalpha() and pair[1].islower():
            # It is worse to split letters that are adjacent in the argument too.
            cost = max(cost, 1.0 if output[at - 1 : at + 2] in given else 0.3)
    return cost


def _extend(paths: list[_Path], edge: _Edge, boundary: float, kept: list[_Path]) -> None:
    piece, constant = edge.piece, edge.piece.operator is LITERAL
    for path in paths:
        cost = path.cost + _STEP + boundary
        if kept and cost > min(
            kept[0].cost + _MAX_LAG, kept[-1].cost if len(kept) == _BEAM else math.inf
        ):
            return
        last = path.pieces[-1] if path.pieces else None
        if len(path.pieces) >= _MAX_PIECES or (constant and last and last.operator is LITERAL):
            continue
        if (added := _unpaid(piece, path.paid)) > edge.max_cost:
            continue
        if last and not constant and edge.moment is not path.moment:
            cost += _cost_of_switch(last, len(path.pieces))
        if not kept or cost + added <= kept[0].cost + _MAX_LAG:
            now = path.moment if constant else edge.moment
            _keep(_Path(cost + added, (*path.pieces, piece), path.paid | piece.nodes, now), kept)


def _unpaid(piece: Term, paid: frozenset[Term]) -> float:
    """The cost that a piece adds to a path. A second item from the same list costs half."""
    halved = (
        node.own / 2 if node.operator.name == ITEM and node.parts[0] in paid else node.own
        for node in piece.nodes - paid
    )
    return math.fsum(halved)


def _cost_of_switch(last: Term, count: int) -> float:
    """The penalty for mixing parts of two dates or times, as an hour with another's minute."""
    if last.operator is not LITERAL:
        return 0.8
    return 0.0 if count == 1 else 0.7 if last.values[0] in (":", " ", "/", ", ") else 0.1


def _keep(path: _Path, kept: list[_Path]) -> None:
    """Add a path to the beam. Only a few may use the same date, to leave room for other dates."""
    kept.append(path)
    kept.sort(key=lambda each: each.cost)
    alike = [each for each in kept if each.moment is path.moment]
    if len(alike) > (3 if path.moment else 6):
        kept.remove(alike[-1])
    del kept[_BEAM:]


def _program(path: _Path, problem: Problem) -> Term:
    if len(path.pieces) == 1:
        return path.pieces[0]
    joints = path.cost - sum(node.own for node in path.paid)
    return Term(CONCAT, joints, path.pieces, (), problem.outputs)


_ALLOWANCE = 1.0
"""A program this cheap is always believed, since there are too few to fit by luck."""


def explains_results(program: Term, problem: Problem) -> bool:
    if program.operator is LITERAL:
        return problem.count > 1
    pieces = program.parts if program.operator is CONCAT else (program,)
    computed = [piece for piece in pieces if piece.operator is not LITERAL]
    constants = [piece for piece in pieces if piece.operator is LITERAL]
    if problem.count == 1 and _mostly_copied(computed, constants):
        return False
    cost = program.cost - sum(piece.cost + 0.4 for piece in constants)
    return cost <= max_cost(list(zip(*(piece.values for piece in computed), strict=True)))


def max_cost(values: Sequence[Any]) -> float:
    """The most that a term may cost, if it is to explain these values and not fit by luck.

    Among enough programs some fit anything. One counts only if it is shorter than its values.
    """
    distinct = {repr(value): value for value in values}
    return (
        _ALLOWANCE + sum(map(_information, distinct.values())) + 0.4 * (len(values) - len(distinct))
    )


def _mostly_copied(computed: list[Term], constants: list[Term]) -> bool:
    """Whether the only example is just constant words and single letters of the input."""
    letters = sum(c.isalnum() for piece in constants for c in piece.values[0])
    return letters > 0 and all(piece.parts and len(piece.values[0]) < 2 for piece in computed)


def _information(value: Any) -> float:
    if isinstance(value, list | tuple):
        return sum(map(_information, value))
    text = str(value)
    digits, letters = len(re.findall(r"\d", text)), len(re.findall(r"[^\W\d]", text))
    return 0.5 * digits + 0.7 * letters + 0.3 * (len(text) - digits - letters)
