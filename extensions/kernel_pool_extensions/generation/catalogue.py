"""Reads templates, renders them in Jinja's sandbox, and finds those that fit a prompt."""

import functools
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean
from kernel_pool.sdk.project import user_file
from kernel_pool.sdk.text import read_text

from ..verifier import Claim, dialect_of, examples_of
from .arguments import MAX_TEXT
from .literals import identifier, literal

Folder = str | os.PathLike[str] | None

MAX_TEMPLATES = 1000
_OURS = Path(__file__).with_name("templates")


class Template(BaseModel):
    """A code template, from a TOML file. `code`, `examples`, `tests` and `setup` are Jinja."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: str
    """The name of the template's file, without `.toml`."""
    language: str
    description: str
    keywords: list[str] = []
    """Groups of words. A prompt needs one of each group, or else all of the description."""
    related: str = ""
    """Other words that a prompt may have without asking for more than the template does."""
    parameters: dict[str, Any] = {}
    """The parameters and their defaults. `name` names the function that the examples call."""
    code: str = Field(repr=False)
    examples: str | None = Field(default=None, repr=False)
    """JSON: a list of [arguments, result]."""
    tests: str | None = Field(default=None, repr=False)
    setup: str | None = Field(default=None, repr=False)

    def _render(self, given: Mapping[str, Any]) -> tuple[str, Claim]:
        """Return the rendered code, and the template's examples and tests for it."""
        values = {**self.parameters, **given}
        for name, value in given.items():
            self._check(name, value)
        try:
            code, tests, setup = (
                _rendered(text, values, self.language) if text else None
                for text in (self.code, self.tests, self.setup)
            )
            examples = examples_of(json.loads(_rendered(self.examples or "[]", values, "json")))
        except Exception as error:  # an expression in a template can raise anything
            raise InvalidRequest(f"cannot render the template {self.name}: {error}") from None
        return code or "", Claim(values.get("name"), examples, tests, setup)

    def _check(self, name: str, value: Any) -> None:
        if name not in self.parameters:
            raise InvalidRequest(
                f"the template {self.name} has no parameter {name!r:.80}"
                f"{did_you_mean(str(name), self.parameters)}; "
                f"it has {', '.join(self.parameters) or 'none'}"
            )
        default = self.parameters[name]
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise InvalidRequest(
                f"{name} of the template {self.name} cannot be {value!r:.80}; "
                f"give a value like {default!r:.80}"
            )


def list_templates(folder: Folder = None) -> list[Template]:
    """List the templates in `folder`, the user's and the built-in. The first of a name wins."""
    if folder is not None and not (isinstance(folder, str | os.PathLike) and Path(folder).is_dir()):
        raise InvalidRequest(f"{folder} is not a folder; name one that holds templates")
    folders = [*([Path(folder)] if folder else []), user_file().with_name("templates")]
    found: dict[str, Template] = {}
    for template in (*(each for path in folders for each in _in_folder(path)), *_ours()):
        found.setdefault(template.name, template)
    return list(found.values())


@functools.cache
def _ours() -> list[Template]:
    return _in_folder(_OURS)


def _in_folder(folder: Path) -> list[Template]:
    paths = sorted(path for path in folder.glob("*.toml") if path.is_file())
    if len(paths) > MAX_TEMPLATES:
        raise InvalidRequest(f"{folder} has over {MAX_TEMPLATES:,} templates; move some out")
    return [_read(path) for path in paths]


def _read(path: Path) -> Template:
    try:
        if path.stat().st_size > MAX_TEXT:
            raise ValueError(f"it is over {MAX_TEXT:,} bytes")
        table = tomllib.loads(read_text(path))
        language = dialect_of(table.get("language", "python"))
        return Template.model_validate({**table, "name": path.stem, "language": language})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{problem['loc'][0]}: {problem['msg'].lower()}"
    except (OSError, ValueError, RecursionError) as error:
        reason = str(error)
    raise InvalidRequest(f"cannot read the template {path} ({reason}); correct it")


class _Code:
    """Text that is rendered unquoted. It is no `str`, so a parameter cannot be joined to it."""

    def __init__(self, text: str) -> None:
        self.text = text


def _rendered(text: str, values: Mapping[str, Any], language: str) -> str:
    pieces, size = [], 0
    for piece in _environment(language).from_string(text).generate(values):
        if (size := size + len(piece)) > MAX_TEXT:
            raise ValueError(f"its output is over {MAX_TEXT:,} characters")
        pieces.append(piece)
    return "".join(pieces)


@functools.cache
def _environment(language: str) -> Any:
    from jinja2 import StrictUndefined, Undefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def quoted(value: Any) -> str:
        if isinstance(value, Undefined):
            return str(value)  # which raises, and says what is missing
        return value.text if isinstance(value, _Code) else literal(value, language)

    environment = ImmutableSandboxedEnvironment(
        undefined=StrictUndefined,
        finalize=quoted,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # bash has `${#name}`, which would open one of Jinja's comments.
        comment_start_string="{##",
        comment_end_string="##}",
    )
    environment.filters["name"] = lambda value: _Code(identifier(value, language))
    environment.filters["code"] = lambda value: _Code(str(value))
    return environment


_FILLER = """a an the of for to in into on from with by and that which it its is are as if whether
    i me my we you please want need write create make generate build implement give given get take
    return returns compute calculate function code script query snippet helper called named using
    python deno javascript typescript js ts bash shell sh sql duckdb""".split()


def unmatched_words(prompt: str, *descriptions: str) -> list[str]:
    """The words of the prompt that ask for something which the descriptions do not mention."""
    known = _stems(" ".join([*descriptions, *_FILLER]))
    return [word for word in dict.fromkeys(_words(prompt)) if _stem(word) not in known]


def close_templates(
    prompt: str, known: Iterable[Template], names: str = ""
) -> list[tuple[Template, list[str]]]:
    """Find the templates whose keywords are in the prompt, with the words that each lacks.

    The closest come first. `names` are the caller's names for the function and its inputs.
    """
    asked = _stems(prompt)
    found = [
        (each, unmatched_words(prompt, each.description, each.related, names, *each.keywords))
        for each in known
        if all(
            asked & _stems(group) for group in each.keywords or unmatched_words(each.description)
        )
    ]
    return sorted(found, key=lambda pair: len(pair[1]))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _stems(text: str) -> set[str]:
    return set(map(_stem, _words(text)))


def _stem(word: str) -> str:
    """Cut off a word's ending, crudely: `retries`, `retried` and `retry` all give `retr`."""
    stem = re.sub(r"(?<=\w{3})(ies|ied|ing|ed|es|(?<!s)s|y|e)$", "", word)
    return re.sub(r"(?<=\w{2})(\w)\1$", r"\1", stem)
