"""Builds the statements that may be missing at a place, from what is in scope there."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator

from . import kinds as k
from .rewriting import places
from .scope import Term
from .source import ATOM, LAMBDA
from .terms import Terms, is_varying, within

Built = tuple[float, str]
"""What it adds to an edit's cost, and a statement on one line."""

_SIMPLE = ast.Assign | ast.AugAssign | ast.Expr | ast.Delete
_CHANGES = {
    "list": {"append({})": 0.6, "pop()": 1.4, "pop(0)": 2.6, "sort()": 2.0, "reverse()": 2.0}
    | {"extend({all})": 1.6, "remove({})": 2.2, "insert(0, {})": 2.4, "clear()": 3.2},
    "deque": {"append({})": 0.6, "popleft()": 1.5, "pop()": 1.7, "appendleft({})": 2.0}
    | {"extend({all})": 1.8},
    "set": {"add({})": 0.4, "remove({})": 1.3, "discard({})": 1.5, "update({all})": 1.8}
    | {"clear()": 3.2},
    "dict": {"pop({})": 2.0, "update({all})": 2.6, "clear()": 3.4},
}


class Statements:
    def __init__(self, terms: Terms, budget: float) -> None:
        self._terms, self._scope, self._budget = terms, terms.scope, budget
        self._region, self._source = terms.scope.region, terms.scope.source

    def effects(self) -> Iterator[Built]:
        """Those after which the next statement runs."""
        if self._budget >= 1:
            yield from self._assignments()
            yield from self._changes()
            yield from self._copies()
        if self._budget >= 2:
            yield from ((term.cost, term.text) for term in within(self._terms.calls, self._budget))
            yield from self._exchanges()
            yield from self._yields()

    def jumps(self, budget: float, is_in_loop: bool) -> Iterator[Built]:
        if is_in_loop:
            yield from ((1.2, "break"), (1.6, "continue"))
        if self._own(ast.Yield | ast.YieldFrom) or not self._returned:
            yield 1.6, "return"
        if not self._own(ast.Yield | ast.YieldFrom):
            for term in self._terms.fitting(self._returned, budget - 0.6):
                yield 0.6 + term.cost, f"return {term.text}"

    def _own(self, kind: type | object) -> list[ast.AST]:
        """The function's nodes of this kind."""
        return [node for node in self._nodes if isinstance(node, kind)]  # pyright: ignore

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        nodes = [*self._region.statements, *self._region.expressions]
        wanted = (n for n in nodes if isinstance(n, ast.Return | ast.Yield | ast.YieldFrom))
        return [n for n in wanted if self._region.owner(n) in self._scope.functions[:1]]

    def _given_by(self, kind: type) -> k.Kinds:
        values = (getattr(node, "value", None) for node in self._own(kind))
        return k.UNKNOWN.union(*(self._region.kinds(value) for value in values if value))

    @functools.cached_property
    def _returned(self) -> k.Kinds:
        return self._given_by(ast.Return)

    def _yields(self) -> Iterator[Built]:
        if self._own(ast.Yield | ast.YieldFrom):
            for term in self._terms.fitting(self._given_by(ast.Yield), self._budget - 0.8):
                yield 0.8 + term.cost, f"yield {term.text}"
            for term in within(self._terms.calls, self._budget - 0.3):
                yield 0.3 + term.cost, f"yield from {term.text}"

    def _assignments(self) -> Iterator[Built]:
        for place in [*self._unbound(), *places(self._terms.simple)][:60]:
            base = 0.5 + place.cost - self._neglect(place.text)
            for term in self._terms.fitting(place.kinds, self._budget - base):
                if term.text != place.text and not term.text.startswith(f"{place.text} "):
                    yield base + term.cost, f"{place.text} = {term.text}"
                yield from self._updates(place, term, base)

    def _updates(self, place: Term, term: Term, base: float) -> Iterator[Built]:
        if term.text in ("0", "-1", "[]", '""') or k.misfit(place.kinds, term.kinds) > 0.5:
            return
        cost = base + term.cost - 0.6 * (term.text == "1")
        signs = {"+": 0.3} if k.surely(place.kinds, k.TEXT) else {}
        if k.maybe(place.kinds, k.NUMBERS) and k.maybe(term.kinds, k.NUMBERS):
            signs = {"+": 0.2, "-": 0.5}
            if term.text != "1":
                signs |= {"*": 1.5, "//": 1.6, "%": 2.0, "/": 2.6}
            for name in ("max", "min") * (is_varying(term) and term.text != place.text):
                yield cost + 1.1, f"{place.text} = {name}({place.text}, {term.operand(LAMBDA)})"
        for sign, extra in signs.items():
            yield cost + extra, f"{place.text} {sign}= {term.text}"

    def _unbound(self) -> Iterator[Term]:
        """Variables that are read further on, and have no value yet."""
        known = {term.text for term in self._scope.variables}
        bound = self._region.bindings.get(next(iter(self._scope.functions), None), {})
        for name in self._region.uses:
            is_missing = name not in self._source.defined
            if name not in known and (is_missing or name in bound):
                yield Term(0.3 if is_missing else 2.2, name, self._region.kinds_of_name(name))
        for name in sorted(bound.keys() - known - self._region.uses.keys()):
            yield Term(2.2, name, self._region.kinds_of_name(name))

    def _neglect(self, name: str) -> float:
        """A variable that starts as a constant and is never changed was probably meant to be."""
        bindings = [n for bound in self._region.bindings.values() for n in bound.get(name, ())]
        value = getattr(self._source.parents[bindings[0]], "value", 0) if bindings else None
        if len(bindings) != 1 or not isinstance(value, ast.expr):
            return 0
        names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        is_empty = self._source.text(value) in ("set()", "deque()", "dict()", "list()")
        if not (is_empty or names.isdisjoint(self._source.defined)):
            return 0
        changed = rf"\b{re.escape(name)}(\.(append|add|extend|update|insert)|\[.*\] *[-+]?= )"
        return 0 if re.search(changed, self._source.text(self._region.root)) else 0.8

    def _changes(self) -> Iterator[Built]:
        """Calls of methods."""
        for whole in filter(is_varying, within(self._terms.simple, min(self._budget, 3.2))):
            base, prefix = whole.cost - self._neglect(whole.text), whole.operand(ATOM)
            if prefix[0] in "[(" or prefix.endswith(")"):
                continue
            for form, cost in self._forms(whole).items():
                form = form.replace("{it}", prefix) if "{it}" in form else f"{prefix}.{form}"
                yield from self._filled(form, base + cost, whole)

    def _forms(self, whole: Term) -> dict[str, float]:
        heads = k.heads(whole.kinds)
        forms = {f: c for head in sorted(heads) for f, c in _CHANGES.get(head, {}).items()}
        if "dict" in heads:
            forms["del {it}[{}]"] = 1.9
        for name in ("heapq.heappush", "heappush") * ("list" in heads):
            if name.partition(".")[0] in self._source.defined:
                forms |= {name + "({it}, {})": 1.0, name.replace("push", "ify") + "({it})": 1.5}
        for name, kinds in self._scope.types.members_of(whole.kinds).items():
            forms |= {f"{name}()": 1.8} if "method/0" in kinds else {}
            forms |= {name + "({any})": 1.2} if "method/1" in kinds else {}
        return forms

    def _filled(self, form: str, cost: float, whole: Term) -> Iterator[Built]:
        holes = {"{}": k.elements(whole.kinds), "{all}": whole.kinds, "{any}": k.UNKNOWN}
        hole = next((each for each in holes if each in form), None)
        if hole is None:
            yield cost, form
            return
        head, _, tail = form.rpartition(hole)
        for term in self._terms.fitting(holes[hole], self._budget - cost):
            if term.text != whole.text:
                yield cost + term.cost, head + term.operand(LAMBDA) + tail

    def _copies(self) -> Iterator[Built]:
        """A statement from elsewhere in the function, as it is or with a variable changed."""
        variables = {term.text: term for term in self._scope.variables}
        for statement in self._region.statements[:80]:
            text = self._source.text(statement)
            if not isinstance(statement, _SIMPLE) or len(text.splitlines()) > 1 or text[0] in "'\"":
                continue
            yield 2.4, text
            for old, new in (("+=", "-="), ("-=", "+="), ("True", "False"), ("False", "True")):
                yield 3.0, text.replace(old, new)
            names = sorted(set(re.findall(r"\w+", text)) & variables.keys())
            for old, new in itertools.product(names if self._budget >= 3.4 else (), variables):
                if old != new and k.misfit(variables[old].kinds, variables[new].kinds) <= 0.5:
                    yield 2.5 + variables[new].cost, re.sub(rf"\b{old}\b", new, text)
            for one, other in itertools.combinations(names, 2):
                pair = {one: other, other: one}
                yield 3.4, "".join(pair.get(word, word) for word in re.split(r"(\w+)", text))

    def _exchanges(self) -> Iterator[Built]:
        found = list(places(self._terms.simple))[:30]
        for first, second in itertools.combinations(found, 2):
            is_alike = first.text.partition("[")[0] == second.text.partition("[")[0]
            is_plain = first.text.isidentifier() and second.text.isidentifier()
            if (is_alike or is_plain) and not k.misfit(first.kinds, second.kinds):
                cost = first.cost + second.cost + (1.6 if is_plain else -0.6)
                yield cost, f"{first.text}, {second.text} = {second.text}, {first.text}"
