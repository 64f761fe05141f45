"""Takes documents past every tool and rule that looks at one file at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kernel_pool import Finding
from kernel_pool.sdk.project import cores

from . import cell_names, checks, custom, measures, notebooks, security, sifting, trees
from .checks import attempt
from .documents import Document
from .measures import Measured, Metrics, limits
from .source import Source
from .tools import deno, ruff, shellcheck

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
        """Other `programs` start first. While all of those run, this thread does what is `ours`."""
        self._defaults = sifting.Defaults(documents)
        with ThreadPoolExecutor(cores() + 1, "kpool-review") as threads:
            try:
                running = [
                    threads.submit(attempt, job) for job in (*programs, *self._jobs(documents))
                ]
                found = [each for document in documents for each in self._own(document)]
                found += [each for job in ours for each in attempt(job)]
                found += [each for future in running for each in future.result()]
            finally:
                threads.shutdown(cancel_futures=True)
        by_name = {document.file: document for document in documents}
        return [
            each
            for each in sifting.without_echoes(checks.tidied(found, documents))
            if each.file not in by_name
            or not checks.is_excused(each, by_name[each.file].line(each))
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
            yield from self._sifted(each, each.sources[0], found[each.file])

    def _ruff_text(self, document: Document) -> Iterator[Finding]:
        """Cells that parse go together. Each other source goes alone."""

        def check(sources: list[Source]) -> list[Finding]:
            return ruff.check_sources(sources, document.path, self.follow)

        cells = [each for each in document.own if each.tree and each.is_cell]
        found = cell_names.explained(document, check(cells)) if cells else ()
        yield from (each for each in found if not checks.is_timed(each, document))
        for source in {each for each in document.sources if each.language == "python"} - {*cells}:
            alone = self._sifted(document, source, check([source]))
            is_cut_off = source.is_cell and source in document.own
            yield from (f for f in alone if not (is_cut_off and f.rule in ("F401", "F821")))

    def _sifted(self, document: Document, source: Source, found: list[Finding]) -> list[Finding]:
        errors = source._located(checks.python_syntax(source, found))
        if errors and errors[0].rule == "syntax-error":  # the rest follow from it
            return errors
        if source.is_cell or (
            self.follow and document.path and ruff.settings_for(document.path.parent)
        ):
            return errors + found
        return errors + [each for each in found if not self._defaults.is_false(each, source)]

    def _shellcheck(self, document: Document) -> Iterable[Finding]:
        folder = document.path.parent if document.path and self.follow else None
        known: set[str] = set()
        found: list[Finding] = []
        for source in document.sources:
            if source.language == "bash" and not source._is_fragment:
                found += shellcheck.check(source, folder, known)
                known |= trees.variables(source) if document.language == "bash" else set()
        return cell_names.explained(document, found) if document.language == "bash" else found

    def _own(self, document: Document) -> list[Finding]:
        found = [*document.problems]
        for check in (checks.secrets_in, notebooks.check):
            found += attempt(functools.partial(check, document))
        self.measured[document] = parts = []
        memory: dict[str, dict[str, str]] = defaultdict(dict)
        for source in document.sources:
            known = memory[source.language] if security.shares(source) else {}
            found += attempt(functools.partial(security.check, source, known), source)
            if not source._is_fragment:
                found += attempt(functools.partial(self._lint, source), source)
                found += _of(source, attempt(functools.partial(self._measure, source, parts)))
        self.metrics[document] = metrics = measures.metrics_of(parts)
        return [*found, *limits.hard_to_maintain(document.file, metrics, self.min_maintainability)]

    def _lint(self, source: Source) -> list[Finding]:
        if source.language != "sql":
            return custom.check(source)
        from . import sql

        return sql.check(source) + custom.check(source)

    def _measure(self, source: Source, parts: list[Measured]) -> Iterator[Finding]:
        parts.append(measures.measure(source))
        return limits.too_complex(source, parts[-1], self.max_complexity)


def _deno(documents: list[Document]) -> Iterator[Finding]:
    """Only in a whole notebook can a name be called undefined."""
    found = defaultdict(list)
    sources = [each for document in documents for each in document.sources]
    for each in deno.check([each for each in sources if each.language == "deno"], undefined=True):
        found[each.file].append(each)
    for document in documents:
        if document.notebook and document.language == "deno":
            yield from cell_names.explained(document, found[document.file])
        else:
            yield from (each for each in found[document.file] if each.rule != "no-undef")


def _of(source: Source, findings: list[Finding]) -> list[Finding]:
    where = {"file": source.file, "cell": source.cell}
    return [each if each.category == "tool" else each.model_copy(update=where) for each in findings]
