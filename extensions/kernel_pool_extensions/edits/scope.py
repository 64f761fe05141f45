"""The variables and expressions that an edit may use at a place in a program."""

import ast
import collections
import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from . import kinds as k
from .kinds import Kinds, Types
from .source import ATOM, Function, Loop, Source, expressions_of

_MAX_VARIABLES, _MAX_FRAGMENTS, _LONGEST_FRAGMENT = 24, 40, 70
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_NO_FRAGMENTS = ast.Name | ast.Slice | ast.Starred | ast.Yield | ast.YieldFrom | ast.NamedExpr


class Term(NamedTuple):
    """An expression that an edit may use. Its cost is added to the edit's."""

    cost: float
    text: str
    kinds: Kinds
    precedence: int = ATOM

    def operand(self, required: int) -> str:
        return self.text if self.precedence >= required else f"({self.text})"


class Region:
    """The names and expressions of an outermost function, or of a top-level statement."""

    def __init__(self, source: Source, types: Types, root: ast.stmt) -> None:
        self.source, self.types, self.root = source, types, root
        nodes = list(ast.walk(root))
        self.statements = [node for node in nodes if isinstance(node, ast.stmt)]
        self.expressions = [each for s in self.statements for each in expressions_of(s)]
        self.uses: dict[str, list[ast.Name]] = collections.defaultdict(list)
        self.bindings: dict[ast.AST | None, dict[str, list[ast.AST]]] = {}
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.uses[node.id].append(node)
            elif isinstance(node, ast.Name | ast.arg):
                name = node.id if isinstance(node, ast.Name) else node.arg
                self.bindings.setdefault(self.owner(node), {}).setdefault(name, []).append(node)
        self.functions = [node for node in self.statements if isinstance(node, Function)]
        self._kinds: dict[str, Kinds] = {}

    def owner(self, node: ast.AST) -> ast.AST | None:
        """The innermost function, lambda or comprehension around the node."""
        return next(owners(self.source, node), None)

    def kinds_of_name(self, name: str) -> Kinds:
        if name not in self._kinds:
            self._kinds[name] = k.UNKNOWN  # ends the recursion of `x = x + 1`
            seen = [self.types.names.get((each.lineno, name), ()) for each in self.functions]
            found = k.UNKNOWN.union(*seen, *map(self.types.at, self.uses.get(name, ())))
            self._kinds[name] = found or k.UNKNOWN.union(*self._assigned(name))
        return self._kinds[name]

    def _assigned(self, name: str) -> Iterator[Kinds]:
        for bound in self.bindings.values():
            for node in bound.get(name, ()):
                parent = self.source.parents[node]
                if isinstance(parent, ast.Assign):
                    yield self.kinds(parent.value)
                elif isinstance(parent, ast.For | ast.comprehension):
                    yield k.elements(self.kinds(parent.iter))

    def kinds(self, node: ast.expr) -> Kinds:
        if isinstance(node, ast.Name):
            return self.kinds_of_name(node.id)
        if found := self.types.at(node) or k.from_syntax(node):
            return found
        if isinstance(node, ast.Subscript):
            whole = self.kinds(node.value)
            return whole if isinstance(node.slice, ast.Slice) else k.items(whole)
        if isinstance(node, ast.Attribute):
            return self.types.members_of(self.kinds(node.value)).get(node.attr, k.UNKNOWN)
        if isinstance(node, ast.BinOp):
            return self.kinds(node.left) or self.kinds(node.right)
        return k.UNKNOWN

    @functools.cached_property
    def fragments(self) -> list[tuple[ast.expr, str, frozenset[str]]]:
        """The expressions that an edit may copy, with their text and the variables they use."""
        variables = {name for bound in self.bindings.values() for name in bound}
        found = []
        for node in self.expressions:
            if isinstance(node, _NO_FRAGMENTS) or is_callee(self.source, node):
                continue
            text = self.source.text(node)
            if len(text) <= _LONGEST_FRAGMENT and len(text.splitlines()) == 1:
                names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
                own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
                if not isinstance(node, ast.Tuple) or isinstance(node.ctx, ast.Load):
                    found.append((node, text, frozenset(n.id for n in names) & variables - own))
        return found


@functools.lru_cache(4)
def _assertion_variables(source: Source) -> set[str]:
    return assertion_variables(source.tree)


