"""`deno lint`, for JavaScript and TypeScript.

It works on copies and with no configuration, since a `deno.json` can name plugins to run.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernel_pool import Finding

from ..source import JAVASCRIPT, Source, above, finding
from . import programs

# They are about Deno's own conventions, and much of what is reviewed is for Node or a browser.
_NEVER = "no-window no-window-prefix no-sloppy-imports no-unversioned-import ban-unused-ignore"
_NEVER += " require-await"
_STYLE = {
    *"no-var prefer-const no-explicit-any no-inner-declarations no-empty".split(),
    *["no-this-alias", "no-namespace", "no-prototype-builtins", "no-case-declarations"],
    *["no-extra-boolean-cast", "no-control-regex", "no-regex-spaces", "no-empty-interface"],
}
_ERRORS = {"no-const-assign", "no-import-assign", "no-obj-calls", "no-this-before-super"}
_OF_LATER_CELLS = ("no-unused-vars", "prefer-const", "no-var")
_SCOPES = ("statement_block", "formal_parameters", "arrow_function", "class_body")


def check(sources: Sequence[Source], undefined: bool = False) -> list[Finding]:
    try:
        from deno import find_deno_bin

        program = find_deno_bin()
    except (ImportError, FileNotFoundError):
        raise programs.missing("deno") from None
    named = {f"{index}{_ending(source)}": source for index, source in enumerate(sources)}
    with tempfile.TemporaryDirectory(prefix="kpool-") as folder:
        for name, source in named.items():
            Path(folder, name).write_text(source.code, "utf-8")
        excluded = f"--rules-exclude={','.join(_NEVER.split())}"
        command = [program, "lint", "--no-config", "--json", excluded, "."]
        command[2:2] = ["--rules-include=no-undef"] if undefined else []
        variables = {"DENO_DIR": f"{folder}/.cache", "DENO_NO_UPDATE_CHECK": "1"}
        output = programs.run("deno lint", command, folder, "", (0, 1), "", **variables)
    found = []
    with programs.answer("deno lint", output) as report:
        for item in report["errors"]:
            source = named[Path(item["file_path"]).name]
            if not _is_an_object(source):
                found += source._located([_syntax_error(item["message"])])
        for item in report["diagnostics"]:
            source = named[Path(item["filename"]).name]
            if not _depends_on_later_cells(item, source):
                found += source._located([_finding(item)])
    return found


def _is_an_object(source: Source) -> bool:
    """Whether a cell is like `{a: 1}`, which is a value to the kernel and a block to the linter."""
    code = source.code.strip()
    return source.is_cell and code[:1] + code[-1:] == "{}" and not source.tree.has_error


def _ending(source: Source) -> str:
    name = (source.file or "").lower()
    return ".jsx" if name.endswith(JAVASCRIPT) else ".tsx" if name.endswith(".tsx") else ".ts"


def _depends_on_later_cells(item: dict[str, Any], source: Source) -> bool:
    if not source.is_cell or item["code"] not in _OF_LATER_CELLS:
        return False
    start = item["range"]["start"]["bytePos"]
    node = source.tree.descendant_for_byte_range(start, start + 1)
    return not any(each.type in _SCOPES for each in above(node))


def _syntax_error(text: str) -> Finding:
    at = re.search(r":(\d+):(\d+)\s*$", text)
    place = {"line": int(at[1]), "column": int(at[2])} if at else {}
    message = text.partition("\n")[0].removeprefix("SyntaxError: ").partition(" at file:")[0]
    return finding("syntax", "syntax-error", "error", message, **place)


def _finding(item: dict[str, Any]) -> Finding:
    rule, start = item["code"], item["range"]["start"]
    is_style = rule in _STYLE or rule.startswith(("ban-", "prefer-", "jsx-"))
    severity = "info" if is_style else "error" if rule in _ERRORS else "warning"
    is_dead = rule in ("no-unused-vars", "no-unreachable", "no-unused-labels")
    category = "style" if is_style else "dead-code" if is_dead else "correctness"
    place = {"line": start["line"], "column": start["col"] + 1}
    return finding(category, rule, severity, item["message"], item["hint"] or "", **place)
