"""What a failed run showed: its error, and the state of the kernel at the failing line."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from kernel_pool import AsyncSession, Result, sdk
from kernel_pool.sdk import mask, secrets_of

from ..inspecting import last_json, printed, python_answer, sql_tables

_Words = Annotated[list[Annotated[str, Field(max_length=500)]], Field(max_length=20_000)]
_SHELL_ERROR = re.compile(r"^(?:\S*): line (\d+): (.+)", re.MULTILINE)
# The shell goes on after these, and the script may still end with status 0.
_SHELL_FAULT = re.compile(
    r"command not found|unbound variable|division by 0|syntax error|operator expected|"
    r"bad substitution|too many arguments|missing `\]|integer expression expected"
)


class FailureState(BaseModel):
    """The state at the failing line, as the kernel reported it."""

    values: dict[str, str] = {}
    """The values of the expressions on that line."""
    names: _Words = []
    """Variables in scope. In SQL, tables and columns."""
    known: _Words = []
    """Names that the user did not make: built-ins, commands, modules, parameters."""
    members: _Words = []
    keys: _Words = []
    files: _Words = []
    empty: _Words = []
    """The expressions whose length is 0."""
    imports: _Words = []
    """Statements that would provide the missing name."""
    definitions: Annotated[list[str], Field(max_length=50)] = []
    """The source of the functions from earlier cells that were involved in the error."""
    error: tuple[str, str] | None = None
    line: int | None = None
    place: str | None = None
    """Where the error was raised, if that is in another cell or file of the user's."""


@dataclass(frozen=True)
class Failure:
    """An error, a timeout or a crash. Two are equal if their kind, message and line are."""

    language: str
    kind: str
    message: str
    line: int | None = None
    """The failing line of the code that is being debugged."""
    state: FailureState = field(default_factory=FailureState, compare=False)
    test: str | None = field(default=None, compare=False)
    is_recursive: bool = field(default=False, compare=False)
    """Whether the error was raised in a function that had called itself."""

    @property
    def is_syntax(self) -> bool:
        names = ("SyntaxError", "IndentationError", "TabError", "ParserException")
        return self.kind in names or self.message == "Execution failed"

    @property
    def headline(self) -> str:
        first = self.message.strip().partition("\n")[0][:300]
        return f"{self.kind}: {first}" if first else self.kind


def without_location(message: str) -> str:
    """Remove the file and line that Python puts at the end of a syntax error's message."""
    return re.sub(r" \([^()]+\.py, line \d+\)$", "", message)


def failure_of(result: Result, language: str) -> Failure | None:
    error = result.error
    if language == "bash" and result.status in ("ok", "error"):
        said = _SHELL_ERROR.findall(result.stderr[-100_000:])
        if faults := [each for each in said if _SHELL_FAULT.search(each[1]) or not result.ok]:
            is_syntax = error and error.name == "SyntaxError"
            kind = "SyntaxError" if is_syntax else "ShellError"
            return Failure(language, kind, faults[0][1], int(faults[0][0][:9]))
    if result.ok:
        return None
    if result.status != "error" or error is None:
        return Failure(language, result.status, result.message, error and error.line)
    message = without_location(error.message[:4000])
    if error.name == "ExitStatus" and (last := result.stderr.strip().rpartition("\n")[2]):
        message = f"{last[:500]} (status {result.exit_code})"
    remedy = result.message.removeprefix(error.headline.rstrip(".")).strip(". ")
    message += f"\n{remedy}" if remedy and remedy != result.message else ""
    return Failure(language, error.name, message, error.line)


_MAX_NAMES = 3000
_IN_DENO = """{
  const state = { values: {}, empty: [], known: Object.getOwnPropertyNames(globalThis) };
  const owners = [];
  for (const text of %s) try {
    const value = (0, eval)(text);
    owners.push(value);
    if (value?.length === 0 && typeof value !== "function") state.empty.push(text);
    if (typeof value !== "function" && !(text in globalThis && /^[A-Z]|^console$/.test(text)))
      state.values[text] = Deno.inspect(value, { depth: 1, iterableLimit: 8, breakLength: 1e9 });
  } catch { /* it is local, or not there */ }
  const members = new Set();
  for (let each of [...owners, [], "", 0, new Map(), new Set(), new Date()])
    for (; each != null; each = Object.getPrototypeOf(each))
      for (const name of Object.getOwnPropertyNames(Object(each)).slice(-500))
        if (/^[a-z_$][\\w$]{0,99}$/i.test(name)) members.add(name);
  console.log(JSON.stringify({ ...state, members: [...members] }));
}"""
_STATE = TypeAdapter(FailureState)


