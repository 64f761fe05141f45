"""Looks at a session's state by running hidden cells, whose output the caller must mask."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from kernel_pool import AsyncSession, sdk

T = TypeVar("T")

_SECONDS = 30
_COLUMNS = """SELECT table_name AS owner, column_name AS name, data_type AS type
FROM duckdb_columns() WHERE NOT internal LIMIT 1000"""


async def printed(session: AsyncSession, code: str) -> str:
    return (await sdk.run_hidden(session, code, timeout=_SECONDS)).stdout


def last_json(text: str, shape: TypeAdapter[T]) -> T | None:
    """Read the last line of the text as JSON. Return None if it does not have that shape."""
    try:
        return shape.validate_json(text.rstrip().rpartition("\n")[2])
    except ValidationError:
        return None


async def python_answer(
    session: AsyncSession, module: str, function: str, argument: object, shape: type[T]
) -> T | None:
    """Call a function of an `inside` module. Return None if it fails or its answer is malformed."""
    try:
        code = await sdk.load(session, module)
        return await code.call(function, argument, shape=shape, timeout=_SECONDS)
    except sdk.NoAnswer:
        return None


async def sql_rows(
    session: AsyncSession, query: str, timeout: float | None = None
) -> list[dict[str, object]] | None:
    """The rows of a query, or None if it fails."""
    rows = (await sdk.run_hidden(session, query, timeout=timeout)).value
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else None


async def sql_tables(session: AsyncSession) -> dict[str, list[tuple[str, str]]]:
    """The name and the type of each column, by table."""
    tables: dict[str, list[tuple[str, str]]] = {}
    for row in await sql_rows(session, _COLUMNS, _SECONDS) or ():
        owner, name, kind = (str(row.get(key))[:200] for key in ("owner", "name", "type"))
        tables.setdefault(owner, []).append((name, kind))
    return tables
