"""Finds the tables and CSV files that a statement uses, in DuckDB's own parse of it.

Views, macros and prepared statements are followed to what they read. DuckDB gives no plan of a
statement that reads a CSV file, and a tree only for a query, so in other statements it is asked
for the tree of each query inside.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import duckdb

Tree = Any
Given = dict[str, Tree]  # the arguments of a macro or a prepared statement; None for a default

_CSV_NAME = re.compile(r"\.[ct]sv(\.gz|\.zst)?(\?|$)", re.IGNORECASE)
_STARTS_A_QUERY = {"select", "with"}
_LEADS_TO_A_TABLE = {"from", "join", "using", "pivot", "unpivot", "pivot_wider", "pivot_longer"}
_LEADS_TO_A_TABLE |= {"summarize", "describe", "call", "pragma"}
_BEFORE_THE_TARGET = {
    *"create drop alter set insert update delete merge truncate copy or replace ignore".split(),
    *"temp temporary recursive table view variable if not exists into from".split(),
}
_CONVERTERS = {
    *"replace regexp_replace regexp_extract translate trim ltrim rtrim nullif substr".split(),
    *"substring left right split_part string_split strptime try_strptime".split(),
}
_COPY_OPTIONS = {
    *"format delim delimiter sep separator header quote escape null nullstr comment skip".split(),
    *"dateformat date_format timestampformat timestamp_format encoding compression".split(),
    *"auto_detect ignore_errors null_padding strict_mode decimal_separator thousands".split(),
    *"sample_size max_line_size new_line store_rejects force force_not_null".split(),
}
_DEFINITIONS = {
    "view": "SELECT view_name, database_name, schema_name, sql, [] FROM duckdb_views() "
    "WHERE NOT internal",
    "macro": "SELECT function_name, database_name, schema_name, "
    "if(function_type = 'macro', 'SELECT ', '') || macro_definition, parameters "
    "FROM duckdb_functions() WHERE NOT internal AND macro_definition IS NOT NULL",
}
_SIGNS_OF_A_FILE = ("csv", "tsv", "copy", "query", "execute")
_PEEK_ROWS = 10_000
_DEEPEST = 40
_LONGEST_START = 2000


class Token(NamedTuple):
    start: int
    """The token's offset in bytes, as DuckDB counts."""
    text: str
    kind: str

    @property
    def word(self) -> str:
        return self.text.lower() if self.kind in ("keyword", "identifier") else self.text


class Target(NamedTuple):
    """The table or variable that a statement makes, changes or drops."""

    name: str
    is_bare: bool
    words: list[str]
    """The words before the name, such as "create" and "table"."""

    @property
    def is_read(self) -> bool:
        """Whether what the name holds now bears on the statement."""
        first = self.words[0]
        return first not in ("set", "drop") and (first != "create" or "exists" in self.words)


class CsvRead(NamedTuple):
    path: Tree
    options: dict[str, Tree]
    into: str = ""
    """For `COPY`, a query with the columns that it fills."""


@dataclass
class Survey:
    tables: list[str] = field(default_factory=list)
    """The tables that the statement reads by a name with no schema."""
    files: list[CsvRead] = field(default_factory=list)
    patterns: list[Tree] = field(default_factory=list)
    """The arguments of the functions that give no rows, and no error, when no file matches."""
    named: set[str] = field(default_factory=set)
    """The columns that the statement takes as they are, in lower case like the next two."""
    converted: set[str] = field(default_factory=set)
    """The columns that the statement casts, or gives to a function of text."""
    literals: set[str] = field(default_factory=set)
    uses_every_column: bool = False
    compares_rows: bool = False
    """An added column could change which rows the statement finds equal."""
    drops_nulls: bool = False
    only_peeks: bool = False
    """The statement shows a table's first rows or its columns, and reads no further."""
    followed: set[str] = field(default_factory=set)
    """The texts of the views, macros and prepared statements that were followed."""


