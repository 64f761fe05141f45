"""Programs as trees of operators, each node with its value on every example.

An operator is a function of ours and the Python source that means the same. The search calls the
function, so no generated source runs on the host. A cost is a description length: one unit is
about four bits, and of the programs that fit the cheapest is the likeliest to be meant.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Row = tuple[Any, ...]

OPERATOR_ERRORS = (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError)
"""What an operator raises for a value that it does not apply to."""

CLOSE = 0.35
"""Programs whose costs differ by no more than this are about equally simple."""

ITEM = "#"
"""The `name` of an operator that takes one item. Its result is named like `first_word`."""


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    source: str
    """A format string. Its fields are the term's parts, and then its constants."""
    run: Callable[..., Any]
    name: str = ""
    """A name for a variable that holds the result. If empty, the first part's name is used."""


class Term:
    """An operator applied to other terms and to constants, with its value on each example."""

    __slots__ = ("_nodes", "constants", "cost", "operator", "own", "parts", "rivals", "values")

    def __init__(
        self, operator: Operator, own: float, parts: tuple["Term", ...], constants: Row, values: Row
    ) -> None:
        self.operator, self.parts, self.constants, self.values = operator, parts, constants, values
        self.own = own
        self._nodes: frozenset[Term] | None = None
        self.rivals: tuple[Term, ...] = ()
        """Other terms, about as simple, that the examples cannot tell from this one."""
        if len(parts) == 1:
            self.cost: float = own + parts[0].cost
        else:
            self.cost = own + sum(node.own for node in set().union(*(p.nodes for p in parts)))

    @property
    def nodes(self) -> frozenset["Term"]:
        """This term and all its subterms. A subterm that is used twice is counted once."""
        if self._nodes is None:
            self._nodes = frozenset([self]).union(*(part.nodes for part in self.parts))
        return self._nodes

    def walk(self) -> Iterator["Term"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def then(self, operator: Operator, cost: float, *constants: Any) -> "Term | None":
        """The operator applied to this term, or None if it fails on an example."""
        run = operator.run
        try:
            values = tuple([run(value, *constants) for value in self.values])
        except OPERATOR_ERRORS:
            return None
        return Term(operator, cost, (self,), constants, values)

    def charge(self, cost: float) -> None:
        """Raise the term's cost. Do so before any other term is built on it."""
        self.own += cost
        self.cost += cost

    def add_rival(self, other: "Term") -> None:
        if other.cost <= self.cost + CLOSE:
            self.rivals = tuple(sorted((*self.rivals, other), key=cost_of)[:4])

    def replacing(self, old: "Term", new: "Term") -> "Term":
        if self is old:
            return new
        if old not in self.nodes:
            return self
        parts = tuple(part.replacing(old, new) for part in self.parts)
        return Term(self.operator, self.own, parts, self.constants, self.values)

    def evaluate(self, row: Row) -> Any:
        """Compute the value for other arguments. This may raise any of `OPERATOR_ERRORS`."""
        if self.operator is ARGUMENT:
            return row[self.constants[0]]
        if self.operator is CHOICE:
            test, yes, no = self.parts
            return (yes if test.evaluate(row) else no).evaluate(row)
        return self.operator.run(*(part.evaluate(row) for part in self.parts), *self.constants)


ARGUMENT = Operator("", lambda index: index)
LITERAL = Operator("{0}", lambda value: value, "constant")
CHOICE = Operator("", lambda test, yes, no: yes if test else no)
CONCAT = Operator("", lambda *pieces: "".join(pieces), "joined")
FORMAT = Operator("", format, "formatted")
STR = Operator("str({0})", str, "text")
AT = Operator("{0}[{1}]", lambda items, index: items[index], ITEM)
SLICE = Operator("{0}[{1}]", lambda items, span: items[span])
LENGTH = Operator("len({0})", len, "length")
LIST = Operator("", lambda *items: list(items), "items")
TUPLE = Operator("", lambda *items: items, "items")
DICT = Operator("", lambda *items: dict(zip(items[::2], items[1::2], strict=True)), "record")
MAP = Operator("", lambda items, body: [body.evaluate((item,)) for item in items], "items")
FILTER = Operator("", lambda items, test: [item for item in items if test.evaluate((item,))])


def cost_of(term: Term) -> float:
    return term.cost


def combine(operator: Operator, cost: float, parts: Sequence[Term], *constants: Any) -> Term | None:
    """The operator applied to several terms, or None if it fails on an example."""
    rows = zip(*(part.values for part in parts), strict=True)
    try:
        values = tuple([operator.run(*row, *constants) for row in rows])
    except OPERATOR_ERRORS:
        return None
    return Term(operator, cost, tuple(parts), constants, values)


def arguments(rows: Sequence[Row]) -> list[Term]:
    columns = zip(*rows, strict=True)
    return [Term(ARGUMENT, 0.0, (), (index,), values) for index, values in enumerate(columns)]


def literal(value: Any, cost: float, count: int) -> Term:
    return Term(LITERAL, cost, (), (value,), (value,) * count)


def has_type(term: Term, *kinds: type) -> bool:
    """Whether each of the term's values has exactly one of these types. A bool is no int."""
    return all(type(value) in kinds for value in term.values)
