"""The checks that reviews and hooks share, and the filters that all findings pass."""

import ast
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk import load_plugins, mask

from .documents import Document
from .notebooks import name_in
from .source import Source, finding, place_in
from .tools.programs import ToolFailed, missing

log = logging.getLogger("kernel_pool")

_SUPPRESSION = re.compile(
    r"(?:#|//|--)\s*(?:noqa\b(?::\s*([\w-]+(?:[,\s]+[\w-]+)*))?|kpool: ignore\b(?:\[([^]]*)\])?)",
    re.IGNORECASE,
)
_MAX_MESSAGE = 400
# A message that reads like SQL, and a query whose one computed part is a row of placeholders.
_NO_INJECTION = re.compile(
    r"""^\s*(print|input|raise \w+|log\w*\.\w+)\(f?["']"""
    r"""|^[^{]*\{[^{}]*["'](\?|%s)["'][^{}]*\}[^{]*$"""
)

_RULES = "kernel_pool.rules"

Rule = Callable[[Source], Iterable[Finding] | None]

_REPEATS_RUFF = re.compile(
    "report(UndefinedVariable|UnboundVariable|Unused(Import|Variable|Expression))"
)


def attempt(check: Callable[[], Iterable[Finding]], source: Source | None = None) -> list[Finding]:
    """Run a check, and turn its failure into a finding.

    With a `source`, the findings are moved from its lines to the user's.
    """
    try:
        return source._located(check()) if source else [*check()]
    except ToolFailed as error:
        return [error.as_finding()]
    except ModuleNotFoundError as error:
        return [missing(str(error.name)).as_finding()]
    except RecursionError:
        message = "it is nested too deeply to check; split its longest expression"
        found = finding("syntax", "unreadable", "error", message)
    except Exception as error:  # one odd file must not cost the findings of all others
        log.debug("a check broke", exc_info=True)
        found = ToolFailed(f"a check of kpool's own broke: {error!r:.200}").as_finding()
    return source._located([found]) if source else [found]


def python_syntax(source: Source, by_ruff: Iterable[Finding]) -> list[Finding]:
    """One finding for code that does not parse. ruff knows newer syntax than this Python may."""
    error = source._parsed
    if not isinstance(error, SyntaxError):
        return []
    if not error.lineno or any(each.category == "syntax" for each in by_ruff):
        place = {"line": error.lineno, "column": max(1, error.offset or 1)}
        return [finding("syntax", "syntax-error", "error", error.msg, **place)]
    message = "its syntax is too new for the Python that runs kpool, so only ruff has checked it"
    return [finding("syntax", "not-checked", "warning", message, line=error.lineno)]


def secrets_in(document: Document) -> Iterator[Finding]:
    """A finding for each secret in the code. No finding holds the secret's value."""
    advice = "read it from a variable, and replace it if this has been shared"
    for cell, text in document.texts.items():
        for secret in document.found_secrets[cell]:
            message = f"{'this is' if secret.is_sure else 'this looks like'} {secret.kind}"
            severity = "error" if secret.is_sure else "warning"
            place = {"file": document.file, "cell": cell, **place_in(text, secret.start)}
            yield finding("security", "secret", severity, message, advice, **place)


def is_suppressed(found: Finding, line: str) -> bool:
    """Whether a `noqa` or `kpool: ignore` comment on the line turns the finding off."""
    lists = ("".join(each) for each in _SUPPRESSION.findall(line) if found.category != "tool")
    return any(not listed or found.rule in re.split(r"[,\s]+", listed) for listed in lists)


def is_timed(found: Finding, document: Document) -> bool:
    """Whether the finding calls an expression useless that `%timeit` measures."""
    return found.rule in ("B015", "B018", "E702") and (
        bool(re.match(r"\s*([\w., ]+=\s*)?%", document.line(found)))
        or document.texts[found.cell].lstrip().startswith("%%timeit")
    )


def is_ignored(found: Finding, ignore: Sequence[str]) -> bool:
    return found.category != "tool" and (found.rule in ignore or found.category in ignore)


def tidied(findings: Iterable[Finding], documents: Sequence[Document]) -> list[Finding]:
    """Sort the findings, drop duplicates, and mask any secret that a tool has quoted."""
    by_name = {each.file: each for each in documents}
    unique = {
        (f.file or "", f.cell or 0, f.line or 0, f.column or 0, f.rule, f.message): f
        for f in findings
    }
    pairs = ((unique[key], by_name.get(unique[key].file)) for key in sorted(unique))
    return [
        _masked(each, document.mask if document else mask)
        for each, document in pairs
        if not (document and each.rule == "S608" and _NO_INJECTION.search(document.line(each)))
    ]


