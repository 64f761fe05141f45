"""Edits that rearrange an expression, wrap it in something, or take a part of it away."""

import ast
import itertools
from collections.abc import Iterator

from . import kinds as k
from .site import Site
from .source import ATOM, COMPARE, LAMBDA, NOT, OR, PRODUCT, SIGN, SUM, Edit

_MAX_MEMBERS = 8
_LISTS = frozenset({"list", "tuple", "deque"})
_WRAPPERS: tuple[tuple[k.Kinds, dict[str, float]], ...] = (
    (k.NUMBERS, {"abs({})": 4.4, "str({})": 6, "float({})": 6.5, "range({})": 7}),
    (frozenset({"float"}), {"int({})": 4.4, "round({})": 5}),
    (k.TEXT, {"int({})": 4.8, "float({})": 6, "ord({})": 6, "{}.split()": 5.8}),
    (k.TEXT, {"{}.lower()": 4.8, "{}.upper()": 5.5, "{}.strip()": 4.8, "{}.rstrip()": 5.8}),
    (k.CONTAINERS, {"len({})": 5}),
    (k.ITERABLES, {"list({})": 4.9, "sorted({})": 4.7, "set({})": 5.4, "tuple({})": 5.8}),
    (k.ITERABLES - k.TEXT, {"sum({})": 5.8, "max({})": 5.8, "min({})": 5.8, '"".join({})': 5.5}),
    (k.ITERABLES, {"enumerate({})": 6.5, "reversed({})": 5.0, "range(len({}))": 6.5}),
    (k.SEQUENCES, {"{}[1:]": 4.6, "{}[:-1]": 4.8, "{}[::-1]": 4.7, "{}[0]": 5, "{}[-1]": 5}),
    (k.SEQUENCES, {"{}[1]": 5.6}),
    (frozenset({"list"}), {"{}[:]": 4.5}),
    (frozenset({"set", "dict"}), {"{}.copy()": 4.8}),
    (frozenset({"dict"}), {"{}.values()": 4.8, "{}.items()": 4.8}),
    (frozenset({"function", "method"}), {"{}()": 4}),
)


def boundaries(site: Site) -> Iterator[Edit]:
    """Correct a number that is off by one, or that has the wrong scale or sign."""
    node, parent = site.node, site.parent
    if isinstance(node, ast.Constant) or not k.may_be(site.kinds, k.NUMBERS) or site.is_condition:
        return
    is_bound = isinstance(parent, ast.Slice | ast.Subscript | ast.Compare) or (
        isinstance(parent, ast.Call) and getattr(parent.func, "id", "") == "range"
    )
    cost = (3.0 if is_bound else 3.4) + (0 if k.seen_as(site.kinds, k.INT) else 0.8)
    is_shifted = _is_sum(node) and isinstance(getattr(node, "right", None), ast.Constant)
    if not (is_shifted or _is_sum(parent) or isinstance(node, ast.UnaryOp)):
        for sign in "+-":
            text = f"{site.term.operand(SUM)} {sign} "
            yield site.put(text + "1", cost, "moves a boundary by one", SUM)
            yield site.put(text + "2", cost + 3.2, "moves a boundary by two", SUM)
    for tail in ("* 2", "// 2", "/ 2", "% 2", "* 10", "// 10", "% 10"):
        yield site.put(f"{site.term.operand(PRODUCT)} {tail}", 6.5, "scales a number", PRODUCT)
    yield site.put(f"{site.term.operand(ATOM)} ** 2", 6.8, "squares a number", SIGN)
    if not isinstance(node, ast.UnaryOp):
        yield site.put(f"-{site.term.operand(SIGN)}", 4.8, "changes a sign", SIGN)


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def swaps(site: Site) -> Iterator[Edit]:
    node, why = site.node, "swaps two operands"
    members = _members(node)
    if isinstance(node, ast.BinOp):
        is_free = isinstance(node.op, ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor)
        is_free |= isinstance(node.op, ast.Add) and k.seen_as(site.kinds, k.NUMBERS)
        members = [] if is_free else [node.left, node.right]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        members = [node.left, node.comparators[0]]
    elif isinstance(node, ast.IfExp):
        members = [node.body, node.orelse]
    elif isinstance(node, ast.DictComp):
        members = [node.key, node.value]
    elif isinstance(node, ast.Subscript) and isinstance(node.value, ast.Subscript):
        members, why = [node.value.slice, node.slice], "swaps two indices"
    elif isinstance(node, ast.Slice):
        members = [each for each in (node.lower, node.upper) if each]
    elif not isinstance(node, ast.BoolOp):
        why = "swaps two arguments" if isinstance(node, ast.Call) else "swaps two members"
    for first, second in itertools.combinations(members[:_MAX_MEMBERS], 2):
        yield site.exchange(first, second, 2.8 + len(members[:_MAX_MEMBERS]) / 10, why)


