"""Decides whether each cell passed, and turns a failure into a problem that says where it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..masking import MASK
from ..result import Output, Result
from . import comparison
from .conventions import Plan, Step
from .job import Problem, Progress
from .options import Rules
from .secrets import Secrets

_FAILED_TESTS = re.compile(r"^FAILED \| \d+ passed[^|\n]*\| [1-9]\d* failed.*", re.MULTILINE)
_FRAME = re.compile(r"^\s*Cell In\s?\[(\d{1,9})\], line (\d{1,9})", re.MULTILINE)
ELSEWHERE = re.compile(r"In a (thread|task|test run)(?: of In\[(\d{1,9})\])?:")
_CHILD_FAILED = re.compile(r"^Process \S+:\nTraceback", re.MULTILINE)
_WARNINGS_KEPT, _TRACEBACK_KEPT = 20, 8000


@dataclass
class Judge:
    plan: Plan
    rules: Rules
    secrets: Secrets
    progress: Progress
    language: str

    def cell(self, index: int, result: Result, excusable: bool = True) -> Problem | None:
        """Record the warnings of the step at `index`, and return why it fails, if it does."""
        steps, step = self.plan.steps, self.plan.steps[index]
        warnings = warnings_of(result, step, self.secrets)
        self.progress.warnings += warnings
        owner = _starting_step(result, steps[: index + 1])
        excused = excusable and result.status in ("ok", "error") and self._may_raise(owner, result)
        if not result.ok and not excused:
            return failure_of(result, steps[: index + 1], self.secrets)
        if result.state_lost and index + 1 < len(steps):
            message = "the kernel ended here, so the cells below would run without its state"
            return problem_at(step, None, "crashed", message, self.secrets)
        if result.truncated and self.plan.is_kept:
            message = "its output is too large to be saved whole; raise --max-output, or show less"
            return problem_at(step, None, "output-cut", message, self.secrets)
        if excused:
            return None
        if self.language == "deno" and (found := _FAILED_TESTS.search(result.stdout)):
            return problem_at(step, None, "tests_failed", found[0][:200], self.secrets)
        serious = [each for each in warnings if each.severity != "info"]
        if self.rules.strict and serious:
            self.progress.warnings.remove(serious[0])
            return replace(serious[0], severity="error", message=f"{serious[0].message} (--strict)")
        return None

    def outputs(self) -> None:
        """Compare the outputs of the cells that ran with the saved ones."""
        rules, steps, progress = self.rules, self.plan.steps, self.progress
        differences = []
        for index, (step, record) in enumerate(zip(steps, progress.cells, strict=False)):
            wanted = rules.check_outputs if step.check_output is None else step.check_output
            if wanted and step.saved is not None and record.status == "ok":
                saved = self.secrets.mask_outputs(step.saved)
                if lines := comparison.difference(saved, step.cell["outputs"], rules.sanitizers):
                    message = "its output differs from the saved one (- saved, + now)"
                    problem = problem_at(step, None, "output_differs", message, self.secrets)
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


def is_clean_exit(result: Result) -> bool:
    error = result.error
    return bool(error and error.name == "SystemExit" and error.message in ("", "0"))


def source_line(source: str, line: int | None) -> str:
    """The code on that line, or else on the first line that is more than a comment."""
    lines = [each.strip() for each in source.split("\n")]
    if line and 1 <= line <= len(lines):
        return lines[line - 1][:200]
    code = (each for each in lines if each and not each.startswith(("#", "//", "--")))
    return next(code, source.strip().partition("\n")[0])[:200]


def quotable(step: Step, result: Result) -> Step:
    """A copy of the step with `***` for each line in which a hook has found a secret."""
    hidden = {each.line for each in result.findings if each.rule == "secret"}
    if not hidden:
        return step
    lines = (MASK if n in hidden else text for n, text in enumerate(step.source.split("\n"), 1))
    return replace(step, cell={**step.cell, "source": "\n".join(lines)})


def problem_at(step: Step, line: int | None, kind: str, message: str, secrets: Secrets) -> Problem:
    line = line if line and 1 <= line <= step.source.count("\n") + 1 else None
    source = source_line(secrets.mask(step.source), line)
    return Problem(kind, secrets.mask(message), step.number, line, source)


def _starting_step(result: Result, steps: Sequence[Step]) -> Step:
    """The step that started the thread which failed, or else the last."""
    found = result.error and ELSEWHERE.match(result.error.traceback)
    count = int(found[2] or 0) if found else 0
    return steps[count - 1] if 1 <= count <= len(steps) else steps[-1]


def failure_of(result: Result, steps: Sequence[Step], secrets: Secrets) -> Problem:
    """The problem for a failed result. A failed thread may come from any of the `steps` so far."""
    step, error = _starting_step(result, steps), result.error
    line, message = error and error.line, result.message
    if error and not line and (frames := _FRAME.findall(error.traceback)):
        count, line = map(int, frames[-1])
        step = steps[count - 1] if 1 <= count <= len(steps) else step
        line += step.source[: len(step.source) - len(step.source.lstrip())].count("\n")
        line += step.source.lstrip().startswith("%%")  # the magic runs the rest as a cell
    if error and error.name == "NoneType" and error.traceback.strip():  # as for a broken repr
        message = error.traceback.strip().rpartition("\n")[2]
    if error and (place := ELSEWHERE.match(error.traceback)):
        message += f" (in a {place[1]})"
    problem = problem_at(
        quotable(step, result) if step is steps[-1] else step, line, result.status, message, secrets
    )
    if error is None:
        return problem
    said = error.name in ("ExitStatus", "CalledProcessError")  # the command has said why
    words = secrets.mask(result.stderr).strip().splitlines()[-2:] if said else []
    traceback = _without_our_frames(error.traceback)[-_TRACEBACK_KEPT:]
    return replace(problem, details=tuple(text[:200] for text in words), traceback=traceback)


def warnings_of(result: Result, step: Step, secrets: Secrets) -> list[Problem]:
    step = quotable(step, result)
    found = [(each.line, each.rule, each.message, each.severity) for each in result.findings]
    if _CHILD_FAILED.search(result.stderr):
        found.append((None, "process-failed", "a child process raised an exception", "warning"))
    if result.truncated:
        found.append((None, "output-cut", "its output was cut; raise --max-output", "info"))
    return [
        replace(problem_at(step, line, rule, message, secrets), severity=severity)
        for line, rule, message, severity in list(dict.fromkeys(found))[:_WARNINGS_KEPT]
    ]


def as_output(problem: Problem) -> Output:
    name, message = problem.kind, problem.message
    if name == "error":
        name, _, message = message.partition(": ")
    trace = problem.traceback if problem.kind == "error" else ""
    lines = trace.split("\n") if trace else [f"{name}: {message}"]
    return {"output_type": "error", "ename": name, "evalue": message, "traceback": lines}


def _without_our_frames(traceback: str) -> str:
    """The traceback without kpool's own frames. IPython puts a blank line between frames."""
    ours = re.compile(r"File (<kpool>|\S*/inside/kernels/\w+\.py):\d+")
    return "\n\n".join(frame for frame in traceback.split("\n\n") if not ours.match(frame))
