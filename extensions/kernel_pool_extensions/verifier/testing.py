"""Runs tests after a candidate, in its session, so that no check in them can fail unseen."""

import os
import re
from collections.abc import Iterator

from kernel_pool import AsyncSession, Result, sdk

from .running import brief, failure
from .verdicts import Evidence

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


async def tested(
    session: AsyncSession, language: str, tests: str, seconds: float | None = None
) -> tuple[Evidence, Result]:
    """The mark shows that they ran to their end, and that nothing exited on the way."""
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
    """A query shows a fault by a `false`, a `NULL` in place of a truth, or an error."""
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
    """Each on the lines that it has in the whole."""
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
