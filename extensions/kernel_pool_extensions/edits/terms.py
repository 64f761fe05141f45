"""Builds small expressions from what is in scope, guided by the kinds of its values."""

import functools
import itertools
from collections.abc import Iterable, Iterator

from . import kinds as k
from .kinds import Kinds
from .scope import Scope, Term
from .source import ATOM, COMPARE, NOT, PRODUCT, SIGN, SUM

_MAX_OPERANDS = 22
_CHEAPEST_COMPOUND = 3.0

CONSTANTS = (
    Term(1.3, "0", k.INT),
    Term(1.3, "1", k.INT),
    Term(2.3, "-1", k.INT, SIGN),
    Term(2.3, "2", k.INT),
    Term(1.4, "True", k.BOOL),
    Term(1.4, "False", k.BOOL),
    Term(1.8, "None", frozenset({"None"})),
    Term(1.6, "[]", frozenset({"list"})),
    Term(2.4, "[[]]", frozenset({"list/list"})),
    Term(1.8, '""', k.TEXT),
    Term(3.0, '" "', k.TEXT),
    Term(3.0, '[""]', frozenset({"list/str"})),
    Term(3.0, "[0]", frozenset({"list/int"})),
    Term(3.0, "[1]", frozenset({"list/int"})),
    Term(2.0, "{}", frozenset({"dict"})),
    Term(2.0, "set()", frozenset({"set"})),
    Term(2.4, "()", frozenset({"tuple"})),
    Term(2.8, 'float("inf")', frozenset({"float"})),
    Term(2.8, 'float("-inf")', frozenset({"float"})),
)
_COMPARISONS = {"==": 1.0, "<": 1.1, ">": 1.1, "<=": 1.2, ">=": 1.2, "!=": 1.3}
_ARITHMETIC = {"+": 1.2, "-": 1.2, "*": 2.2, "//": 2.5, "%": 2.5}


