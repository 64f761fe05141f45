"""The three kinds of fitness. Higher is better, and what hangs or crashes has no score at all."""

from .runner import AnyRunner, Kind, Measured, Trial


class Gauge:
    """One file that judges. Of a file of tests, it may count only `some`."""

    def __init__(self, kind: Kind, file: str, runner: AnyRunner) -> None:
        self.kind, self.file, self.runner = kind, file, runner
        self.some: frozenset[str] | None = None
        self.watches = False
        """Candidates are traced for exceptions, since the evaluator would reward a crash."""
        self.pardons: set[float] = set()
        """The scores that the evaluator gives to programs that fail where that cannot be seen."""
        self._originals: dict[int, Measured] = {}

    async def original(self, code: str, seed: int, limit: float) -> Measured:
        """Always anew. Candidates with the same seed are then held to what it did."""
        found = await self.runner.run(Trial(self.file, code, seed, limit, self.watches))
        if found.ok:
            self._originals[seed] = found
        return self._counted(found, found)

    async def measure(self, code: str, seed: int, limit: float) -> Measured:
        found, before = (
            await self.runner.run(Trial(self.file, code, seed, limit, self.watches)),
            self._originals.get(seed),
        )
        if not found.ok:
            return found
        for kind, count in found.faults.items():
            if count > (before.faults.get(kind, 0) if before else 0):
                return Measured(status=kind, detail="the evaluator caught that, and gave a score")
        if found.score in self.pardons:
            return Measured(status="failed", detail="it scores just as a program that fails does")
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
