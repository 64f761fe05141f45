"""Asks a model for code until the verifier accepts some."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from ..comments import comments
from ..model import Budget, BudgetSpent, Model, Reply, fenced
from ..verifier import Claim, Evidence, Example, Verdict
from .results import Attempt, Generated, refusal

Judge = Callable[[str], Awaitable[Verdict]]

ROUNDS = 4
_SHOWN = 20
_LANGUAGE_NAMES = {"python": "Python", "deno": "TypeScript for Deno", "sql": "SQL for DuckDB"}
_CONVENTIONS = {
    "bash": " A function takes its arguments as $1, $2 and so on, and prints its result.",
    "sql": " A function is a macro: CREATE MACRO name(arguments) AS ...",
}
_COMMON = {"", "0", "1", "2", "-1", "True", "False", "None"}


async def ask(
    model: Model,
    language: str,
    task: str,
    claim: Claim,
    judge: Judge,
    secrets: Sequence[str],
    *,
    budget: Budget | None = None,
    before: Sequence[Attempt] = (),
    language_name: str | None = None,
) -> Generated:
    """Ask for code until `judge` accepts some. `before` are attempts from other sources."""
    name = language_name or _LANGUAGE_NAMES.get(language, language)
    system = (
        f"You write {name}.{_CONVENTIONS.get(language, '')} "
        "Reply with the whole code in one fenced block. Add no tests and no calls to show its use. "
        "It is run without a network, and checked."
    )
    chat = model.chat(system, budget, secrets)
    # A third of the examples are kept back, so code that merely fits the others is found out.
    shown = claim.examples[: min(_SHOWN, len(claim.examples) - len(claim.examples) // 3)]
    question = "\n\n".join([task, *_checks(claim, shown, language)])
    attempts = list(before)

    async def objection(reply: Reply) -> str | None:
        code = reply.code(language)
        verdict = await judge(code) if code else refusal("reply", reply.why_no_code)
        # The reason for a refusal may have shown the model the other examples.
        has_seen_all = len(shown) == len(claim.examples) or len(attempts) > len(before)
        if (
            code
            and verdict.ok
            and has_seen_all
            and _hard_codes_examples(code, language, claim.examples)
        ):
            why = "it spells out every example, where a general rule is wanted"
            verdict = verdict.plus(Evidence("honesty", False, why))
        attempts.append(Attempt(source=f"model:{model.name}", code=code or "", verdict=verdict))
        return None if verdict.ok else verdict.feedback

    try:
        await chat.ask_until_accepted(question, objection, ROUNDS)
    except BudgetSpent as spent:
        return Generated._from_attempts(attempts, language, str(spent))
    return Generated._from_attempts(attempts, language)


def _checks(claim: Claim, shown: Sequence[Example], language: str) -> Iterator[str]:
    if claim.setup:
        yield f"This has run. Use it, and do not repeat it:\n{fenced(claim.setup, language)}"
    if claim.function:
        yield f"The function is named {claim.function}."
    elif shown:
        yield "The last function that you define is the one that is called."
    if shown:
        name = claim.function or "function"
        calls = (
            f"{name}({', '.join(map(repr, each.arguments)):.500}) gives {each.result!r:.500}"
            for each in shown
        )
        yield "Examples, in Python's notation:\n" + "\n".join(calls)
    if claim.tests:
        yield f"These tests run after your code:\n{fenced(claim.tests, language)}"


def _hard_codes_examples(code: str, language: str, examples: Sequence[Example]) -> bool:
    """Whether the code, outside its comments, spells out the values of every example."""
    for line in (line for each in comments(code, language) for line in each.split("\n")):
        code = re.sub(rf"(?m){re.escape(line)}(?=\W*$)", "", code, count=1)

    def holds(leaf: str) -> bool:
        return leaf in _COMMON or bool(re.search(rf"(?<![\w.]){re.escape(leaf)}(?!\w)", code))

    telling = [each for each in examples if {*_leaves(each.arguments)} - _COMMON]
    return len(telling) > 1 and all(
        all(map(holds, _leaves([each.arguments, each.result]))) for each in telling
    )


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _leaves(item)
    else:
        yield str(value)