class Terms:
    """The expressions that can be built in one scope. Each list is lazy, and sorted by cost."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._fitted: dict[tuple[Kinds, bool], list[Term]] = {}

    def fitting(self, wanted: Kinds, budget: float) -> Iterator[Term]:
        """Yield the terms within the budget. Each costs more if its kinds are not `wanted`."""
        key = wanted, budget >= _CHEAPEST_COMPOUND
        if key not in self._fitted:
            compound = self.compound if key[1] else []
            close = [each for each in compound if k.mismatch_cost(wanted, each.kinds) <= 1.5]
            self._fitted[key] = _cheapest(
                Term(term.cost + k.mismatch_cost(wanted, term.kinds), *term[1:])
                for term in (*self.simple, *close)
            )
        return within(self._fitted[key], budget)

    @functools.cached_property
    def written(self) -> list[Term]:
        """The variables, their attributes, and the expressions that the function already has."""
        found = [*self.scope.variables, *self.scope.fragments]
        attributes = [each for term in found for each in self.attributes(term)]
        return _cheapest([*found, *attributes])

    def attributes(self, term: Term) -> Iterator[Term]:
        for name, kinds in self.scope.types.members_of(term.kinds).items():
            if not k.seen_as(kinds, frozenset({"method"})):
                extra = 0.4 if term.text == "self" else 1.0
                yield Term(term.cost + extra, f"{term.operand(ATOM)}.{name}", kinds)

    @functools.cached_property
    def simple(self) -> list[Term]:
        parts = [
            part for term in self.written if is_not_constant(term) for part in self._parts(term)
        ]
        return _cheapest([*self.written, *CONSTANTS, *parts])

    def _parts(self, term: Term) -> Iterator[Term]:
        cost, whole, kinds = term.cost, term.operand(ATOM), term.kinds
        yield Term(cost + 1.5, f"[{term.operand(1)}]", k.container_of("list", kinds))
        if not k.may_be(kinds, k.CONTAINERS):
            return
        cost += 0 if kinds else 1
        yield Term(cost + 0.8, f"len({term.operand(1)})", k.INT)
        if k.may_be(kinds, k.SEQUENCES):
            yield Term(cost + 1.4, f"{whole}[0]", k.items(kinds))
            yield Term(cost + 1.4, f"{whole}[-1]", k.items(kinds))
            yield Term(cost + 2.4, f"{whole}[1]", k.items(kinds))
        if k.may_be(kinds, k.SEQUENCES | {"dict"}):
            for key in self.scope.variables:
                if (extra := k.mismatch_cost(k.keys(kinds), key.kinds)) <= 0.5 and key is not term:
                    total = cost + key.cost + extra + 0.4
                    yield Term(total, f"{whole}[{key.text}]", k.items(kinds))

    def among(self, kinds: Kinds) -> list[Term]:
        """The cheapest simple terms that may be of these kinds."""
        return [term for term in self.simple if k.may_be(term.kinds, kinds)][:_MAX_OPERANDS]

    @functools.cached_property
    def compound(self) -> list[Term]:
        wholes = [term for term in self.written if is_not_constant(term)][:_MAX_OPERANDS]
        derived = [each for term in wholes for each in self._derived(term)]
        return _cheapest([*self._arithmetic(), *self._joined(), *derived, *self.calls])

    def _arithmetic(self) -> Iterator[Term]:
        for left, right in itertools.permutations(self.among(k.NUMBERS), 2):
            if is_not_constant(left) or (left.text == "1" and is_not_constant(right)):
                for sign, cost in _ARITHMETIC.items():
                    if term := combined(left, sign, right, cost - 0.5 * (right.text == "1")):
                        yield term

    def _joined(self) -> Iterator[Term]:
        for head, sign in (("list", "+"), ("str", "+"), ("set", "|"), ("set", "-")):
            found = [term for term in self.among(frozenset({head})) if term.kinds][:14]
            for left, right in itertools.permutations(found, 2):
                if term := combined(left, sign, right, 1.2):
                    yield term
        for first, second in itertools.permutations(self.scope.variables[:10], 2):
            cost, pair = first.cost + second.cost, f"({first.text}, {second.text})"
            yield Term(cost + 1, pair, k.container_of("tuple", first.kinds))
            if k.seen_as(first.kinds, k.NUMBERS) and k.seen_as(second.kinds, k.NUMBERS):
                for name in ("max", "min") * (first.text < second.text):
                    yield Term(cost + 1.8, name + pair, first.kinds)

    def _derived(self, term: Term) -> Iterator[Term]:
        cost, whole, kinds = term.cost, term.operand(ATOM), term.kinds
        if k.seen_as(kinds, k.NUMBERS):
            yield Term(cost + 2, f"-{term.operand(SIGN)}", kinds, SIGN)
        if k.seen_as(kinds, k.CONTAINERS) and k.seen_as(k.elements(kinds), k.NUMBERS):
            for name in ("max", "min", "sum"):
                yield Term(cost + 2.2, f"{name}({term.operand(1)})", k.elements(kinds))
        if k.seen_as(kinds, frozenset({"list", "deque", "set"})):
            yield Term(cost + 2.4, f"{whole}.pop()", k.items(kinds))
        if k.seen_as(kinds, k.SEQUENCES):
            yield Term(cost + 1.8, f"{whole}[1:]", kinds)
            yield Term(cost + 2.0, f"{whole}[:-1]", kinds)
            for index in (each for each in self.scope.variables if k.seen_as(each.kinds, k.INT)):
                total, name = cost + index.cost, index.text
                yield Term(total + 1.5, f"{whole}[{name} - 1]", k.items(kinds))
                yield Term(total + 1.7, f"{whole}[{name} + 1]", k.items(kinds))
                yield Term(total + 1.7, f"{whole}[{name}:]", kinds)
                yield Term(total + 1.7, f"{whole}[:{name}]", kinds)
                yield Term(total + 2.4, f"{whole}[{name} + 1:]", kinds)

    @functools.cached_property
    def calls(self) -> list[Term]:
        """Calls of the program's own functions."""
        found = []
        for function, takes in self.scope.callables:
            width = (1, 12, 8, 5, 3)[len(takes)] if len(takes) < 5 else 0
            choices = [list(self.fitting(kinds, 2.95))[:width] for kinds in takes]
            for arguments in itertools.product(*choices):
                texts = [each.operand(1) for each in arguments]
                if len(set(texts)) == len(texts):
                    cost = function.cost + 1.2 + 0.8 * sum(each.cost for each in arguments)
                    found.append(Term(cost, f"{function.text}({', '.join(texts)})", function.kinds))
        return _cheapest(found)

    def conditions(self, budget: float) -> Iterator[Term]:
        return within(self._conditions if budget >= _CHEAPEST_COMPOUND else self._checks, budget)

    @functools.cached_property
    def _checks(self) -> list[Term]:
        terms = [term for term in self.simple if is_not_constant(term) and term.text[0] != "["]
        return _cheapest(check for term in terms[:60] for check in _checks_of(term))

    @functools.cached_property
    def _conditions(self) -> list[Term]:
        terms = [term for term in self.simple if term.text[0] != "["][:48]
        pairs = itertools.permutations(terms, 2)
        found = [each for a, b in pairs if is_not_constant(a) for each in _relations(a, b)]
        for call in self.calls:
            found += _checks_of(call) if k.seen_as(call.kinds, k.BOOL) else ()
        return _cheapest([*self._checks, *found])


