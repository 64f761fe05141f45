"""`review`: from paths to findings, metrics and gates. It runs none of the project's code."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kernel_pool import Finding, InvalidRequest
from kernel_pool.hooks import Fix
from kernel_pool.sdk.project import PathPatterns, active_environment, find_files, read_toml
from kernel_pool.sdk.text import read_text

from .. import checks, dead_code, documents, measures
from ..documents import ENDINGS, Document
from ..survey import Job, Survey
from ..tools import pyright, ruff
from ..tools.programs import ToolFailed, upwards
from . import baseline, duplicates, imports, results, settings
from .results import File, Review, Totals

StrPath = str | os.PathLike[str]
_MOST_COMPLEX = 10

MAX_FILES = 20_000
_KINDS = ".py, .ipynb, .js, .ts, .sh or .sql"
_MADE = (".min.js", ".bundle.js", "_pb2.py", "_pb2_grpc.py")


def review(
    paths: StrPath | Iterable[StrPath],
    *,
    python: str | None = None,
    isolated: bool = False,
    write_baseline: bool = False,
    **given: Any,
) -> Review:
    """Review files and folders.

    Other keywords are the settings of `[tool.kpool.review]`. `python` is the environment whose
    packages the code imports. `isolated` follows none of the project's settings, for any tool.
    `write_baseline` saves today's findings in the `baseline` file first.
    """
    tops = _named_paths([paths] if isinstance(paths, str | os.PathLike) else [*paths])
    root = settings.find_root(tops) if not isolated else Path(os.path.commonpath(tops))
    root = root if root.is_dir() else root.parent
    chosen = settings.load(None if isolated else root, given)
    path = Path(os.path.abspath(chosen.baseline)) if chosen.baseline else None
    if write_baseline and not path:
        raise InvalidRequest("there is no baseline to write; name its file with --baseline")
    before = baseline.read(path) if path and not write_baseline else None
    reviewer = _Reviewer(tops, root, chosen, python, not isolated)
    findings, totals = reviewer.findings(), reviewer.totals()
    new = findings
    if path:
        entries = baseline.entries(findings, reviewer.by_name, path)
        before = before or baseline.save(path, entries, tops, totals.duplicated, totals.documented)
        new = before.new(entries)
    return reviewer.result(new, len(findings) - len(new), totals, before)


class _Reviewer:
    def __init__(
        self,
        tops: list[Path],
        root: Path,
        chosen: settings.Settings,
        python: str | None,
        follow: bool,
    ) -> None:
        self._tops, self._root, self._settings, self._follow = tops, root, chosen, follow
        self._python = python
        ruff.settings_for.cache_clear()
        found = _files_below(tops, root, chosen.exclude)
        paths = self._as_ruff_would(found)
        if not paths:
            where = ", ".join(map(_shown, tops))
            raise InvalidRequest(
                f"no {_KINDS} file is left in {where}; name others, or exclude fewer"
            )
        self._documents = [documents.read(each, _shown(each), chosen.sql_dialect) for each in paths]
        unlinted = sorted({*found} - {*paths})
        self._unlinted = [documents.read(each, _shown(each)) for each in unlinted]
        self.by_name = {each.file: each for each in (*self._documents, *self._unlinted)}
        imports.check_names(chosen.layers, self._roots(self._documents))
        self._survey = Survey(follow, chosen.max_complexity, chosen.min_maintainability)
        self._copies: list[duplicates.Copy] = []

    def findings(self) -> list[Finding]:
        ours = [self._dead_code, self._duplicates, self._imports]
        found = self._survey.run(self._documents, [*self._types()], ours)
        found = [*map(_failing_if_unchecked, found), *self._secrets_of_the_unlinted()]
        by_file = [
            (PathPatterns([pattern]), rules)
            for pattern, rules in self._settings.per_file_ignore.items()
        ]

        @functools.cache
        def ignored(file: str | None) -> list[str]:
            path = self.by_name[file].path if file in self.by_name else None
            here = (
                rules
                for each, rules in by_file
                if path and each.covers(Path(os.path.relpath(path, self._root)))
            )
            return [*self._settings.ignore, *(rule for rules in here for rule in rules)]

        return [
            each
            for each in _one_for_each_import(found)
            if not checks.is_ignored(each, ignored(each.file))
        ]

    def totals(self) -> Totals:
        each_file, definitions = self._survey.metrics.values(), self._definitions
        functions = [each.complexity for each in definitions if each.kind == "function"]
        lines = sum(each.lines for each in each_file)
        repeated = {line for each in self._copies for line in each.lines}
        return Totals(
            files=len(each_file),
            lines=lines,
            code_lines=sum(each.code_lines for each in each_file),
            functions=len(functions),
            classes=sum(each.kind == "class" for each in definitions),
            max_complexity=max(each.max_complexity for each in each_file),
            mean_complexity=results.mean(functions),
            maintainability=results.mean(
                [m.maintainability for m in each_file if m.maintainability is not None]
            ),
            documented=measures.documented(definitions),
            duplicated=round(100 * len(repeated) / max(1, lines), 1),
        )

    def result(
        self, findings: list[Finding], known: int, totals: Totals, before: baseline.Baseline | None
    ) -> Review:
        blocks = [each for each in self._definitions if each.kind != "class"]
        made = Review(
            root=str(self._root),
            findings=findings,
            in_baseline=known,
            metrics=totals,
            files=[
                File(file=d.file or "", language=d.language, metrics=m)
                for d, m in self._survey.metrics.items()
            ],
            most_complex=sorted(blocks, key=lambda each: -each.complexity)[:_MOST_COMPLEX],
            gates=[*results.gates(self._settings, findings, totals, before)],
        )
        made._documents = self.by_name
        made._complexities = [each.complexity for each in blocks if each.kind == "function"]
        return made

    @functools.cached_property
    def _definitions(self) -> list[measures.Definition]:
        parts = (part for some in self._survey.measured.values() for part in some)
        return [each for part in parts for each in part.definitions]

    def _as_ruff_would(self, paths: list[Path]) -> list[Path]:
        """Drop the files that the project excludes from ruff. They are searched only for
        secrets.
        """
        python = (p for p in paths if self._follow and p.suffix == ".py" and not p.is_symlink())
        ruled = {path for path in python if ruff.settings_for(path.parent)}
        try:
            unwanted = ruled - ruff.wanted(self._tops) if ruled else set()
        except ToolFailed:  # it fails again when it checks, and is reported then
            return paths
        return [each for each in paths if each not in unwanted]

    def _secrets_of_the_unlinted(self) -> Iterator[Finding]:
        for document in self._unlinted:
            found = checks.secrets_in(document)
            yield from (
                each for each in found if not checks.is_suppressed(each, document.line(each))
            )

    def _types(self) -> Iterator[Job]:
        groups: dict[Path | None, list[Document]] = defaultdict(list)
        find = functools.cache(pyright.settings_for)
        for each in self._documents if self._settings.types else ():
            if each.language == "python" and each.sources and each.path:
                groups[find(each.path.parent) if self._follow else None].append(each)
        for found, group in groups.items():
            named = [each for each in group if each.path in self._tops]
            if found:
                group = [*dict.fromkeys([*pyright.included(group, found), *named])]
            packages = pyright.Packages.of(self._environment())
            yield functools.partial(pyright.check, group, self._roots(group), found, packages)

    def _roots(self, group: Sequence[Document]) -> list[Path]:
        """The folders in which the project's own imports are looked up."""
        packages = (each.path for each in group if each.path and each.path.name == "__init__.py")
        return [
            *dict.fromkeys([self._root, self._root / "src", *map(imports.import_root, packages)])
        ]

    def _environment(self) -> str | None:
        own = self._root / ".venv"
        has_own = (
            self._follow
            and os.path.isfile(own / "pyvenv.cfg")
            and os.path.exists(own / "bin" / "python")
        )
        return self._python or active_environment() or (str(own) if has_own else None)

    def _dead_code(self) -> Iterable[Finding]:
        declared = (self._root / name for name in ("pyproject.toml", "setup.cfg") if self._follow)
        texts = (read_text(path, errors="replace") for path in declared if os.path.isfile(path))
        words = [word for text in texts for word in re.findall(r"\w+", text.replace("-", "_"))]
        is_installed = len([*upwards(self._root)]) < len(self._root.parts)
        is_library = (
            is_installed or "build_backend" in words or os.path.exists(self._root / "setup.py")
        )
        return dead_code.check(self._documents, words, "undocumented" if is_library else "all")

    def _duplicates(self) -> Iterable[Finding]:
        self._copies = duplicates.find(self._documents)
        return [each.as_finding() for each in self._copies]

    def _imports(self) -> Iterable[Finding]:
        graph = imports.Graph(self._documents, self._root)
        file = self._root / "pyproject.toml"
        theirs = imports.contracts(read_toml(file, "tool", "importlinter") if self._follow else {})
        return [*graph.cycles(), *graph.broken([imports.Layers(self._settings.layers), *theirs])]


