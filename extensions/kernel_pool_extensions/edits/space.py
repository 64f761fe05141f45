"""Collects all the edits of a program's statements, and orders them by cost."""

import ast
import collections
import functools
import itertools
import math
import random
import warnings
from collections.abc import Collection, Iterable, Iterator

from ..splicing import spliced
from . import extending, reshaping, statements, tokens
from .kinds import Types
from .scope import Region, Scope, is_callee, owners
from .site import Site
from .source import Edit, Function, Source, expressions_of
from .terms import Terms

_FOR_VALUES = (
    *(tokens.operators, tokens.constants, tokens.attributes, tokens.functions),
    *(reshaping.boundaries, reshaping.swaps, reshaping.unwrappings, reshaping.omissions),
    *(reshaping.regroupings, reshaping.wrappings, reshaping.slices, reshaping.arguments),
    *(reshaping.filters, reshaping.added_filter, reshaping.renamings),
    *(extending.replacements, extending.conditions, extending.extensions, extending.limits),
    *(extending.applications, extending.fallbacks),
)
_FOR_TARGETS = (tokens.attributes, reshaping.swaps, reshaping.slices, extending.targets)
_FOR_CALLEES = (tokens.attributes, tokens.functions)
_FOR_CALL_STATEMENTS = (reshaping.swaps, reshaping.omissions, reshaping.arguments)
_MAX_SITES = 150
_MAX_PAIRED = 300
_MAX_SCOPES = 256
_RANDOM_BUDGETS = (3.5, 5.0, 5.0, 6.5)


