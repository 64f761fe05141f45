"""A review as SARIF 2.1.0, for code scanning in GitHub and others."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kernel_pool import Finding
from kernel_pool.hooks import Edit

from ..documents import Document
from ..project.baseline import fingerprint
from ..project.results import Review

_LEVELS = {"info": "note", "warning": "warning", "error": "error"}


def render(review: Review) -> str:
    root = Path(review.root)
    results = [each for each in review.findings if _is_a_result(each)]
    rules = {each.rule: each.category for each in results}
    indexes = {rule: index for index, rule in enumerate(rules)}
    failures = [each for each in review.findings if not _is_a_result(each)]
    driver = {
        "name": "kpool",
        "version": version("kernel-pool"),
        "rules": [
            {"id": rule, "properties": {"tags": [str(kind)]}} for rule, kind in rules.items()
        ],
    }
    notices = [{"level": "error", "message": {"text": each.message}} for each in failures]
    run = {
        "tool": {"driver": driver},
        "invocations": [
            {"executionSuccessful": not failures, "toolExecutionNotifications": notices}
        ],
        "originalUriBaseIds": {"%SRCROOT%": {"uri": root.as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [
            {"ruleIndex": indexes[each.rule], **_result(each, review._documents[each.file], root)}
            for each in results
        ],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _is_a_result(finding: Finding) -> bool:
    """Whether a finding is about a file, and not about a check that could not be made."""
    return bool(finding.file) and finding.category != "tool"


def _result(finding: Finding, document: Document, root: Path) -> dict[str, Any]:
    """One SARIF result. SARIF cannot point into a cell, so that place goes in the message."""
    name = os.path.relpath(document.path or "", root).replace(os.sep, "/")
    artifact = {"uri": quote(os.fsencode(name)), "uriBaseId": "%SRCROOT%"}
    text, fix = finding.message, finding.fix
    region = {"startLine": finding.line or 1, "startColumn": finding.column or 1}
    result: dict[str, Any] = {"ruleId": finding.rule, "level": _LEVELS[finding.severity]}
    if finding.cell:
        text = f"cell {finding.cell}{f', line {finding.line}' if finding.line else ''}: {text}"
        result["properties"] = finding.model_dump(include={"cell", "line", "column"})
        region = {"startLine": 1}
    if fix and fix.edits and not finding.cell:
        change = {"artifactLocation": artifact, "replacements": [*map(_replacement, fix.edits)]}
        result["fixes"] = [{"description": {"text": fix.message}, "artifactChanges": [change]}]
    elif fix:
        text = f"{text.rstrip('.')}. Fix: {fix.message}"
    return result | {
        "message": {"text": text},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
        "partialFingerprints": {"kpool/v1": fingerprint(finding, document)},
    }


def _replacement(edit: Edit) -> dict[str, Any]:
    region = {"startLine": edit.line, "startColumn": edit.column}
    region |= {"endLine": edit.end_line, "endColumn": edit.end_column}
    return {"deletedRegion": region, "insertedContent": {"text": edit.text}}
