"""Edits that extend or replace an expression with one that is built from what is in scope."""

import ast
from collections.abc import Iterator

from . import kinds as k
from .scope import Term
from .site import Site
from .source import AND, ATOM, CHOICE, LAMBDA, OR, Edit
from .terms import combined, is_not_constant, within

_EXTENSIONS = (
    (k.NUMBERS, {"+": 3.6, "-": 3.8, "*": 4.4, "%": 4.6, "//": 5.0, "/": 5.6}),
    (frozenset({"list", "str", "tuple"}), {"+": 3.4}),
    (frozenset({"set"}), {"|": 4.0, "-": 4.0, "&": 4.4}),
)


def replacements(site: Site) -> Iterator[Edit]:
    node = site.node
    if site.is_condition and not isinstance(node, ast.Name | ast.Attribute):
        return
    base, why = 3.0 + min(len(site.text), 40) / 30, "replaces an expression"
    if isinstance(node, ast.Name):
        base, why = 2.1, f"replaces {node.id}"
    elif isinstance(node, ast.Constant) or site.text in ("[]", "{}", "-1"):
        base = 2.5
    for term in site.terms.fitting(site.wanted, site.budget - base):
        if is_not_constant(term):
            yield site.put(term.text, base + term.cost, why, term.precedence)
        elif not (site.is_condition or _is_pointless(site, term)):
            # Replacing a variable with a constant is seldom the right repair.
            extra = 0.9 * is_not_constant(site.term)
            yield site.put(term.text, base + term.cost + extra, why, term.precedence)


def _is_pointless(site: Site, term: Term) -> bool:
    """Whether this constant would make the surrounding operation useless, as in `x * 0`."""
    if not isinstance(site.parent, ast.BinOp | ast.AugAssign):
        return False
    return term.text in ("0", "[]", '""', "True", "False", "None")


def targets(site: Site) -> Iterator[Edit]:
    """Assign to another variable, element or attribute."""
    if isinstance(site.node, ast.Tuple | ast.List | ast.Starred):
        return
    value = getattr(site.parent, "value", None)
    wanted = site.region.kinds(value) if value else site.kinds
    for term in places(site.terms.simple):
        is_alike = term.text.isidentifier() == isinstance(site.node, ast.Name)
        cost = (2.8 if is_alike else 3.6) + term.cost + k.mismatch_cost(wanted, term.kinds)
        yield site.put(term.text, cost, "assigns to something else")


def places(terms: list[Term]) -> Iterator[Term]:
    """Keep the terms that can be assigned to."""
    for term in terms:
        is_plain = term.precedence == ATOM and term.text[0].isidentifier() and is_not_constant(term)
        if is_plain and term.text != "self" and not term.text.endswith((")", ":]", '"', "'")):
            yield term


def conditions(site: Site) -> Iterator[Edit]:
    """Replace a condition, or add another to it with `and` or `or`."""
    if not (site.is_condition or k.seen_as(site.kinds, k.BOOL)):
        return
    is_constant = isinstance(site.node, ast.Constant)
    is_negated = isinstance(site.parent, ast.UnaryOp)
    base = 2.4 if is_constant else 3.6
    for term in site.terms.conditions(site.budget - min(base, 3.0)):
        if term.text == site.text or (is_negated and term.text.startswith("not ")):
            continue
        yield site.put(term.text, base + term.cost, "replaces a condition", term.precedence)
        for word, precedence in () if is_constant or is_negated else (("and", AND), ("or", OR)):
            ours, theirs = site.term.operand(precedence), term.operand(precedence)
            why = "strengthens a condition" if word == "and" else "weakens a condition"
            # A guard is most often written first.
            yield site.put(f"{theirs} {word} {ours}", 3.0 + term.cost, why, precedence)
            yield site.put(f"{ours} {word} {theirs}", 3.2 + term.cost, why, precedence)
    if isinstance(site.parent, ast.While):
        yield site.put("True", 5.5, "loops until the body leaves")


def extensions(site: Site) -> Iterator[Edit]:
    """Add a missing term to a sum, a product or a concatenation."""
    if site.is_condition or (isinstance(site.node, ast.Constant) and not site.is_whole):
        return
    extra = (0 if site.is_whole else 0.6) + (0 if site.kinds else 1.5)
    for kinds, signs in _EXTENSIONS:
        if not k.may_be(site.kinds, kinds):
            continue
        is_number = kinds is k.NUMBERS
        for term in site.terms.fitting(site.kinds or kinds, site.budget - 3.4 - extra):
            for sign, cost in signs.items() if k.may_be(term.kinds, kinds) else ():
                found = [combined(site.term, sign, term, cost + extra)]
                if not is_number or sign == "-":
                    found.append(combined(term, sign, site.term, cost + extra + is_number))
                for each in filter(None, found):
                    yield site.put(each.text, each.cost, "adds a missing term", each.precedence)


