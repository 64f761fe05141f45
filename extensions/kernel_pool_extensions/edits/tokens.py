"""Edits of one word or sign: operators, constants, attributes, and the names of functions."""

import ast
import itertools
import re
from collections.abc import Iterator

from . import kinds as k
from .scope import is_callee
from .site import Site
from .source import ATOM, SIGN, Edit, Source

_ORDERS = ("<", "<=", ">", ">=", "==", "!=")
_ARITHMETIC = ("+", "-", "*", "//", "/", "%", "**")
_BITS = ("&", "|", "^", "<<", ">>")
_CONFUSED_SIGNS = {
    frozenset(pair.split(",")): cost
    for cost, pairs in {
        2.0: "<,<=;>,>=",
        2.5: "+,-;and,or;/,//;in,not in;is,is not;==,!=;<,>;<=,>=",
        3.0: "==,<=;==,>=;&,|;&,^;|,^;<<,>>;//,%;+,*;*,**;<,>=;>,<=",
        3.4: "!=,<;!=,>;*,//;*,/;/,%",
        4.5: "==,is;!=,is not;==,in;!=,not in",
    }.items()
    for pair in pairs.split(";")
}
_FUNCTIONS = (
    "min max; any all; floor ceil round int trunc; int float str abs; sum len max min; ord chr; "
    "sorted reversed list set tuple; heappush heappushpop heapreplace; nlargest nsmallest; "
    "bisect_left bisect_right; insort_left insort_right; range enumerate; zip zip_longest product; "
    "permutations combinations combinations_with_replacement product; copy deepcopy; map filter; "
    "sin cos tan; log log2 log10 exp sqrt isqrt; gcd lcm; list deque; dict set list; bin hex oct"
)
_METHODS = (
    "append extend; append appendleft; pop popleft; extend extendleft; append add remove; "
    "add update remove discard; keys values items; lower upper title capitalize; sort reverse; "
    "strip lstrip rstrip; startswith endswith; find rfind index rindex count; get pop setdefault; "
    "split rsplit splitlines partition; partition rpartition; ljust rjust center; match search "
    "fullmatch; isdigit isalpha isalnum isspace isupper islower; issubset issuperset isdisjoint; "
    "union intersection difference symmetric_difference; pop remove; start end; update subtract"
)


def operators(site: Site) -> Iterator[Edit]:
    node = site.node
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    else:
        operands = node.values if isinstance(node, ast.BoolOp) else []
    for left, right in itertools.pairwise(operands):
        yield from other_signs(site.source, left, right)


def other_signs(source: Source, left: ast.expr, right: ast.expr, tail: str = "") -> Iterator[Edit]:
    """Replace the operator between two operands. `tail` is the `=` of `+=` and the like."""
    start, end = source.operator_between(left, right)
    old = " ".join(source.code[start:end].split()).removesuffix(tail)
    costs = {new: 3.7 for new in _ORDERS if old in _ORDERS}
    if old in _ARITHMETIC + _BITS:
        costs = {
            new: 4.2 if (new in _BITS) == (old in _BITS) else 5.5 for new in _ARITHMETIC + _BITS
        }
    for pair, cost in _CONFUSED_SIGNS.items():
        costs |= dict.fromkeys(pair, cost) if old in pair else {}
    for new in sorted(costs.keys() - {old}):
        is_tight = new.isalpha() and not source.code[start - 1].isspace()
        text = f" {new} " if is_tight else new + tail
        yield Edit(start, end, text, costs[new], f"uses {new}{tail} in place of {old}{tail}")


def constants(site: Site) -> Iterator[Edit]:
    node = site.node
    is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    literal = node.operand if isinstance(node, ast.UnaryOp) and is_negated else node
    if not isinstance(literal, ast.Constant):
        return
    value = literal.value
    if isinstance(value, bool):
        yield site.put(str(not value), 2.6, f"uses {not value} in place of {value}")
    elif isinstance(value, int | float) and abs(value) < 1e30:
        if not isinstance(getattr(site.parent, "op", None), ast.USub):
            yield from _numbers(site, -value if is_negated else value)
    elif isinstance(value, str) and len(value) <= 80:
        yield from _texts(site, value)


