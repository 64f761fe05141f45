"""Finds the assignments in a cell, in each language, without running it."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

from .values import Default, guess, kind_of, parse

_SAMPLES: dict[str, Any] = {
    **dict.fromkeys(("str", "string"), ""),
    **dict.fromkeys(("bool", "boolean"), False),
    **dict.fromkeys(("float", "number"), 0.5),
    **{name: [] for name in ("list", "List", "Sequence", "tuple", "Tuple", "Array")},
    **{name: {} for name in ("dict", "Dict", "Mapping", "Record")},
    "int": 0,
}
_MADE_OF_TEXT = re.compile(
    r"((?:\w+\.)?(?:Path|Decimal|Timestamp))(?:\.\w+)?|((?:\w+\.)?(?:date|datetime))(?:\.\w+)?"
)
_NUMBER = r"[+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_JS_TOKEN = re.compile(
    r"""//.*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|`(?:\\.|[^`\\])*`?"""
    r"|[\w$.]+|\s|."
)
_JS_NAME = re.compile(
    r"\s*(?:export\s+)?(?:(const|let|var)\s+)?([\w$]+)\s*(?::([^=]+))?=(.*)", re.S
)
_BASH = re.compile(
    r"""(?:^|;)[ \t]*((?:export|declare(?: +-[aAix]+)*) +)?([A-Za-z_]\w*)="""
    r"""(\([^()]*\)|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;'"\\])*)|#.*""",
    re.MULTILINE,
)
_SQL_TOKEN = re.compile(r"""--.*|/\*(?s:.*?)(?:\*/|\Z)|'[^']*'?|"[^"]*"?|[^-/'";]+|.""")
_SQL = re.compile(r"""\s*SET\s+VARIABLE\s+(\w+|"\w+")\s*(?:=|TO\b)(.*)""", re.I | re.S)
_SQL_TYPE = r"([A-Za-z]\w*(?: \w+)*(?:\(\d+(?:, *\d+)?\))?)"
_SQL_CASTS = (rf"{_SQL_TYPE}\s*'[^']*'", rf"[^(]*::\s*{_SQL_TYPE}", rf"CAST\(.* AS {_SQL_TYPE}\)")


def in_cell(source: str, dialect: str) -> dict[str, Default]:
    finders = {"python": _python, "deno": _deno, "bash": _bash, "sql": _sql}
    found = finders[dialect](source.replace("\r\n", "\n")) if dialect in finders else ()
    return {default.name: default for default in found}


def _python(source: str) -> Iterator[Default]:
    source = source.replace("\r", "\n")  # as the parser counts lines
    without_magics = re.sub(r"(?m)^([ \t]*|[\w, ]+= *)[%!].*", r"\1...", source)
    for text in (source, without_magics):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(text).body
            break
    else:
        return
    for node in body:
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
        comment = text.split("\n")[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :]
        help = comment.decode().partition("#")[2].strip()
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for name, value in _pairs(target, node.value):
                yield _python_default(name, value, text, annotation, help)


def _pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple):
        values = value.elts if isinstance(value, ast.Tuple) else []
        for index, each in enumerate(target.elts):
            yield from _pairs(each, values[index] if len(values) == len(target.elts) else None)


def _python_default(
    name: str, node: ast.expr | None, source: str, annotation: str, help: str
) -> Default:
    sample, form = _sample(node)
    declared = None if form else _annotated(annotation)
    if declared is not None and (declared or kind_of(declared) != kind_of(sample)):
        sample = declared
    text = (node and ast.get_source_segment(source, node)) or "None"
    return Default(name, kind_of(sample), text, sample, form, annotation, help)