def limits(site: Site) -> Iterator[Edit]:
    """Wrap a number in `max` or `min` with another value."""
    if site.is_condition or not k.may_be(site.kinds, k.NUMBERS):
        return
    if isinstance(site.node, ast.Constant):
        return
    base, ours = 3.4 if site.is_whole else 4.6, site.term.operand(LAMBDA)
    others = list(site.terms.fitting(site.kinds or k.INT, site.budget - base))
    if isinstance(site.parent, ast.Assign):  # the best so far
        others.append(Term(0.6, site.source.text(site.parent.targets[0]), site.kinds))
    for term in others:
        if term.text != site.text and k.may_be(term.kinds, k.NUMBERS):
            for name in ("max", "min"):
                text = f"{name}({term.operand(LAMBDA)}, {ours})"
                yield site.put(text, base + term.cost, f"takes the {name}imum with another value")


def applications(site: Site) -> Iterator[Edit]:
    """Wrap the expression in a call, a subscript or a slice."""
    if isinstance(site.node, ast.Constant) or site.budget < 4:
        return
    ours, whole, terms = site.term.operand(LAMBDA), site.term.operand(ATOM), site.terms
    yield from _calls(site, ours)
    for term in within(terms.written, min(site.budget - 3.4, 2.6)):
        is_indexed = k.seen_as(term.kinds, k.SEQUENCES | {"dict"}) and is_not_constant(term)
        if is_indexed and (extra := k.mismatch_cost(k.keys(term.kinds), site.kinds)) <= 0.5:
            text = f"{term.operand(ATOM)}[{ours}]"
            yield site.put(text, 3.4 + term.cost + extra, "looks a value up")
    if k.seen_as(site.kinds, k.SEQUENCES | {"dict"}):
        for term in terms.fitting(k.keys(site.kinds), min(site.budget - 3.6, 4.5)):
            yield site.put(f"{whole}[{term.text}]", 4.0 + term.cost, "takes an element")
            if k.seen_as(site.kinds, k.SEQUENCES) and k.may_be(term.kinds, k.INT):
                yield site.put(f"{whole}[{term.text}:]", 3.6 + term.cost, "takes a slice")
                yield site.put(f"{whole}[:{term.text}]", 3.6 + term.cost, "takes a slice")


def _calls(site: Site, ours: str) -> Iterator[Edit]:
    for function, takes in site.terms.scope.callables:
        for place, wanted in enumerate(takes if len(takes) <= 2 else ()):
            cost = 3.4 + function.cost + k.mismatch_cost(wanted, site.kinds)
            why = f"passes a value through {function.text}"
            if len(takes) == 1:
                yield site.put(f"{function.text}({ours})", cost, why)
                continue
            for term in site.terms.fitting(takes[1 - place], min(site.budget - cost, 4)):
                pair = [ours, term.operand(LAMBDA)][:: -1 if place else 1]
                yield site.put(f"{function.text}({', '.join(pair)})", cost + term.cost, why)


def fallbacks(site: Site) -> Iterator[Edit]:
    """Add a default for the case that a value is empty or absent."""
    node, why = site.node, "gives a value for an empty case"
    if site.is_condition or isinstance(node, ast.Constant) or site.budget < 5.5:
        return
    values = [t for t in site.terms.fitting(site.wanted, 2.3) if t.text != site.text][:6]
    is_lookup = isinstance(node, ast.Subscript) and "dict" in k.outer_kinds(
        site.region.kinds(node.value)
    )
    for value in values:
        if is_lookup and isinstance(node, ast.Subscript):
            table, key = site.source.operand(node.value, ATOM), site.source.operand(node.slice, 1)
            yield site.put(f"{table}.get({key}, {value.text})", 4.2 + value.cost, why)
        if site.is_whole or "None" in site.kinds:
            text = f"{site.term.operand(OR)} or {value.operand(OR)}"
            yield site.put(text, 5.6 + value.cost, why, OR)
        for check in site.terms.conditions(site.budget - 5.4 - value.cost) if site.is_whole else ():
            text = f"{site.term.operand(OR)} if {check.operand(OR)} else {value.operand(OR)}"
            yield site.put(text, 5.4 + value.cost + check.cost, why, CHOICE)
