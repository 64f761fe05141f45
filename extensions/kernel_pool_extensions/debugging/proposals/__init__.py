"""Repairs that need no model. Each is only a proposal, until the verifier has run it."""

from collections.abc import Iterator

from ..failures import Failure
from . import names, syntax_errors
from .proposal import Proposal


def propose(code: str, failure: Failure) -> Iterator[Proposal]:
    """Yield repairs of syntax, spelling and imports, the likeliest first."""
    yield from syntax_errors.propose(code, failure)
    if failure.is_syntax:
        return
    respelt, imported = [*names.respellings(code, failure)], [*names.added_imports(code, failure)]
    # `count` beside the user's `counts` is a typo, though itertools has one. `re.` is a module.
    is_typo = respelt and names.is_typo_of_variable(code, failure)
    yield from [*respelt, *imported] if is_typo else [*imported, *respelt]
