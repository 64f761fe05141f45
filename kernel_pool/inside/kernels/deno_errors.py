"""Finds the line of a Deno error. Deno's kernel reports lines of the code that it generated."""

from __future__ import annotations

import base64
import json
import os
import re
import string
import subprocess
import tempfile
from collections.abc import Iterator

from ..isolation import Isolation

_FRAME = re.compile(r"^\s+at (?:async )?(?:(?:new )?(\S+) \()?<anonymous>:(\d+):\d+\)?$")
_BASE64 = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
# The kernel keeps unused imports, so they must take up their lines here too.
_SETTINGS = {"compilerOptions": {"verbatimModuleSyntax": True}}


class Tool:
    """Deno's command line, confined like its kernel."""

    def __init__(self, deno: str, env: dict[str, str], isolation: Isolation) -> None:
        self._deno = deno
        self._env = {**os.environ, **env}
        self._isolation = isolation

    def syntax_error(self, code: str) -> tuple[str, int] | None:
        try:
            message = json.loads(self._run(code, "lint", "--json"))["errors"][0]["message"]
        except (ValueError, LookupError):
            return None
        where = re.search(r"cell\.ts:(\d+):\d+", message)
        text = message.splitlines()[0].removeprefix("SyntaxError: ")
        return text, int(where[1]) if where else 1

    def failing_line(self, code: str, traceback: list[str]) -> int | None:
        """The deepest line of this cell in a stack trace."""
        # All cells are "<anonymous>", so a function counts only if this cell defines its name.
        found = [match.groups() for line in traceback if (match := _FRAME.match(line))]
        ours = [int(line) for name, line in found if name and _defines(code, name)]
        ours += [int(line) for name, line in found[-1:] if not name]
        if not ours:
            return None
        generated = self._run(code, "transpile", "--source-map", "inline")
        try:
            mappings = json.loads(base64.b64decode(generated.rpartition("base64,")[2]))["mappings"]
            return list(_source_lines(mappings))[ours[0] - 1]
        except (ValueError, LookupError):
            return None

    def _run(self, code: str, *arguments: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (("cell.ts", code), ("deno.json", json.dumps(_SETTINGS))):
                with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
                    file.write(text)
            return subprocess.run(
                [self._deno, *arguments, "cell.ts"],
                cwd=folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                preexec_fn=self._isolation.confine_kernel,
            ).stdout.decode(errors="replace")


def _defines(code: str, qualified: str) -> bool:
    name = re.escape(qualified.rpartition(".")[2])
    forms = rf"(function\*?|class|const|let|var)\s+{name}\b|^\s*(async\s+)?{name}\(.*\{{"
    return bool(re.search(forms, code, re.MULTILINE))


def _source_lines(mappings: str) -> Iterator[int]:
    """For each generated line of a source map, the source line where its last piece came from."""
    line = 1
    for group in mappings.split(";"):
        for segment in group.split(","):
            fields = list(_variable_length_numbers(segment))
            if len(fields) >= 4:
                line += fields[2]
        yield line


def _variable_length_numbers(segment: str) -> Iterator[int]:
    value = shift = 0
    for digit in map(_BASE64.index, segment):
        value |= (digit & 31) << shift
        shift += 5
        if not digit & 32:
            yield -(value >> 1) if value & 1 else value >> 1
            value = shift = 0
