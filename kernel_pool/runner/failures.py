"""Turns a cell's result into problems that say where they are."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..masking import MASK
from ..result import Output, Result
from .conventions import Step
from .progress import Problem
from .secrets import Secrets

_FRAME = re.compile(r"^\s*Cell In\s?\[(\d{1,9})\], line (\d{1,9})", re.MULTILINE)
_ELSEWHERE = re.compile(r"In a (thread|task|test run)(?: of In\[(\d{1,9})\])?:")
_CHILD_FAILED = re.compile(r"^Process \S+:\nTraceback", re.MULTILINE)
_WARNINGS_KEPT, _TRACEBACK_KEPT = 20, 8000


def is_clean_exit(result: Result) -> bool:
    error = result.error
    return bool(error and error.name == "SystemExit" and error.message in ("", "0"))


def source_line(source: str, line: int | None) -> str:
    """That line, or else the first that is more than a comment."""
    lines = [each.strip() for each in source.split("\n")]
    if line and 1 <= line <= len(lines):
        return lines[line - 1][:200]
    code = (each for each in lines if each and not each.startswith(("#", "//", "--")))
    return next(code, source.strip().partition("\n")[0])[:200]


def quotable(step: Step, result: Result) -> Step:
    """Without the lines in which a hook has found a secret."""
    hidden = {each.line for each in result.findings if each.rule == "secret"}
    if not hidden:
        return step
    lines = (MASK if n in hidden else text for n, text in enumerate(step.source.split("\n"), 1))
    return replace(step, cell={**step.cell, "source": "\n".join(lines)})


def at(step: Step, line: int | None, kind: str, message: str, secrets: Secrets) -> Problem:
    line = line if line and 1 <= line <= step.source.count("\n") + 1 else None
    source = source_line(secrets.mask(step.source), line)
    return Problem(kind, secrets.mask(message), step.number, line, source)


def starter(result: Result, steps: Sequence[Step]) -> Step:
    """The step that started the thread which failed, or else the last."""
    found = result.error and _ELSEWHERE.match(result.error.traceback)
    count = int(found[2] or 0) if found else 0
    return steps[count - 1] if 1 <= count <= len(steps) else steps[-1]


def of_result(result: Result, steps: Sequence[Step], secrets: Secrets) -> Problem:
    """`steps` are those that have run. A thread's failure may be of one before the last."""
    step, error = starter(result, steps), result.error
    line, message = error and error.line, result.message
    if error and not line and (frames := _FRAME.findall(error.traceback)):
        count, line = map(int, frames[-1])
        step = steps[count - 1] if 1 <= count <= len(steps) else step
        line += step.source[: len(step.source) - len(step.source.lstrip())].count("\n")
        line += step.source.lstrip().startswith("%%")  # the magic runs the rest as a cell
    if error and error.name == "NoneType" and error.traceback.strip():  # as for a broken repr
        message = error.traceback.strip().rpartition("\n")[2]
    if error and (place := _ELSEWHERE.match(error.traceback)):
        message += f" (in a {place[1]})"
    problem = at(
        quotable(step, result) if step is steps[-1] else step, line, result.status, message, secrets
    )
    if error is None:
        return problem
    said = error.name in ("ExitStatus", "CalledProcessError")  # the command has said why
    words = secrets.mask(result.stderr).strip().splitlines()[-2:] if said else []
    traceback = _without_our_frames(error.traceback)[-_TRACEBACK_KEPT:]
    return replace(problem, details=tuple(text[:200] for text in words), traceback=traceback)


def warnings(result: Result, step: Step, secrets: Secrets) -> list[Problem]:
    step = quotable(step, result)
    found = [(each.line, each.rule, each.message, each.severity) for each in result.findings]
    if _CHILD_FAILED.search(result.stderr):
        found.append((None, "process-failed", "a child process raised an exception", "warning"))
    if result.truncated:
        found.append((None, "output-cut", "its output was cut; raise --max-output", "info"))
    return [
        replace(at(step, line, rule, message, secrets), severity=severity)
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
    """IPython parts frames with a blank line."""
    ours = re.compile(r"File (<kpool>|\S*/inside/kernels/\w+\.py):\d+")
    return "\n\n".join(frame for frame in traceback.split("\n\n") if not ours.match(frame))