def _members(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return (
            [*node.args, *(each.value for each in node.keywords)]
            if _has_plain_arguments(node)
            else []
        )
    return getattr(node, "elts", None) or getattr(node, "values", [])


def _has_plain_arguments(call: ast.Call) -> bool:
    """False if the call has a bare generator expression, or both `*args` and keywords."""
    if len(call.args) == 1 and isinstance(only := call.args[0], ast.GeneratorExp):
        return (only.end_lineno, only.end_col_offset) != (call.end_lineno, call.end_col_offset)
    return not (call.keywords and any(isinstance(each, ast.Starred) for each in call.args))


def unwrappings(site: Site) -> Iterator[Edit]:
    """Replace the expression with one of its parts."""
    node, cost = site.node, 4.2
    parts: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.UnaryOp):
        parts, cost = [node.operand], 3.0
    elif isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        parts = [*node.args, *receiver]
    elif isinstance(node, ast.Subscript):
        parts = [node.value, node.slice]
    elif isinstance(node, ast.Attribute):
        parts = [node.value]
    elif isinstance(node, ast.IfExp):
        parts, cost = [node.body, node.orelse], 5.5
    elif isinstance(node, ast.List | ast.Tuple) and len(node.elts) <= 2:
        parts, cost = node.elts, 4.8
    for part in parts:
        if not isinstance(part, ast.Slice | ast.Starred):
            extra = min(k.mismatch_cost(site.wanted, site.region.kinds(part)), 1.2)
            if _is_sum(node) and site.text.endswith((" 1", "+1", "-1")) and part is parts[0]:
                extra = -1.3
            text, precedence = site.source.text(part), site.source.precedence(part)
            yield site.put(text, cost + extra, "drops a part of an expression", precedence)


def omissions(site: Site) -> Iterator[Edit]:
    """Drop one of several arguments, members or conditions."""
    node, source = site.node, site.source
    if isinstance(node, ast.Call):
        members = [*node.args, *node.keywords] if _has_plain_arguments(node) else []
    else:
        members = [] if isinstance(node, ast.Dict) else _members(node)
    if len(members) == 1 and isinstance(node, ast.Call | ast.List):
        yield Edit(*source.span(members[0]), "", 4.2, "drops an argument")
    if not 1 < len(members) <= _MAX_MEMBERS or (isinstance(node, ast.Tuple) and len(members) == 2):
        return
    for dropped in members:
        kept = [each for each in members if each is not dropped]
        if isinstance(node, ast.BoolOp):
            precedence, word = source.precedence(node), type(node.op).__name__.lower()
            texts = [source.operand(n, precedence) for n in node.values if n is not dropped]
            yield site.put(f" {word} ".join(texts), 4.4, "drops a condition", precedence)
        else:
            start, end = source.span(members[0])[0], source.span(members[-1])[1]
            yield Edit(start, end, ", ".join(map(source.text, kept)), 4.6, "drops an argument")


def regroupings(site: Site) -> Iterator[Edit]:
    """Add or remove brackets."""
    node, source, why = site.node, site.source, "moves brackets"
    is_operand = isinstance(site.parent, ast.BinOp | ast.BoolOp | ast.UnaryOp)
    if is_operand and source.precedence(node) < ATOM and source.is_bracketed(node):
        start, end = source.code.rindex("(", 0, site.start), source.code.index(")", site.end)
        yield Edit(start, end + 1, site.text, 4.2, why)
    if not isinstance(node, ast.BinOp | ast.BoolOp):
        return
    leaves = _leaves(site, node, type(node))[:_MAX_MEMBERS]
    for first, last in itertools.combinations(leaves, 2):
        start, end = source.span(first)[0], source.span(last)[1]
        text = source.code[start:end]
        if (start, end) != (site.start, site.end) and text.count("(") == text.count(")"):
            yield Edit(start, end, f"({text})", 4.2, why)


def _leaves(site: Site, node: ast.expr, kind: type) -> list[ast.expr]:
    if not isinstance(node, kind) or (node is not site.node and site.source.is_bracketed(node)):
        return [node]
    parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    return [leaf for part in parts for leaf in _leaves(site, part, kind)]


def wrappings(site: Site) -> Iterator[Edit]:
    term, node = site.term, site.node
    if site.is_condition or k.seen_as(site.kinds, k.BOOL):
        if not isinstance(node, ast.UnaryOp | ast.Constant):
            cost = 4.0 if isinstance(node, ast.Compare | ast.BoolOp) else 3.0
            yield site.put(f"not {term.operand(NOT)}", cost, "negates a condition", NOT)
        if "None" in site.kinds and term.precedence > COMPARE:
            yield site.put(f"{site.text} is not None", 3.8, "checks for None", COMPARE)
    elif not isinstance(node, ast.Constant) or site.is_whole:
        yield site.put(f"[{term.operand(LAMBDA)}]", 5.0, "puts a value in a list")
    if isinstance(node, ast.Constant):
        return
    extra = (0 if site.kinds else 1.5) + (0 if site.is_whole else 0.3)
    for kinds, forms in _WRAPPERS:
        for form, cost in forms.items() if k.may_be(site.kinds, kinds) else ():
            text = form.format(term.operand(ATOM if form[0] == "{" else LAMBDA))
            yield site.put(text, cost + extra, f"applies {form.format('…')}")
    for attribute in site.terms.attributes(term):
        cost = 3.0 + attribute.cost + k.mismatch_cost(site.wanted, attribute.kinds) / 3
        yield site.put(attribute.text, cost, "takes an attribute")
    if isinstance(site.parent, ast.Call | ast.List) and k.seen_as(site.kinds, _LISTS):
        yield site.put(f"*{term.operand(ATOM)}", 6.5, "unpacks a sequence")


