"""Check SQL: its syntax with DuckDB's own parser, and its lint on sqlglot's trees."""

import contextlib
import functools
import json
import logging
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from kernel_pool import Finding

from .source import Source, finding, place_in

_DOT_COMMAND = re.compile(r"^[ \t]*[.\\][a-z].*", re.MULTILINE)  # of a client, such as `.mode`
_TEMPLATE = re.compile(r"'[^']*'|--.*|(\{\{|\{%)")  # outside strings and comments
_PARSER = threading.Lock()

# It logs each statement that it keeps as text, with any password that the statement holds.
logging.getLogger("sqlglot").addFilter(lambda record: "Falling back" not in str(record.msg))


@dataclass(frozen=True)
class Statement:
    tokens: list[Token]
    tree: Any
    """sqlglot's tree, or None if it cannot parse the statement."""
    error: ParseError | None = None

    @functools.cached_property
    def words(self) -> list[str]:
        return ["'" if t.token_type is TokenType.STRING else t.text.upper() for t in self.tokens]


@functools.lru_cache(maxsize=4)
def statements(source: Source) -> list[Statement]:
    dialect, code = Dialect.get_or_raise(source.dialect), _plain(source)
    tokenizer = dialect.tokenizer()
    with contextlib.suppress(SqlglotError):  # those before an open quote are still of use
        tokenizer.tokenize(code)
    groups: list[list[Token]] = [[]]
    for token in tokenizer.tokens:
        groups.append([]) if token.token_type is TokenType.SEMICOLON else groups[-1].append(token)
    found = []
    for tokens in filter(None, groups):
        try:
            found.append(Statement(tokens, dialect.parser().parse(tokens, code)[0]))
        except ParseError as error:
            found.append(Statement(tokens, None, error))
        except Exception:  # it also raises AttributeError and the like on odd input
            found.append(Statement(tokens, None))
    return found


def check(source: Source) -> list[Finding]:
    if any(found[1] for found in _TEMPLATE.finditer(source.code)):
        return [finding("syntax", "not-checked", "info", "it is a template, so it is not linted")]
    if error := _by_duckdb(source) if source.dialect == "duckdb" else _by_sqlglot(source):
        return [error]
    trees = (each for each in statements(source) if each.tree)
    return [found for each in trees for found in _lint(source, each)]


def place(source: Source, statement: Statement, node: Any = None) -> dict[str, Any]:
    """The line and column of a node's first name or literal. sqlglot locates nothing else."""
    starts = [each.meta["start"] for each in node.walk() if "start" in each.meta] if node else []
    return place_in(source.code, min(starts, default=statement.tokens[0].start))


def _plain(source: Source) -> str:
    code = source.code
    return code if source.is_cell else _DOT_COMMAND.sub(lambda found: " " * len(found[0]), code)


@functools.cache
def _connection() -> Any:
    import duckdb

    closed = {"enable_external_access": False, "autoload_known_extensions": False, "threads": 1}
    return duckdb.connect(config=closed)  # pyright: ignore[reportArgumentType]


def _by_duckdb(source: Source) -> Finding | None:
    """DuckDB's syntax error, if any. `extract_statements` is not used, as it runs some pragmas."""
    code = _plain(source)
    with _PARSER:
        asked = _connection().execute("SELECT json_serialize_sql(?::VARCHAR)[:2000]", [code])
        text = asked.fetchone()[0]
    if not text.startswith('{"error":true,"error_type":"parser"'):
        return None
    try:
        answer = json.loads(text)
    except ValueError:
        answer = {"error_message": "syntax error"}
    offset = len(code.encode()[: int(answer.get("position", 0))].decode(errors="ignore"))
    advice = "" if source.is_cell else "if it is for another database, set sql_dialect"
    message = answer["error_message"].partition("\n")[0][:200]
    return finding("syntax", "syntax-error", "error", message, advice, **place_in(code, offset))


def _by_sqlglot(source: Source) -> Finding | None:
    try:
        Dialect.get_or_raise(source.dialect).tokenize(_plain(source))
    except SqlglotError:
        return finding("syntax", "syntax-error", "error", "a quote or a comment is not closed")
    for each in (each for each in statements(source) if each.error):
        about = each.error.errors[0] if each.error and each.error.errors else {}
        column = about.get("col", 1) - len(about.get("highlight") or " ") + 1
        at = {"line": about.get("line"), "column": max(1, column)}
        message = re.sub(
            r" but got <.*| for <class.*", "", about.get("description") or "bad syntax"
        )
        return finding("syntax", "syntax-error", "error", message, **at)
    return None


def _lint(source: Source, statement: Statement) -> Iterator[Finding]:
    for node in statement.tree.walk():
        if problem := _fault(node):
            yield finding("correctness", *problem, **place(source, statement, node))
        elif isinstance(node, exp.Select) and _has_star(node) and not source.is_cell:
            message = "`SELECT *` changes its columns whenever the table does"
            at = place(source, statement, node)
            yield finding("style", "sql-select-star", "info", message, "name the columns", **at)


def _fault(node: Any) -> tuple[str, Any, str, str] | None:
    if isinstance(node, exp.EQ | exp.NEQ) and exp.Null in (type(node.left), type(node.right)):
        if not _is_assignment(node):
            wanted = "IS NULL" if isinstance(node, exp.EQ) else "IS NOT NULL"
            message = "a comparison with NULL is never true"
            return "sql-null-comparison", "warning", message, f"write {wanted}"
    elif isinstance(node, exp.In) and isinstance(node.parent, exp.Not):
        if any(isinstance(each, exp.Null) for each in node.expressions):
            return "sql-null-comparison", "warning", "NOT IN with a NULL is never true", "remove it"
    elif isinstance(node, exp.Join) and _is_cartesian(node):
        message = "this join has no condition, so it pairs every row with every other"
        return "sql-cartesian-join", "warning", message, "add one, or write CROSS JOIN"
    elif isinstance(node, exp.CTE) and node.parent and (query := node.parent.parent):
        named = (e for e in query.find_all(exp.Identifier) if e.parent is not node.args["alias"])
        if node.alias.lower() not in {each.name.lower() for each in named}:
            return "sql-unused-cte", "warning", f"`{node.alias}` is never read", "remove it"
    return None


def _is_assignment(node: Any) -> bool:
    while isinstance(node.parent, exp.EQ):
        node = node.parent
    setters = (exp.Update, exp.SetItem, exp.OnConflict, exp.Anonymous, exp.ReadCSV)
    return isinstance(node.parent, setters)


def _is_cartesian(join: Any) -> bool:
    said = ("on", "using", "method", "kind", "side")
    is_table = isinstance(join.this, exp.Table) and isinstance(join.this.this, exp.Identifier)
    if not is_table or any(map(join.args.get, said)) or not isinstance(join.parent, exp.Select):
        return False
    # One that a WITH makes is often a single row of totals, and `t.items` may be a list.
    made = {each.alias.lower() for each in join.root().find_all(exp.CTE)}
    return not (join.parent.args.get("where") or join.this.name.lower() in made or join.this.db)


def _has_star(select: Any) -> bool:
    """Whether the outermost query selects `*`."""
    return select.parent is None and any(isinstance(each, exp.Star) for each in select.expressions)
