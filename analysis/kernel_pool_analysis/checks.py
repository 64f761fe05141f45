"""What reviews and hooks share: our own checks of a source, and the tidying of all findings."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernel_pool import Finding
from kernel_pool.sdk import Secret, mask

from .documents import Document
from .source import Source, finding, place_in
from .tools.programs import ToolFailed, missing

log = logging.getLogger("kernel_pool")

_EXCUSE = re.compile(
    r"(?:#|//|--)\s*(?:noqa\b(?::\s*([\w-]+(?:[,\s]+[\w-]+)*))?|kpool: ignore\b(?:\[([^]]*)\])?)",
    re.IGNORECASE,
)
_MAX_MESSAGE = 400
# A message that reads like SQL, and a query whose one computed part is a row of placeholders.
_NO_INJECTION = re.compile(
    r"""^\s*(print|input|raise \w+|log\w*\.\w+)\(f?["']"""
    r"""|^[^{]*\{[^{}]*["'](\?|%s)["'][^{}]*\}[^{]*$"""
)


def attempt(check: Callable[[], Iterable[Finding]], source: Source | None = None) -> list[Finding]:
    """A check that cannot be made is a finding. With a `source`, the places are in that."""
    try:
        return source._located(check()) if source else [*check()]
    except ToolFailed as error:
        return [error.as_finding()]
    except ModuleNotFoundError as error:
        return [missing(str(error.name)).as_finding()]
    except RecursionError:
        message = "it is nested too deeply to check; split its longest expression"
        found = [finding("syntax", "unreadable", "error", message)]
        return source._located(found) if source else found
    except Exception as error:  # one odd file must not cost the findings of all others
        log.debug("a check broke", exc_info=True)
        found = [ToolFailed(f"a check of kpool's own broke: {error!r:.200}").as_finding()]
        return source._located(found) if source else found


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


def secrets_in(document: Document) -> list[Finding]:
    return [
        _of_secret(each, file=document.file, cell=cell, **place_in(text, each.start))
        for cell, text in document.texts.items()
        for each in document.found_secrets[cell]
    ]


def _of_secret(secret: Secret, **place: Any) -> Finding:
    """It does not hold the value."""
    advice = "read it from a variable, and replace it if this has been shared"
    message = f"{'this is' if secret.is_sure else 'this looks like'} {secret.kind}"
    severity = "error" if secret.is_sure else "warning"
    return finding("security", "secret", severity, message, advice, **place)


def is_excused(found: Finding, line: str) -> bool:
    """By a comment, in any of the languages. ruff objects to a `noqa` of rules that it lacks."""
    lists = ("".join(each) for each in _EXCUSE.findall(line) if found.category != "tool")
    return any(not listed or found.rule in re.split(r"[,\s]+", listed) for listed in lists)


def is_timed(found: Finding, document: Document) -> bool:
    """An expression is not useless after `%timeit`."""
    return found.rule in ("B015", "B018", "E702") and (
        bool(re.match(r"\s*([\w., ]+=\s*)?%", document.line(found)))
        or document.texts[found.cell].lstrip().startswith("%%timeit")
    )


def is_ignored(found: Finding, ignore: Sequence[str]) -> bool:
    return found.category != "tool" and (found.rule in ignore or found.category in ignore)


def tidied(findings: Iterable[Finding], documents: Sequence[Document]) -> list[Finding]:
    """Each once, in the order of the code, and with no secret that a tool has quoted."""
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
