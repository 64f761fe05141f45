"""Runs a candidate in a session, and checks it against the claim's examples and tests."""

import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from kernel_pool import AsyncSession, CallFailed, InvalidRequest, Result, sdk

from .claims import Claim, Example, same
from .verdicts import Evidence, Observed

_SHOWN = 3

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _brief.maxlong = 120
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 12

# `Deno.test` does nothing in a kernel, so the tests that it is given are kept and called.
_DENO = """globalThis.__kpoolTests = []; Object.defineProperty(Deno, "test", {{ value: \
(...given) => __kpoolTests.push(given) }}); console.assert = (holds, ...why) => {{ if (!holds) \
throw new Error(`Assertion failed ${{why.join(" ")}}`) }}; {tests}
;globalThis.__kpoolStep = async (...given) => {{ const test = given.at(-1); \
await (test.fn ?? test)({{ name: given[0].name ?? given[0], step: __kpoolStep }}); return true }}; \
for (const test of __kpoolTests) await __kpoolStep(...test); console.log("{mark}")"""
_STARTS_A_RUNNER = re.compile(r"(?:sys\.exit\(|raise SystemExit\()?\b(?:unit|py)test\.main\(.*\)")
# `set -e` passes over these when they fail.
_TEST = r"(?:\[\[?\s[^\n]*?\s\]\]?|test\s[^\n;&|]*?|\(\([^\n]*?\)\))"
_UNHEEDED = re.compile(
    rf"(?m)^([ \t]*(?:{_TEST}(?:[ \t]*&&[ \t]*{_TEST})+|![ \t][^\n;&|#\\]*?))(?=[ \t]*(?:\s#.*)?$)"
)


def brief(value: Any) -> str:
    return _brief.repr(value)[:400]


def failure(result: Result) -> str:
    """Why a cell failed, in one line. A shell's reason is in what it printed last."""
    where = f"line {result.error.line}: " if result.error and result.error.line else ""
    said = result.stderr.strip().rpartition("\n")[2][:300]
    return f"{where}{result.message[:600]}" + (f" ({said})" if said else "")


async def load(session: AsyncSession, code: str, claim: Claim, where: str) -> list[Evidence]:
    """Run the claim's setup and the candidate, and check what the candidate prints."""
    if claim.setup and not (result := await session.run(claim.setup)).ok:
        return [Evidence("runs", False, f"the setup failed: {failure(result)}")]
    result = await session.run(code)
    if not result.ok:
        return [Evidence("runs", False, failure(result))]
    found = [Evidence("runs", True, f"it runs without error {where}")]
    if claim.stdout is not None:
        if _trimmed(result.stdout) == _trimmed(claim.stdout):
            found.append(Evidence("stdout", True, "it prints what was expected"))
        else:
            said = f"it printed {brief(result.stdout)}, not {brief(claim.stdout)}"
            found.append(Evidence("stdout", False, said))
    return found


async def call_each(
    session: AsyncSession, function: str, inputs: Sequence[Sequence[Any]]
) -> list[Observed]:
    """Call the function on each input. After a call that hangs or ends the kernel, it stops."""
    found: list[Observed] = []
    for arguments in inputs:
        try:
            found.append(Observed(await session.call(function, *arguments)))
        except InvalidRequest as error:
            found.append(Observed(error=str(error)))
        except CallFailed as error:
            result = error.result
            found.append(Observed(error=failure(result) if result.message else "it exited"))
            if result.state_lost or result.status != "error":
                break
    rest = Observed(error="it was not called, as an earlier call had ended or held up the kernel")
    return found + [rest] * (len(inputs) - len(found))


async def on_examples(
    session: AsyncSession, language: str, function: str, examples: Sequence[Example]
) -> Evidence:
    wrong = []
    observed = await call_each(session, function, [each.arguments for each in examples])
    for example, seen in zip(examples, observed, strict=True):
        if seen.error is not None or not same(example.result, seen.value, language):
            call = f"{function}({', '.join(map(brief, example.arguments))})"
            got = f"gave {brief(seen.value)}" if seen.error is None else f"failed: {seen.error}"
            wrong.append(f"{call} should give {brief(example.result)}, but {got}")
    if wrong:
        more = [f"and {len(wrong) - _SHOWN} more"] * (len(wrong) > _SHOWN)
        return Evidence("examples", False, "; ".join(wrong[:_SHOWN] + more))
    count = len(examples)
    return Evidence("examples", True, f"{count} of {count} examples pass")