def _checks_of(term: Term) -> Iterator[Term]:
    """Yield conditions on one term, such as whether it is true, empty or None."""
    cost, kinds = term.cost, term.kinds
    is_optional = "None" in kinds
    plain = 0.5 if is_optional or k.may_be(kinds, k.CONTAINERS | k.BOOL) else 2.2
    yield Term(cost + plain, term.text, k.BOOL, term.precedence)
    if not term.text.startswith("not "):
        yield Term(cost + plain, f"not {term.operand(NOT)}", k.BOOL, NOT)
    if is_optional or not k.seen_as(kinds, k.ITERABLES | k.NUMBERS | k.BOOL):
        for words in ("is None", "is not None"):
            extra = 0.4 if is_optional else 1.5
            yield Term(cost + extra, f"{term.operand(COMPARE + 1)} {words}", k.BOOL, COMPARE)
    if k.seen_as(kinds, k.TEXT):
        for name in ("isdigit", "isalpha", "isalnum", "isspace"):
            yield Term(cost + 2.5, f"{term.operand(ATOM)}.{name}()", k.BOOL)
    if k.seen_as(kinds, k.INT):
        for rest in "01":
            yield Term(cost + 3.2, f"{term.operand(PRODUCT)} % 2 == {rest}", k.BOOL, COMPARE)


def _relations(left: Term, right: Term) -> Iterator[Term]:
    if k.BOOL in (left.kinds, right.kinds) or right.text == "None":
        return
    signs: dict[str, float] = {}
    is_mirror = is_not_constant(right) and right < left
    if (extra := k.mismatch_cost(left.kinds, right.kinds)) <= 0.5 and not is_mirror:
        is_ordered = k.may_be(left.kinds, k.NUMBERS)
        for sign, cost in _COMPARISONS.items():
            if is_ordered or sign in ("==", "!="):
                signs[sign] = cost + extra
    if k.seen_as(right.kinds, k.CONTAINERS) and is_not_constant(right):
        extra = k.mismatch_cost(k.elements(right.kinds), left.kinds)
        signs |= dict.fromkeys(("in", "not in") * (extra <= 0.5), 0.6 + extra)
    for sign, cost in signs.items():
        text = f"{left.operand(COMPARE + 1)} {sign} {right.operand(COMPARE + 1)}"
        yield Term(left.cost + right.cost + cost - 0.3, text, k.BOOL, COMPARE)


def combined(left: Term, sign: str, right: Term, cost: float) -> Term | None:
    """Build `left sign right`. Return None if nobody would write that, as with `x + 0`."""
    precedence = {"+": SUM, "-": SUM, "|": 7, "&": 9}.get(sign, PRODUCT)
    idle = ("0", "-1", "[]", '""', "set()") if precedence != PRODUCT else ("0", "1", "-1")
    if right.text in idle or left.text in idle or (left.text == right.text and sign != "*"):
        return None
    text = f"{left.operand(precedence)} {sign} {right.operand(precedence + 1)}"
    return Term(left.cost + right.cost + cost, text, left.kinds or right.kinds, precedence)


def is_not_constant(term: Term) -> bool:
    text = term.text.lstrip("-[(")
    is_word = text[:1].isidentifier() and not text.startswith(("float(", "set()"))
    return is_word and text not in ("True", "False", "None")


def within(terms: Iterable[Term], budget: float) -> Iterator[Term]:
    return itertools.takewhile(lambda term: term.cost <= budget, terms)


def _cheapest(terms: Iterable[Term]) -> list[Term]:
    found: dict[str, Term] = {}
    for term in sorted(terms, key=lambda each: each[:2]):
        found.setdefault(term.text, term)
    return list(found.values())
