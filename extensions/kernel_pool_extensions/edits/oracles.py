"""The variables with which a program's own assertions judge it. No edit may use or change them."""

import ast
from collections import Counter
from collections.abc import Iterator

from .source import Function


def oracles(tree: ast.Module) -> set[str]:
    """Those set at the top level that an assertion reads, and that none of its functions does."""
    tops = [each for each in tree.body if not isinstance(each, Function | ast.ClassDef)]
    stored = {each.id for top in tops for each in _names(top, ast.Store)}
    asserts = (each for each in ast.walk(tree) if isinstance(each, ast.Assert))
    asserted = {each.id for check in asserts for each in _names(check, ast.Load)}
    return (stored & asserted) - read_by_functions(tree)


def read_by_functions(tree: ast.Module) -> set[str]:
    """From outside them, and not in an assertion."""
    found = set()
    for node in (each for each in ast.walk(tree) if isinstance(each, Function | ast.Lambda)):
        own = {each.id for each in _names(node, ast.Store)}
        own |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        found |= unasserted(node).keys() - own
    return found


def unasserted(node: ast.AST) -> Counter[str]:
    """How often each name is read outside assertions."""
    asserts = (each for each in ast.walk(node) if isinstance(each, ast.Assert))
    inside = Counter(each.id for check in asserts for each in _names(check, ast.Load))
    return Counter(each.id for each in _names(node, ast.Load)) - inside


def expected(tree: ast.Module) -> dict[str, str]:
    """Those that are set once, to a literal that only assertions read, each with its value."""
    tops = [each for each in tree.body if not isinstance(each, Function | ast.ClassDef)]
    stores = Counter(each.id for top in tops for each in _names(top, ast.Store))
    read = read_by_functions(tree).union(*map(unasserted, tops))
    found = {}
    for each in tree.body:
        if isinstance(each, ast.Assign) and isinstance(target := each.targets[0], ast.Name):
            is_literal = not any(isinstance(n, ast.Name | ast.Call) for n in ast.walk(each.value))
            if is_literal and stores[target.id] == 1 and target.id not in read:
                found[target.id] = ast.dump(each.value)
    return found


def _names(node: ast.AST, use: type) -> Iterator[ast.Name]:
    return (e for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, use))