async def with_state(
    session: AsyncSession, code: str, failure: Failure, file: str | None = None
) -> Failure:
    """Add the kernel's state to a failure, if it can be read. `file` names a Python script.

    This runs code in the session, so pass a fork that will be thrown away.
    """
    if failure.is_syntax and file is None:
        return failure
    lines = code.split("\n")
    line = lines[failure.line - 1] if failure.line and 0 < failure.line <= len(lines) else ""
    if failure.language == "python":
        state = await _python(session, failure, file)
    elif failure.language == "sql":
        state = await _sql(session, code)
    else:
        state = await (_deno if failure.language == "deno" else _bash)(session, line[:2000])
    return replace(failure, state=without_secrets(state, session))


def without_secrets(state: FailureState, session: AsyncSession) -> FailureState:
    values = {}
    for name, value in [*state.values.items()][:12]:
        # Mask the value together with its name, which may show that it is a password.
        shown = mask(f"{name} = {value[:4000]}", secrets_of(session)).partition(" = ")[2]
        values[name[:100]] = shown if len(shown) <= 200 else f"{shown[:200]}…"
    return state.model_copy(update={"values": values})


def parse_state(text: str) -> FailureState:
    return last_json(text, _STATE) or FailureState()


async def _python(session: AsyncSession, failure: Failure, file: str | None) -> FailureState:
    module = f"{__package__}.inside.failure_state"
    state = await python_answer(session, module, "of_last_error", file, FailureState)
    kind = "KeyboardInterrupt" if failure.kind == "timeout" else failure.kind
    return state if state and state.error and state.error[0] == kind else FailureState()


async def _deno(session: AsyncSession, line: str) -> FailureState:
    bare = re.sub(r"""(?<!\[)(["']).*?\1|//.*|(?<=[{,]) *[\w$]+ *:""", "", line)
    chains = re.findall(r"(?<![\w$.])[A-Za-z_$][\w$]*(?:\.[\w$]+|\[[\w$\"' ]+\])*", bare)
    texts = [chain[: end.start()] for chain in chains for end in re.finditer(r"[.\[]|$", chain)]
    wanted = [
        text for text in dict.fromkeys(texts) if text not in ("true", "false", "null", "this")
    ]
    state = parse_state(await printed(session, _IN_DENO % json.dumps(wanted[:30])))
    # What `let` and `const` have made cannot be listed.
    earlier = sdk.Details(session).replayed
    names = {name for cell in earlier for name in re.findall(r"(?<![\w$.])[\w$]{1,99}", cell)}
    return state.model_copy(update={"names": sorted(names)[:_MAX_NAMES]})


async def _bash(session: AsyncSession, line: str) -> FailureState:
    sums = " ".join(re.findall(r"\(\((.*?)\)\)", line))
    used = re.findall(r"\$\{?#?([A-Za-z_]\w*)", line) + re.findall(r"\b[A-Za-z_]\w*", sums)
    lists = ["compgen -v", "compgen -A function; compgen -c", "compgen -f; compgen -G '*/*'"]
    values = [f'[[ -v {name} ]] && printf %s "{name}=${{{name}[*]}}"' for name in used[:12]]
    code = "".join(
        f"{{ {each}; }} | head -{_MAX_NAMES * 2} || :; printf '\\0'\n" for each in lists + values
    )
    parts = (await printed(session, code)).split("\0")
    if len(parts) < len(lists):
        return FailureState()
    names, known, files = ([w for w in each.split("\n") if 0 < len(w) < 200] for each in parts[:3])
    pairs = (each.partition("=") for each in parts[3:] if each)
    found = {name: repr(value) for name, _, value in pairs}
    return FailureState(
        names=names[:_MAX_NAMES],
        known=known[: 2 * _MAX_NAMES],
        files=files[:_MAX_NAMES],
        values=found,
    )


async def _sql(session: AsyncSession, code: str) -> FailureState:
    tables = await sql_tables(session)
    words = {*re.findall(r"\w+", code.lower())}
    named = {table: columns for table, columns in tables.items() if table.lower() in words}
    values = {table: ", ".join(map(" ".join, columns)) for table, columns in named.items()}
    keys = [name for columns in (named or tables).values() for name, _ in columns]
    return FailureState(values=values, names=[*tables], keys=keys)
