"""Lists a session's variables: in outline for a model, and as fingerprints that show a change."""

import hashlib
import json
import re

from pydantic import TypeAdapter

from kernel_pool import AsyncSession, sdk
from kernel_pool.sdk import mask, secrets_of

from ..inspecting import last_json, printed, python_answer, sql_rows, sql_tables

Fingerprints = dict[str, str | None]
"""Each variable's fingerprint: a text that changes with its value, or None if it has none."""

_MAX_NAMES, _MAX_LINE = 200, 1500
_TEXTS = TypeAdapter(Fingerprints)
_INVENTORY = f"{__package__}.inside.inventory"
_IN_DENO = """{
  const found = {}, { createHash } = await import("node:crypto");
  const outline = (value, deep) => Array.isArray(value)
    ? `Array of ${value.length} ${value.length ? outline(value[0], value.length > 1) : ""}`
    : deep && value?.constructor === Object
    ? `{${Object.entries(value).slice(0, 60).map(([k, v]) => `${k}: ${typeof v}`).join(", ")}}`
    : typeof value === "object" ? value?.constructor?.name ?? "null" : typeof value;
  const all = { depth: 100, iterableLimit: Infinity, strAbbreviateSize: Infinity };
  const fingerprint = (value, name) => {
    const text = Deno.inspect(value, all);
    const opaque = /Generator|Iterator|Weak|Promise|Stream|\\[Function|\\b[A-Z]\\w* \\{\\}/;
    return opaque.test(text) && %(words)s.includes(name) ? null
      : createHash("sha1").update(text + (typeof value === "function" ? value : "")).digest("hex");
  };
  for (const name of %(names)s) try {
    const value = (0, eval)(name);
    found[name] = %(description)s;
  } catch { /* it was a local one */ }
  console.log(JSON.stringify(found));
}"""
_DECLARED = re.compile(
    r"\b(?:const|let|var|function\*?|class|import)\s+([\w$]+|[{\[][^=;]*?[}\]])|^([\w$]+)\s*=[^=]",
    re.M,
)
_SHELL_VARIABLES = re.compile(
    r"_|__kpool.*|BASH\w*|S?RANDOM|SECONDS|LINENO|EPOCH\w+|PIPESTATUS|FUNCNAME"
)
_IN_BASH = r"""compgen -v | while read -r; do declare -p "$REPLY" 2>&1; printf '\0'; done
compgen -A function | while read -r; do
  printf 'declare -f %s=' "$REPLY"; declare -f "$REPLY"; printf '\0'
done"""
_OBJECTS = """SELECT 'table' AS kind, format('"{}"."{}"."{}"', replace(database_name, '"', '""'),
    replace(schema_name, '"', '""'), replace(table_name, '"', '""')) AS id, table_name AS name,
    md5(sql) AS fingerprint FROM duckdb_tables()
UNION ALL SELECT 'view', '', view_name, md5(sql) FROM duckdb_views() WHERE NOT internal
UNION ALL SELECT 'index', '', index_name, md5(sql) FROM duckdb_indexes()
UNION ALL SELECT 'macro', '', function_name, md5(macro_definition) FROM duckdb_functions()
    WHERE NOT internal
UNION ALL SELECT 'sequence', '', sequence_name, last_value::TEXT FROM duckdb_sequences()
UNION ALL SELECT 'variable', '', name, md5(value) FROM duckdb_variables()"""


async def outline(branch: AsyncSession, with_values: bool) -> str:
    """Describe each variable in a line. Data is shown only `with_values`, and secrets never."""
    language = sdk.Details(branch).dialect
    if language == "python":
        found = await python_answer(branch, _INVENTORY, "schemas", with_values, Fingerprints)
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
    lines = (f"{name}: {text}" for name, text in [*(found or {}).items()][-_MAX_NAMES:])
    return "\n".join(mask(line, secrets)[:_MAX_LINE].replace("\n", " ") for line in lines)


async def fingerprints(branch: AsyncSession, code: str) -> Fingerprints | None:
    """Take the fingerprints of the variables. Return None if the kernel does not answer."""
    language = sdk.Details(branch).dialect
    if language == "python":
        return await python_answer(branch, _INVENTORY, "fingerprints", code, Fingerprints)
    if language == "deno":
        return await _from_deno(branch, code, "fingerprint(value, name)")
    if language == "sql":
        return await _fingerprints_in_sql(branch)
    found = (await _from_bash(branch)).items()
    return {name: hashlib.sha256(repr(each).encode()).hexdigest() for name, each in found} or None


async def _from_deno(branch: AsyncSession, code: str, description: str) -> Fingerprints | None:
    """Evaluate the JavaScript `description` for each variable.

    Variables made by `let` and `const` cannot be listed, so their names are read from the cells.
    """
    words: list[str] = []
    for code_or_name in sdk.Details(branch).replayed:
        if re.fullmatch(r"[\w$]+", code_or_name):
            words.append(code_or_name)
        elif not code_or_name.startswith("{\n  const "):  # not a cell of this package
            declared = " ".join(map("".join, _DECLARED.findall(code_or_name)))
            words += re.findall(r"[A-Za-z_$][\w$]*", declared)
    parts = {
        "names": json.dumps([*dict.fromkeys(words)]),
        "words": json.dumps([*{*re.findall(r"[\w$]+", code)}]),
        "description": description,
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
        if each and not _SHELL_VARIABLES.fullmatch(each[2]) and each[2] != "REPLY"
    }


async def _schemas_in_sql(branch: AsyncSession, with_values: bool) -> Fingerprints:
    found: Fingerprints = {}
    for name, columns in [*(await sql_tables(branch)).items()][-_MAX_NAMES:]:
        quoted = '"' + name.replace('"', '""') + '"'
        rows = f" = {await sql_rows(branch, f'FROM {quoted} LIMIT 3')}" if with_values else ""
        found[name] = f"table ({', '.join(map(' '.join, columns))}){rows}"
    return found


async def _fingerprints_in_sql(branch: AsyncSession) -> Fingerprints | None:
    if (objects := await sql_rows(branch, _OBJECTS)) is None:
        return None
    found: Fingerprints = {}
    for each in objects:
        name, fingerprint = str(each.get("name")), f"{each.get('kind')} {each.get('fingerprint')}"
        if each.get("kind") == "table":
            query = (
                f"FROM {each.get('id')} AS kpool_row SELECT count(*), sum(hash(kpool_row))::TEXT"
            )
            if (contents := await sql_rows(branch, query)) is None:
                return None
            fingerprint += str(contents)
        found[name] = f"{found.get(name, '')}{fingerprint}"
    return found
