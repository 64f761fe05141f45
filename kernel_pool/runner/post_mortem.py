"""`--show-locals` and `--pdb`: looks into a failed notebook's kernel before it ends.

`inside/post_mortem.py` is the other side, for Python.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, Field, TypeAdapter

from ..inside import protocol
from ..inside.post_mortem import TEXT
from ..masking import covered, secrets_of, spans
from ..masking.outputs import Masker
from ..sandboxes.grants import INSIDE
from ..session.loading import LoadedCode, NoAnswer, load
from ..session.run import Request, Watch
from ..session.session import AsyncSession
from ..tasks import Tasks
from .conventions import Plan
from .job import Frame, Job, Problem
from .judge import ELSEWHERE

SECONDS = 20  # for all of a failure's variables
_LINE, _BLOCK, _LINES = 200, 800, 14  # characters of a value with one line, and with several
_VARIABLES, _NAMES = 20, 1000
_GONE = "its kernel had ended"

_Text = Annotated[str, Field(max_length=2 * TEXT)]
_Variables = Annotated[list[tuple[_Text, _Text, _Text]], Field(max_length=_NAMES)]
"""Each one's name, the start of its value, and its type and size."""

# These languages keep no frames after an error. Each prints the variables that it has of `names`.
_LISTINGS = {
    "bash": r"""( builtin set +eux; builtin trap - ERR
    for __kpool_n in %(words)s; do
        builtin declare -p "$__kpool_n" &>/dev/null || continue
        __kpool_v=$(builtin declare -p "$__kpool_n")
        [[ $__kpool_v == *=* ]] && __kpool_v=${__kpool_v#*=} || continue
        builtin printf '%%s\0%%s\0' "$__kpool_n" "${__kpool_v:0:%(size)d}"
    done; : )""",
    "deno": r"""for (const name of %(list)s) try {
        const value = (0, eval)(name), limits = {depth: 3, strAbbreviateSize: %(size)d};
        if (typeof value == "function") continue;
        const text = Deno.inspect(value, {...limits, breakLength: Infinity}).slice(0, %(size)d);
        console.log(`${name}\0${text.replaceAll("\0", "\\0")}\0`);
    } catch {}""",
    "sql": "SELECT name, left(value, %(size)d) AS text FROM duckdb_variables() "
    "ORDER BY name LIMIT 100",
}
_DECLARED = re.compile(r"\b(?:const|let|var)\s+([\w$]+|[{\[][\w$\s,:.{}\[\]]{1,500})")


