"""`analyze`: all that can be said of one piece of code without running it."""

import functools
from collections.abc import Iterable

from pydantic import computed_field

from kernel_pool import Finding, InvalidRequest

from . import measures
from .documents import Document, language_named
from .measures import Metrics, Model, Structure
from .survey import Job, Survey
from .tools import pyright


class Analysis(Model):
    language: str
    findings: list[Finding]
    metrics: Metrics
    structure: Structure

    @computed_field
    @property
    def ok(self) -> bool:
        """No finding is an error."""
        return all(each.severity != "error" for each in self.findings)


def analyze(
    code: str,
    language: str = "python",
    *,
    types: bool = True,
    known: Iterable[str] = (),
    python: str | None = None,
) -> Analysis:
    """Check and measure code as a cell that stands alone. It is not run.

    `types` runs pyright, which takes a second or more, with the packages of `python` (an
    interpreter or an environment). `known` names count as defined.
    """
    if not isinstance(code, str):
        raise InvalidRequest(f"the code must be text, not {type(code).__name__}")
    dialect = language_named(language) if isinstance(language, str) else None
    if dialect is None:
        raise InvalidRequest(f"{language!r:.80} cannot be analysed; use python, deno, bash or sql")
    known = {known} if isinstance(known, str) else set(known)
    document, survey = Document(dialect), Survey()
    document.add_cell(None, code, known)
    programs: list[Job] = []
    ours: list[Job] = []
    if dialect == "python":
        ours.append(functools.partial(_dead_code, document))
        if types:
            packages = pyright.Packages.of(python)
            programs.append(functools.partial(pyright.check, [document], [], None, packages))
    found = survey.run([document], programs, ours)
    undefined = {f"Undefined name `{name}`" for name in known}
    return Analysis(
        language=dialect,
        findings=[each for each in found if each.message not in undefined],
        metrics=survey.metrics[document],
        structure=measures.structure_of(survey.measured[document]),
    )


def _dead_code(document: Document) -> Iterable[Finding]:
    from . import dead_code

    return dead_code.check([document], (), "none")
