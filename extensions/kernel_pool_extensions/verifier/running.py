"""Runs a candidate in a session, and compares what it does with the claim."""

import reprlib
from collections.abc import Sequence
from typing import Any

from kernel_pool import AsyncSession, CallFailed, InvalidRequest, Result

from .claims import Claim, Example
from .comparing import same
from .verdicts import Evidence, Observed

_SHOWN = 3

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _brief.maxlong = 120
_brief.maxlist = _brief.maxtuple = _brief.maxdict = _brief.maxset = 12


def brief(value: Any) -> str:
    return _brief.repr(value)[:400]


def failure(result: Result) -> str:
    """In a line. A shell's reason is in what it printed last."""
    where = f"line {result.error.line}: " if result.error and result.error.line else ""
    said = result.stderr.strip().rpartition("\n")[2][:300]
    return f"{where}{result.message[:600]}" + (f" ({said})" if said else "")


async def load(session: AsyncSession, code: str, claim: Claim, where: str) -> list[Evidence]:
    """Run the candidate itself."""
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
    """After a call that hangs or ends the kernel, no more are made."""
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
