"""Plans a function's new signature in any language: where each old argument goes, and whether
a new name would clash with another variable.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean

Parameters = Mapping[str, str] | Sequence[str]
T = TypeVar("T")

MAX_PARAMETERS = 255
_ENTRY = re.compile(
    r"(?:(?P<old>[\w$]+) +as +)?(?P<name>[\w$]+) *+"
    r"(?::(?P<annotation>(?:[^=\n]|=>)++))?(?:=(?P<default>.+))?"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    source: int | None
    """The parameter's index in the old signature. None if it is new."""
    annotation: str | None = None
    default: str | None = None


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    renames: Mapping[str, str]

    @property
    def added(self) -> list[str]:
        return [each.name for each in self.parameters if each.source is None]


@dataclass(frozen=True)
class Adapted:
    code: str
    positional: tuple[Parameter, ...] = ()
    """The parameters that take arguments by position, with their defaults."""


def plan_signature(
    old: Sequence[str], wanted: Parameters | None, rest: Sequence[str] = ()
) -> Signature:
    """Work out the new signature. `rest` names `*args` and the like, which never move."""
    if wanted is None or isinstance(wanted, Mapping):
        renames = dict(wanted or {})
        for name, new in renames.items():
            _index(name, [*old, *rest])
            if not isinstance(new, str):
                raise InvalidRequest(f"the new name of {name} must be text, not {new!r:.80}")
        found = [Parameter(renames.get(name, name), index) for index, name in enumerate(old)]
    else:
        found = _listed(old, wanted)
        renames = {old[each.source]: each.name for each in found if each.source is not None}
    names = [*(each.name for each in found), *(renames.get(name, name) for name in rest)]
    for name in (name for name in names if names.count(name) > 1):
        raise InvalidRequest(f"two parameters would be called {name!r}; choose another name")
    return Signature(tuple(found), {name: new for name, new in renames.items() if name != new})


def _listed(old: Sequence[str], wanted: Sequence[str]) -> list[Parameter]:
    if not isinstance(wanted, list | tuple) or len(wanted) > MAX_PARAMETERS:
        raise InvalidRequest(
            f"parameters must be a list of at most {MAX_PARAMETERS}, such as ['a', 'b=1'], "
            "or a mapping from old names to new"
        )
    entries = [_entry(each) for each in wanted]
    sources = [_index(each["old"], old) if each["old"] else None for each in entries]
    for place, entry in enumerate(entries):
        if not entry["old"] and entry["name"] in old and old.index(entry["name"]) not in sources:
            sources[place] = old.index(entry["name"])
    left = [index for index in range(len(old)) if index not in sources]
    found = []
    for entry, source in zip(entries, sources, strict=True):
        if source is not None and sources.count(source) > 1:
            raise InvalidRequest(f"the parameter {old[source]} is listed twice; list it once")
        if source is None and not entry["default"]:
            if not left:
                raise InvalidRequest(
                    f"the new parameter {entry['name']} needs a default; write {entry['name']}=..."
                )
            source = left.pop(0)
        found.append(Parameter(entry["name"], source, entry["annotation"], entry["default"]))
    for index in left:
        raise InvalidRequest(
            f"the parameter {old[index]} is left out; list it, or write '{old[index]} as NEW'"
        )
    return found


def _entry(entry: object) -> dict[str, str]:
    if not (isinstance(entry, str) and (found := _ENTRY.fullmatch(entry.strip()))):
        raise InvalidRequest(
            f"{entry!r:.80} is not a parameter; write NAME, OLD as NAME or NAME=DEFAULT, "
            "and leave out *args, **kwargs and ...rest"
        )
    return {key: value and value.strip() for key, value in found.groupdict().items()}


def _index(name: object, old: Sequence[str]) -> int:
    if not isinstance(name, str) or name not in old:
        raise InvalidRequest(
            f"the function has no parameter {name!r:.80}{did_you_mean(str(name)[:80], old)}; "
            f"it has {', '.join(old) or 'none'}"
        )
    return old.index(name)


def moves_arguments(positional: Sequence[Parameter]) -> bool:
    """Whether an argument that is passed by position belongs elsewhere now."""
    return any(each.source not in (None, place) for place, each in enumerate(positional))


def reorder_arguments(positional: Sequence[Parameter], given: Sequence[T]) -> list[T | None]:
    """A call's arguments in their new order. None stands where a default is skipped."""
    by_source = dict(enumerate(given))
    found = [
        None if each.source is None else by_source.pop(each.source, None) for each in positional
    ]
    found += by_source.values()
    while found and found[-1] is None:
        found.pop()
    return found


def check_defaults(defaults: Sequence[tuple[str, bool]]) -> None:
    """Refuse a required parameter after an optional one. Each pair is (name, is optional)."""
    for (first, is_optional), (second, may_follow) in itertools.pairwise(defaults):
        if is_optional and not may_follow:
            raise InvalidRequest(
                f"{second} has no default, so it cannot follow {first}; move it or give it one"
            )


def cannot_update(line: int, why: str) -> InvalidRequest:
    return InvalidRequest(f"line {line} {why}, so it cannot be updated; rewrite that line first")


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    is_class: bool = False
    """Whether it is a Python class, whose names the scopes within it do not see."""
    declared: dict[str, str] = field(default_factory=dict)
    """The names that a Python scope declares `global` or `nonlocal`, with that keyword."""


@dataclass(frozen=True, eq=False)
class Use:
    name: str
    scope: Scope
    binds: bool
    node: Any = None


Variable = tuple[Scope, str]
"""A scope and a name. Built-in and undefined names belong to the outermost scope."""


def variables(uses: Sequence[Use], new: Mapping[Use, str] | None = None) -> dict[Use, Variable]:
    """Resolve each use to its variable, as if the uses in `new` had their new names."""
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
    """Return the new name of each use that changes. Refuse a name that clashes with another."""
    before: dict[Use, Hashable] = dict(variables(uses))
    by_variable: dict[Any, str] = {key: name for key, name in renames.items() if name != key[1]}
    new = {use: by_variable[key] for use, key in before.items() if key in by_variable}
    extra = [Use(name, scope, True) for scope, name in added]
    before |= {use: use for use in extra}
    was, becomes = {}, {}
    for use, after in variables([*uses, *extra], new).items():
        old = before[use]
        if was.setdefault(after, old) != old or becomes.setdefault(old, after) != after:
            raise name_taken(after[1])
    return new


def name_taken(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name!r} is already used in that code; choose another name")
