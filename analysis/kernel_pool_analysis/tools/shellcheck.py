"""ShellCheck, for bash."""

import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

from kernel_pool import Finding
from kernel_pool.hooks import Edit, Fix

from ..source import Severity, Source, finding
from . import programs

# Files that it does not follow, what our own rule has, and two that are mostly false.
_NEVER = "1090,1091,2114,2115,2016,2317"
_NOT_FOR_CELLS = "2034,2164"  # a later cell may use a variable, and `|| exit` would end the kernel
_UNSET, _OTHER_SHELL = 2154, 1071
_CANNOT_PARSE = {1009, 1072, 1073}
_SEVERITIES: dict[str, Severity] = {"error": "error", "warning": "warning"}


def check(source: Source, folder: Path | None, known: Container[str]) -> list[Finding]:
    """Lint bash with the `.shellcheckrc` found from `folder`. `known` variables count as set."""
    if not (program := shutil.which("shellcheck")):
        raise programs.ToolFailed(
            "shellcheck is missing, so bash is not linted; install it with apt, brew or conda"
        )
    excluded = f"{_NEVER},{_NOT_FOR_CELLS}" if source.is_cell else _NEVER
    flags = ["--format=json1", f"--exclude={excluded}", *([] if folder else ["--norc"])]
    flags += ["--shell=bash"] if source.is_cell or not source.code.startswith("#!") else []
    output = programs.run("shellcheck", [program, *flags, "-"], folder, source.code)
    with programs.answer("shellcheck", output) as report:
        items = report["comments"]
        if any(each["code"] == _OTHER_SHELL for each in items):
            message = "it is for a shell that ShellCheck does not know, so it is not linted"
            return source._located([finding("syntax", "not-checked", "info", message)])
        if broken := [each for each in items if each["code"] in _CANNOT_PARSE]:
            return source._located([_syntax_error(items, broken)])
        kept = (e for e in items if e["code"] != _UNSET or e["message"].split()[0] not in known)
        return source._located(map(_finding, kept))


def _syntax_error(items: list[dict[str, Any]], broken: list[dict[str, Any]]) -> Finding:
    """ShellCheck reports a syntax error in several comments. Keep the most specific."""
    causes = [e for e in items if e["level"] == "error" and e["code"] not in _CANNOT_PARSE]
    best = (causes or sorted(broken, key=lambda each: -each["code"]))[0]
    changes = {"rule": "syntax-error", "category": "syntax", "severity": "error"}
    return _finding(best).model_copy(update=changes)


def _finding(item: dict[str, Any]) -> Finding:
    edits = [
        Edit(
            line=each["line"],
            column=each["column"],
            end_line=each["endLine"],
            end_column=each["endColumn"],
            text=each["replacement"],
        )
        for each in (item["fix"] or {}).get("replacements", ())
    ]
    severity = "warning" if item["code"] == 2086 else _SEVERITIES.get(item["level"], "info")
    category = "style" if severity == "info" else "correctness"
    return Finding(
        rule=f"SC{item['code']}",
        message=item["message"],
        severity=severity,
        category="syntax" if item["code"] < 2000 else category,
        line=item["line"],
        column=item["column"],
        fix=Fix(message=item["message"], edits=edits) if edits else None,
    )
