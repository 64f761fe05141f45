"""Edits of whole statements: missing, extra, misplaced, wrongly indented, or of the wrong form."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from . import kinds as k
from .extending import places
from .scope import Region, Term
from .source import ATOM, LAMBDA, Edit, Function, Loop, Source, is_docstring
from .terms import Terms, is_not_constant, within
from .tokens import other_signs

TermsAt = Callable[[ast.AST, int], Terms]

_JUMPS = ast.Return | ast.Raise | ast.Break | ast.Continue
_FIXED = Function | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Global | ast.Nonlocal
_INSERTION = 2.8
_FARTHEST_MOVE = 15


class Slot(NamedTuple):
    """Where a statement could go: after the line `above`, and perhaps last in its block."""

    above: int
    indent: str
    is_last: bool


def block_of(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    parent = source.parents[statement]
    blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if statement in block)


def has_own_lines(source: Source, statement: ast.stmt) -> bool:
    """Whether the statement has its lines to itself, and is not an `elif`."""
    start, end = source.span(statement)
    rest = source.code[end : source.line_span(1, statement.end_lineno or 1)[1]].strip()
    is_elif = isinstance(statement, ast.If) and source.code.startswith("elif", start)
    return not (source.before(statement).strip() or rest[:1] == ";" or is_elif)


def is_protected(statement: ast.stmt) -> bool:
    """Whether no edit may delete or move the statement, as for one that reports an error."""
    guards = (isinstance(node, ast.Raise | ast.Assert) for node in ast.walk(statement))
    return isinstance(statement, _FIXED) or is_docstring(statement) or any(guards)


def slots(source: Source, statement: ast.stmt) -> Iterator[Slot]:
    """Yield the slot before the statement, and the one after it if it ends its block."""
    if not has_own_lines(source, statement) or is_docstring(statement):
        return
    indent, block = source.before(statement), block_of(source, statement)
    above = min(n.lineno for n in [statement, *getattr(statement, "decorator_list", ())]) - 1
    while source.code[slice(*source.line_span(above, above))].lstrip().startswith("#"):
        above -= 1  # a comment stays with the statement below it
    yield Slot(above, indent, False)
    if statement is block[-1] and not isinstance(statement, _JUMPS):
        yield Slot(statement.end_lineno or 0, indent, True)


def forms(region: Region, statement: ast.stmt) -> Iterator[Edit]:
    """Keep the expression but change the kind of statement, as from `=` to `+=`."""
    source = region.source
    start, end = source.span(statement)
    if isinstance(statement, ast.AugAssign):
        yield from other_signs(source, statement.target, statement.value, "=")
        span = source.operator_between(statement.target, statement.value)
        yield Edit(*span, "=", 3.4, "assigns in place of updating")
    elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        span = source.operator_between(statement.targets[0], statement.value)
        for sign, cost in {"+=": 3.2, "-=": 4.2, "*=": 4.2, "|=": 5.2, "//=": 5.6}.items():
            yield Edit(*span, sign, cost, "updates in place of assigning")
    elif isinstance(statement, ast.Expr) and not is_protected(statement) and region.functions:
        yield Edit(start, start, "return ", 3.4, "returns a result that was dropped")
        yield Edit(start, start, "yield from ", 4.4, "yields results that were dropped")
        if isinstance(statement.value, ast.Compare):
            span = source.operator_between(statement.value.left, statement.value.comparators[0])
            yield Edit(*span, "=", 2.5, "assigns in place of comparing")
    if isinstance(statement, ast.Return) and statement.value:
        value = source.text(statement.value)
        if isinstance(statement.value, ast.Call):
            yield Edit(start, end, value, 5.0, "goes on in place of returning")
            yield Edit(start, end, f"yield from {value}", 5.0, "yields in place of returning")


def results(region: Region, statement: ast.stmt, terms: TermsAt, budget: float) -> Iterator[Edit]:
    """Assign a call's unused result to a variable, or turn `a.method(b)` into `a = b`."""
    source = region.source
    start, end = source.span(statement)
    if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
        return
    why = "keeps a result that was dropped"
    for term in terms(statement, start).scope.variables if budget >= 3 else ():
        yield Edit(start, start, f"{term.text} = ", 2.8 + term.cost, why)
        yield Edit(start, start, f"{term.text} += ", 3.8 + term.cost, why)
    if isinstance(call.func, ast.Attribute) and len(call.args) == 1:
        text = f"{source.text(call.func.value)} = {source.text(call.args[0])}"
        yield Edit(start, end, text, 5.0, "assigns in place of changing")


