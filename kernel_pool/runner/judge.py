"""Decides whether each cell passed, by the run's rules and the notebook's own marks."""

import re
from dataclasses import dataclass, replace

from ..result import Result
from . import comparison, failures
from .conventions import Plan, Step
from .options import Rules
from .progress import Problem, Progress
from .secrets import Secrets

_FAILED_TESTS = re.compile(r"^FAILED \| \d+ passed[^|\n]*\| [1-9]\d* failed.*", re.MULTILINE)


@dataclass
class Judge:
    plan: Plan
    rules: Rules
    secrets: Secrets
    progress: Progress
    language: str

    def cell(self, index: int, result: Result, excusable: bool = True) -> Problem | None:
        """Why the step at `index` fails, if it does. Its warnings are recorded."""
        steps, step = self.plan.steps, self.plan.steps[index]
        warnings = failures.warnings(result, step, self.secrets)
        self.progress.warnings += warnings
        owner = failures.starter(result, steps[: index + 1])
        excused = excusable and result.status in ("ok", "error") and self._may_raise(owner, result)
        if not result.ok and not excused:
            return failures.of_result(result, steps[: index + 1], self.secrets)
        if result.state_lost and index + 1 < len(steps):
            message = "the kernel ended here, so the cells below would run without its state"
            return failures.at(step, None, "crashed", message, self.secrets)
        if result.truncated and self.plan.is_kept:
            message = "its output is too large to be saved whole; raise --max-output, or show less"
            return failures.at(step, None, "output-cut", message, self.secrets)
        if excused:
            return None
        if self.language == "deno" and (found := _FAILED_TESTS.search(result.stdout)):
            return failures.at(step, None, "tests_failed", found[0][:200], self.secrets)
        serious = [each for each in warnings if each.severity != "info"]
        if self.rules.strict and serious:
            self.progress.warnings.remove(serious[0])
            return replace(serious[0], severity="error", message=f"{serious[0].message} (--strict)")
        return None

    def outputs(self) -> None:
        """Compare those of the cells that ran with the saved ones."""
        rules, steps, progress = self.rules, self.plan.steps, self.progress
        differences = []
        for index, (step, record) in enumerate(zip(steps, progress.cells, strict=False)):
            wanted = rules.check_outputs if step.check_output is None else step.check_output
            if wanted and step.saved is not None and record.status == "ok":
                saved = self.secrets.mask_outputs(step.saved)
                if lines := comparison.difference(saved, step.cell["outputs"], rules.sanitizers):
                    message = "its output differs from the saved one (- saved, + now)"
                    problem = failures.at(step, None, "output_differs", message, self.secrets)
                    differences.append(replace(problem, details=tuple(lines)))
                    progress.cells[index] = replace(record, status=problem.kind)
        progress.failures[:0] = differences
        if rules.check_outputs and steps and all(step.saved is None for step in steps):
            problem = Problem("no-saved-outputs", "it has no saved outputs to compare with")
            if rules.strict:
                progress.failures.append(problem)
            else:
                progress.warnings.append(replace(problem, severity="warning"))

    def _may_raise(self, step: Step, result: Result) -> bool:
        if step.may_raise or self.rules.allow_errors or self.plan.execution.allow_errors:
            return True
        error = result.error
        return bool(self.rules.expect_saved_errors and error and step.raised_before(error.name))