class Surveyor:
    def __init__(self, database: Any, side_cursor: Any) -> None:
        """An error on `side_cursor`, another connection, cannot end the user's transaction."""
        self._database, self._side_cursor = database, side_cursor
        self._known: dict[str, list[Any]] = {kind: [] for kind in _DEFINITIONS}
        self._outdated: set[str] = set()
        self._has_definitions = False

    def ran(self, text: str, kind: str) -> None:
        """Note which views and macros may have changed, since listing them is slow."""
        if kind in ("CREATE", "MULTI"):
            words = {token.word for token in tokens_of(text)[:6]}
            changed = {"view"} & words | ({"macro"} if words & {"macro", "function"} else set())
        elif kind in ("DROP", "ALTER", "DETACH", "TRANSACTION"):
            changed = {*_DEFINITIONS} if self._has_definitions else set()
        else:
            changed = {*_DEFINITIONS} if kind in ("ATTACH", "COPY_DATABASE", "PRAGMA") else set()
        self._outdated |= changed
        self._has_definitions |= bool(changed)

    def may_read_csv(self, text: str) -> bool:
        """Whether the statement may read a CSV file. If not, it need not be parsed."""
        lower = text.lower()
        names = (row[0].lower() for kind in _DEFINITIONS for row in self._listed(kind))
        return any(word in lower for word in itertools.chain(_SIGNS_OF_A_FILE, names))

    def survey(self, text: str) -> Survey:
        found, tokens = Survey(), tokens_of(text)
        words = [token.word for token in tokens]
        if words[:1] == ["execute"]:
            self._execute(text.encode()[tokens[1].start :].decode(), found)
        elif copy := self._copy_from(text, tokens):
            found.files.append(copy)
            found.uses_every_column = True
        else:
            self._read(text, found, {}, 0)
            found.compares_rows |= "pivot" in words and "group" not in words
        if words[:1] == ["prepare"] or (
            words[:1] == ["create"] and {"macro", "function"} & {*words[:5]}
        ):
            found.files.clear()  # nothing is read until it is called
        return found

    def value(self, expression: Tree) -> Any:
        """The value of a table function's argument. Raises LookupError if that cannot be known."""
        if expression["class"] == "CONSTANT" and expression["literal"]["kind"] == "STRING":
            return expression["literal"]["text"]
        query = self._parse("SELECT 1")
        query["statements"][0]["node"]["select_list"] = [self._with_names_as_text(expression)]
        try:
            ((text,),) = self._ask("SELECT json_deserialize_sql(?::JSON)", json.dumps(query))
            return self._database.execute(text).fetchall()[0][0]
        except duckdb.Error:
            raise LookupError from None

    def _with_names_as_text(self, node: Tree) -> Tree:
        if isinstance(node, list):
            return [self._with_names_as_text(each) for each in node]
        if not isinstance(node, dict) or node.get("class") == "LAMBDA":
            return node
        if node.get("class") == "UNKNOWN":
            raise LookupError
        if node.get("class") == "COLUMN_REF" and not _name(node).startswith("current_"):
            return {**self._text(".".join(node["column_names"])), "alias": node["alias"]}
        return {key: self._with_names_as_text(each) for key, each in node.items()}

    def _ask(self, query: str, parameter: str) -> list[Any]:
        return self._side_cursor.execute(query, [parameter]).fetchall()

    def _parse(self, text: str) -> Tree:
        return json.loads(self._ask("SELECT json_serialize_sql(?::VARCHAR)", text)[0][0])

    def _expression(self, text: str) -> Tree:
        parsed = self._parse(f"SELECT {text}")
        if parsed["error"]:
            return {"class": "UNKNOWN"}
        return parsed["statements"][0]["node"]["select_list"][0]

    def _text(self, text: str) -> Tree:
        return self._expression("'" + text.replace("'", "''") + "'")

    def _read(self, text: str, found: Survey, given: Given, depth: int) -> None:
        if depth > _DEEPEST or (not given and text in found.followed):
            return
        found.followed.add(text)
        whole = self._parse(text)
        if not whole["error"] and whole["statements"] and not depth:
            found.only_peeks = _only_peeks(whole["statements"][0]["node"])
        for tree in self._inner_queries(text) if whole["error"] else [whole]:
            for node, ctes in _nodes(_substituted(tree, given) if given else tree):
                _note_columns(node, found)
                if node.get("type") == "BASE_TABLE":
                    self._table(node["qualified_name"]["path"], ctes, found, depth)
                elif node.get("class") == "FUNCTION":
                    self._function(node, found, depth)

    def _inner_queries(self, text: str) -> Iterator[Tree]:
        """The queries in a statement. Each goes from a keyword as far as the parser accepts."""
        data, done = text.encode(), 0
        for token, following in zip(tokens := tokens_of(text), tokens[1:]):
            if token.start < done or token.kind != "keyword":
                continue
            if token.word in _STARTS_A_QUERY:
                lead, start = b"", token.start
            elif token.word in _LEADS_TO_A_TABLE:
                lead, start = b"FROM ", following.start
            else:
                continue
            piece = lead + data[start:]
            while (tree := self._parse(piece.decode(errors="ignore")))["error"]:
                end = int(tree.get("position", 0)) if tree["error_type"] == "parser" else 0
                if not 0 < end <= len(piece) or not (rest := tokens_of(piece[:end].decode())):
                    break
                piece = piece[: end if end < len(piece) else rest[-1].start]
            else:
                done = start + len(piece) - len(lead)
                yield tree

    def _table(self, path: list[str], ctes: frozenset[str], found: Survey, depth: int) -> None:
        if len(path) == 1 and path[0].lower() in ctes:
            return
        if _CSV_NAME.search(name := ".".join(path)):
            found.files.append(CsvRead(self._text(name), {}))
            return
        if len(path) == 1:
            found.tables.append(name)
        for text, _ in self._definitions("view", path):
            found.only_peeks = False
            self._read(text, found, {}, depth + 1)

    def _function(self, call: Tree, found: Survey, depth: int) -> None:
        name = call["function_name"].lower()
        if name in ("read_csv", "read_csv_auto"):
            unnamed, options = _arguments(call, by_equals=True)
            if path := unnamed[0] if unnamed else options.get("path", options.get("paths")):
                found.files.append(CsvRead(path, options))
        elif name in ("glob", "read_text", "read_blob"):
            found.patterns += _arguments(call)[0][:1]
        elif name in ("query", "query_table", "table_info", "pragma_table_info"):
            found.only_peeks = False
            with contextlib.suppress(LookupError):
                value = self.value(_arguments(call)[0][0])
                for each in filter(None, value if isinstance(value, list) else [value]):
                    if name == "query":
                        self._read(str(each), found, {}, depth + 1)
                    else:
                        self._table([str(each)], frozenset(), found, depth)
        for text, parameters in self._definitions("macro", call["qualified_name"]["path"]):
            unnamed, named = _arguments(call)
            names = [each.lower() for each in parameters]
            found.only_peeks = False
            given = {**dict.fromkeys(names), **dict(zip(names, unnamed)), **named}
            self._read(text, found, given, depth + 1)

    def _listed(self, kind: str) -> list[Any]:
        if kind in self._outdated:
            with contextlib.suppress(duckdb.TransactionException):  # inside one that has failed
                self._known[kind] = self._database.execute(_DEFINITIONS[kind]).fetchall()
                self._outdated.discard(kind)
        return self._known[kind]

    def _definitions(self, kind: str, path: list[str]) -> Iterator[tuple[str, list[str]]]:
        *places, wanted = (part.lower() for part in path)
        for name, database, schema, text, parameters in self._listed(kind):
            if name.lower() == wanted and {database.lower(), schema.lower()} >= {*places}:
                yield text, parameters

    def _execute(self, call: str, found: Survey) -> None:
        node = self._expression(call)
        if node["class"] not in ("FUNCTION", "COLUMN_REF"):
            return
        unnamed, named = _arguments(node)
        given = {f"${key}": each for key, each in (*enumerate(unnamed, 1), *named.items())}
        query = "SELECT statement FROM duckdb_prepared_statements() WHERE lower(name) = lower(?)"
        name = node.get("function_name") or _name(node)
        for (text,) in self._database.execute(query, [name]).fetchall():
            self._read(text, found, given, 1)

    def _copy_from(self, text: str, tokens: list[Token]) -> CsvRead | None:
        """Parse `COPY table (columns) FROM path options`, for which DuckDB has no tree."""
        parts = _outermost(tokens)
        words = [part[0].word for part in parts]
        if words[:1] != ["copy"] or "from" not in words[2:-1]:
            return None
        at = words.index("from")
        columns = parts[at - 1][1:-1] if words[at - 1] == "(" else []
        table = parts[1 : at - bool(columns)]
        into = f"SELECT {_joined([columns]) or '*'} FROM {_joined(table)}"
        end = at + 2
        while words[end : end + 1] == ["."]:  # a name with no quotes
            end += 2
        listed = _outermost(parts[-1][1:-1]) if words[end:][-1:] == ["("] else parts[end:]
        values: dict[str, list[list[Token]]] = {}
        current: list[list[Token]] = []
        for part in listed:
            if (word := part[0].word) in _COPY_OPTIONS:
                current = values[word] = []
            elif word in (",", "csv") and current:
                current = []
            elif word not in ("as", ","):
                current.append(part)
        values.pop("force", None)
        options = {name: self._expression(_joined(each) or "true") for name, each in values.items()}
        return CsvRead(self._expression(_joined(parts[at + 1 : end])), options, into)