def _numbers(site: Site, value: float) -> Iterator[Edit]:
    costs = dict.fromkeys(range(-2, 11), 6.0) | dict.fromkeys((16, 100, 256, 1000), 6.5)
    if value:
        scaled = (value * 2, value * 10, *(value // n for n in (2, 10) if value % n == 0))
        costs |= dict.fromkeys(scaled, 5.0)
    costs |= {value + 2: 4.8, value - 2: 4.8, 2: 4.2, -value: 3.8, -1: 3.6, 0: 3.3, 1: 3.3}
    costs |= {value + 1: 2.8, value - 1: 2.8 if value else 3.2}
    sign = getattr(site.parent, "op", None)
    idle = {0, -1, -2} if isinstance(sign, ast.Add | ast.Sub) else set()
    if isinstance(site.parent, ast.BinOp) and isinstance(sign, ast.Mult | ast.FloorDiv | ast.Pow):
        idle = {1}
    for new, cost in costs.items():
        if new != value and new not in idle:
            yield site.put(repr(new), cost, "changes a number", SIGN if new < 0 else ATOM)


def _texts(site: Site, value: str) -> Iterator[Edit]:
    costs = {value[:n] + value[n + 1 :]: 6.0 for n in range(len(value))}
    costs |= {value[:n] + value[n : n + 2][::-1] + value[n + 2 :]: 6.5 for n in range(len(value))}
    costs |= {value.swapcase(): 5.0, value[::-1]: 5.0, value + " ": 5.0, value.strip(): 5.0}
    if len(value) == 1:
        costs |= dict.fromkeys("()[]{}<>+-*/.,:;_01azAZ\n", 6.0)
    written = [n.value for n in site.region.expressions if isinstance(n, ast.Constant)]
    letters = [each for each in written if isinstance(each, str) and len(each) == 1]
    costs |= {value + each: 6.0 for each in letters if each not in value}
    for new, cost in costs.items():
        if new != value:
            text = repr(new)
            if site.text.endswith('"') and not {"'", '"'} & set(new):
                text = f'"{text[1:-1]}"'
            yield site.put(text, cost, "changes a string")


def attributes(site: Site) -> Iterator[Edit]:
    node = site.node
    if not isinstance(node, ast.Attribute):
        return
    members = site.region.types.members_of(site.region.kinds(node.value))
    is_called = is_callee(site.source, node)
    costs = {}
    if not members:
        others = (n for n in site.region.expressions if isinstance(n, ast.Attribute))
        costs = {n.attr: 4.2 for n in others if is_callee(site.source, n) == is_called}
    costs |= _similar_names(f"{_METHODS}; {_FUNCTIONS}", node.attr)
    for name, kinds in members.items():
        if k.seen_as(kinds, frozenset({"method"})) == is_called:
            costs[name] = 3.1 + (0 if is_called else k.mismatch_cost(site.wanted, kinds) / 2)
    if site.text.endswith(node.attr):
        for name in sorted(costs.keys() - {node.attr}):
            why = f"uses .{name} in place of .{node.attr}"
            yield Edit(site.end - len(node.attr), site.end, name, costs[name], why)


def functions(site: Site) -> Iterator[Edit]:
    node = site.node
    if not isinstance(node, ast.Name):
        return
    costs = _similar_names(_FUNCTIONS, node.id) if node.id not in _variables(site) else {}
    if is_callee(site.source, node):
        scope = site.terms.scope
        costs |= {term.text: 2.8 + term.cost for term, _ in scope.callables}
        given = (t for t in scope.variables if k.seen_as(t.kinds, frozenset({"function"})))
        costs |= {term.text: 2.5 + term.cost for term in given}
    for name in sorted(costs.keys() - {node.id}):
        yield site.put(name, costs[name], f"uses {name} in place of {node.id}")


def _variables(site: Site) -> set[str]:
    return {name for bound in site.region.bindings.values() for name in bound}


def _similar_names(table: str, name: str) -> dict[str, float]:
    """The names that `name` is often confused with. Those of a small family cost less."""
    families = [names for family in table.split(";") if name in (names := family.split())]
    families.sort(key=len, reverse=True)
    return {other: 2.2 + len(family) * 0.3 for family in families for other in family}


def keywords(source: Source, statement: ast.stmt) -> Iterator[Edit]:
    start = source.span(statement)[0]
    word = re.compile(r"yield\s+from\b|\w*").match(source.code, start)
    old = " ".join(word[0].split()) if word else ""
    is_in_loop = source.loop_around(statement) is not None
    others = {
        "if": {"while": 3.8},
        "while": {"if": 4.5},
        "elif": {"if": 4.0},
        "break": {"continue": 3.0, "return": 5.0},
        "continue": {"break": 3.0, "return": 5.0},
        "return": {"yield": 5.5},
        "yield": {"yield from": 3.8, "return": 5.5},
        "yield from": {"yield": 3.8, "return": 5.5},
        "pass": {"continue": 3.5, "break": 3.5} if is_in_loop else {},
    }.get(old, {})
    if old == "if":
        others["elif"] = 4.0  # valid only after another `if`; compiling shows that
    for new, cost in others.items() if word else ():
        end = start + len(word[0] if word else "")
        yield Edit(start, end, new, cost, f"uses {new} in place of {old}")
