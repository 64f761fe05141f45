"""`adapt` and `add`: each rewrites code in its language, and has the verifier judge that."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from kernel_pool import InvalidRequest, Policy, Pool
from kernel_pool.sdk import did_you_mean, in_thread

from ..diffs import unified
from ..texts import ending_for
from ..verifier import Claim, Evidence, Example, Verdict, Verifier, examples_of, same, with_verifier
from . import signatures
from .parsing import checked, python_tree, syntax_tree, too_deep
from .signatures import Adapted, Parameter, Parameters

ADDITIONS = ("logging", "docstrings", "error-handling")


class Rewrite(BaseModel):
    model_config = ConfigDict(frozen=True)

    code: str
    diff: str
    """A unified diff from the original. It is empty if there was nothing to change."""
    verdict: Verdict
    language: str
    function: str | None
    """The function that was adapted or that the examples call, by its new name."""


def adapt(
    code: str,
    *,
    name: str | None = None,
    parameters: Parameters | None = None,
    function: str | None = None,
    language: str = "python",
    examples: Iterable[Any] = (),
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Rewrite:
    """Give a function a new name or signature, and update the code that calls it.

    `parameters` maps old names to new, or lists them all in their new order, each as `NAME`,
    `OLD as NAME` or `NAME=DEFAULT`. `examples` are calls of the function as it was.
    """
    code, language = checked(code, language)
    if name is None and parameters is None:
        raise InvalidRequest("there is nothing to adapt; give a name or parameters")

    async def work(verifier: Verifier) -> Rewrite:
        old = await in_thread(choose_function, code, language, function)
        before = Claim(old, examples_of(examples))
        new = old if name is None else name
        made = await in_thread(adapted, code, language, old, new, parameters)
        after = Claim(new, [_moved(each, made.positional) for each in before.examples])
        return await _verified(verifier, language, code, made.code, before, after)

    return with_verifier(work, policy, pool)


def add(
    code: str,
    what: str | Iterable[str],
    *,
    function: str | None = None,
    language: str = "python",
    examples: Iterable[Any] = (),
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> Rewrite:
    """Add "logging", "docstrings" or "error-handling" to each function that lacks it.

    `function` is the one that `examples` call.
    """
    code, language = checked(code, language)

    async def work(verifier: Verifier) -> Rewrite:
        made, given = await in_thread(added, code, language, what), examples_of(examples)
        called = None
        if given or function is not None:
            called = await in_thread(choose_function, code, language, function)
        claim = Claim(called, given)
        return await _verified(verifier, language, code, made, claim, claim)

    return with_verifier(work, policy, pool)


def added(code: str, language: str, what: str | Iterable[str]) -> str:
    """Rewrite the code as `add` does, without running it."""
    wanted = list(what) if isinstance(what, Iterable) and not isinstance(what, str) else [what]
    for each in (each for each in wanted or [what] if each not in ADDITIONS):
        raise InvalidRequest(
            f"{each!r:.80} cannot be added{did_you_mean(str(each)[:80], ADDITIONS)}; "
            "choose from logging, docstrings and error-handling"
        )
    if language == "sql":
        raise InvalidRequest(
            "SQL has no logging, docstrings or error handlers; add them to the code that runs it"
        )
    if language == "python":
        from . import python_additions as writer
    elif language == "deno":
        from . import deno_additions as writer
    else:
        from . import bash as writer
    try:
        return writer.added(code, [*map(str, wanted)])
    except RecursionError:
        raise too_deep() from None


def adapted(code: str, language: str, old: str, new: str, wanted: Parameters | None) -> Adapted:
    """Rewrite the code as `adapt` does, without running it."""
    if not isinstance(new, str):
        raise InvalidRequest(f"the new name must be text, not {type(new).__name__}")
    if language in ("bash", "sql"):
        if wanted is not None:
            why = "have no names" if language == "bash" else "cannot be told from columns"
            raise InvalidRequest(f"parameters in {language} {why}; give only a new name")
        from . import bash, sql

        return Adapted((bash if language == "bash" else sql).renamed(code, old, new))
    if language == "python":
        from . import python_signature as writer
    else:
        from . import deno_signature as writer
    try:
        return writer.adapted(code, old, new, wanted)
    except RecursionError:
        raise too_deep() from None


def _moved(example: Example, positional: Sequence[Parameter]) -> Example:
    """Reorder an example's arguments for the new signature, filling gaps with defaults."""
    places = signatures.reorder_arguments(positional, range(len(example.arguments)))
    arguments = (
        _default(positional[at]) if place is None else example.arguments[place]
        for at, place in enumerate(places)
    )
    return Example(tuple(arguments), example.result)