class Scope:
    """What an edit can use at the offset `place`, which is in or beside `node`."""

    def __init__(self, region: Region, node: ast.AST, place: int) -> None:
        self.region, self.source, self.types = region, region.source, region.types
        self.node, self._place, self._line = node, place, region.source.line_at(place)
        self.functions = self.source.functions_around(node)

    @functools.cached_property
    def variables(self) -> list[Term]:
        """The variables that may have a value here, cheapest first."""
        found = {term.text: term for term in self._globals()}
        for owner in reversed([*owners(self.source, self.node)]):
            for name, bindings in self.region.bindings.get(owner, {}).items():
                extra = min(self._binding_cost(owner, binding) for binding in bindings)
                if extra < 9 and name != "_":
                    found[name] = self._variable(name, extra)
        return sorted(found.values())[:_MAX_VARIABLES]

    def _globals(self) -> Iterator[Term]:
        for statement in self.source.tree.body[:200]:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else None
            is_open = isinstance(target, ast.Name) and target.id not in _assertion_variables(
                self.source
            )
            if is_open and isinstance(target, ast.Name) and statement is not self.region.root:
                kinds = self.region.kinds_of_name(target.id)
                kinds = kinds or k.from_syntax(getattr(statement, "value", target))
                yield Term(1.6 if target.id in self.region.uses else 2.2, target.id, kinds)

    def _variable(self, name: str, extra: float) -> Term:
        uses = self.region.uses.get(name, ())
        if not uses:
            extra -= 0.7  # a variable that is never read was probably meant to be
        elif any(abs(use.lineno - self._line) <= 1 for use in uses):
            extra -= 0.15
        return Term(1.3 + extra, name, self.region.kinds_of_name(name))

    def _binding_cost(self, owner: ast.AST, binding: ast.AST) -> float:
        """The cost of relying on this assignment. It is 9 if that cannot have run yet."""
        if not (isinstance(binding, ast.Name) and self.functions and owner is self.functions[0]):
            return 0
        around = [self.node, *self.source.ancestors(self.node)]
        holders = list(self.source.ancestors(binding))
        statement = next(each for each in holders if isinstance(each, ast.stmt))
        made = self.source.span(getattr(statement, "iter", statement))[1]
        loops = [each for each in holders if isinstance(each, Loop)]
        if min(made, self._body_start(statement)) <= self._place:
            return 0 if all(loop in around for loop in loops) else 1
        return 2 if any(loop in around for loop in loops) else 9

    def _body_start(self, statement: ast.stmt) -> int:
        body = getattr(statement, "body", None)
        return self.source.span(body[0])[0] if body else len(self.source.code)

    @functools.cached_property
    def fragments(self) -> list[Term]:
        """The expressions that are written elsewhere in the function."""
        known, found = {term.text for term in self.variables}, {}
        for node, text, needs in self.region.fragments:
            if needs <= known:
                cost = 1.9 + min(len(text), 40) / 50 + min(abs(node.lineno - self._line), 20) / 50
                cost += 0.6 * isinstance(node, ast.BinOp | ast.Tuple | ast.BoolOp | ast.List)
                term = Term(cost, text, self.region.kinds(node), self.source.precedence(node))
                found[text] = min(term, found.get(text, term))
        return sorted(found.values())[:_MAX_FRAGMENTS]

    @functools.cached_property
    def callables(self) -> list[tuple[Term, list[Kinds]]]:
        """The program's functions, with the kinds of their results and parameters."""
        inner = [f for f in self.region.functions if self.region.owner(f) in self.functions]
        outer = [each for each in self.source.tree.body if isinstance(each, Function)]
        home = self.source.parents[self.region.root]
        methods = home.body if isinstance(home, ast.ClassDef) else []
        found = []
        for function in [*inner, *outer, *(m for m in methods if isinstance(m, Function))]:
            is_method = function in methods
            if function.name.startswith(("test", "__")):
                continue
            required = function.args.args[is_method : -len(function.args.defaults) or None]
            takes = [self.types.names.get((function.lineno, a.arg), k.UNKNOWN) for a in required]
            returns = (n.value for n in ast.walk(function) if isinstance(n, ast.Return) and n.value)
            gives = k.UNKNOWN.union(*map(self.types.at, returns))
            cost = 0.8 if function in self.functions or function in inner else 1.2
            found.append((Term(cost, "self." * is_method + function.name, gives), takes))
        return sorted(found, key=lambda each: each[0].cost)[:8]


def owners(source: Source, node: ast.AST) -> Iterator[ast.AST]:
    kinds = Function | ast.Lambda | _COMPREHENSIONS
    return (each for each in source.ancestors(node) if isinstance(each, kinds))


def is_callee(source: Source, node: ast.AST) -> bool:
    parent = source.parents[node]
    return isinstance(parent, ast.Call) and parent.func is node


def assertion_variables(tree: ast.Module) -> set[str]:
    """The global variables that assertions read and functions do not.

    The program's own checks depend on them, so no edit may use or change them.
    """
    tops = [each for each in tree.body if not isinstance(each, Function | ast.ClassDef)]
    stored = {each.id for top in tops for each in _names(top, ast.Store)}
    asserts = (each for each in ast.walk(tree) if isinstance(each, ast.Assert))
    asserted = {each.id for check in asserts for each in _names(check, ast.Load)}
    return (stored & asserted) - read_by_functions(tree)


def read_by_functions(tree: ast.Module) -> set[str]:
    """The names that functions read from an outer scope, other than in assertions."""
    found = set()
    for node in (each for each in ast.walk(tree) if isinstance(each, Function | ast.Lambda)):
        own = {each.id for each in _names(node, ast.Store)}
        own |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        found |= reads_outside_asserts(node).keys() - own
    return found


def reads_outside_asserts(node: ast.AST) -> Counter[str]:
    """How often each name is read outside assertions."""
    asserts = (each for each in ast.walk(node) if isinstance(each, ast.Assert))
    inside = Counter(each.id for check in asserts for each in _names(check, ast.Load))
    return Counter(each.id for each in _names(node, ast.Load)) - inside


def expected_values(tree: ast.Module) -> dict[str, str]:
    """Map each global that only assertions read, and that is set once to a literal, to its dump."""
    tops = [each for each in tree.body if not isinstance(each, Function | ast.ClassDef)]
    stores = Counter(each.id for top in tops for each in _names(top, ast.Store))
    read = read_by_functions(tree).union(*map(reads_outside_asserts, tops))
    found = {}
    for each in tree.body:
        if isinstance(each, ast.Assign) and isinstance(target := each.targets[0], ast.Name):
            is_literal = not any(isinstance(n, ast.Name | ast.Call) for n in ast.walk(each.value))
            if is_literal and stores[target.id] == 1 and target.id not in read:
                found[target.id] = ast.dump(each.value)
    return found


def _names(node: ast.AST, use: type) -> Iterator[ast.Name]:
    return (e for e in ast.walk(node) if isinstance(e, ast.Name) and isinstance(e.ctx, use))