def _trimmed(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


async def tested(
    session: AsyncSession, language: str, tests: str, seconds: float | None = None
) -> tuple[Evidence, Result]:
    """Run tests after a candidate, in its session, so that no check in them can fail unseen.

    They end by printing a random mark, which shows that nothing exited on the way.
    """
    if language == "sql":
        return await _queries(session, tests, seconds)
    mark = os.urandom(8).hex()
    if language == "python":
        cell = await _in_python(session, tests, mark)
    elif language == "deno":
        cell = _DENO.format(tests=tests, mark=mark)
    else:
        heeded = _UNHEEDED.sub(r"\1 || false", tests) if len(tests) < 100_000 else tests
        cell = f"( set -e; {heeded}\n[ $? = 0 ]; echo {mark} )"
    result = await session.run(cell, timeout=seconds)
    if not result.ok:
        return _failed(result, tests), result
    if mark not in result.stdout or result.state_lost:
        return Evidence("tests", False, "the tests were ended before their last line"), result
    return Evidence("tests", True, "the tests pass"), result


async def _in_python(session: AsyncSession, tests: str, mark: str) -> str:
    cases = await sdk.load(session, f"{__package__}.inside.cases")
    imports = re.findall(r"(?m)^from +(\w+) +import[ (\n]+(\w+)", tests)
    for name, alias in re.findall(r"(?m)^import +(\w+)(?: +as +(\w+))?", tests):
        imports += [(name, each) for each in re.findall(rf"\b{alias or name}\.(\w+)", tests)]
    if imports:
        await cases.call("stand_in", imports)
    names = re.findall(r"(?m)^(?:(?:async +)?def|class) +(\w+)", tests)
    run = f"await {cases.expression('run')}({names!r}, globals())"
    return f"{_STARTS_A_RUNNER.sub('pass', tests)}\n{run}\nprint({mark!r})"


async def _queries(
    session: AsyncSession, tests: str, seconds: float | None
) -> tuple[Evidence, Result]:
    """Run tests in SQL. A query fails by an error, a `false`, or a `NULL` in place of a truth."""
    found = Evidence("tests", True, "the tests pass")
    *earlier, last = _statements(tests)
    for statement in earlier:
        if not (result := await session.run(statement, timeout=seconds)).ok:
            return _failed(result, tests), result
        cells = _cells(result)
        if any(each is False for each in cells) or {*map(type, cells)} - {bool} == {type(None)}:
            said = f"`{statement.strip()[:200]}` gave {brief(result.value)}"
            return Evidence("tests", False, said), result
    cells = _cells(result := await session.run(last, timeout=seconds))
    if not result.ok:
        found = _failed(result, tests)
    elif result.value is None and result.text:
        found = Evidence("tests", None, "the last query of the tests gave too much to read")
    elif any(each is False or each is None for each in cells):
        found = Evidence("tests", False, f"the tests' last query gave {brief(result.value)}")
    elif cells and bool not in map(type, cells) and not re.search(r"(?i)\berror\s*\(", last):
        said = f"the tests' last query gave {brief(result.value)}, which is neither true nor false"
        found = Evidence("tests", None, said)
    return found, result


def _statements(tests: str) -> Iterator[str]:
    """Each statement, with blank lines before it so that its line numbers stay."""
    from kernel_pool_analysis import syntax

    starts = [each[0].start for each in syntax.sql_statements(syntax.Source(tests, "sql"))][1:]
    for start, end in zip([0, *starts], [*starts, len(tests)], strict=True):
        yield "\n" * tests.count("\n", 0, start) + tests[start:end]


def _cells(result: Result) -> list[object]:
    rows = result.value if isinstance(result.value, list) else []
    return [cell for row in rows if isinstance(row, dict) for cell in row.values()]


def _failed(result: Result, tests: str) -> Evidence:
    line = (result.error.line or 0) if result.error else 0
    quoted = "".join(f", at `{each.strip()[:200]}`" for each in tests.split("\n")[line - 1 : line])
    return Evidence("tests", False, f"the tests fail{quoted}: {failure(result)}")