def slices(site: Site) -> Iterator[Edit]:
    """Add, drop or swap the bounds of a slice, or turn an index into a slice."""
    node, source, why = site.node, site.source, "changes a slice"
    if not isinstance(node, ast.Subscript):
        return
    part, (start, end) = node.slice, source.span(node.slice)
    if not isinstance(part, ast.Slice):
        if k.may_be(site.region.kinds(node.value), k.SEQUENCES):
            yield Edit(start, end, f"{source.text(part)}:", 4.8, why)
            yield Edit(start, end, f":{source.text(part)}", 4.8, why)
        return
    low, high, step = (source.text(n) if n else "" for n in (part.lower, part.upper, part.step))
    tail = f":{step}" * bool(step)
    forms = {f"{high}:{low}{tail}": 3.4, f"{low}:{tail}": 4.0, f":{high}{tail}": 4.0}
    forms |= {f"{low}:{high}": 4.2, f"{low}:{high}:-1": 5.0, f"{low}:{high}:2": 6.0}
    forms |= {low or high or "0": 4.8, ":-1": 4.6, "1:": 4.6}
    for term in site.terms.fitting(k.INT, site.budget - 2.6) if not (low and high) else ():
        if not low:
            forms.setdefault(f"{term.text}:{high}{tail}", 2.6 + term.cost)
        if not high:
            forms.setdefault(f"{low}:{term.text}{tail}", 2.6 + term.cost)
    yield from (Edit(start, end, text, cost, why) for text, cost in forms.items())


def arguments(site: Site) -> Iterator[Edit]:
    """Add an argument to a call, or a member to a list, a tuple or a set."""
    node, source, why = site.node, site.source, "adds an argument"
    if isinstance(node, ast.Call) and _has_plain_arguments(node):
        yield from _options(site, node)
        members, wanted = node.args, k.UNKNOWN
        if getattr(node.func, "id", "") in ("range", "enumerate", "round", "min", "max"):
            wanted = k.INT
    elif isinstance(node, ast.List | ast.Tuple | ast.Set):
        members, wanted, why = node.elts, k.items(site.kinds), "adds a member"
    else:
        return
    if len(members) > _MAX_MEMBERS or (not members and getattr(node, "keywords", None)):
        return
    for term in site.terms.fitting(wanted, min(site.budget - 3.4, 5)):
        text, cost = term.operand(LAMBDA), 3.4 + term.cost
        end = source.span(members[-1])[1] if members else site.end - 1
        yield Edit(end, end, ", " * bool(members) + text, cost, why)
        for member in members:
            start = source.span(member)[0]
            yield Edit(start, start, f"{text}, ", cost + 0.5, why)


def _options(site: Site, call: ast.Call) -> Iterator[Edit]:
    source = site.source
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
    options = {"reverse=True": 3.8} if name in ("sorted", "sort") else {}
    if name in ("sorted", "sort", "min", "max"):
        orders = ("len", "abs", "lambda item: item[0]", "lambda item: item[1]")
        options |= {f"key={order}": 5.5 for order in orders}
    if name in ("min", "max") and len(call.args) == 1:
        options |= {"default=0": 4.5, "default=None": 5.5}
    members = [*call.args, *call.keywords]
    end = source.span(members[-1])[1] if members else site.end - 1
    for option, cost in options.items():
        yield Edit(end, end, ", " * bool(members) + option, cost, f"adds {option}")


def filters(site: Site) -> Iterator[Edit]:
    """Drop the `if` of a comprehension."""
    source = site.source
    for clause in getattr(site.node, "generators", ()):
        last = (clause.ifs or [clause.iter])[-1]
        start, end = source.span(clause.iter)[1], source.span(last)[1]
        if clause.ifs:
            yield Edit(start, end, "", 4.8, "drops a filter")


def added_filter(site: Site) -> Iterator[Edit]:
    if isinstance(site.parent, ast.comprehension) and site.node is site.parent.iter:
        for term in site.terms.conditions(site.budget - 3.4) if not site.parent.ifs else ():
            text = f" if {term.operand(OR)}"
            yield Edit(site.end, site.end, text, 3.4 + term.cost, "adds a filter")


def renamings(site: Site) -> Iterator[Edit]:
    """Swap two variables, however far apart they are in the expression."""
    if not isinstance(site.parent, ast.stmt):
        return
    known = {term.text for term in site.terms.scope.variables}
    names = [n for n in ast.walk(site.node) if isinstance(n, ast.Name) and n.id in known]
    names.sort(key=site.source.span)
    for first, second in itertools.combinations(names[:12], 2):
        if first.id != second.id:
            extra = k.mismatch_cost(site.region.kinds(first), site.region.kinds(second))
            yield site.exchange(first, second, 4.4 + extra, "swaps two variables")
