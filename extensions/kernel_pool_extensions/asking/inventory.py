"""Lists a session's variables: in outline for a model, and as fingerprints that show a change."""

import hashlib
import json
import re

from pydantic import TypeAdapter

from kernel_pool import AsyncSession, sdk
from kernel_pool.sdk import mask, secrets_of

from ..inspecting import last_json, printed, python_answer, sql_rows, sql_tables

Marks = dict[str, str | None]
"""None for a value whose change cannot be told."""

_MOST, _LONGEST = 200, 1500
_TEXTS = TypeAdapter(Marks)
_INVENTORY = f"{__package__}.inside.inventory"
_IN_DENO = """{
  const found = {}, { createHash } = await import("node:crypto");
  const outline = (value, deep) => Array.isArray(value)
    ? `Array of ${value.length} ${value.length ? outline(value[0], value.length > 1) : ""}`
    : deep && value?.constructor === Object
    ? `{${Object.entries(value).slice(0, 60).map(([k, v]) => `${k}: ${typeof v}`).join(", ")}}`
    : typeof value === "object" ? value?.constructor?.name ?? "null" : typeof value;
  const all = { depth: 100, iterableLimit: Infinity, strAbbreviateSize: Infinity };
  const mark = (value, name) => {
    const text = Deno.inspect(value, all);
    const opaque = /Generator|Iterator|Weak|Promise|Stream|\\[Function|\\b[A-Z]\\w* \\{\\}/;
    return opaque.test(text) && %(words)s.includes(name) ? null
      : createHash("sha1").update(text + (typeof value === "function" ? value : "")).digest("hex");
  };
  for (const name of %(names)s) try {
    const value = (0, eval)(name);
    found[name] = %(told)s;
  } catch { /* it was a local one */ }
  console.log(JSON.stringify(found));
}"""
_DECLARED = re.compile(
    r"\b(?:const|let|var|function\*?|class|import)\s+([\w$]+|[{\[][^=;]*?[}\]])|^([\w$]+)\s*=[^=]",
    re.M,
)
_OF_THE_SHELL = re.compile(
    r"_|__kpool.*|BASH\w*|S?RANDOM|SECONDS|LINENO|EPOCH\w+|PIPESTATUS|FUNCNAME"
)
_IN_BASH = r"""compgen -v | while read -r; do declare -p "$REPLY" 2>&1; printf '\0'; done
compgen -A function | while read -r; do
  printf 'declare -f %s=' "$REPLY"; declare -f "$REPLY"; printf '\0'
done"""
_OBJECTS = """SELECT 'table' AS kind, format('"{}"."{}"."{}"', replace(database_name, '"', '""'),
    replace(schema_name, '"', '""'), replace(table_name, '"', '""')) AS id, table_name AS name,
    md5(sql) AS mark FROM duckdb_tables()
UNION ALL SELECT 'view', '', view_name, md5(sql) FROM duckdb_views() WHERE NOT internal
UNION ALL SELECT 'index', '', index_name, md5(sql) FROM duckdb_indexes()
UNION ALL SELECT 'macro', '', function_name, md5(macro_definition) FROM duckdb_functions()
    WHERE NOT internal
UNION ALL SELECT 'sequence', '', sequence_name, last_value::TEXT FROM duckdb_sequences()
UNION ALL SELECT 'variable', '', name, md5(value) FROM duckdb_variables()"""


async def outline(branch: AsyncSession, with_values: bool) -> str:
    """A line for each name. It has no data unless `with_values`, and never a secret."""
    language = sdk.Details(branch).dialect
    if language == "python":
        found = await _from_python(branch, "schemas", with_values)
    elif language == "deno":
        sample = ' + " = " + Deno.inspect(value, { iterableLimit: 3 })' * with_values
        found = await _from_deno(branch, "", f"outline(value, false){sample}")
    elif language == "bash":
        kinds = {"f": "function", "a": "array", "A": "associative array"}
        found = {
            name: kinds.get(flags[0], "text") + f" = {text}" * (with_values and flags != "f")
            for name, (flags, text) in (await _from_bash(branch)).items()
            if not name.isupper() or "x" not in flags  # not the environment
        }
    else:
        found = await _schemas_in_sql(branch, with_values)
    secrets = secrets_of(branch)
    lines = (f"{name}: {text}" for name, text in [*(found or {}).items()][-_MOST:])
    return "\n".join(mask(line, secrets)[:_LONGEST].replace("\n", " ") for line in lines)


async def marks(branch: AsyncSession, code: str) -> Marks | None:
    """None if the kernel did not tell."""
    language = sdk.Details(branch).dialect
    if language == "python":
        return await _from_python(branch, "marks", code)
    if language == "deno":
        return await _from_deno(branch, code, "mark(value, name)")
    if language == "sql":
        return await _marks_in_sql(branch)
    found = (await _from_bash(branch)).items()
    return {name: hashlib.sha256(repr(each).encode()).hexdigest() for name, each in found} or None


async def _from_python(branch: AsyncSession, function: str, argument: object) -> Marks | None:
    return last_json(await python_answer(branch, _INVENTORY, function, argument), _TEXTS)


async def _from_deno(branch: AsyncSession, code: str, told: str) -> Marks | None:
    """What `let` and `const` have made cannot be listed, so the names come from the cells."""
    words: list[str] = []
    for code_or_name in sdk.Details(branch).replayed:
        if re.fullmatch(r"[\w$]+", code_or_name):
            words.append(code_or_name)
        elif not code_or_name.startswith("{\n  const "):  # one of ours
            declared = " ".join(map("".join, _DECLARED.findall(code_or_name)))
            words += re.findall(r"[A-Za-z_$][\w$]*", declared)
    parts = {
        "names": json.dumps([*dict.fromkeys(words)]),
        "words": json.dumps([*{*re.findall(r"[\w$]+", code)}]),
        "told": told,
    }
    return last_json(await printed(branch, _IN_DENO % parts), _TEXTS)


async def _from_bash(branch: AsyncSession) -> dict[str, tuple[str, str]]:
    entries = (
        re.match(r"declare -(\S+) ([^=\s]+)=?(.*)", each, re.S)
        for each in (await printed(branch, _IN_BASH)).split("\0")
    )
    return {
        each[2]: (each[1], each[3].rstrip("\n"))
        for each in entries
        if each and not _OF_THE_SHELL.fullmatch(each[2]) and each[2] != "REPLY"
    }


async def _schemas_in_sql(branch: AsyncSession, with_values: bool) -> Marks:
    found: Marks = {}
    for name, columns in [*(await sql_tables(branch)).items()][-_MOST:]:
        quoted = '"' + name.replace('"', '""') + '"'
        rows = f" = {await sql_rows(branch, f'FROM {quoted} LIMIT 3')}" if with_values else ""
        found[name] = f"table ({', '.join(map(' '.join, columns))}){rows}"
    return found


async def _marks_in_sql(branch: AsyncSession) -> Marks | None:
    if (objects := await sql_rows(branch, _OBJECTS)) is None:
        return None
    found: Marks = {}
    for each in objects:
        name, mark = str(each.get("name")), f"{each.get('kind')} {each.get('mark')}"
        if each.get("kind") == "table":
            query = (
                f"FROM {each.get('id')} AS kpool_row SELECT count(*), sum(hash(kpool_row))::TEXT"
            )
            if (contents := await sql_rows(branch, query)) is None:
                return None
            mark += str(contents)
        found[name] = f"{found.get(name, '')}{mark}"
    return found