def _sample(node: ast.expr | None) -> tuple[Any, str]:
    """A sample value of the expression's type, and the type's constructor if it needs one."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        value = node and ast.literal_eval(node)
        return value, type(value).__name__ if isinstance(value, tuple | set) else ""
    if isinstance(node, ast.BinOp):
        (left, form), (right, _) = _sample(node.left), _sample(node.right)
        if {type(left), type(right)} <= {int, float}:
            whole = type(left) is type(right) is int and not isinstance(node.op, ast.Div)
            return 0 if whole and right >= 0 else 0.5, ""
        return (left, form) if isinstance(left, str | list) else (None, "")
    if isinstance(node, ast.Call):
        maker = ast.unparse(node.func)
        if found := _MADE_OF_TEXT.fullmatch(maker):
            return "", found[1] or f"{found[2]}.fromisoformat"
        if maker.endswith(("getenv", "environ.get")):
            return ("", "") if len(node.args) < 2 else _sample(node.args[1])
        return _SAMPLES.get(maker), ""
    return {"JoinedStr": "", "List": [], "Dict": {}}.get(type(node).__name__), ""


def _annotated(annotation: str) -> Any:
    """A sample value of an annotation's type, or None for an unknown type or a union."""
    ignored = ("Optional", "None", "typing", "Final", "null", "undefined")
    words = [word for word in re.findall(r"\w+", annotation) if word not in ignored]
    samples = [_SAMPLES.get(word) for word in words]
    if annotation.strip().endswith("[]"):
        samples.insert(0, [])
    if samples[:1] == [[]]:
        return samples[1:] if len(samples) == 2 else []
    if samples[:1] == [{}]:
        return {samples[1]: samples[2]} if len(samples) == 3 and samples[1] in ("", 0) else {}
    return samples[0] if len(samples) == 1 else None


def _deno(source: str) -> Iterator[Default]:
    keyword = ""
    for statement, after_comma in _js_statements(source):
        if found := _JS_NAME.fullmatch(statement):
            keyword = found[1] or (keyword if after_comma else "")
            text, annotation = found[4].strip(), (found[3] or "").strip()
            sample = _annotated(annotation)
            sample = _literal(text, "\"'`") if sample is None else sample
            kind = "number" if type(sample) is int else kind_of(sample)
            yield Default(found[2], kind, text, sample, keyword, annotation)


def _js_statements(source: str) -> Iterator[tuple[str, bool]]:
    """Top-level statements and declarators, and whether a comma came before each."""
    depth, text, after_comma = 0, "", False
    for token in (*_JS_TOKEN.findall(source), ";"):
        if token.startswith(("//", "/*")):
            continue
        in_type = "=" not in text
        depth += token in "([{" or (token == "<" and in_type)
        depth -= token in ")]}" or (token == ">" and in_type and depth > 0)
        if depth or token not in ";,\n" or (token == "\n" and text.rstrip().endswith("=")):
            text += token
        elif text.strip():
            yield text, after_comma
            text, after_comma = "", token == ","


def _bash(source: str) -> Iterator[Default]:
    for form, name, text in _BASH.findall(source):
        if name:
            kind = "list" if text.startswith("(") else "text"
            if "-A" in form:
                kind = "mapping"
            elif text in ("true", "false"):
                kind = "boolean"
            elif "-i" in form or re.fullmatch(r"0|-?[1-9]\d*", text):
                kind = "integer"  # or `$((name))` would run the text as code
            yield Default(name, kind, text, {"": ""} if kind == "mapping" else [""])


def _sql(source: str) -> Iterator[Default]:
    statement = ""
    for token in (*_SQL_TOKEN.findall(source.replace("\n", " \n")), ";"):
        if token != ";":
            statement += " " if token.startswith(("--", "/*")) else token
            continue
        if found := _SQL.fullmatch(statement):
            name, text = found[1].strip('"'), found[2].strip()
            casts = (re.fullmatch(cast, text[:500], re.I | re.S) for cast in _SQL_CASTS)
            if cast := next(filter(None, casts), None):
                yield Default(name, "text", text, form=cast[1])
            else:
                yield Default(name, kind_of(sample := _literal(text, "'")), text, sample)
        statement = ""


def _literal(text: str, quotes: str) -> Any:
    """A sample value of a literal's type. Lists and mappings of JavaScript and SQL read as YAML."""
    if re.fullmatch(_NUMBER, text):
        return 0 if re.fullmatch(r"[+-]?[\d_]+", text) else 0.5
    if text.lower() in ("true", "false"):
        return False
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return guess(parse(text))
        return [] if text.startswith("[") else {}
    return "" if text.startswith(tuple(quotes)) else None
