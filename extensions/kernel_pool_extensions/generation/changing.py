"""Changes code as a request says, or so that findings about it go away."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk import in_thread
from kernel_pool_analysis import analyze

from ..diffs import unified
from ..model import Model, fenced
from ..splicing import Splice, Text, spliced
from ..verifier import Claim, Evidence, Verdict, Verifier
from .arguments import has_checks, how_to_get_a_model
from .from_model import ask
from .results import Attempt, Generated, refusal

_PASSES = 10
_SILENCER = re.compile(
    r"noqa|kpool: ignore|(type|pyright): ?\w|shellcheck\s+disable|deno-lint-ignore|@ts-", re.I
)


async def modify(
    verifier: Verifier, code: str, request: str, language: str, claim: Claim, model: Model
) -> Generated:
    async def judge(candidate: str) -> Verdict:
        if candidate.strip() == code.strip():
            return refusal("change", "the code is unchanged")
        return await _verify(verifier, candidate, language, claim, code, repair=False)

    task = (
        f"Change this code:\n{fenced(code, language)}\n\n{request}\n\n"
        "Leave all else as it is, comments too."
    )
    return _with_diff(await ask(model, language, task, claim, judge, verifier.secrets), code)


async def fix(
    verifier: Verifier,
    code: str,
    findings: Sequence[Finding | str] | None,
    language: str,
    claim: Claim,
    model: Model | None,
    mode: str,
) -> Generated:
    """Apply the linters' own fixes, and ask a model only about the findings that are left."""
    goal = await in_thread(_FindingsToFix, code, language, findings)

    async def judge(candidate: str, by_model: bool = True) -> Verdict:
        gone = Verdict(evidence=await in_thread(goal.check, candidate))
        if not gone.ok:
            return gone
        verdict = await _verify(verifier, candidate, language, claim, start, repair=by_model)
        return verdict.plus(*gone.evidence)

    start, attempts = code, []
    if mode != "model" or not goal.wanted:
        fixed, unsafe = await in_thread(goal.by_tools)
        verdict = await judge(fixed, by_model=False)
        if unsafe and verdict.ok and not verdict.verified:
            why = f"the fixes of {', '.join(unsafe)} may change what it does"
            verdict = verdict.plus(Evidence("findings", None, why))
        attempts.append(Attempt(source="analysis", code=fixed, verdict=verdict))
        if verdict.ok or not goal.wanted:
            return _with_diff(Generated._from_attempts(attempts, language), code)
        if verdict.evidence[0].kind == "findings":  # only findings are left, so keep these fixes
            start = fixed
    if model is None:
        return Generated._from_attempts(
            attempts, language, f"no tool fixes the rest; {how_to_get_a_model(mode)}"
        )
    left = await in_thread(goal.left, start)
    task = (
        f"Fix these findings, and change nothing else. Do not silence them.\n{_listed(left, 50)}\n"
        f"{fenced(start, language)}"
    )
    asked = await ask(model, language, task, claim, judge, verifier.secrets, before=attempts)
    return _with_diff(asked, code)


def findings_of(given: Any) -> list[Finding | str] | None:
    """Check the findings to fix. Each is a `Finding`, its JSON, or the name of a rule."""
    if given is None:
        return None
    many = isinstance(given, Iterable) and not isinstance(given, str | dict | Finding)
    try:
        return [
            each if isinstance(each, str) else Finding.model_validate(each)
            for each in (given if many else [given])
        ]
    except ValidationError:
        raise InvalidRequest(
            "a finding needs a rule and a message; give those of `analyze`, or names of rules"
        ) from None


def undetected(code: str, language: str, given: Sequence[Finding | str]) -> list[Finding | str]:
    """Return the findings that an analysis of this code by itself does not report."""
    found = analyze(code, language, types=any(map(_is_type_finding, given))).findings
    return [each for each in given if not any(_matches(each, f) for f in found)]


def _with_diff(result: Generated, original: str) -> Generated:
    if result.code is None:
        return result
    diff = unified(original, result.code, "code")
    return result.model_copy(update={"diff": diff})


async def _verify(
    verifier: Verifier, code: str, language: str, claim: Claim, original: str, *, repair: bool
) -> Verdict:
    """Verify a change. It is not refused for an error that the original has in a sandbox too."""
    verdict = await verifier.verify(code, language, claim, original=original, repair=repair)
    last = verdict.evidence[-1]
    if verdict.ok or last.kind != "runs" or has_checks(claim):
        return verdict
    before = (await verifier.verify(original, language, claim, original=original)).evidence[-1]
    if before.kind != "runs" or _without_line_numbers(before.detail) != _without_line_numbers(
        last.detail
    ):
        return verdict
    same = Evidence("runs", None, f"it stops where the original does: {last.detail}")
    return verdict.model_copy(update={"evidence": [*verdict.evidence[:-1], same]})