class Space:
    """The possible edits of one program. `types` from a run of it narrow them down.

    No edit adds a `try`, touches an `assert` or a `raise`, or uses a value from outside the
    program.
    """

    def __init__(self, source: Source | str, types: Types | None = None) -> None:
        self.source = Source(source) if isinstance(source, str) else source
        self._types = types or Types()
        self._region = functools.lru_cache(_MAX_SCOPES)(self._new_region)
        self._terms = functools.lru_cache(_MAX_SCOPES)(self._new_terms)

    def at(self, lines: Collection[int] | None = None, max_cost: float = 6.0) -> list[Edit]:
        """List the edits of the statements on these lines, cheapest first. Some may not compile."""
        found = [edit for each in self._statements(lines) for edit in self.of(each, max_cost)]
        return list(self.distinct(sorted(found, key=lambda edit: edit.cost), set()))

    def pick(self, rng: random.Random, lines: Collection[int] | None = None) -> Edit | None:
        """Choose a random edit that compiles, favouring cheap ones. None if none is found."""
        choices = self._statements(lines)
        for statement in rng.sample(choices, min(len(choices), 50)):
            edits = self.of(statement, rng.choice(_RANDOM_BUDGETS)) or self.of(statement, 6.5)
            weights = [math.exp(-edit.cost) for edit in edits]
            for edit in rng.choices(edits, weights, k=5) if edits else ():
                if compiles(edit.applied(self.source.code)):
                    return edit
        return None

    def of(self, statement: ast.stmt, max_cost: float) -> list[Edit]:
        """List the edits of one statement, unordered and with duplicates."""
        functions = self.source.functions_around(statement)
        region = self._region(functions[-1] if functions else statement)
        inline = self._affordable(self._within_statement(region, statement, max_cost), max_cost)
        whole = self._of_whole_statement(region, statement, max_cost) if functions else ()
        return [*inline, *self._affordable(whole, max_cost), *self._combinations(inline, max_cost)]

    def distinct(self, edits: Iterable[Edit], seen: set[int]) -> Iterator[Edit]:
        """Drop each edit that gives the same text as an earlier one. This updates `seen`."""
        code = self.source.code
        for edit in edits:
            start, end = code.rfind("\n", 0, edit.start) + 1, code.find("\n", edit.end)
            lines = (
                code[start : edit.start] + edit.text + code[edit.end : end if end >= 0 else None]
            )
            if (key := hash((start, end, lines))) not in seen:
                seen.add(key)
                yield edit

    def _statements(self, lines: Collection[int] | None) -> list[ast.stmt]:
        if lines is None:
            return self.source.statements
        return [s for s in self.source.statements if any(n in lines for n in own_lines(s))]

    def _affordable(self, edits: Iterable[Edit], max_cost: float) -> list[Edit]:
        code = self.source.code
        return [e for e in edits if e.cost <= max_cost and e.text != code[e.start : e.end]]

    def _new_region(self, root: ast.stmt) -> Region:
        return Region(self.source, self._types, root)

    def _new_terms(self, region: Region, node: ast.AST, place: int) -> Terms:
        return Terms(Scope(region, node, place))

    def _within_statement(
        self, region: Region, statement: ast.stmt, budget: float
    ) -> Iterator[Edit]:
        source = self.source
        start, home = source.span(statement)[0], region.owner(statement)
        anchors: dict[ast.AST | None, ast.AST] = {home: statement}
        for node in itertools.islice(expressions_of(statement), _MAX_SITES):
            # The expressions of one statement or comprehension share their terms.
            anchor = anchors.setdefault(next(owners(source, node), None), node)
            site = Site(region, node, functools.partial(self._terms, region, anchor, start), budget)
            for operator in _editors(site):
                yield from operator(site)
        if not isinstance(statement, Function):
            yield from tokens.keywords(source, statement)
            yield from statements.forms(region, statement)

    def _of_whole_statement(
        self, region: Region, statement: ast.stmt, budget: float
    ) -> Iterator[Edit]:
        terms = functools.partial(self._terms, region)
        yield from statements.deletions(self.source, statement)
        yield from statements.moves(region, statement)
        yield from statements.declarations(region, statement)
        yield from statements.results(region, statement, terms, budget)
        yield from statements.substitutions(region, statement, terms, budget)
        yield from statements.insertions(region, statement, terms, budget)
        yield from statements.branches(region, statement, terms, budget)

    def _combinations(self, edits: list[Edit], budget: float) -> Iterator[Edit]:
        """Combine edits: one edit repeated within a statement, or two different edits."""
        code = self.source.code
        cheap = sorted((e for e in edits if e.cost <= budget - 1), key=lambda edit: edit.cost)
        cheap = list(self.distinct(cheap[: _MAX_PAIRED * 4], set()))
        alike = collections.defaultdict(list)
        for edit in cheap:
            alike[code[edit.start : edit.end], edit.text].append(edit)
        for group in alike.values():
            if len(group) > 1 and (edit := _joined(code, group, group[0].cost + 1)):
                yield edit
        for number, first in enumerate(cheap[:_MAX_PAIRED]):
            for second in cheap[:number]:
                if (cost := first.cost + second.cost + 0.6) > budget:
                    break
                if edit := _joined(code, [first, second], cost):
                    yield edit


def _joined(code: str, edits: list[Edit], cost: float) -> Edit | None:
    """Join several edits into one. Return None if they overlap."""
    edits = sorted(edits, key=lambda edit: edit.start)
    for before, edit in itertools.pairwise(edits):
        if before.end > edit.start or before.start == edit.start:
            return None
    start, end = edits[0].start, edits[-1].end
    why = " and ".join(dict.fromkeys(edit.why for edit in edits))
    return Edit(start, end, spliced(code, edits, start, end), cost, why)


def _editors(site: Site) -> tuple:
    node = site.node
    if is_callee(site.source, node):
        return _FOR_CALLEES
    if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        return _FOR_TARGETS
    if isinstance(site.parent, ast.Expr) and not isinstance(node, ast.Compare | ast.BinOp):
        return _FOR_CALL_STATEMENTS
    if isinstance(node, ast.Slice | ast.Starred | ast.Lambda):
        return (reshaping.swaps,)
    if isinstance(node, ast.GeneratorExp):
        return (reshaping.filters,)
    return _FOR_VALUES


def own_lines(statement: ast.stmt) -> range:
    """The lines of a statement, without those of its body."""
    body = getattr(statement, "body", None)
    last = body[0].lineno - 1 if body else statement.end_lineno or 0
    return range(statement.lineno, max(last, statement.lineno) + 1)


def compiles(code: str) -> bool:
    return syntax_error(code) is None


def syntax_error(code: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code.removeprefix("\ufeff"), "<edit>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return None
