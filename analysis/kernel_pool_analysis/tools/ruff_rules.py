"""Which of ruff's rules are used where a project chooses none, and how much each matters."""

from kernel_pool import Finding
from kernel_pool.hooks import Fix

from ..source import Severity

FAULTS = (
    "F E9 E711 E712 E721 E722 W605 PLE PLW0129 PLW0133 PLW0177 PLW0711 PLW1501 B002 "
    "B004 B006 B012 B015 B016 B018 B021 B022 B023 B025 B029 B030 B032 B033 B035"
).split()
STYLE = "E401 E501 E701 E702 E713 E714 E731 E741 N801 N802 D101 D103".split()
NEVER = ["F405", "PLE0604", "PLE0605"]
"""They are mostly false: every name after `import *`, and an `__all__` that is computed."""
LINE_LENGTH = 120
TARGET = "py314"

SECURITY: dict[str, Severity] = {
    **dict.fromkeys(["S102", "S307", "S506", "S602", "S605", "S608"], "error"),
    **dict.fromkeys("S103 S201 S202 S301 S302 S304 S305 S306 S312 S323 S501".split(), "warning"),
    **dict.fromkeys("S502 S503 S505 S507 S609 S610 S611 S612 S701".split(), "warning"),
    **dict.fromkeys(["S303", "S314", "S324"], "info"),
}
"""Not those that a plain `assert`, `random` or `subprocess.run` sets off. Secrets have our rule."""

_ERRORS = ("invalid-syntax", "E9", "F404", "F407", "F50", "F52", "F62", "F7", "F82", "PLE")
_LESSER = ("F403", "F504", "F522", "F523", "F541", "PLE25", "E711", "E712", "E721")
_CATEGORIES = {
    "syntax": ("invalid-syntax", "E9", "F404", "F407", "F62", "F7"),
    "dead-code": ("F401", "F811", "F841", "F842", "ARG", "ERA", "B018"),
    "complexity": ("C90", "PLR09"),
    "documentation": ("D1", "D2", "D3", "D4", "DOC"),
    "types": ("ANN",),
    "correctness": ("F5", "F6", "F8", "B0", "B9", "PLE", "PLW", "ASYNC", "E722", "W605"),
}


def as_finding(
    rule: str, message: str, line: int, column: int, fix: Fix | None, chosen: bool
) -> Finding:
    """A rule that a project has `chosen` is at least a warning."""
    severity: Severity
    if rule[0] == "S" and rule[1:].isdigit():
        category, severity = "security", SECURITY.get(rule, "warning")
        if "seems safe" in message:  # the command is written out, and our bash rules have read it
            severity = "info"
    else:
        matching = (name for name, prefixes in _CATEGORIES.items() if rule.startswith(prefixes))
        category, is_lesser = next(matching, "style"), rule.startswith(_LESSER)
        severity = "error" if rule.startswith(_ERRORS) and not is_lesser else "warning"
        if not chosen and (rule in STYLE or rule in ("F403", "F541", "B023")):
            severity = "info"
    rule = "syntax-error" if rule == "invalid-syntax" else rule
    about = {"line": line, "column": column, "category": category, "fix": fix}
    return Finding(rule=rule, message=message, severity=severity, **about)
