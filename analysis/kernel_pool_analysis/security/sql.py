"""SQL that destroys data or gives it away."""

import re
from collections.abc import Iterator

from sqlglot import exp

from kernel_pool import Finding

from ..source import Source, finding
from ..sql import Statement, place, statements

_HOLD_DATA = ("TABLE", "DATABASE", "SCHEMA")
_DROPS_A_COLUMN = re.compile(r" DROP (?!CONSTRAINT|DEFAULT|NOT|INDEX|KEY|PRIMARY|FOREIGN|CHECK)")


def check(source: Source, temporary: dict[str, str]) -> Iterator[Finding]:
    every = statements(source)
    made = dict.fromkeys(temporary, (-1, True))
    made |= {name: (n, is_temporary) for n, name, is_temporary in _created(every)}
    temporary.clear()
    temporary.update({name: "" for name, (_, is_temporary) in made.items() if is_temporary})
    for index, statement in enumerate(every):
        if (loss := _loss(statement)) and not _is_scratch(statement, index, made):
            advice = "narrow it, or mark it `kpool: ignore[destructive-sql]`"
            at = place(source, statement)
            yield finding("security", "destructive-sql", "error", loss, advice, **at)
        elif statement.words[0] == "GRANT" and {"ALL", "PUBLIC"} & {*statement.words}:
            message, at = "it grants every right, or grants to everybody", place(source, statement)
            yield finding("security", "broad-grant", "warning", message, "grant less", **at)


def _loss(statement: Statement) -> str | None:
    """Say what a statement destroys. Its words decide first, as sqlglot cannot parse them all."""
    words = statement.words
    words = words[2:] if words[:2] == ["EXPLAIN", "ANALYZE"] else words
    if words[:1] == ["DROP"] and words[1:] and words[1] in _HOLD_DATA:
        return f"DROP {words[1]} destroys all that it holds"
    if words[:1] == ["TRUNCATE"]:
        return "TRUNCATE deletes every row"
    if words[:2] == ["ALTER", "TABLE"] and _DROPS_A_COLUMN.search(" ".join(words)):
        return "DROP COLUMN destroys all that it holds"
    if statement.tree is None or isinstance(statement.tree, exp.Command):
        is_whole = words[:1] in (["DELETE"], ["UPDATE"]) and "WHERE" not in words
        return f"{words[0]} with no WHERE reaches every row" if is_whole else None
    for node in statement.tree.find_all(exp.Delete, exp.Update):
        if not node.find_ancestor(exp.Merge) and not node.args.get("joins"):
            if not (where := node.args.get("where")):
                return f"{node.key.upper()} with no WHERE reaches every row"
            if _is_always_true(where.this):
                return f"{node.key.upper()} has a WHERE that is true of every row"
    return None


def _is_always_true(test: exp.Expr) -> bool:
    test = test.unnest()
    if isinstance(test, exp.Or | exp.And):
        return (any if isinstance(test, exp.Or) else all)(map(_is_always_true, test.flatten()))
    if isinstance(test, exp.EQ):
        return test.left == test.right and not isinstance(test.left, exp.Placeholder)
    return test == exp.true() or (test.is_number and test.name != "0")


def _created(every: list[Statement]) -> Iterator[tuple[int, str, bool]]:
    for index, each in enumerate(every):
        if isinstance(each.tree, exp.Create) and (table := each.tree.find(exp.Table)):
            yield index, table.name.lower(), bool({"TEMP", "TEMPORARY"} & {*each.words[:4]})


def _is_scratch(statement: Statement, index: int, made: dict[str, tuple[int, bool]]) -> bool:
    """Whether the table is a temporary one of the script, or one that it drops to make again."""
    table = statement.tree and statement.tree.find(exp.Table)
    if not table or table.name.lower() not in made:
        return False
    where, is_temporary = made[table.name.lower()]
    return is_temporary or (where > index and statement.words[:4] == "DROP TABLE IF EXISTS".split())
