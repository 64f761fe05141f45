"""Debugs a whole program: a file, a notebook or a text, in a sandbox that starts afresh."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from kernel_pool import AsyncSession, InvalidRequest, Policy, sdk
from kernel_pool.sdk.project import Place, Program, read_notebook, serialize_notebook
from kernel_pool_analysis.syntax import ENDINGS

from .. import texts
from ..diffs import unified
from ..model import Model
from ..texts import Saved
from ..verifier import Evidence, Verdict, Verifier, dialect_of
from .cells import debug_cell, nothing_fails, repair_code
from .results import Repair
from .runners import OnProgress, ScriptRunner, TestedScriptRunner

_HAS_TESTS = re.compile(r"^(?:async )?def test|^class \w+\(.*TestCase\)", re.MULTILINE)
_MAX_REPAIRED_CELLS = 10


@dataclass(frozen=True)
class Job:
    verifier: Verifier
    budget: float
    model: Model | None
    on_progress: OnProgress = None
    began: float = 0

    @property
    def deadline(self) -> float:
        return self.began + self.budget


async def debug_text(job: Job, code: str, language: str, tests: str | None) -> Repair:
    """Debug code that is given as text. The tests can use the names that it defines."""
    path = f"program{texts.ending_for(language)}"
    policy = job.verifier.policy.model_copy(update={"workdir": None})
    policy = Program([code], policy, language).policy
    async with job.verifier.pool.session(language, policy=policy) as session:
        if tests is not None and language == "python":
            private = re.findall(r"^(?:def |class )?(_[^\W_]\w*)", code, re.MULTILINE)
            imports = "".join(f"from program import {name}; " for name in ["*", *private])
            tests = f"{imports.rstrip('; ')}\n{texts.plain(tests)}"
            await session.upload(tests.encode(errors="replace"), f"test_{path}")
        given = None if tests is None else (f"test_{path}", tests)
        return await _debug(job, session, code, path, given, None)


async def debug_file(
    job: Job, path: Path, language: str | None, test_path: Path | None, write: bool = False
) -> Repair:
    if path.suffix.lower() == ".ipynb":
        if test_path:
            raise InvalidRequest("a notebook takes no file of tests; put assertions in its cells")
        return await _debug_notebook(job, path, write)
    saved = Saved.of(texts.read_bytes(path), path)
    language = dialect_of(language or _language_of(path, saved.text))
    tests = test_path and texts.read_source(test_path)
    files = [each.resolve() for each in (path, test_path or path)]
    policy = _policy_for_files(job.verifier.policy, files, language)
    policy = Program([saved.text, tests or ""], policy, language).policy
    name, test_name = (Path(os.path.relpath(each, policy.workdir)).as_posix() for each in files)
    async with job.verifier.pool.session(language, policy=policy) as session:
        given = None if tests is None else (test_name, tests)
        repair = await _debug(job, session, saved.text, name, given, path.as_posix())
    if write and repair.fixed:
        texts.overwrite(path, saved.data, saved.encoded(repair.code))
    return repair


async def _debug(
    job: Job,
    session: AsyncSession,
    saved: str,
    path: str,
    tests: tuple[str, str] | None,
    file: str | None,
) -> Repair:
    code, name = texts.plain(saved), (file or path).lstrip("/")
    if not tests and path.endswith(".py") and _HAS_TESTS.search(code):
        tests = path, code
    runner = TestedScriptRunner(session, path, *tests) if tests else ScriptRunner(session, path)
    # A program that hangs must leave most of the time for the search.
    run_timeout = min(job.budget / (8 if tests else 2), session.policy.timeout or job.budget)
    first = await runner.attempt(code, max(run_timeout, 3))
    if first.failure is None:
        if first.evidence[0].passed is None:
            raise InvalidRequest(f"{first.evidence[0].detail}; give tests that run")
        is_apart = tests and tests[0] != path and path.endswith(".py")
        if (
            is_apart
            and not (await runner.attempt("raise ImportError\n", max(run_timeout, 3))).failure
        ):
            raise InvalidRequest(f"the tests pass without {name}; give tests that import it")
        return nothing_fails(saved, Verdict(evidence=first.evidence))
    repair = await repair_code(
        runner, code, first.failure, job.deadline, job.model, name, job.on_progress, file=file
    )
    whole = texts.with_ends_of(saved, repair.code)
    return repair.model_copy(
        update={"code": whole, "diff": unified(saved.removeprefix("\ufeff"), whole, name)}
    )


async def _debug_notebook(job: Job, path: Path, write: bool) -> Repair:
    """Repair one cell after another, until the notebook runs from top to bottom."""
    data = texts.read_bytes(path, texts.MAX_NOTEBOOK_SIZE)
    notebook = read_notebook(data)
    program = Program(notebook, Place.of(path.resolve()).opened(job.verifier.policy))
    dialect_of(program.dialect)  # refuses a language that cannot be repaired
    steps = program.steps
    before = {step.number: step.source for step in steps}
    repairs = []
    async with job.verifier.pool.session(program.language, policy=program.policy) as session:
        while repair := await _repair_first_failure(job, session, program, path.as_posix()):
            repairs.append(repair)
            if not repair.fixed:
                break
            if len(repairs) > _MAX_REPAIRED_CELLS:
                why = (
                    f"over {_MAX_REPAIRED_CELLS} cells fail; apply these repairs, and run it again"
                )
                said, verdict = f"No fix was found; {why}", Verdict.unverified(why)
                repair = repair.model_copy(update={"message": said, "verdict": verdict})
                break
    text = Saved.of(data, path).text
    ran = Verdict(evidence=[Evidence("runs", True, "every cell runs without error in a sandbox")])
    if not repairs:
        return nothing_fails(text, ran)
    name = path.as_posix().lstrip("/")
    diff = "".join(unified(before[s.number], s.source, f"{name}:cell_{s.number}") for s in steps)
    tried = {"tried": sum(each.tried for each in repairs)}
    if repair:
        left = {"fixed": False, "code": text, "diff": "", "suggestion": diff + repair.suggestion}
        return repair.model_copy(update=left | tried)
    after = serialize_notebook(notebook)
    if write:
        texts.overwrite(path, data, after)
    said = "; ".join(
        f"cell {each.diagnosis.cell}, {each.message.removeprefix('Fixed: ')}"
        for each in repairs
        if each.diagnosis
    )
    done = {"code": after.decode(), "diff": diff, "verdict": ran, "message": f"Fixed: {said}"}
    return repairs[0].model_copy(update=done | tried)


async def _repair_first_failure(
    job: Job, session: AsyncSession, program: Program, file: str
) -> Repair | None:
    """Run the cells, and repair the first that fails in place. Return None if none fails."""
    steps = program.steps
    async with sdk.trial(session, offline=False) as run:
        for step in steps:
            result = await run.run(step.source)
            if not (result.ok or (result.status == "error" and step.may_raise)):
                break
        else:
            return None
        left = max(job.deadline - time.monotonic(), 1)
        repaired = await debug_cell(run, step.source, result, left, job.model, offline=False)
    if repaired.repair.fixed:
        step.cell["source"] = repaired.cell
        for old, new in repaired.redefined:
            for earlier in [each for each in steps[: steps.index(step)] if old in each.source][-1:]:
                earlier.cell["source"] = earlier.source.replace(old, new)
    diagnosis = repaired.repair.diagnosis
    placed = diagnosis and diagnosis.model_copy(update={"file": file, "cell": step.number})
    return repaired.repair.model_copy(update={"diagnosis": placed})


def _language_of(path: Path, text: str) -> str:
    program = re.match(r"#!.*\b(python|deno|bash|sh)", text)
    if found := ENDINGS.get(path.suffix.lower()) or (program and program[1]):
        return found
    raise InvalidRequest(f"the language of {path} is not known; name it with --language")


def _policy_for_files(policy: Policy, files: list[Path], language: str) -> Policy:
    """Make the project readable, and choose a working folder that holds both files."""
    place = Place.of(files[0])
    if place.root is None:  # a home folder is never opened to a sandbox as a whole
        raise InvalidRequest(
            f"{files[0].name} lies directly in a home folder; move it into a project folder"
        )
    opened = place.opened(policy)
    assert opened.workdir
    folder = Path(os.path.commonpath([opened.workdir.resolve(), *(each.parent for each in files)]))
    if language == "deno" and files[0].is_relative_to(files[1].parent):
        folder = files[1].parent  # a cell's imports are found from there
    if not any(folder.is_relative_to(each.resolve()) for each in opened.read):
        raise InvalidRequest(
            f"the code and its tests are not in one project; grant {folder} with --read"
        )
    return opened.model_copy(update={"workdir": folder})
