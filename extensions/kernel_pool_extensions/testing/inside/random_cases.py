"""Has Hypothesis draw cases from the shapes of the annotations."""

from __future__ import annotations

import string
from typing import Any

import hypothesis
from hypothesis import strategies as st

from .drawing import call_of, dict_of, ordinary
from .shapes import Shape
from .trials import Case

_LETTERS = string.ascii_letters + string.digits + string.punctuation + " \néß中"


def drawn(shape: Shape, count: int, seed: int) -> list[Case]:
    found: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),  # pyright: ignore[reportArgumentType]
    )
    @hypothesis.given(_strategy(shape, 0))
    def collect(case: Case) -> None:
        found.append(case)

    collect()  # pyright: ignore[reportCallIssue]
    return found[::-1]  # it begins with the simplest, which are edge cases already


def _strategy(shape: Shape, depth: int) -> Any:
    """A strategy that draws recipes, so that none of the user's constructors runs here."""
    if depth > 6:
        return st.just(ordinary(shape, 0, 5))
    parts = (
        [_strategy(part, depth + 1) for part in dict.fromkeys(shape.parts)]
        if shape.kind == "union"
        else [_strategy(part, depth + 1) for part in shape.parts]
    )
    fields = {name: _strategy(part, depth + 1) for name, part in shape.fields.items()}
    floats = st.floats(-1e4, 1e4).map(lambda each: round(each, 3))
    text = floats.map(str) if shape.about == "decimal" else st.text(_LETTERS, max_size=12)
    return {
        "any": lambda: st.integers(-100, 100),
        "int": lambda: st.integers(*shape.about or (-1000, 1000)),
        "float": lambda: floats,
        "str": lambda: text,
        "bytes": lambda: st.binary(max_size=12),
        "choice": lambda: st.sampled_from(shape.about),
        "union": lambda: st.one_of(parts),
        "list": lambda: st.lists(parts[0], max_size=6),
        "tuple": lambda: st.lists(parts[0], max_size=6).map(tuple),
        "row": lambda: st.tuples(*parts),
        "dict": lambda: st.lists(st.tuples(*parts), max_size=4).map(dict_of),
        "record": lambda: st.fixed_dictionaries(
            {name: each for name, each in fields.items() if name not in shape.about},
            optional={name: each for name, each in fields.items() if name in shape.about},
        ).map(lambda found: {name: found[name] for name in fields if name in found}),
        "call": lambda: parts[0].map(lambda given: call_of(shape, given)),
    }[shape.kind]()
