"""Which variable each name in the code stands for, and whether new names would change that."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernel_pool import InvalidRequest


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    is_class: bool = False
    """Python's: the scopes within it do not see its names."""
    declared: dict[str, str] = field(default_factory=dict)
    """Python's `global` or `nonlocal`, by name."""


@dataclass(frozen=True, eq=False)
class Use:
    name: str
    scope: Scope
    binds: bool
    node: Any = None


Variable = tuple[Scope, str]
"""Built-in and undefined names count as the outermost scope's."""


def variables(uses: Sequence[Use], new: Mapping[Use, str] | None = None) -> dict[Use, Variable]:
    """What each use stands for, once those in `new` have those names."""
    names = {use: (new or {}).get(use, use.name) for use in uses}
    bound, global_ = defaultdict(set), defaultdict(set)
    for use, name in names.items():
        if use.scope.declared.get(use.name) == "global":
            global_[use.scope].add(name)
        elif use.binds and use.name not in use.scope.declared:
            bound[use.scope].add(name)

    def owner(start: Scope, name: str) -> Scope:
        scope, is_global = start, False
        while scope.parent:
            if scope is start or not scope.is_class:
                is_global |= name in global_[scope]
                if name in bound[scope] and not is_global:
                    break
            scope = scope.parent
        return scope

    return {use: (owner(use.scope, name), name) for use, name in names.items()}


def new_names(
    uses: Sequence[Use], renames: Mapping[Variable, str], added: Iterable[Variable] = ()
) -> dict[Use, str]:
    """The uses that change. Refuses if any use would then stand for another variable."""
    before: dict[Use, Hashable] = dict(variables(uses))
    by_variable: dict[Any, str] = {key: name for key, name in renames.items() if name != key[1]}
    new = {use: by_variable[key] for use, key in before.items() if key in by_variable}
    extra = [Use(name, scope, True) for scope, name in added]
    before |= {use: use for use in extra}
    was, becomes = {}, {}
    for use, after in variables([*uses, *extra], new).items():
        old = before[use]
        if was.setdefault(after, old) != old or becomes.setdefault(old, after) != after:
            raise taken(after[1])
    return new


def taken(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name!r} already stands for something else there; choose another name")