def _masked(found: Finding, mask: Callable[[str], str]) -> Finding:
    message = mask(found.message)
    if len(message) > _MAX_MESSAGE and found.category != "tool":
        message = f"{message[:_MAX_MESSAGE]}…"
    fixed = (found.fix.message, *(each.text for each in found.fix.edits)) if found.fix else ()
    fix = found.fix if all(mask(text) == text for text in fixed) else None
    return found.model_copy(update={"message": message, "fix": fix})


@functools.cache
def _installed_rules() -> dict[str, Rule | InvalidRequest]:
    return load_plugins(_RULES, "rule")


def custom_rules(source: Source) -> list[Finding]:
    """Run the rules of other packages. A rule that raises is reported as a failed tool."""
    found = []
    for name, rule in _installed_rules().items():
        if isinstance(rule, InvalidRequest):
            found.append(ToolFailed(str(rule)).as_finding())
        elif source.language != "python" or source.tree:
            try:
                found += [_as_custom(each) for each in rule(source) or ()]
            except Exception as error:
                message = f"the rule {name!r} raised {error!r:.200}; mend or uninstall it"
                found.append(ToolFailed(message).as_finding())
    return found


def _as_custom(item: object) -> Finding:
    if not isinstance(item, Finding):
        raise TypeError(f"the rule returned a {type(item).__name__}, not a Finding")
    return item if item.category else item.model_copy(update={"category": "custom"})


def without_repeats(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Drop pyright's findings that repeat ruff's, or that it gives once for each overload."""

    def line(each: Finding) -> tuple[object, ...]:
        return each.file, each.cell, each.line

    said = {line(f) for f in findings if re.match(r"[FB]\d", f.rule) or f.category == "notebook"}
    mismatched = {line(f) for f in findings if f.rule == "reportArgumentType"}
    broken = {(f.file, f.cell) for f in findings if f.rule == "syntax-error"}
    seen = set()
    for each in findings:
        key = (*line(each), each.column, each.rule)
        is_repeat = (bool(_REPEATS_RUFF.fullmatch(each.rule)) and line(each) in said) or key in seen
        is_repeat |= each.message.startswith("No overloads") and line(each) in mismatched
        if each.category != "types" or not (is_repeat or (each.file, each.cell) in broken):
            seen.add(key)
            yield each


class FalseAlarms:
    """Recognises wrong findings of our default rules, in projects that choose no rules."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self._sources = [s for each in documents for s in each.sources if s.language == "python"]

    @functools.cached_property
    def _passed_on(self) -> set[tuple[str, str]]:
        """The imported names, as pairs of the last part of a module's name and the name."""
        nodes = (node for each in self._sources for node in each._nodes)
        imports = (node for node in nodes if type(node) is ast.ImportFrom)
        return {((n.module or "").rpartition(".")[2], e.name) for n in imports for e in n.names}

    def is_false(self, found: Finding, source: Source) -> bool:
        if found.rule == "F401":
            return self._is_wanted(found, source)
        if found.rule == "B018":
            return _may_be_for_its_effect(found, source)
        line = source.lines[(found.line or 1) - 1] if found.rule in ("S301", "N802") else ""
        # What has just been pickled can be trusted, and a method's name may be its base's choice.
        return ".dumps(" in line if found.rule == "S301" else line[:1].isspace()

    def _is_wanted(self, found: Finding, source: Source) -> bool:
        """Whether an unused import is there for other modules, or tests for a package."""
        module = PurePosixPath(source.file or "").stem
        words = re.findall(r"\w+", source.lines[(found.line or 1) - 1][(found.column or 1) - 1 :])
        names = {name_in(found).rpartition(".")[2], *words[:1], "*"}
        is_taken = any((module, name) in self._passed_on for name in names)
        is_old_name = "DeprecationWarning" in source.code and "def " not in source.code
        return module == "__init__" or is_taken or is_old_name or _is_within(ast.Try, found, source)


def _may_be_for_its_effect(found: Finding, source: Source) -> bool:
    """Whether an unused expression may be on purpose: it reads a property, or is meant to raise."""
    here = (n.value for n in source._nodes if type(n) is ast.Expr and n.lineno == found.line)
    for expression in here:
        match expression:
            case ast.Attribute() | ast.BinOp(op=ast.Div() | ast.FloorDiv(), right=ast.Constant(0)):
                return True
    return _is_within(ast.Try, found, source) or _is_within(ast.With, found, source)


def _is_within(kind: type, found: Finding, source: Source) -> bool:
    blocks: Iterator[Any] = (node for node in source._nodes if type(node) is kind)
    return any(each.lineno <= (found.line or 0) <= each.end_lineno for each in blocks)
