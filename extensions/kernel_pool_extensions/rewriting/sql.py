"""Finds and renames DuckDB macros, using sqlglot's tokens."""

import re
from collections.abc import Iterator

from sqlglot import Dialect
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from kernel_pool import InvalidRequest

from ..edits.source import does_not_parse
from ..splicing import Editor
from .signatures import name_taken

_DUCKDB = Dialect.get_or_raise("duckdb")
_BEFORE_A_TABLE = {"TABLE", "INTO", "VIEW", "RECURSIVE", "REFERENCES", "COPY", "EXISTS", ")"}
_MACRO = re.compile(r"(CREATE|DROP) (OR REPLACE )?(TEMP\w* )?(MACRO|FUNCTION) ")
_PREAMBLE = {"IF", "NOT", "EXISTS", "TABLE"}


class _Tokenizer(_DUCKDB.tokenizer_class):
    COMMANDS = set()  # noqa: RUF012  (or it keeps what follows CALL and EXPLAIN as one string)


def macros(code: str) -> dict[str, str]:
    """The CREATE statement of each macro, by the macro's name."""
    found = {}
    for tokens in _statements(code):
        if (at := _named_at(tokens)) and _word(tokens[0]) == "CREATE":
            found[tokens[at].text] = code[tokens[0].start : tokens[-1].end + 1]
    return found


def renamed(code: str, old: str, new: str) -> str:
    if not new.isidentifier() or new.lower() in _DUCKDB.generator_class.RESERVED_KEYWORDS:
        raise InvalidRequest(f"{new!r:.80} cannot name a macro; choose another name")
    edits = Editor(code)
    for token in (each for tokens in _statements(code) for each in _functions(tokens)):
        if token.text.lower() == old.lower():
            edits.put(token.start, token.end + 1, new)
        elif token.text.lower() == new.lower():
            raise name_taken(new)
    return edits.result()


def _statements(code: str) -> list[list[Token]]:
    try:
        tokens = _Tokenizer(dialect=_DUCKDB).tokenize(code)
    except SqlglotError:
        raise does_not_parse(None, "a quote or a comment is not closed") from None
    groups: list[list[Token]] = [[]]
    for token in tokens:
        groups.append([]) if token.token_type is TokenType.SEMICOLON else groups[-1].append(token)
    return [each for each in groups if each]


def _word(token: Token) -> str:
    is_quoted = token.token_type is TokenType.IDENTIFIER or "STRING" in token.token_type.name
    return "'" if is_quoted else token.text.upper()


def _named_at(tokens: list[Token]) -> int | None:
    """The index of the token that names the macro, if the statement creates or drops one."""
    words = [_word(each) for each in tokens[:16]]
    if not (found := _MACRO.match(" ".join(words))):
        return None
    at = found[0].count(" ")
    while at < len(words) - 1 and (words[at] in _PREAMBLE or "." in words[at : at + 2]):
        at += 1
    return at


def _functions(tokens: list[Token]) -> Iterator[Token]:
    """Yield the tokens that name a function, but not a table or an alias before a bracket."""
    words, named = [*map(_word, tokens), ""], _named_at(tokens)
    closings, opened, bodies = {}, [], set()
    for at, word in enumerate(words):
        if word == "(":
            opened.append(at)
        elif word == ")" and opened:
            closings[opened.pop()] = at
        elif word == "AS" and named and not opened and not bodies:
            bodies.add(at + 1)
    for at, token in enumerate(tokens):
        if at == named or (at in bodies and words[at + 1] == "("):
            yield token
        elif at and words[at + 1] == "(" and "STRING" not in token.token_type.name:
            after = closings.get(at + 1, at) + 1
            is_query = words[after : after + 2] in (["AS", "("], ["AS", "MATERIALIZED"])
            is_alias = words[at - 1] == "AS" or tokens[at - 1].token_type is TokenType.IDENTIFIER
            if not (is_query or is_alias or words[at - 1] in _BEFORE_A_TABLE):
                yield token