class Terminal(Protocol):
    """Where a person uses the debugger."""

    def attached(
        self, job: Job, interrupt: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Say why the job failed, and have Ctrl-C call `interrupt` until the block ends."""
        ...

    def write(self, text: str) -> None:
        """Show untrusted text."""

    async def read_line(self) -> str | None:
        """The next line, or None at the end of the input."""

    @property
    def echoes(self) -> bool:
        """Whether a line is on the screen once it has been read."""
        ...


class _Described(BaseModel):
    place: _Text
    source: _Text = ""
    variables: _Variables
    more_variables: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    more_frames: Annotated[int, Field(ge=0, lt=1 << 32)] = 0


_Frames = Annotated[list[_Described], Field(max_length=50)]


class PostMortem:
    def __init__(
        self, job: Job, plan: Plan, session: AsyncSession, show: bool, terminal: Terminal | None
    ) -> None:
        """With `show` a failure gets its variables, and with a `terminal` its debugger."""
        self._job, self._plan, self._session = job, plan, session
        self._show, self._terminal = show, terminal
        self._is_python = job.language.dialect == "python"
        self._has_looked = False

    async def begin(self) -> None:
        """Call this before the first cell. A fork goes on with its leader's."""
        if self._is_python:
            with contextlib.suppress(NoAnswer):  # a failure will say that there is nothing to see
                await (await self._load()).call("watch")

    async def examine(self) -> None:
        """Call this after the last cell, while the kernel is alive."""
        if not self._job.progress.failures:
            return
        self._has_looked = True
        last = self._session._context.last_failure
        if self._problem.kind == "crashed" or (last and last[1].state_lost):
            self._lacks(_GONE)
        elif self._is_python:
            await self._in_python()
        else:
            await self._in_another_language()

    def end(self) -> None:
        """Outputs are compared, and exit handlers fail, when it is too late to look."""
        if self._job.status == "failed" and not self._has_looked:
            self._lacks(_GONE)

    @property
    def _problem(self) -> Problem:
        return self._job.progress.failures[0]

    async def _load(self) -> LoadedCode:
        return await load(self._session, INSIDE / "post_mortem.py")

    async def _in_python(self) -> None:
        cells = [(step.number, _lines_dropped(step.source)) for step in self._plan.steps]
        trace = self._problem.traceback
        about = self._job.project, cells, trace if ELSEWHERE.match(trace) else ""
        try:
            code = await self._load()
            if not await code.call("find", *about, shape=bool, timeout=SECONDS):
                raise NoAnswer(_GONE)
            if self._show:
                self._keep(await code.call("frames", True, shape=_Frames, timeout=SECONDS))
        except NoAnswer as error:
            self._lacks(str(error))
            return
        if self._show:
            try:
                self._keep(await code.call("frames", False, shape=_Frames, timeout=SECONDS))
            except NoAnswer:
                notice = "shows only plain values, as a repr hung or ended its kernel"
                remedy = "; leave out --show-locals to debug it" * bool(self._terminal)
                self._job.notices.append(notice + remedy)
                return
        if self._terminal:
            await _Debugger(self._session, self._terminal).run(self._job, code)

    async def _in_another_language(self) -> None:
        language = self._job.language
        if self._terminal:
            remedy = "" if self._show or language.name not in _LISTINGS else "; use --show-locals"
            self._job.notices.append(f"cannot be debugged, as --pdb is only for Python{remedy}")
        if not self._show:
            return
        try:
            variables = await self._list_variables(language.name)
        except NoAnswer as error:
            self._job.notices.append(self._masked(f"has no variables to show, as {error}"))
            return
        place = f"the notebook ({language.name} keeps no frames, so these are its globals)"
        shown, more = variables[:_VARIABLES], len(variables[_VARIABLES:])
        self._keep([_Described(place=place, variables=shown, more_variables=more)])

    async def _list_variables(self, language: str) -> list[tuple[str, str, str]]:
        if language not in _LISTINGS:
            raise NoAnswer("--show-locals is for Python, bash, Deno and SQL")
        ran = self._plan.steps[: len(self._job.progress.cells)]
        names = _names_in([step.source for step in reversed(ran)], language)
        parts = {"words": " ".join(names), "list": json.dumps(names), "size": TEXT}
        outcome = await self._session._context.run_internal(_LISTINGS[language] % parts, SECONDS)
        if outcome.status != "ok":
            raise NoAnswer(f"its kernel did not list them: {outcome.message}")
        try:
            if language == "sql":
                pairs = [(row["name"], row["text"] or "NULL") for row in outcome.value or ()]
            else:
                words = outcome.stream("stdout").split("\0")
                pairs = zip(map(str.strip, words[::2]), words[1::2], strict=False)
            return TypeAdapter(_Variables).validate_python([(*pair, "") for pair in pairs])
        except (ValueError, LookupError, TypeError):
            raise NoAnswer("its kernel's list of them is malformed") from None

    def _keep(self, described: Sequence[_Described]) -> None:
        frames = tuple(
            Frame(
                self._masked(each.place),
                self._masked(each.source),
                {self._masked(name): self._value(name, *rest) for name, *rest in each.variables},
                each.more_variables,
                each.more_frames,
            )
            for each in described
        )
        self._job.progress.failures[0] = replace(self._problem, frames=frames)

    def _value(self, name: str, text: str, about: str) -> str:
        lines = text[:_BLOCK].split("\n")[:_LINES]
        size = _LINE if len(lines[0]) > _LINE else len("\n".join(lines))
        shown = self._masked(text, size, lead=f"{name} = ")  # its name may give a secret away
        if size < len(text):
            shown += f"... ({self._masked(about)})" if about else "..."
        return shown

    def _masked(self, text: str, size: int = _LINE, lead: str = "") -> str:
        """The first `size` characters, masked by what the whole text shows to be a secret."""
        found = spans(lead + text, secrets_of(self._session))
        inside = ((max(0, start - len(lead)), end - len(lead)) for start, end in found)
        return covered(text[:size], [(a, b) for a, b in inside if a < size and b > 0])

    def _lacks(self, reason: str) -> None:
        wanted = ["has no variables to show"] * self._show
        wanted += ["cannot be debugged"] * bool(self._terminal)
        self._job.notices.append(self._masked(f"{' and '.join(wanted)}, as {reason}"))


def _lines_dropped(source: str) -> int:
    """IPython drops a cell's leading blank lines before it compiles."""
    return source[: len(source) - len(source.lstrip())].count("\n")


def _names_in(sources: Sequence[str], language: str) -> list[str]:
    """The words that may be variables, in the order of the sources."""
    code = "\n".join(sources)
    if language == "deno":
        code = " ".join(_DECLARED.findall(code))
    word = r"[A-Za-z_$][\w$]{0,99}" if language == "deno" else r"[A-Za-z_]\w{0,99}"
    return [*dict.fromkeys(re.findall(word, code, re.ASCII))][:_NAMES]


class _Debugger:
    """Runs pdb as one cell with no time limit, and answers its prompts as Jupyter would."""

    def __init__(self, session: AsyncSession, terminal: Terminal) -> None:
        self._session, self._terminal = session, terminal
        self._masker = Masker(secrets_of(session), by_shape=True)
        self._cell: Any = self  # by which the masker knows its stream
        self._reading = Tasks()
        self._interrupts = 0  # since the last prompt

    async def run(self, job: Job, code: LoadedCode) -> None:
        watch = Watch(self._show, lambda *_: None, _front_ends_request(), room=0)
        request = Request(None, silent=True, internal=True, watch=watch)
        with self._terminal.attached(job, self._interrupt):
            try:
                async with self._session._turn():
                    result = await self._session._run(f"{code.expression('debug')}()", request)
                await self._write("", flush=True)
            finally:
                self._reading.cancel()
                await self._reading.wait()
        if not result.ok:
            said = self._masker._text(result.message)[:_LINE]
            job.notices.append(f"lost its debugger: {_GONE if result.state_lost else said}")

    def _interrupt(self) -> None:
        """Stop the command. The third try kills a kernel that will not come back to the prompt."""
        self._interrupts += 1
        self._session._state.interrupt(insist=self._interrupts > 2)

    async def _show(self, message: protocol.Message) -> None:
        if message["msg_type"] == "input_request":
            self._interrupts = 0
            self._reading.cancel()
            await self._write(str(message["content"].get("prompt")), flush=True)
            self._reading.start(self._answer(message))
        elif output := protocol.output_of(message):
            if output["output_type"] == "stream":
                await self._write(output["text"])
            elif text := output.get("data", {}).get("text/plain"):
                await self._write(f"{text}\n")

    async def _answer(self, prompt: protocol.Message) -> None:
        line = await self._terminal.read_line()
        if line is not None and not self._terminal.echoes:
            await self._write(f"{'' if prompt['content'].get('password') else line}\n")
        reply = {"value": "\x04" if line is None else line}  # as Jupyter spells the end of input
        kernel = self._session._state.main.kernel
        kernel.send("input_reply", reply, channel="stdin", parent=prompt["header"])

    async def _write(self, text: str, flush: bool = False) -> None:
        output = {"output_type": "stream", "name": "stdout", "text": text}
        outputs = [await self._masker.on_output(self._cell, output)]
        outputs += await self._masker.flush_output(self._cell) if flush else []
        self._terminal.write("".join(each["text"] for each in outputs))


def _front_ends_request() -> protocol.Message:
    """With this a cell may prompt, and its limit on output is a rate."""
    header = {
        "msg_id": os.urandom(8).hex(),
        "msg_type": "execute_request",
        "session": "pdb",
        "username": "kpool",
        "date": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
        "version": "5.3",
    }
    return {"header": header, "metadata": {protocol.Key.LIVE: 1}, "content": {"allow_stdin": True}}
