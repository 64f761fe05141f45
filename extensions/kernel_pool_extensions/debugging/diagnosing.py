"""Puts the likely cause of a failure into words, and reads tracebacks that people paste."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import mask
from kernel_pool.sdk.text import inert

from .failures import Failure, FailureState
from .proposals import names, syntax_errors
from .results import Diagnosis

_LISTED = 8
# The first whose pattern is found in "kind: message". It may use the pattern's groups.
_CAUSES = [
    (r"^timeout", "it does not end: look for a loop whose condition never changes, or a wait"),
    (r"^out_of_memory|^MemoryError", "it holds more than the memory limit, or grows without end"),
    (r"^[Cc]rashed", "its process was ended, by an exit call, a signal or native code"),
    (
        r"RecursionError|Maximum call stack",
        "a base case is missing, or the calls get no nearer to it",
    ),
    (r"ZeroDivisionError|[Dd]ivision by (0|zero)", "the divisor is 0"),
    (
        r"^IndexError|out of (range|bounds)",
        "the index is past the last item: check the bounds for one too many",
    ),
    (r"NoneType", "a value is None: a function may lack a `return`, or a search found nothing"),
    (r"properties of (undefined|null) \(reading '(.+?)'", r"the value before `.\2` is \1"),
    (
        r"operand type\(s\) for (\S+).*: '(\w+)' and '(\w+)'",
        r"`\1` cannot combine \2 and \3: convert one of them",
    ),
    (r"between instances of '(\w+)' and '(\w+)'", r"\1 is compared with \2: convert one of them"),
    (r'concatenate (\w+) \(not "(\w+)"', r"`+` cannot combine \1 and \2: convert one of them"),
    (
        r"'(\w+)' object is not callable",
        r"a name holds a value of type \1: it may hide a function, or an operator is missing",
    ),
    (
        r"'(\w+)' object is not (subscriptable|iterable)",
        r"a value of type \1 is used as a collection",
    ),
    (
        r"missing \d+ required|takes (from )?\d+ .*argument",
        "the call's arguments do not match the function's parameters",
    ),
    (r"values to unpack", "the number of names differs from the number of values"),
    (
        r"invalid literal|(?i:could not convert)|ConversionException|does not match format",
        "a value is not in the form that the conversion needs: clean it first",
    ),
    (
        r"changed size during iteration",
        "a collection is changed inside the loop over it: loop over a copy",
    ),
    (
        r"^UnboundLocalError|before initialization",
        "the variable is read on a path that has not yet assigned it",
    ),
    (r"Assignment to constant", "a `const` is assigned again: declare it with `let`"),
    (r"^Unicode\w+Error", "the text is in another encoding than the one that was assumed"),
    (r"JSONDecodeError|not valid JSON", "the text is not JSON: it may be empty, or an error page"),
    (
        r"must appear in the GROUP BY",
        "a column is selected beside an aggregate, but is not grouped by",
    ),
    (r"[Aa]mbiguous reference", "several tables have that column: put the table's name before it"),
    (r"^ConstraintException", "a row breaks a constraint of its table"),
    (r"No function matches|Cannot (compare|mix) values", "a value has the wrong type: cast it"),
    (r"already exists", "an earlier run has made it: use CREATE OR REPLACE, or another name"),
    (
        r"operator expected|too many arguments",
        "a variable in the test is empty or has spaces: quote it",
    ),
    (
        r"Permission denied|Read-only file system",
        "the file is closed to it, by its mode or by the sandbox's policy",
    ),
    (r"(?i)network is unreachable|name resolution|fetch failed", "the network is closed to it"),
    (r"^Assertion|^Failed|^TestsFailed", "it runs, but a result is not the one that is expected"),
    (r"^KeyError: (.{1,80})", r"the key \1 is not there"),
    (r"^ExitStatus: .*\(status \d+\)", "a command failed, for the reason that it gave"),
    (r"^(ExitStatus|SystemExit)", "it ended with a status other than 0"),
]


def diagnosis_of(
    code: str, failure: Failure, secrets: Sequence[str] = (), **place: Any
) -> Diagnosis:
    """Describe a failure and its likely cause, with the secrets masked."""
    lines, line = mask(code, secrets).split("\n"), failure.line
    if failure.is_syntax and not line and code:
        line = (syntax_errors.first_error(code, failure.language) or (None,))[0]
    line = min(line, len(lines)) if line and code else line
    cause = _cause(code, failure)
    if failure.state.place:
        cause += f" (it was raised in {failure.state.place})"
    return Diagnosis(
        language=failure.language,
        kind="SyntaxError" if failure.message == "Execution failed" else failure.kind,
        message=mask(failure.message, secrets),
        line=line,
        source=lines[line - 1].strip()[:300] if line and code else "",
        test=failure.test,
        values=failure.state.values,
        cause=mask(cause, secrets),
        **place,
    )


def _cause(code: str, failure: Failure) -> str:
    if code and (correction := next(syntax_errors.propose(code, failure), None)):
        return f"a syntax error; the code parses with this change: {correction.why}"
    if failure.is_syntax:
        return "it cannot be parsed: look at this line, and at the end of the one above"
    if found := names.missing(code, failure):
        return _cause_of_missing(code, failure, found)
    text = f"{failure.kind}: {failure.message}"
    is_about_items = re.search(r"ZeroDivision|IndexError|Statistics|empty|undefined", text)
    if is_about_items and failure.state.empty:
        return f"`{failure.state.empty[0]}` is empty, and nothing guards against that"
    if re.search(r"empty (sequence|array|list|set|deque)|is empty", text):
        return "a collection is empty, and nothing guards against that"
    for pattern, cause in _CAUSES:
        if match := re.search(pattern, text):
            return match.expand(cause)
    return "the code raised this error itself, or a library refused its arguments"


def _cause_of_missing(code: str, failure: Failure, found: names.Missing) -> str:
    state, word = failure.state, found.word
    if (provided := names.import_statements(code, failure)) and not names.is_typo_of_variable(
        code, failure
    ):
        return f"an import is missing: `{provided[0]}`"
    if found.near:
        return f"`{word}` is misspelt: the nearest {found.noun} is `{found.near[0]}`"
    if "NoneType" in failure.message:
        return f"the value before `.{word}` is None: a function may lack a `return`"
    if failure.kind == "UnboundLocalError":
        return f"`{word}` is read on a path that has not yet assigned it"
    if found.noun in ("key", "column") and state.keys:
        listed = ", ".join(state.keys[:_LISTED]) + ", …" * (len(state.keys) > _LISTED)
        return f"there is no {found.noun} `{word}`, only {listed}"
    remedy = {
        "name": "define or import it first",
        "module": "install its package, as with --with",
        "command": "install it, or correct PATH",
        "file": "check its path, and that the policy grants it",
    }.get(found.noun)
    return f"there is no {found.noun} `{word}`" + f": {remedy}" * bool(remedy)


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
class PastedError:
    failure: Failure
    file: str | None = None
    source: str = ""


def read(text: str) -> PastedError:
    if len(text) > MAX_SIZE:
        raise InvalidRequest(f"the traceback is over {MAX_SIZE >> 20} MB; give only its end")
    lines = inert(text, colour=False).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
    margin = min((len(line) - len(line.lstrip()) for line in lines if line.strip()), default=0)
    text = "\n".join(line[margin:2000].rstrip() for line in lines)
    is_python = bool(_PYTHON_FRAME.search(text))
    found = (not is_python and (_sql(text) or _bash(text))) or _with_frames(text, is_python)
    if not found:
        raise InvalidRequest(
            "no error was found in that text; paste the whole traceback, down to its last line"
        )
    return found


def _with_frames(text: str, is_python: bool) -> PastedError | None:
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


def _script(text: str, kind: str, message: str, frames: list[tuple[str, str]]) -> PastedError:
    own = [each for each in frames if not _LIBRARY.search(each[0])]
    file, line = own[0] if own else (None, 0)
    quoted = re.search(r"^(.*\S.*)\n\s*\^+$", text, re.MULTILINE)
    failure = Failure("deno", kind, message, int(line) or None)
    return PastedError(failure, file, quoted[1].strip() if quoted else "")


def _python(text: str, kind: str, message: str) -> PastedError:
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
    state = FailureState(values=values, empty=empty)
    return PastedError(Failure("python", kind, message, line, state), file, source.strip())


def _bash(text: str) -> PastedError | None:
    if not (found := _SHELL.search(text)):
        return None
    message = found[3] or found[4]
    kind = "SyntaxError" if re.match(r"syntax error|unexpected EOF", message) else "ShellError"
    return PastedError(Failure("bash", kind, message, int(found[2] or 0) or None), found[1])


def _sql(text: str) -> PastedError | None:
    if not (found := _SQL.search(text)):
        return None
    quoted = re.search(r"^LINE (\d{1,9}): (.*)", found[2], re.MULTILINE)
    kind = found[1].replace(" of ", "Of").replace(" ", "") + "Exception"
    failure = Failure("sql", kind, found[2].strip(), quoted and int(quoted[1]))
    return PastedError(failure, None, quoted[2] if quoted else "")
