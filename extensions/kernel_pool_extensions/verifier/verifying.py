"""The order of the checks, and the sandboxes that they run in."""

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any, TypeVar

from kernel_pool import AsyncPool, AsyncSession, CannotFork, InvalidRequest, Policy, Pool, sdk
from kernel_pool.sdk import check_cell, in_thread, mask, run_async, secrets_of
from kernel_pool.sdk.project import language_named

from . import running
from . import running as testing
from .claims import Claim, examples_of
from .verdicts import Evidence, Observed, Verdict

T = TypeVar("T")
Run = Callable[[str], Awaitable[Sequence[Evidence]]]

_NOTHING = Claim()
_DEFINITIONS = {
    "python": r"^(?:async +)?def +(\w+)|^(\w+) *= *lambda\b",
    "deno": r"^(?:export +)?(?:(?:async +)?function\*? *([\w$]+)|(?:const|let) +([\w$]+).*=>)",
    "bash": r"^(?:function +([\w-]+)|([\w-]+) *\(\))",
    "sql": r"(?i)\bcreate\s+(?:or\s+replace\s+)?(?:temp\w*\s+)?(?:macro|function)\s+(\w+)()",
}


def dialect_of(language: object) -> str:
    """python, deno, bash or sql, from any name of one."""
    found = language_named(language) if isinstance(language, str) else None
    if found is None:
        raise InvalidRequest(
            f"code in {language!r:.80} cannot be run; use python, deno, bash or sql"
        )
    return found


class Verifier:
    """Checks proposed code. Its sessions may read what the policy grants, and change none of it."""

    def __init__(self, pool: AsyncPool | None, policy: Policy | None = None) -> None:
        """With no pool, it can run code only through the `run` that `verify` is given."""
        self._pool = pool
        self.policy = _without_writes(policy or (pool.policy if pool else Policy()))

    @property
    def pool(self) -> AsyncPool:
        assert self._pool is not None
        return self._pool

    @property
    def secrets(self) -> tuple[str, ...]:
        """The secret values to mask in the output of runs."""
        return (*(secrets_of(self._pool) if self._pool else ()), *secrets_of(self.policy))

    async def verify(
        self,
        code: str,
        language: str = "python",
        claim: Claim = _NOTHING,
        *,
        original: str | None = None,
        run: Run | None = None,
        repair: bool = False,
        excused: Collection[str] | None = None,
    ) -> Verdict:
        """Check the code, the cheapest checks first. Code that fails one of those is not run.

        Findings that the `original` has too, and those of `excused` rules, do not count. A `repair`
        may not hide an error or touch a test. `run` replaces the run in a new session.
        """
        from . import honesty, reading

        check_cell(code)
        language = dialect_of(language)
        if not code.strip():
            return Verdict(evidence=[Evidence("syntax", False, "there is no code")])
        alone = run is None and not claim.setup
        verdict = await in_thread(
            functools.partial(reading.check, code, language, original, alone=alone, excused=excused)
        )
        if verdict.ok and repair and original is not None:
            verdict = verdict.plus(await in_thread(honesty.check, original, code, language))
        if not verdict.ok:
            return verdict
        try:
            found = await (run(code) if run else self._run(code, language, claim))
        except CannotFork as error:
            return verdict.plus(Evidence("runs", None, f"it could not be tried: {error}"))
        secrets = self.secrets
        return verdict.plus(*(Evidence(e.kind, e.passed, mask(e.detail, secrets)) for e in found))

    async def observe(
        self,
        code: str,
        language: str,
        function: str,
        inputs: Sequence[Sequence[Any]],
        *,
        setup: str | None = None,
    ) -> list[Observed]:
        """What the function gives for each list of arguments."""
        async with self.session(dialect_of(language)) as session:
            [loaded] = await running.load(session, code, Claim(setup=setup), "")
            if not loaded.passed:
                return [Observed(error=loaded.detail)] * len(inputs)
            return await running.call_each(session, function, inputs)

    @contextlib.asynccontextmanager
    async def session(self, language: str = "python") -> AsyncIterator[AsyncSession]:
        """A new session, which works in a private folder or in a copy of the policy's `workdir`."""
        async with self.pool.session(language, policy=self.policy) as session:
            if self.policy.workdir is None:
                yield session
            else:
                async with sdk.trial(session, offline=False) as trial:
                    yield trial

    async def _run(self, code: str, language: str, claim: Claim) -> list[Evidence]:
        async with self.session(language) as session:
            found = await running.load(session, code, claim, "in a sandbox")
            if not all(each.passed for each in found):
                return found
            if examples := examples_of(claim.examples):
                if function := claim.function or last_function(code, language):
                    found.append(await running.on_examples(session, language, function, examples))
                else:
                    found.append(Evidence("examples", False, "it defines no function to call"))
            if not (claim.tests and all(each.passed for each in found)):
                return found
            tested, _ = await testing.tested(session, language, claim.tests)
        if tested.passed and await self._pass_alone(language, claim.setup, claim.tests):
            tested = Evidence("tests", None, "the tests pass without it too, so they show nothing")
        return [*found, tested]

    async def _pass_alone(self, language: str, setup: str | None, tests: str) -> bool:
        async with self.session(language) as session:
            if setup:
                await session.run(setup)
            return bool((await testing.tested(session, language, tests))[0].passed)


def last_function(code: str, language: str) -> str | None:
    """The last function defined at the top level, preferring public ones that are not tests."""
    names = ["".join(each) for each in re.findall(_DEFINITIONS[language], code, re.MULTILINE)]
    public = [name for name in names if not name.startswith(("_", "test_")) and name != "main"]
    return (public or names or [None])[-1]


def with_verifier(
    work: Callable[[Verifier], Coroutine[Any, Any, T]],
    policy: Policy | None = None,
    pool: Pool | None = None,
) -> T:
    """Run `work` with a verifier, and wait for it, also inside a running loop.

    With no `pool`, one is made for this call.
    """
    check_sources(policy, pool)
    with contextlib.nullcontext(pool) if pool else Pool(policy, warm=0) as chosen:
        return run_async(chosen, lambda live, _: work(Verifier(live, policy)))


def check_sources(policy: object, pool: object) -> None:
    if not isinstance(policy, Policy | None):
        raise InvalidRequest(f"policy must be a Policy, not {type(policy).__name__}")
    if not isinstance(pool, Pool | None):
        raise InvalidRequest(f"pool must be a local kernel_pool.Pool, not {type(pool).__name__}")


def _without_writes(policy: Policy) -> Policy:
    if not (policy.write or policy.workdir):
        return policy
    read = [*policy.read, *policy.write]
    if (folder := policy.workdir) and not any(
        folder.resolve().is_relative_to(path.resolve()) for path in read
    ):
        read.append(folder)
    return policy.model_copy(update={"read": tuple(dict.fromkeys(read)), "write": ()})