def tokens_of(text: str) -> list[Token]:
    """The tokens of a statement, without its comments."""
    data, marks = text.encode(), duckdb.tokenize(text)
    ends = [start for start, _ in marks[1:]] + [len(data)]
    return [
        Token(start, data[start:end].decode().strip(), kind.name)
        for (start, kind), end in zip(marks, ends)
        if kind != duckdb.token_type.comment
    ]


def target_of(text: str) -> Target | None:
    start = tokens_of(text[:_LONGEST_START])  # rather than the whole of a long INSERT
    is_enough = len(start) > 20 and start[0].word not in ("with", "copy")
    parts = _outermost(start if is_enough or len(text) <= _LONGEST_START else tokens_of(text))
    words = [part[0].word for part in parts]
    before, at = _words_before_the_target(words)
    if not before or before[0] == "from" or words[at] == "(":
        return None
    is_definition = before[0] in ("create", "drop", "alter", "set")
    if is_definition and not {"table", "view", "variable"} & {*before}:
        return None
    name_at = at
    while words[at + 1 : at + 2] == ["."] and at + 2 < len(words):
        at += 2
    name = parts[at][0].text
    if name[0] in "\"'":
        name = name[1:-1].replace(name[0] * 2, name[0])
    is_export = before == ["copy"] and "to" in words[at + 1 : at + 3]
    return Target(name, at == name_at, ["copy", "to"] if is_export else before)