class _FindingsToFix:
    """The findings to get rid of. They are compared by rule and message, since lines move."""

    def __init__(self, code: str, language: str, given: Sequence[Finding | str] | None) -> None:
        self._code = code
        types = any(_is_type_finding(each) for each in given or ())
        self._analyse = functools.cache(lambda text: analyze(text, language, types=types).findings)
        found = self._analyse(code)
        if given is None:
            for each in (each for each in found if each.category == "tool"):
                raise InvalidRequest(f"cannot tell what to fix, because {each.message}")
            self.wanted = [f for f in found if _is_worth_fixing(f)]
        else:
            self.wanted = [f for f in found if any(_matches(each, f) for each in given)]
        for each in (each for each in given or () if not any(_matches(each, f) for f in found)):
            named = each if isinstance(each, str) else each.headline
            raise InvalidRequest(
                f"the analysis does not find {named} in "
                "this code, so a fix could not be checked; analyse it again, or use modify"
            )
        self._allowed = _counts(each for each in found if each not in self.wanted)
        self._keys = set(_counts(self.wanted))

    def left(self, code: str) -> list[Finding]:
        if code == self._code:
            return self.wanted
        found = self._analyse(code)
        over = self._keys.intersection(_counts(found) - self._allowed)
        return [each for each in found if over.intersection(_counts([each]))]

    def check(self, code: str) -> list[Evidence]:
        if len(_SILENCER.findall(code)) > len(_SILENCER.findall(self._code)):
            return [Evidence("findings", False, "it silences a finding instead of fixing it")]
        if left := self.left(code):
            return [Evidence("findings", False, f"still found: {_listed(left, 5)}")]
        if broken := [each for each in self._analyse(code) if each.category == "tool"]:
            return [Evidence("findings", None, broken[0].message)]
        count = len(self.wanted)
        said = f"{count} of {count} findings are gone" if count else "there is nothing to fix"
        return [Evidence("findings", True, said)]

    def by_tools(self) -> tuple[str, list[str]]:
        """Apply the linters' fixes. Return the code, and the rules whose fixes may be unsafe."""
        code, unsafe = self._code, set()
        for turn in range(_PASSES):
            # Once lines have moved, a finding cannot be told from an equal one that is to stay.
            left = [f for f in self.left(code) if not (turn and self._allowed[_key(f)])]
            code, applied = _applied(code, left)
            unsafe |= {each.rule for each in applied if each.fix and not each.fix.safe}
            if not applied:
                break
        return code, sorted(unsafe)


def _is_type_finding(given: Finding | str) -> bool:
    return given.startswith("report") if isinstance(given, str) else given.category == "types"


def _is_worth_fixing(found: Finding) -> bool:
    return found.severity != "info" or bool(found.fix and found.fix.edits)


def _matches(given: Finding | str, found: Finding) -> bool:
    if isinstance(given, str):
        return given == found.rule
    place = given.line in (None, found.line) and given.column in (None, found.column)
    return given.rule == found.rule and place


def _without_line_numbers(text: str) -> str:
    return re.sub(r"(?i)line \d+|In\[\d+\]", "", text)


def _key(found: Finding) -> tuple[str, str]:
    return found.rule, _without_line_numbers(found.message)


def _counts(findings: Iterable[Finding]) -> Counter[tuple[str, str]]:
    """Count findings by message, and also by rule alone, or a rename would pass for a fix."""
    return Counter(key for each in findings for key in (_key(each), (each.rule, "")))


def _listed(findings: list[Finding], most: int) -> str:
    return "; ".join(each.headline.partition(": ")[2] for each in findings[:most])


def _applied(code: str, findings: list[Finding]) -> tuple[str, list[Finding]]:
    """Apply the findings' fixes. A fix that touches another waits for the next pass."""
    offset = Text(code).character_offset
    taken: list[Splice] = []
    applied = []
    for each in findings:
        splices = [
            Splice(
                offset(edit.line, edit.column), offset(edit.end_line, edit.end_column), edit.text
            )
            for edit in (each.fix.edits if each.fix else ())
        ]
        if splices and not any(
            a.start <= b.end and b.start <= a.end for a in splices for b in taken
        ):
            taken += splices
            applied.append(each)
    return spliced(code, taken), applied
