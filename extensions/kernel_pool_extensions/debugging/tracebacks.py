"""Reads an error as people paste it: from Python, IPython, pytest, Deno, Node, bash or DuckDB."""

import re
from dataclasses import dataclass

from kernel_pool import InvalidRequest
from kernel_pool.sdk.text import without_colour

from .failures import Failure, Scene

MAX_SIZE = 1 << 20

_PYTHON_FRAME = re.compile(
    r'^\W*File "(?P<file>[^"\n]+)", line (?P<line>\d{1,9}).*(?:\n\W?    +(?P<source>\S.*))?'
    r"|^ *(?:File (?P<file2>\S+?):|Cell In ?\[\d+\], line )(?P<line2>\d{1,9})\b"
    r"|^(?P<file3>\S+\.py):(?P<line3>\d{1,9}): ",
    re.MULTILINE,
)
_EXCEPTION = re.compile(
    r"^(?:E +|error: )?(?:Uncaught (?:\(in promise\) )?)?(?:[a-z_]\w*\.)*"
    r"([A-Z]\w*)(?: \[\w+\])?(?:: (.*))?$",
    re.MULTILINE,
)
_IS_AN_ERROR = re.compile(r"(Error|Exception|Interrupt|Exit|Iteration|NotFound)$")
_SCRIPT_FRAME = re.compile(
    r"^\s+at (?:.*?\()?(?:file://)?([^\s()]+):(\d{1,9}):\d+\)?$", re.MULTILINE
)
_SHELL = re.compile(r"^(\S+): line (\d{1,9}): (.+)|^-?(?:ba)?sh: (.+)", re.MULTILINE)
_SQL = re.compile(
    r"\b(Binder|Catalog|Parser|Conversion|Constraint|Invalid ?Input|Out ?[Oo]f ?Range|IO)"
    r"(?: Error|Exception): ((?s:.{1,2000}))"
)
_LIBRARY = re.compile(r"-packages/|/lib/python\d|\\Lib\\|^<frozen|node_modules|^(ext|node|https):")


@dataclass(frozen=True)
class Pasted:
    failure: Failure
    file: str | None = None
    source: str = ""


def read(text: str) -> Pasted:
    if len(text) > MAX_SIZE:
        raise InvalidRequest(f"the traceback is over {MAX_SIZE >> 20} MB; give only its end")
    lines = without_colour(text).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
    margin = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
    text = "\n".join(line[margin:2000].rstrip() for line in lines)
    is_python = bool(_PYTHON_FRAME.search(text))
    found = (not is_python and (_sql(text) or _bash(text))) or _with_frames(text, is_python)
    if not found:
        raise InvalidRequest(
            "no error was found in that text; paste the whole traceback, down to its last line"
        )
    return found


def _with_frames(text: str, is_python: bool) -> Pasted | None:
    named = [each for each in _EXCEPTION.finditer(text) if _IS_AN_ERROR.search(each[1])]
    named = named or [each for each in _EXCEPTION.finditer(text) if is_python and each[2]]
    if not named and is_python and (failed := re.search(r"^E +(assert .*)", text, re.MULTILINE)):
        return _python(text, "AssertionError", failed[1])
    if not named:
        return None
    frames = _SCRIPT_FRAME.findall(text)
    is_script = re.search(r"Uncaught|ReferenceError|Cannot read prop|is not a function", text)
    if is_python or not (frames or is_script):
        return _python(text, named[-1][1], named[-1][2] or "")
    return _script(text, named[0][1], named[0][2] or "", frames)


def _script(text: str, kind: str, message: str, frames: list[tuple[str, str]]) -> Pasted:
    own = [each for each in frames if not _LIBRARY.search(each[0])]
    file, line = own[0] if own else (None, 0)
    quoted = re.search(r"^(.*\S.*)\n\s*\^+$", text, re.MULTILINE)
    failure = Failure("deno", kind, message, int(line) or None)
    return Pasted(failure, file, quoted[1].strip() if quoted else "")


def _python(text: str, kind: str, message: str) -> Pasted:
    places = []
    for each in _PYTHON_FRAME.finditer(text):
        file = each["file"] or each["file2"] or each["file3"]
        line = int(each["line"] or each["line2"] or each["line3"])
        marked = re.search(rf"^-*> *{line} (.*)", text[each.end() :][:5000], re.MULTILINE)
        places.append((file, line, each["source"] or (marked[1] if marked else "")))
    own = [each for each in places if not _LIBRARY.search(each[0] or "")]
    file, line, source = (own or places or [(None, None, "")])[-1]
    source = source or "".join(re.findall(r"^>\s+(.*)", text, re.MULTILINE)[-1:])
    # As pytest shows a function's arguments and, with -l, its variables.
    values = dict(re.findall(r"^(\w+) += (.{1,200})$", text, re.MULTILINE)[-12:])
    empty = [name for name, value in values.items() if value in ("[]", "()", "{}", "''")]
    scene = Scene(values=values, empty=empty)
    return Pasted(Failure("python", kind, message, line, scene), file, source.strip())


def _bash(text: str) -> Pasted | None:
    if not (found := _SHELL.search(text)):
        return None
    message = found[3] or found[4]
    kind = "SyntaxError" if re.match(r"syntax error|unexpected EOF", message) else "ShellError"
    return Pasted(Failure("bash", kind, message, int(found[2] or 0) or None), found[1])


def _sql(text: str) -> Pasted | None:
    if not (found := _SQL.search(text)):
        return None
    quoted = re.search(r"^LINE (\d{1,9}): (.*)", found[2], re.MULTILINE)
    kind = found[1].replace(" of ", "Of").replace(" ", "") + "Exception"
    failure = Failure("sql", kind, found[2].strip(), quoted and int(quoted[1]))
    return Pasted(failure, None, quoted[2] if quoted else "")