def _words_before_the_target(words: list[str]) -> tuple[list[str], int]:
    """The words from the statement's verb to its target, and the target's place."""
    first = 0
    if words[:1] == ["with"]:
        verbs = (n for n, w in enumerate(words) if w in ("insert", "update", "delete", "merge"))
        first = next(verbs, 0)
    at = first
    while at < len(words) - 1 and words[at] in _BEFORE_THE_TARGET:
        at += 1
        if words[at - 1] in ("table", "view", "variable", "into") and words[at] != "if":
            break
    return words[first:at], at


def _outermost(tokens: list[Token]) -> list[list[Token]]:
    """Each token by itself, but all that is in brackets together."""
    parts: list[list[Token]] = []
    depth = 0
    for token in tokens:
        parts[-1].append(token) if depth else parts.append([token])
        depth = max(0, depth + (token.text in ("(", "[", "{")) - (token.text in (")", "]", "}")))
    return parts


def _joined(parts: list[list[Token]]) -> str:
    return " ".join(token.text for part in parts for token in part)


def _name(column: Tree) -> str:
    return column["column_names"][-1].lower()


def _arguments(call: Tree, by_equals: bool = False) -> tuple[list[Tree], dict[str, Tree]]:
    unnamed, named = [], {}
    for argument in call.get("arguments", ()):
        value = argument["expression"]
        is_option = by_equals and value.get("type") == "COMPARE_EQUAL"
        if argument["name"]:
            named[argument["name"].lower()] = value
        elif is_option and value["left"]["class"] == "COLUMN_REF":
            named[_name(value["left"])] = value["right"]
        else:
            unnamed.append(value)
    return unnamed, named


