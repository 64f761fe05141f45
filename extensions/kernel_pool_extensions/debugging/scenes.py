"""Asks a kernel, which is to be thrown away, for its state at a failure."""

import json
import re
from dataclasses import replace

from pydantic import ValidationError

from kernel_pool import AsyncSession, sdk
from kernel_pool.sdk import mask, secrets_of

from ..sending import cell_of, last_line, printed
from .failures import Failure, Scene

_SECONDS, _MOST = 20, 3000
_IN_DENO = """{
  const scene = { values: {}, empty: [], known: Object.getOwnPropertyNames(globalThis) };
  const owners = [];
  for (const text of %s) try {
    const value = (0, eval)(text);
    owners.push(value);
    if (value?.length === 0 && typeof value !== "function") scene.empty.push(text);
    if (typeof value !== "function" && !(text in globalThis && /^[A-Z]|^console$/.test(text)))
      scene.values[text] = Deno.inspect(value, { depth: 1, iterableLimit: 8, breakLength: 1e9 });
  } catch { /* it is local, or not there */ }
  const members = new Set();
  for (let each of [...owners, [], "", 0, new Map(), new Set(), new Date()])
    for (; each != null; each = Object.getPrototypeOf(each))
      for (const name of Object.getOwnPropertyNames(Object(each)).slice(-500))
        if (/^[a-z_$][\\w$]{0,99}$/i.test(name)) members.add(name);
  console.log(JSON.stringify({ ...scene, members: [...members] }));
}"""
_IN_SQL = """SELECT table_name AS owner, column_name AS name, data_type AS type
FROM duckdb_columns() WHERE NOT internal LIMIT 1000"""


async def with_scene(
    session: AsyncSession, code: str, failure: Failure, file: str | None = None
) -> Failure:
    """A kernel that cannot tell leaves the failure as it is. `file` is a Python script's."""
    if failure.is_syntax and file is None:
        return failure
    lines = code.split("\n")
    line = lines[failure.line - 1] if failure.line and 0 < failure.line <= len(lines) else ""
    if failure.language == "python":
        scene = await _python(session, failure, file)
    elif failure.language == "sql":
        scene = await _sql(session, code)
    else:
        scene = await (_deno if failure.language == "deno" else _bash)(session, line[:2000])
    return replace(failure, scene=without_secrets(scene, session))


def without_secrets(scene: Scene, session: AsyncSession) -> Scene:
    values = {}
    for name, value in [*scene.values.items()][:12]:
        # With its name, by which a password is known.
        shown = mask(f"{name} = {value[:4000]}", secrets_of(session)).partition(" = ")[2]
        values[name[:100]] = shown if len(shown) <= 200 else f"{shown[:200]}…"
    return scene.model_copy(update={"values": values})


def parsed(text: str) -> Scene:
    try:
        return Scene.model_validate_json(last_line(text))
    except ValidationError:
        return Scene()


async def _python(session: AsyncSession, failure: Failure, file: str | None) -> Scene:
    ask = f"print(); print(json.dumps(describe(sys.last_value, {file!r})))"
    scene = parsed(await printed(session, cell_of("debugging/inside/scene", ask)))
    kind = "KeyboardInterrupt" if failure.kind == "timeout" else failure.kind
    return scene if scene.error and scene.error[0] == kind else Scene()


async def _deno(session: AsyncSession, line: str) -> Scene:
    bare = re.sub(r"""(?<!\[)(["']).*?\1|//.*|(?<=[{,]) *[\w$]+ *:""", "", line)
    chains = re.findall(r"(?<![\w$.])[A-Za-z_$][\w$]*(?:\.[\w$]+|\[[\w$\"' ]+\])*", bare)
    texts = [chain[: end.start()] for chain in chains for end in re.finditer(r"[.\[]|$", chain)]
    wanted = [
        text for text in dict.fromkeys(texts) if text not in ("true", "false", "null", "this")
    ]
    scene = parsed(await printed(session, _IN_DENO % json.dumps(wanted[:30])))
    # What `let` and `const` have made cannot be listed.
    earlier = sdk.Details(session).replayed
    names = {name for cell in earlier for name in re.findall(r"(?<![\w$.])[\w$]{1,99}", cell)}
    return scene.model_copy(update={"names": sorted(names)[:_MOST]})


async def _bash(session: AsyncSession, line: str) -> Scene:
    sums = " ".join(re.findall(r"\(\((.*?)\)\)", line))
    used = re.findall(r"\$\{?#?([A-Za-z_]\w*)", line) + re.findall(r"\b[A-Za-z_]\w*", sums)
    lists = ["compgen -v", "compgen -A function; compgen -c", "compgen -f; compgen -G '*/*'"]
    values = [f'[[ -v {name} ]] && printf %s "{name}=${{{name}[*]}}"' for name in used[:12]]
    code = "".join(
        f"{{ {each}; }} | head -{_MOST * 2} || :; printf '\\0'\n" for each in lists + values
    )
    parts = (await printed(session, code)).split("\0")
    if len(parts) < len(lists):
        return Scene()
    names, known, files = ([w for w in each.split("\n") if 0 < len(w) < 200] for each in parts[:3])
    pairs = (each.partition("=") for each in parts[3:] if each)
    found = {name: repr(value) for name, _, value in pairs}
    return Scene(names=names[:_MOST], known=known[: 2 * _MOST], files=files[:_MOST], values=found)


async def _sql(session: AsyncSession, code: str) -> Scene:
    tables = await tables_of(session)
    words = {*re.findall(r"\w+", code.lower())}
    named = {table: columns for table, columns in tables.items() if table.lower() in words}
    values = {table: ", ".join(map(" ".join, columns)) for table, columns in named.items()}
    keys = [name for columns in (named or tables).values() for name, _ in columns]
    return Scene(values=values, names=[*tables], keys=keys)


async def tables_of(session: AsyncSession) -> dict[str, list[tuple[str, str]]]:
    """The name and type of each column."""
    rows = (await sdk.run_hidden(session, _IN_SQL, timeout=_SECONDS)).value
    tables: dict[str, list[tuple[str, str]]] = {}
    for row in rows if isinstance(rows, list) else ():
        if isinstance(row, dict):
            owner, name, kind = (str(row.get(key))[:200] for key in ("owner", "name", "type"))
            tables.setdefault(owner, []).append((name, kind))
    return tables
