"""Run every tool and rule that looks at one file at a time. `analyze` does so for one cell."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pydantic import computed_field

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk.project import cores, language_named

from . import checks, complexity, measures, names, notebooks, security
from .checks import attempt
from .documents import Document
from .measures import Measured, Metrics, Model, Structure
from .source import Source
from .tools import deno, pyright, ruff, shellcheck

Job = Callable[[], Iterable[Finding]]


@dataclass
class Survey:
    follow: bool = False
    """Whether the tools follow the settings that they find beside a file."""
    max_complexity: int | None = None
    min_maintainability: float | None = None
    measured: dict[Document, list[Measured]] = field(default_factory=dict)
    metrics: dict[Document, Metrics] = field(default_factory=dict)

    def run(
        self, documents: Sequence[Document], programs: Iterable[Job], ours: Iterable[Job]
    ) -> list[Finding]:
        """Check the documents. `programs` run in threads with the tools, `ours` in this thread."""
        self._false_alarms = checks.FalseAlarms(documents)
        with ThreadPoolExecutor(cores() + 1, "kpool-review") as threads:
            try:
                running = [
                    threads.submit(attempt, job) for job in (*programs, *self._jobs(documents))
                ]
                found = [each for document in documents for each in self._own_checks(document)]
                found += [each for job in ours for each in attempt(job)]
                found += [each for future in running for each in future.result()]
            finally:
                threads.shutdown(cancel_futures=True)
        by_name = {document.file: document for document in documents}
        return [
            each
            for each in checks.without_repeats(checks.tidied(found, documents))
            if each.file not in by_name
            or not checks.is_suppressed(each, by_name[each.file].line(each))
        ]

    def _jobs(self, documents: Sequence[Document]) -> Iterator[Job]:
        python = [each for each in documents if each.language == "python" and each.sources]
        if plain := [each for each in python if each.path and each.is_utf8 and not each.parts]:
            yield functools.partial(self._ruff_files, plain)
        for each in set(python).difference(plain):
            yield functools.partial(self._ruff_text, each)
        if scripts := [d for d in documents if any(s.language == "deno" for s in d.sources)]:
            yield functools.partial(_deno, scripts)
        for each in documents:
            if any(s.language == "bash" and not s._is_fragment for s in each.sources):
                yield functools.partial(self._shellcheck, each)

    def _ruff_files(self, documents: list[Document]) -> Iterator[Finding]:
        found: dict[str | None, list[Finding]] = {each.file: [] for each in documents}
        for each in ruff.check_files(documents, self.follow):
            found[each.file].append(each)
        for each in documents:
            yield from self._without_false_alarms(each, each.sources[0], found[each.file])

    def _ruff_text(self, document: Document) -> Iterator[Finding]:
        """Give ruff the cells that parse as one notebook, and each other source alone."""

        def check(sources: list[Source]) -> list[Finding]:
            return ruff.check_sources(sources, document.path, self.follow)

        cells = [each for each in document.own if each.tree and each.is_cell]
        found = notebooks.explained(document, check(cells)) if cells else ()
        yield from (each for each in found if not checks.is_timed(each, document))
        for source in {each for each in document.sources if each.language == "python"} - {*cells}:
            alone = self._without_false_alarms(document, source, check([source]))
            is_cut_off = source.is_cell and source in document.own
            yield from (f for f in alone if not (is_cut_off and f.rule in ("F401", "F821")))

    def _without_false_alarms(
        self, document: Document, source: Source, found: list[Finding]
    ) -> list[Finding]:
        errors = source._located(checks.python_syntax(source, found))
        if errors and errors[0].rule == "syntax-error":  # the rest follow from it
            return errors
        if source.is_cell or (
            self.follow and document.path and ruff.settings_for(document.path.parent)
        ):
            return errors + found
        return errors + [each for each in found if not self._false_alarms.is_false(each, source)]

    def _shellcheck(self, document: Document) -> Iterable[Finding]:
        folder = document.path.parent if document.path and self.follow else None
        known: set[str] = set()
        found: list[Finding] = []
        for source in document.sources:
            if source.language == "bash" and not source._is_fragment:
                found += shellcheck.check(source, folder, known)
                known |= names.left_by(source) if document.language == "bash" else set()
        return notebooks.explained(document, found) if document.language == "bash" else found

    def _own_checks(self, document: Document) -> list[Finding]:
        found = [*document.problems]
        for check in (checks.secrets_in, notebooks.check_saved):
            found += attempt(functools.partial(check, document))
        self.measured[document] = parts = []
        memory: dict[str, dict[str, str]] = defaultdict(dict)
        for source in document.sources:
            known = memory[source.language] if security.shares(source) else {}
            found += attempt(functools.partial(security.check, source, known), source)
            if not source._is_fragment:
                found += attempt(functools.partial(self._lint, source), source)
                found += _placed_in(
                    source, attempt(functools.partial(self._measure, source, parts))
                )
        self.metrics[document] = metrics = measures.metrics_of(parts)
        return [
            *found,
            *complexity.hard_to_maintain(document.file, metrics, self.min_maintainability),
        ]

    def _lint(self, source: Source) -> list[Finding]:
        if source.language != "sql":
            return checks.custom_rules(source)
        from . import sql

        return sql.check(source) + checks.custom_rules(source)

    def _measure(self, source: Source, parts: list[Measured]) -> Iterator[Finding]:
        parts.append(measures.measure(source))
        return complexity.too_complex(source, parts[-1], self.max_complexity)


def _deno(documents: list[Document]) -> Iterator[Finding]:
    """Lint JavaScript and TypeScript. A name is reported as undefined only in a whole notebook."""
    found = defaultdict(list)
    sources = [each for document in documents for each in document.sources]
    for each in deno.check([each for each in sources if each.language == "deno"], undefined=True):
        found[each.file].append(each)
    for document in documents:
        if document.notebook and document.language == "deno":
            yield from notebooks.explained(document, found[document.file])
        else:
            yield from (each for each in found[document.file] if each.rule != "no-undef")


def _placed_in(source: Source, findings: list[Finding]) -> list[Finding]:
    where = {"file": source.file, "cell": source.cell}
    return [each if each.category == "tool" else each.model_copy(update=where) for each in findings]


class Analysis(Model):
    language: str
    findings: list[Finding]
    metrics: Metrics
    structure: Structure

    @computed_field
    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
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
