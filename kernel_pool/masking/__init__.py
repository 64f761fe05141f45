"""Keeps secrets out of what is saved, logged or sent to a model.

`shapes` finds a secret by how it looks, and `known` by its value. Both read the text through
`views`, which put together what colour codes and line breaks have split. `outputs` applies them to
a cell's outputs as they come.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequest
from .views import Span, colours_in, merged

if TYPE_CHECKING:
    from .shapes import Secret

MASK = "***"
SHORTEST = 6
"""The least length of a secret that the user did not name. A shorter one would match everywhere."""
_SECRET_NAME = "(?i)KEY|TOKEN|SECRET|PASSW|CREDENTIAL"


def mask(
    text: str,
    values: Iterable[str] = (),
    *,
    found: Iterable["Secret"] = (),
    by_shape: bool = True,
    replace: Callable[[str], str] | None = None,
) -> str:
    """The text with `***` in place of these `values` and, with `by_shape`, of what looks secret.

    It also covers what `find_secrets` has `found` in this text. `replace(secret)` gives something
    to put there instead of `***`. Each line keeps its number. To shorten a text, mask it first.
    """
    if not isinstance(text, str):
        raise InvalidRequest(f"mask takes text, not {type(text).__name__}")
    given = (*values,) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if given is None or not all(isinstance(each, str) for each in given):
        raise InvalidRequest("the values to mask must be a list of texts")
    where = [*spans(text, given, by_shape=by_shape), *(each.span for each in found)]
    return covered(text, merged(where), replace)


def find_secrets(
    text: str, values: Iterable[str] = (), *, by_shape: bool = True, bare: bool = True
) -> list["Secret"]:
    """What looks like a secret in the text, in order, and then each place of one of `values`.

    Unlike `mask`, it passes over mere pieces of a secret. For Python or TypeScript pass
    `bare=False`: a value without quotes must then look random, since it is most often a name.
    """
    from . import known, shapes

    found = shapes.find(text, bare=bare) if by_shape else []
    places = merged(known.index(given).whole(text)) if (given := (*values,)) else []
    return found + [shapes.Secret(*each, "the value of a granted secret", True) for each in places]


def secret_variables(names: Iterable[str]) -> dict[str, str]:
    """The values of these environment variables, checked as `--secret` checks them."""
    from .known import SHORTEST

    values = {}
    for name in names:
        if (value := os.environ.get(name)) is None:
            shown = name.partition("=")[0]
            raise InvalidRequest(
                f"the secret {shown} is not set; set that variable, and give its name"
            )
        if 0 < len(value.strip()) < SHORTEST:
            raise InvalidRequest(
                f"the secret {name} has under {SHORTEST} characters, too few to hide; "
                "use -p or --env"
            )
        values[name] = value
    return values


def secrets_of(owner: Any) -> tuple[str, ...]:
    """The secret values that a pool, a session or a policy has been given, for `mask`.

    They are the granted variables that are named like secrets, and the values of `redact`.
    """
    from ..policy import Policy

    if isinstance(owner, Policy):
        return (*dict.fromkeys(granted(owner.env)),)
    if hasattr(owner, "_portal"):  # the blocking form
        owner = getattr(owner, "_pool", None) or owner._session
    if not hasattr(owner, "_registry"):
        raise InvalidRequest(
            f"secrets_of takes a pool or a session on this machine, not {type(owner).__name__}"
        )
    of_hooks = (each for hook in owner._registry.hooks for each in getattr(hook, "_secrets", ()))
    return (*dict.fromkeys([*of_hooks, *granted(owner.policy.env)]),)


def granted(variables: Mapping[str, str | None]) -> Iterator[str]:
    """The secret values among a policy's variables. The path of a key file is not a secret."""
    for name, given in variables.items():
        value = (os.environ.get(name) if given is None else given) or ""
        is_path = os.path.isabs(value) and os.path.exists(value)
        if len(value.strip()) >= SHORTEST and re.search(_SECRET_NAME, name) and not is_path:
            yield value


def spans(text: str, values: tuple[str, ...], *, by_shape: bool = True) -> list[Span]:
    """The start and end of each secret in the text, sorted and without overlaps."""
    from . import known, shapes  # not at start-up, since most runs mask nothing

    found = [each.span for each in shapes.find(text, partial=True)] if by_shape else []
    return merged([*found, *(known.index(values).spans(text) if values else ())])


def covered(text: str, where: Iterable[Span], cover: Callable[[str], str] | None = None) -> str:
    """The text with each line of each span replaced, by `MASK` or by what `cover` makes of it."""
    pieces, done = [], 0
    for start, end in where:
        lines = text[start:end].split("\n")
        pieces += text[done:start], "\n".join(map(cover or _masked, lines))
        done = end
    return "".join([*pieces, text[done:]])


def _masked(line: str) -> str:
    """The mask for a line. It keeps the line's colour codes, or a colour could run on past it."""
    return MASK + colours_in(line)
