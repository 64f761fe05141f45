"""The hook `lint`."""

import functools
import json
import re
from collections.abc import Iterator, Sequence

from kernel_pool import Result
from kernel_pool.hooks import Cell, Finding
from kernel_pool.sdk import in_thread, run_hidden

from .. import checks, magics, names, notebooks
from ..documents import Document
from ..notebooks import name_in
from ..source import Source
from ..tools import ruff
from .base import Checker, first_part

_ASK = (  # it relies on no name that the user may have given another meaning
    "(lambda b: b.print(*[n for n in {} if n in b.globals() or b.hasattr(b, n)]))"
    "(__import__('builtins'))"
)
_ASK_SECONDS, _MAX_ASKED = 5, 200


class Lint(Checker):
    """Finds mistakes in each cell, knowing what the cells before it have defined."""

    name = "lint"

    async def check(self, cell: Cell, document: Document) -> list[Finding]:
        known: frozenset[str] = cell.memory.get(self.name, frozenset())
        found = await in_thread(_lint, document, known, cell.later)
        undefined = {name_in(each) for each in found if each.rule == "F821"}
        if not undefined or document.language != "python":
            return found
        # They may have come by `Session.set`, `%run`, `import *` or a cell that failed half way.
        present = await _among_the_variables(cell, undefined)
        cell.memory[self.name] = known | present
        own = document.own[0]
        absent = (each for each in found if each.rule != "F821" or name_in(each) not in present)
        return [*filter(None, (_given_later_cells(each, own, cell.later) for each in absent))]

    async def after_cell(self, cell: Cell, result: Result) -> None:
        parts = first_part(cell)
        if parts is None or result.status == "rejected":
            return
        source, known = parts.sources[0], cell.memory.get(self.name, frozenset())
        if source.language == "python":
            known = frozenset() if parts.forgets else known - names.deleted(source)
            is_kept = result.ok and not result.state_lost and "%timeit" not in cell.code
            cell.memory[self.name] = known.union(names.defined(source)) if is_kept else known
        elif source.language == "bash" and not (result.state_lost or result.rolled_back):
            cell.memory[self.name] = known | names.left_by(source)

    def on_close(self) -> None:
        ruff.SERVER.close()


def _lint(document: Document, known: frozenset[str], later: Sequence[str] | None) -> list[Finding]:
    found = []
    for source in (each for each in document.sources if not each._is_fragment):
        found += checks.attempt(functools.partial(checks.custom_rules, source), source)
        if source.language != "python":
            kept = known if document.language == "bash" else frozenset()
            found += checks.attempt(functools.partial(_other, source, kept))
        elif source is document.sources[0]:
            is_open = document.parts[None].defines_anything or names.defines_anything(source)
            check = functools.partial(_in_session, source, None if is_open else known, later)
            found += [f for f in checks.attempt(check, source) if not checks.is_timed(f, document)]
        else:
            found += checks.attempt(functools.partial(_python, source), source)
    # What is a matter of taste is left to a review.
    return [
        each
        for each in found
        if each.severity != "info" or each.category not in ("style", "correctness")
    ]


def _other(source: Source, known: frozenset[str]) -> list[Finding]:
    if source.language == "sql":
        from .. import sql

        return source._located(sql.check(source))
    from ..tools import deno, shellcheck

    return (
        deno.check([source]) if source.language == "deno" else shellcheck.check(source, None, known)
    )


def _python(source: Source) -> list[Finding]:
    found = [each for each in ruff.SERVER.check(source.code) if each.category != "security"]
    errors = checks.python_syntax(source, found)
    return errors if errors and errors[0].rule == "syntax-error" else found


def _in_session(
    source: Source, known: frozenset[str] | None, later: Sequence[str] | None
) -> Iterator[Finding]:
    """Lint a cell, given its session's names. If `known` is None, no name counts as undefined."""
    last = source.tree.body[-1].lineno if source.tree and source.tree.body else 0
    for each in _python(source):
        name, line = name_in(each), each.line or 0
        if each.rule == "F821":
            is_false = known is None or name in known or notebooks.is_of_ipython(name)
        elif each.rule == "F401" and not names.is_deferred(source, line):
            is_false = later is None or _is_used_later(source, each, later)
        else:  # the last expression is shown
            is_false = each.rule in ("B015", "B018") and line == last
        if not is_false:
            yield each


def _is_used_later(source: Source, found: Finding, later: Sequence[str]) -> bool:
    aliases = (node for node in source._nodes if type(node).__name__ == "alias")
    here = [
        names.bound_by(node)
        for node in aliases
        if node.lineno == found.line and node.col_offset < (found.column or 0)
    ]
    if not here or not (name := here[-1]):
        return True
    word = re.compile(rf"\b{re.escape(name)}\b", re.IGNORECASE)
    for parts in (magics.split(code, "python") for code in later if word.search(code)):
        then = parts.sources[0]
        if then.tree is None or name in names.used(then) or name.lower() in parts.tables:
            return True
    return False


def _given_later_cells(
    found: Finding, source: Source, later: Sequence[str] | None
) -> Finding | None:
    """Adjust a finding of an undefined name, which a later cell may define in time."""
    if found.rule != "F821":
        return found
    name, is_deferred = name_in(found), names.is_deferred(source, found.line or 0)
    if later is None:
        changes = {"severity": "warning", "message": f"`{name}` is not defined yet"}
        return found.model_copy(update=changes) if is_deferred else found
    coming = (magics.split(code, "python").sources[0] for code in later if name in code)
    if any(name in names.defined(each) for each in coming):
        return None if is_deferred else notebooks.used_above(found, "a later cell")
    return found


async def _among_the_variables(cell: Cell, wanted: set[str]) -> set[str]:
    asked = sorted(wanted)[:_MAX_ASKED]
    code = _ASK.format(json.dumps(asked, ensure_ascii=False))
    result = await run_hidden(cell.session, code, timeout=_ASK_SECONDS, internal=True)
    return wanted.intersection(result.stdout.split()) | wanted.difference(asked)
