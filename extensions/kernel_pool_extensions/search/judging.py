"""Orders the edits that pass the tests, so that a true fix comes before a coincidence."""

import ast
import collections
import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from ..edits import Edit
from ..edits.source import Function, parse

_RAISED, _HUNG = -1, -2

_Count = Annotated[int, Field(ge=0, lt=1 << 31)]


class Behaviour(BaseModel):
    """What `inside/vetting.py` saw of one edit."""

    job: _Count
    unreached: _Count
    examples: _Count
    outputs: Annotated[list[int], Field(max_length=1000)]


@dataclass
class Candidate:
    edit: Edit
    cost: float
    """Of the edit, at its line."""
    untidiness: float
    behaviour: Behaviour | None = None
    is_vetted: bool = False
    score: float = 0
    """Like a cost, with all that is known of it."""


def untidiness(before: str, after: str) -> float:
    """What the edit leaves unused or pointless, less what it puts to use."""
    change = _blemishes(parse(after)) - _blemishes(parse(before))
    return 1.8 * min(change, 2) if change > 0 else 1.0 * max(change, -1)


def _blemishes(tree: ast.Module) -> int:
    functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
    unused = sum(len(_unused(function)) for function in functions)
    return unused + sum(map(_is_pointless, ast.walk(tree)))


def _unused(function: Function) -> set[str]:
    made, read = set(), {"self", "_"}
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else made).add(node.id)
        elif isinstance(node, ast.arg):
            made.add(node.arg)
        elif isinstance(node, Function) and node is not function:
            made.add(node.name)
        elif isinstance(node, ast.Nonlocal | ast.Global):
            read.update(node.names)
    return made - read


def _is_pointless(node: ast.AST) -> bool:
    """As are `x = x`, `x - x`, `x < x`, `1 < 2`, and an assignment that the next one undoes."""
    sides: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        sides = [node.targets[0], node.value]
    elif isinstance(node, ast.Compare):
        sides = [node.left, node.comparators[0]]
        if all(isinstance(side, ast.Constant) for side in sides):
            return True
    elif isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Mult):
        sides = [node.left, node.right]
    elif isinstance(node, ast.BoolOp):
        sides = node.values
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("min", "max"):
        sides = node.args
    elif isinstance(body := getattr(node, "body", None), list):
        return any(map(_overwrites, body, body[1:]))
    return len(set(map(ast.unparse, sides))) < len(sides)


def _overwrites(first: ast.stmt, second: ast.stmt) -> bool:
    if not (isinstance(first, ast.Assign) and isinstance(second, ast.Assign)):
        return False
    target = ast.unparse(first.targets[0])
    return target == ast.unparse(second.targets[0]) and target not in ast.unparse(second.value)


def rank(candidates: list[Candidate]) -> None:
    """Score them and sort them, best first."""
    for each in candidates:
        each.score = each.cost + each.untidiness + 1.5 * (each.behaviour is None)
    known = [(each, each.behaviour) for each in candidates if each.behaviour]
    if known:
        fewest = min(seen.unreached for _, seen in known)
        most = max(seen.examples for _, seen in known)
        for each, seen in known:
            each.score += 1.2 * min(seen.unreached - fewest, 3) + 3 * min(most - seen.examples, 2)
        _weigh_outputs(known)
    candidates.sort(key=lambda each: each.score)


def _weigh_outputs(known: list[tuple[Candidate, Behaviour]]) -> None:
    """An input that all fail on is probably not valid. On the others, a fix is with the many."""
    best = min(each.score for each, _ in known)
    votes: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for each, seen in known:
        for number, output in enumerate(seen.outputs):
            votes[number][output] += math.exp(-(each.score - best) / 1.5)  # pyright: ignore
    for each, seen in known:
        broken = dissent = disputed = 0.0
        for number, output in enumerate(seen.outputs):
            total = sum(votes[number].values())
            if output in (_RAISED, _HUNG):
                broken += sum(share for value, share in votes[number].items() if value >= 0) / total
            if len(votes[number]) > 1:
                dissent, disputed = dissent + 1 - votes[number][output] / total, disputed + 1
        each.score += min(math.log1p(2 * broken), 3) + 1.0 * dissent / max(disputed, 1)