def _substituted(node: Tree, given: Given) -> Tree:
    if isinstance(node, list):
        return [_substituted(each, given) for each in node]
    if not isinstance(node, dict):
        return node
    key = None
    if node.get("class") == "COLUMN_REF" and len(node["column_names"]) == 1:
        key = _name(node)
    elif node.get("class") == "PARAMETER":
        key = f"${node['identifier'].lower()}"
    if key is not None and key in given:
        return {**(given[key] or {"class": "UNKNOWN"}), "alias": node["alias"]}
    return {name: _substituted(each, given) for name, each in node.items()}


def _nodes(tree: Tree) -> Iterator[tuple[Tree, frozenset[str]]]:
    """Every object in the tree, parents first, with the names that `WITH` has defined there."""
    pending: list[tuple[Tree, frozenset[str]]] = [(tree, frozenset())]
    while pending:
        node, ctes = pending.pop()
        if isinstance(node, list):
            pending += [(each, ctes) for each in node]
        elif isinstance(node, dict):
            yield node, ctes
            for entry in node.get("cte_map", {}).get("map", ()):
                pending.append((entry["value"], ctes))
                ctes |= {entry["key"].lower()}
            if node.get("type") == "RECURSIVE_CTE_NODE":
                ctes |= {node["cte_name"].lower()}
            pending += [(each, ctes) for key, each in node.items() if key != "cte_map"]


def _note_columns(node: Tree, found: Survey) -> None:
    kind, sort = node.get("class"), node.get("type")
    if kind == "COLUMN_REF":
        names = {each.lower() for each in node["column_names"]}
        (found.converted if node.get("is_converted") else found.named).update(names)
    elif kind == "CONSTANT":
        found.literals.add(str(node["literal"].get("text")).lower())
    elif kind == "CAST":
        node["child"]["is_converted"] = not node["try_cast"]
    elif kind == "FUNCTION" and node["function_name"].lower() in _CONVERTERS:
        for argument in node["arguments"]:
            argument["expression"]["is_converted"] = True
    found.named.update(each.lower() for each in node.get("using_columns", ()))
    found.drops_nulls |= sort == "OPERATOR_IS_NOT_NULL"
    is_implicit = sort == "PIVOT" or node.get("ref_type") == "NATURAL"
    is_renamed = bool(node.get("column_name_alias"))
    found.uses_every_column |= kind in ("STAR", "POSITIONAL_REFERENCE") or is_implicit or is_renamed
    found.compares_rows |= node.get("ref_type") == "NATURAL" or _compares_whole_rows(node)


def _compares_whole_rows(node: Tree) -> bool:
    def has_star(query: Tree) -> bool:
        return any(each["class"] == "STAR" for each in query.get("select_list", ()))

    if node.get("type") == "SET_OPERATION_NODE":
        adds = node["setop_type"].startswith("UNION") and node["setop_all"]
        return not adds and any(map(has_star, node["children"]))
    is_distinct = any(
        each["type"] == "DISTINCT_MODIFIER" and not each["distinct_on_targets"]
        for each in node.get("modifiers", ())
    )
    return has_star(node) and (is_distinct or node.get("aggregate_handling") == "FORCE_AGGREGATES")


def _only_peeks(query: Tree) -> bool:
    source = query.get("from_table", {})
    if source.get("type") == "SHOW_REF":
        return source["show_type"] == "DESCRIBE"
    if source.get("type") not in ("BASE_TABLE", "TABLE_FUNCTION") or len(query["modifiers"]) != 1:
        return False
    (modifier,) = query["modifiers"]
    limit = (modifier.get("limit") or {}).get("literal", {}).get("text", "")
    others = ("where_clause", "group_expressions", "qualify", "sample", "having")
    return (
        modifier.get("limit_type") == "ROW_COUNT"
        and limit.isdecimal()
        and int(limit) <= _PEEK_ROWS
        and not (modifier["offset"] or source["sample"] or any(map(query.get, others)))
        and not query["cte_map"]["map"]
        and query["aggregate_handling"] == "STANDARD_HANDLING"
        and all(each["class"] in ("STAR", "COLUMN_REF") for each in query["select_list"])
    )
