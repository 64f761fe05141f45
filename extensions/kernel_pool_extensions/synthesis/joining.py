"""Builds the results out of pieces and constants, as a shortest path.

A state is an offset into each result, and an edge is a piece or a constant that continues them
all at once. Work that two pieces share is paid for once, so each state keeps a few paths.
"""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .problem import Problem
from .terms import CONCAT, LITERAL, Operator, Term, cost_of, literal

State = tuple[int, ...]

_BEAM = 5
_MOST_STATES = 4000
_MOST_PIECES = 40
_STEP = 0.3
_AROUND = Operator(
    '{1} + {0} + {2} if {0} else ""', lambda text, a, b: a + text + b if text else "", "optional"
)
_FOLLOWED = Operator('{0} + {1} if {0} else ""', lambda text, b: text and text + b, "optional")
_PRECEDED = Operator('{1} + {0} if {0} else ""', lambda text, a: text and a + text, "optional")


class _Path(NamedTuple):
    cost: float
    pieces: tuple[Term, ...]
    paid: frozenset[Term]


def join(pieces: Iterable[Term], problem: Problem) -> list[Term]:
    """The cheapest few concatenations that give every result."""
    starts = _by_start(_cheapest(pieces, problem), problem.outputs[0])
    first, goal = (0,) * problem.count, tuple(map(len, problem.outputs))
    paths: dict[State, list[_Path]] = {first: [_Path(-_STEP, (), frozenset())]}
    waiting = [(0, first)]
    for _ in range(_MOST_STATES):
        if not waiting:
            break
        problem.deadline.check()
        state = heapq.heappop(waiting)[1]
        for piece in _edges(state, starts, problem):
            after = tuple(at + len(text) for at, text in zip(state, piece.values, strict=True))
            if after not in paths:
                paths[after] = []
                heapq.heappush(waiting, (sum(after), after))
            _extend(paths[state], piece, _seam(state, piece, problem), paths[after])
    return [_program(path, problem) for path in paths.get(goal, ()) if path.pieces]


def cost_of_constant(text: str, problem: Problem) -> float:
    """Letters cost more than punctuation, and most where the arguments could supply them."""
    cost = 0.1 + 0.05 * len(text)
    for word in re.findall(r"[^\W\d_]+|\d+", text):
        whole = r"(?<!\d){}(?!\d)" if word.isdigit() else r"(?i)(?<![^\W\d_]){}(?![^\W\d_])"
        given = all(re.search(whole.format(word), each) for each in problem.inputs)
        cost += 0.35 + (0.35 if word.isdigit() else 0.12) * min(len(word), 6)
        cost += 1.5 if given and (len(word) > 1 or word.isdigit()) else 0.0
    return cost


def _cheapest(pieces: Iterable[Term], problem: Problem) -> list[Term]:
    """Of pieces with the same values, a dearer one may yet share work with its neighbours."""
    groups: dict[tuple[str, ...], list[Term]] = defaultdict(list)
    for piece in pieces:
        if problem.count == 1 or len(set(piece.values)) > 1 or piece.values[0][:1].isalnum():
            groups[piece.values].append(piece)
    kept = []
    for group in groups.values():
        group.sort(key=cost_of)
        kept += [piece for piece in group[:12] if piece.cost <= group[0].cost + 2.0]
    kept = sorted(kept, key=cost_of)[:4000]
    optional = [piece for piece in kept if "" in piece.values][:60]
    return kept + [each for piece in optional for each in _with_affixes(piece, problem) if each]


def _with_affixes(piece: Term, problem: Problem) -> Iterator[Term | None]:
    """A piece that is sometimes missing takes its punctuation with it."""
    value, output = next(p for p in zip(piece.values, problem.outputs, strict=True) if p[0])
    before, _, after = output.partition(value)
    lefts = [before[-n:] for n in (1, 2) if re.fullmatch(r"\W+", before[-n:])]
    rights = [after[:n] for n in (1, 2) if re.fullmatch(r"\W+", after[:n])]
    yield from (piece.then(_PRECEDED, 0.5, left) for left in lefts)
    yield from (piece.then(_FOLLOWED, 0.5, right) for right in rights)
    yield from (piece.then(_AROUND, 0.7, left, right) for left in lefts for right in rights)


def _by_start(pieces: list[Term], output: str) -> dict[int, list[Term]]:
    starts: dict[int, list[Term]] = defaultdict(list)
    for piece in pieces:
        at = output.find(piece.values[0])
        while at >= 0:
            starts[at].append(piece)
            at = output.find(piece.values[0], at + 1)
    return starts


def _edges(state: State, starts: dict[int, list[Term]], problem: Problem) -> Iterator[Term]:
    for piece in starts.get(state[0], ()):
        if all(map(str.startswith, problem.outputs, piece.values, state)):
            yield piece
    rests = [output[at:] for output, at in zip(problem.outputs, state, strict=True)]
    common = os.path.commonprefix(rests)
    for size in range(1, len(common) + 1):
        if size == len(common) or (size <= 200 and state[0] + size in starts):
            text = common[:size]
            yield literal(text, cost_of_constant(text, problem), problem.count)


def _seam(state: State, piece: Term, problem: Problem) -> float:
    """A joint inside a number or a word is more often luck than design."""
    pairs = [out[at - 1 : at + 1] for out, at in zip(problem.outputs, state, strict=True) if at]
    inside = [pair for pair in pairs if len(pair) == 2]
    if any(pair.isdigit() for pair in inside):
        return 0.7
    return 0.4 if any(pair.isalpha() and pair[1].islower() for pair in inside) else 0.0


def _extend(paths: list[_Path], piece: Term, seam: float, kept: list[_Path]) -> None:
    for path in paths:
        if len(path.pieces) >= _MOST_PIECES or (
            piece.operator is LITERAL and path.pieces and path.pieces[-1].operator is LITERAL
        ):
            continue
        cost = path.cost + _STEP + seam + sum(node.own for node in piece.nodes - path.paid)
        if len(kept) < _BEAM or cost < kept[-1].cost:
            kept.append(_Path(cost, (*path.pieces, piece), path.paid | piece.nodes))
            kept.sort(key=lambda each: each.cost)
            del kept[_BEAM:]


def _program(path: _Path, problem: Problem) -> Term:
    if len(path.pieces) == 1:
        return path.pieces[0]
    joints = path.cost - sum(node.own for node in path.paid)
    return Term(CONCAT, joints, path.pieces, (), problem.outputs)