def _default(parameter: Parameter) -> Any:
    for read in (ast.literal_eval, json.loads):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(parameter.default or "")
    raise InvalidRequest(
        f"an example has no value for {parameter.name}, which has no literal default; "
        "list that parameter last, or give the examples all their arguments"
    )


async def _verified(
    verifier: Verifier, language: str, original: str, code: str, before: Claim, after: Claim
) -> Rewrite:
    verdict = await verifier.verify(code, language, after, original=original)
    if not before.examples:
        why = "with no examples, it was not compared with the original"
        verdict = verdict.plus(Evidence("equivalence", None, why))
    elif any(each.kind == "examples" for each in verdict.evidence):
        inputs = [each.arguments for each in before.examples]
        observed = await verifier.observe(original, language, before.function or "", inputs)
        for number, (example, seen) in enumerate(zip(before.examples, observed, strict=True), 1):
            if seen.error is not None or not same(example.result, seen.value, language):
                why = f"the original fails example {number}"
                verdict = verdict.plus(Evidence("equivalence", False, why))
                break
        else:
            verdict = verdict.plus(
                Evidence("equivalence", verdict.ok, _comparison_detail(verdict.ok))
            )
    diff = unified(original, code, f"snippet{ending_for(language)}")
    return Rewrite(
        code=code, diff=diff, verdict=verdict, language=language, function=after.function
    )


def _comparison_detail(is_same: bool) -> str:
    return "the original gives the same results" if is_same else "the original passes them"


def top_level_functions(code: str, language: str) -> dict[str, str]:
    """The text of each function, or SQL macro, at the top level, by its name."""
    if language == "python":
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
        found = (node for node in python_tree(code).body if isinstance(node, kinds))
        return {node.name: ast.unparse(node) for node in found}
    if language == "sql":
        from .sql import macros

        return macros(code)
    from kernel_pool_analysis.syntax import text

    from . import bash, deno_names

    root = syntax_tree(code, language)
    nodes = bash.functions(root) if language == "bash" else deno_names.functions(root)
    return {name: text(node) for name, node in nodes}


def main_function(functions: dict[str, str]) -> str | None:
    """The function that no other one mentions. None unless there is exactly one."""
    mentioned = set()
    for name, body in functions.items():
        mentioned |= {*re.findall(r"[\w$]+", body), *re.findall(r"[\w:.-]+", body)} - {name}
    left = [name for name in functions if name not in mentioned]
    return left[0] if len(left) == 1 else None


def choose_function(code: str, language: str, function: str | None) -> str:
    """The name of the function to rewrite, as the code spells it."""
    functions = top_level_functions(code, language)
    if not functions:
        raise InvalidRequest("the code defines no function at its top level; wrap it in a function")
    known = ", ".join(functions)
    if function is None:
        if found := main_function(functions):
            return found
        raise InvalidRequest(f"the code has several functions ({known:.200}); choose by function=")
    if not isinstance(function, str):
        raise InvalidRequest(f"the function must be a name, not {type(function).__name__}")
    for name in functions:
        if name == function or (language == "sql" and name.lower() == function.lower()):
            return name
    raise InvalidRequest(
        f"the code defines no function {function!r:.80}{did_you_mean(function[:80], functions)}; "
        f"it has {known:.200}"
    )