def deletions(source: Source, statement: ast.stmt) -> Iterator[Edit]:
    if is_protected(statement) or isinstance(statement, ast.Pass):
        return
    first, last = statement.lineno, statement.end_lineno or 0
    cost, why = 5.4 + min(last - first, 6) / 2, "deletes a statement"
    if not has_own_lines(source, statement):
        return
    start, end = source.line_span(first, last)
    if len(block_of(source, statement)) == 1:
        yield Edit(*source.span(statement), "pass", cost + 1.5, why)
    elif comment := source.code[source.span(statement)[1] : end].strip():
        yield Edit(start, end, source.before(statement) + comment, cost, why)
    else:
        yield Edit(source.line_span(1, first - 1)[1], end, "", cost, why)
    if isinstance(statement, ast.If) and not statement.orelse:
        body = statement.body[0]
        if has_own_lines(source, body):
            text = _indented(source, first + 1, last, source.before(body), source.before(statement))
            yield Edit(start, end, text, 5.8, "drops a condition")


def moves(region: Region, statement: ast.stmt) -> Iterator[Edit]:
    source = region.source
    block = block_of(source, statement)
    if len(block) == 1 or not _is_movable(source, statement):
        return
    first, last = statement.lineno, statement.end_lineno or 0
    owner, (start, end) = region.owner(statement), source.line_span(first, last)
    for other in region.statements:
        if abs(other.lineno - first) > _FARTHEST_MOVE or first <= other.lineno <= last:
            continue
        for slot in slots(source, other) if region.owner(other) is owner else ():
            if isinstance(statement, _JUMPS) and not slot.is_last:
                continue  # the code after it would be unreachable
            if edit := _move(source, statement, slot, other in block):
                yield edit
        if other in block and other.lineno > last and _is_movable(source, other):
            after, stop = source.line_span(other.lineno, other.end_lineno or 0)
            text = source.code[after:stop] + source.code[end:after] + source.code[start:end]
            if not isinstance(other, _JUMPS):
                is_next = block.index(other) == block.index(statement) + 1
                yield Edit(start, stop, text, 4.4 if is_next else 6.5, "swaps two statements")


def _move(source: Source, statement: ast.stmt, slot: Slot, is_sibling: bool) -> Edit | None:
    first, last, old = statement.lineno, statement.end_lineno or 0, source.before(statement)
    moved = source.newline + _indented(source, first, last, old, slot.indent)
    start, end = source.line_span(1, first - 1)[1], source.line_span(1, last)[1]
    place = source.line_span(1, slot.above)[1]
    between = source.code[place:start] if place <= start else source.code[end:place]
    passed = sum(1 for line in between.splitlines() if line.strip()[:1] not in ("", "#"))
    if not passed:
        why = "changes a statement's indentation"
        return Edit(start, end, moved, 3.8, why) if slot.indent != old else None
    cost = (4.6 if is_sibling else 5.0) + min(passed, 8) / 6 + min(last - first, 4) / 4
    if place <= start:
        return Edit(place, end, moved + between, cost, "moves a statement up")
    return Edit(start, place, between + moved, cost, "moves a statement down")


