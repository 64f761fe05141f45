"""What `kpool evolve` and `kpool repo` both say of a modification."""

from typing import Any

from ..changes.modification import Modification
from ..changes.workspace import Approve, NotApplied, Workspace
from ..verifier import Verdict

_MARKS = {True: "ok", False: "FAILED", None: "not checked"}


def about(found: Modification) -> dict[str, Any]:
    names = ("id", "description", "files", "diff", "level", "scope", "verdict")
    return {name: getattr(found, name) for name in names}


def checklist(verdict: Verdict) -> str:
    lines = (
        f"{e.kind:9} {_MARKS[e.passed]}{f': {e.detail}' * bool(e.detail)}" for e in verdict.evidence
    )
    return "\n".join([*lines, verdict.summary if verdict.ok else "Refused."])


def refusal(error: NotApplied) -> str:
    """The checks, and if all of them passed, the approval that was lacking."""
    return checklist(error.verdict) + f"\n{error}" * error.verdict.ok


def applied(
    space: Workspace, found: Modification, approve: Approve, **terms: Any
) -> tuple[dict[str, Any], str]:
    """Applies it if it may, and gives what to print as JSON and as text."""
    try:
        version = space.apply(found, approve=approve, **terms)
    except NotApplied as error:
        result = {"applied": False, "version": None, "validation": error.verdict}
        return result | {"message": str(error)}, f"{refusal(error)}\nNothing is changed."
    verdict = space.proposal(found.id).verdict or Verdict()
    message = f"Applied as version {version.id}; `kpool evolve rollback` undoes it."
    result = {"applied": True, "version": version, "validation": verdict, "message": message}
    return result, f"{checklist(verdict)}\n{message}"
