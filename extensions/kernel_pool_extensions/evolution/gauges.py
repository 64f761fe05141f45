"""The three kinds of fitness. Higher is better, and what hangs or crashes has no score at all."""

from .runner import AnyRunner, Kind, Measured, Trial


class Gauge:
    """One file that judges. Of a file of tests, it may count only `some`."""

    def __init__(self, kind: Kind, file: str, runner: AnyRunner) -> None:
        self.kind, self.file, self.runner = kind, file, runner
        self.some: frozenset[str] | None = None
        self.pardoned: list[dict[str, float]] = []
        """The metrics that the evaluator gives to programs that crash."""
        self._originals: dict[int, Measured] = {}

    async def original(self, code: str, seed: int, limit: float) -> Measured:
        """Always anew. Candidates with the same seed are then held to what it did."""
        found = await self.runner.run(Trial(self.file, code, seed, limit))
        if found.ok:
            self._originals[seed] = found
        return self._counted(found, found)

    async def measure(self, code: str, seed: int, limit: float) -> Measured:
        found, before = (
            await self.runner.run(Trial(self.file, code, seed, limit)),
            self._originals.get(seed),
        )
        if not found.ok:
            return found
        if found.metrics in self.pardoned:
            return Measured(status="failed", detail="it scores just as a program that crashes does")
        if before and found.output != before.output:
            return Measured(status="failed", detail="the benchmark prints something else with it")
        return self._counted(found, before or found)

    def _counted(self, found: Measured, before: Measured) -> Measured:
        if self.kind != "tests" or not found.ok:
            return found
        names = [name for name in before.tests if self.some is None or name in self.some]
        for name in (each for each in names if before.tests[each] and not found.tests.get(each)):
            return Measured(status="failed", detail=f"it breaks {name}")
        count = sum(found.tests.get(name, False) for name in names)
        scores = {"score": count / max(len(names), 1), "metrics": {"tests passed": count}}
        return found.model_copy(update=scores)