def _is_movable(source: Source, statement: ast.stmt) -> bool:
    """Whether a statement can move. Indenting a multi-line string would change its value."""
    texts = (n for n in ast.walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
    is_rigid = any(node.lineno != node.end_lineno for node in texts)
    return has_own_lines(source, statement) and not is_protected(statement) and not is_rigid


def _indented(source: Source, first: int, last: int, old: str, new: str) -> str:
    lines = (source.code[slice(*source.line_span(n, n))] for n in range(first, last + 1))
    return source.newline.join(
        new + line.removeprefix(old) if line.strip() else line for line in lines
    )


def insertions(
    region: Region, statement: ast.stmt, terms: TermsAt, budget: float
) -> Iterator[Edit]:
    source, why = region.source, "adds a missing statement"
    for slot in slots(source, statement):
        place = source.line_span(1, slot.above)[1]
        found = terms(statement, place)
        built, lead = StatementBuilder(found, budget - _INSERTION), source.newline + slot.indent
        is_in_loop = source.loop_around(statement) is not None
        choices = list(built.effects())
        if slot.is_last:
            choices += built.jumps(budget - _INSERTION, is_in_loop)
        # What a loop needs for its next turn is most often written last.
        base = _INSERTION - 0.2 * (slot.is_last and isinstance(source.parents[statement], Loop))
        for cost, text in choices:
            yield Edit(place, place, lead + text, base + cost, why)
        inner = lead + _indent_unit(source, statement)
        for cost, text in built.jumps(min(budget - 5.2, 3.2), is_in_loop) if budget > 6 else ():
            for check in found.conditions(budget - 3.6 - cost) if not slot.is_last else ():
                guard = f"{lead}if {check.text}:{inner}{text}"
                yield Edit(place, place, guard, 3.6 + cost + check.cost, "adds a missing case")


def branches(region: Region, statement: ast.stmt, terms: TermsAt, budget: float) -> Iterator[Edit]:
    """Add an `else`, or put a statement under a condition."""
    source = region.source
    start, end = source.line_span(statement.lineno, statement.end_lineno or 0)
    indent, step = source.before(statement), _indent_unit(source, statement)
    if budget < 5.5 or indent.strip():
        return
    lead = source.newline + indent
    if isinstance(statement, ast.If) and not statement.orelse:
        built = StatementBuilder(terms(statement, start), budget - 4.2)
        is_in_loop = source.loop_around(statement) is not None
        for cost, text in [*built.effects(), *built.jumps(budget - 4.2, is_in_loop)]:
            yield Edit(end, end, f"{lead}else:{lead}{step}{text}", 4.2 + cost, "adds an else")
    if _is_movable(source, statement):
        body = _indented(source, statement.lineno, statement.end_lineno or 0, indent, indent + step)
        for check in terms(statement, start).conditions(budget - 4.2):
            text = f"{indent}if {check.text}:{source.newline}{body}"
            yield Edit(start, end, text, 4.2 + check.cost, "makes a statement conditional")


def substitutions(
    region: Region, statement: ast.stmt, terms: TermsAt, budget: float
) -> Iterator[Edit]:
    """Replace a simple statement with a new one."""
    source = region.source
    if hasattr(statement, "body") or isinstance(statement, ast.Match) or is_protected(statement):
        return
    start, end = source.span(statement)
    base = 2.4 if isinstance(statement, ast.Pass) or source.text(statement) == "return" else 3.8
    built = StatementBuilder(terms(statement, start), budget - base)
    choices = list(built.effects())
    if statement is block_of(source, statement)[-1]:
        choices += built.jumps(budget - base, source.loop_around(statement) is not None)
    for cost, text in choices:
        yield Edit(start, end, text, base + cost, "replaces a statement")


def declarations(region: Region, statement: ast.stmt) -> Iterator[Edit]:
    """Add `nonlocal` or `global` for a variable that the statement assigns."""
    source = region.source
    functions = source.functions_around(statement)
    target = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
    if not (functions and isinstance(target, ast.Name)):
        return
    is_outer = any(target.id in region.bindings.get(each, ()) for each in functions[1:])
    assigned = (t for each in source.tree.body for t in getattr(each, "targets", ()))
    if is_outer or any(getattr(each, "id", None) == target.id for each in assigned):
        text = f"{'nonlocal' if is_outer else 'global'} {target.id}"
        for slot in [each for s in functions[0].body[:2] for each in slots(source, s)][:1]:
            place = source.line_span(1, slot.above)[1]
            yield Edit(place, place, source.newline + slot.indent + text, 3.0, f"adds {text}")


def _indent_unit(source: Source, statement: ast.stmt) -> str:
    """One level of indentation in the function around the statement."""
    function = source.functions_around(statement)[0]
    inner = source.before(function.body[-1]).removeprefix(source.before(function))
    return inner if inner.isspace() else "    "


CostedStatement = tuple[float, str]
"""The extra cost of a new statement, and its one line of text."""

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


class StatementBuilder:
    """Builds the statements that may be missing at a place, from what is in scope there."""

    def __init__(self, terms: Terms, budget: float) -> None:
        self._terms, self._scope, self._budget = terms, terms.scope, budget
        self._region, self._source = terms.scope.region, terms.scope.source

    def effects(self) -> Iterator[CostedStatement]:
        """Yield statements that do not jump: assignments, calls and yields."""
        if self._budget >= 1:
            yield from self._assignments()
            yield from self._changes()
            yield from self._copies()
        if self._budget >= 2:
            yield from ((term.cost, term.text) for term in within(self._terms.calls, self._budget))
            yield from self._exchanges()
            yield from self._yields()

    def jumps(self, budget: float, is_in_loop: bool) -> Iterator[CostedStatement]:
        if is_in_loop:
            yield from ((1.2, "break"), (1.6, "continue"))
        if self._own_nodes(ast.Yield | ast.YieldFrom) or not self._returned:
            yield 1.6, "return"
        if not self._own_nodes(ast.Yield | ast.YieldFrom):
            for term in self._terms.fitting(self._returned, budget - 0.6):
                yield 0.6 + term.cost, f"return {term.text}"

    def _own_nodes(self, kind: type | object) -> list[ast.AST]:
        """The returns or yields of the enclosing function, not of those nested in it."""
        return [node for node in self._nodes if isinstance(node, kind)]  # pyright: ignore

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        nodes = [*self._region.statements, *self._region.expressions]
        wanted = (n for n in nodes if isinstance(n, ast.Return | ast.Yield | ast.YieldFrom))
        return [n for n in wanted if self._region.owner(n) in self._scope.functions[:1]]

    def _kinds_given_by(self, kind: type) -> k.Kinds:
        values = (getattr(node, "value", None) for node in self._own_nodes(kind))
        return k.UNKNOWN.union(*(self._region.kinds(value) for value in values if value))

    @functools.cached_property
    def _returned(self) -> k.Kinds:
        return self._kinds_given_by(ast.Return)

    def _yields(self) -> Iterator[CostedStatement]:
        if self._own_nodes(ast.Yield | ast.YieldFrom):
            for term in self._terms.fitting(self._kinds_given_by(ast.Yield), self._budget - 0.8):
                yield 0.8 + term.cost, f"yield {term.text}"
            for term in within(self._terms.calls, self._budget - 0.3):
                yield 0.3 + term.cost, f"yield from {term.text}"

    def _assignments(self) -> Iterator[CostedStatement]:
        for place in [*self._unbound(), *places(self._terms.simple)][:60]:
            base = 0.5 + place.cost - self._unchanged_bonus(place.text)
            for term in self._terms.fitting(place.kinds, self._budget - base):
                if term.text != place.text and not term.text.startswith(f"{place.text} "):
                    yield base + term.cost, f"{place.text} = {term.text}"
                yield from self._updates(place, term, base)

    def _updates(self, place: Term, term: Term, base: float) -> Iterator[CostedStatement]:
        if term.text in ("0", "-1", "[]", '""') or k.mismatch_cost(place.kinds, term.kinds) > 0.5:
            return
        cost = base + term.cost - 0.6 * (term.text == "1")
        signs = {"+": 0.3} if k.seen_as(place.kinds, k.TEXT) else {}
        if k.may_be(place.kinds, k.NUMBERS) and k.may_be(term.kinds, k.NUMBERS):
            signs = {"+": 0.2, "-": 0.5}
            if term.text != "1":
                signs |= {"*": 1.5, "//": 1.6, "%": 2.0, "/": 2.6}
            for name in ("max", "min") * (is_not_constant(term) and term.text != place.text):
                yield cost + 1.1, f"{place.text} = {name}({place.text}, {term.operand(LAMBDA)})"
        for sign, extra in signs.items():
            yield cost + extra, f"{place.text} {sign}= {term.text}"

    def _unbound(self) -> Iterator[Term]:
        """Yield the variables that the function uses, but that have no value here yet."""
        known = {term.text for term in self._scope.variables}
        bound = self._region.bindings.get(next(iter(self._scope.functions), None), {})
        for name in self._region.uses:
            is_missing = name not in self._source.defined
            if name not in known and (is_missing or name in bound):
                yield Term(0.3 if is_missing else 2.2, name, self._region.kinds_of_name(name))
        for name in sorted(bound.keys() - known - self._region.uses.keys()):
            yield Term(2.2, name, self._region.kinds_of_name(name))

    def _unchanged_bonus(self, name: str) -> float:
        """The discount for changing a variable that starts as a constant and never changes."""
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

    def _changes(self) -> Iterator[CostedStatement]:
        """Yield statements that change an object in place, such as `items.append(x)`."""
        for whole in filter(is_not_constant, within(self._terms.simple, min(self._budget, 3.2))):
            base, prefix = whole.cost - self._unchanged_bonus(whole.text), whole.operand(ATOM)
            if prefix[0] in "[(" or prefix.endswith(")"):
                continue
            for form, cost in self._forms(whole).items():
                form = form.replace("{it}", prefix) if "{it}" in form else f"{prefix}.{form}"
                yield from self._filled(form, base + cost, whole)

    def _forms(self, whole: Term) -> dict[str, float]:
        outer_kinds = k.outer_kinds(whole.kinds)
        forms = {f: c for head in sorted(outer_kinds) for f, c in _CHANGES.get(head, {}).items()}
        if "dict" in outer_kinds:
            forms["del {it}[{}]"] = 1.9
        for name in ("heapq.heappush", "heappush") * ("list" in outer_kinds):
            if name.partition(".")[0] in self._source.defined:
                forms |= {name + "({it}, {})": 1.0, name.replace("push", "ify") + "({it})": 1.5}
        for name, kinds in self._scope.types.members_of(whole.kinds).items():
            forms |= {f"{name}()": 1.8} if "method/0" in kinds else {}
            forms |= {name + "({any})": 1.2} if "method/1" in kinds else {}
        return forms

    def _filled(self, form: str, cost: float, whole: Term) -> Iterator[CostedStatement]:
        holes = {"{}": k.elements(whole.kinds), "{all}": whole.kinds, "{any}": k.UNKNOWN}
        hole = next((each for each in holes if each in form), None)
        if hole is None:
            yield cost, form
            return
        head, _, tail = form.rpartition(hole)
        for term in self._terms.fitting(holes[hole], self._budget - cost):
            if term.text != whole.text:
                yield cost + term.cost, head + term.operand(LAMBDA) + tail

    def _copies(self) -> Iterator[CostedStatement]:
        """Yield the function's other statements, as they are or with a small change."""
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
                if (
                    old != new
                    and k.mismatch_cost(variables[old].kinds, variables[new].kinds) <= 0.5
                ):
                    yield 2.5 + variables[new].cost, re.sub(rf"\b{old}\b", new, text)
            for one, other in itertools.combinations(names, 2):
                pair = {one: other, other: one}
                yield 3.4, "".join(pair.get(word, word) for word in re.split(r"(\w+)", text))

    def _exchanges(self) -> Iterator[CostedStatement]:
        found = list(places(self._terms.simple))[:30]
        for first, second in itertools.combinations(found, 2):
            is_alike = first.text.partition("[")[0] == second.text.partition("[")[0]
            is_plain = first.text.isidentifier() and second.text.isidentifier()
            if (is_alike or is_plain) and not k.mismatch_cost(first.kinds, second.kinds):
                cost = first.cost + second.cost + (1.6 if is_plain else -0.6)
                yield cost, f"{first.text}, {second.text} = {second.text}, {first.text}"