def _failing_if_unchecked(found: Finding) -> Finding:
    """Turn "this syntax is too new to read" into an error, so that such a file passes no gate."""
    if (found.rule, found.severity) != ("not-checked", "warning"):
        return found
    remedy = "install kpool on a newer Python, or accept that with --ignore not-checked"
    return found.model_copy(update={"severity": "error", "fix": Fix(message=remedy)})


def _one_for_each_import(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Report a package that is not installed once, and not in every file."""
    said = set()
    for each in findings:
        if each.rule == "reportMissingImports" and each.severity == "info":
            if (package := re.split(r'\b\.|" ', each.message)[0]) in said:
                continue
            said.add(package)
        yield each


def _named_paths(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Check the paths that the user named, and resolve the links in their folders."""
    found = []
    for name in paths:
        path = Path(os.path.abspath(name))
        if not os.path.exists(path):
            raise InvalidRequest(f"{os.fspath(name)} does not exist; name a file or a folder")
        if not path.is_dir() and path.suffix.lower() not in ENDINGS:
            raise InvalidRequest(f"{os.fspath(name)} cannot be reviewed; name a {_KINDS} file")
        found.append(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if not found:
        raise InvalidRequest("there is nothing to review; name a file or a folder")
    return found


def _files_below(tops: Sequence[Path], root: Path, exclude: Sequence[str]) -> list[Path]:
    """The files to review, sorted. `exclude` has patterns as in a .gitignore at the root."""
    excluded, found = PathPatterns(exclude), set()
    for path in (each for top in tops for each in _walk(top, root)):
        if not excluded.covers(Path(os.path.relpath(path, root))):
            found.add(path)
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"there are over {MAX_FILES:,} files; name fewer, or exclude some")
    return sorted(
        path
        for path in found
        if path in tops or not path.is_symlink() or path.resolve() not in found
    )


def _shown(path: Path) -> str:
    """A file's name in findings: relative to the current folder if it is inside that."""
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _walk(top: Path, root: Path) -> Iterator[Path]:
    """Yield the code files below `top`. A link is followed only within the project."""
    if not top.is_dir():
        yield top
        return
    for path in find_files(top, tuple(ENDINGS)):
        is_inside = not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(root)
        if is_inside and not path.name.lower().endswith(_MADE):
            yield path
