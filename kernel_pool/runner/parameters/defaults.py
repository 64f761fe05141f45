"""Finds the assignments in a cell, in each language, without running it."""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator

from .values import Default, kind_of

_ANNOTATIONS = {
    **dict.fromkeys(("str", "string"), "text"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("float", "number"), "number"),
    **dict.fromkeys(("list", "List", "Sequence", "tuple", "Tuple", "Array"), "list"),
    **dict.fromkeys(("dict", "Dict", "Mapping", "Record"), "mapping"),
    "int": "integer",
}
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
    value = None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        value = node and ast.literal_eval(node)
    kind, items = _annotated(annotation)
    if isinstance(value, list | tuple) and len(kinds := set(map(kind_of, value))) == 1:
        items = items or kinds.pop()
    if isinstance(node, ast.JoinedStr):
        value = ""
    text = (node and ast.get_source_segment(source, node)) or "None"
    form = "tuple" if isinstance(value, tuple) else ""
    if isinstance(node, ast.Call) and (maker := ast.unparse(node.func)) in ("Path", "pathlib.Path"):
        kind, form = "text", maker
    return Default(name, kind or kind_of(value), text, items, form, annotation, help)


def _annotated(annotation: str) -> tuple[str | None, str | None]:
    """The kinds of a value and of its items. A union of several says nothing."""
    ignored = ("Optional", "None", "typing", "Final", "null", "undefined")
    words = [word for word in re.findall(r"\w+", annotation) if word not in ignored]
    kinds = [_ANNOTATIONS.get(word) for word in words]
    if annotation.strip().endswith("[]"):
        kinds.insert(0, "list")
    if kinds[:1] in (["list"], ["mapping"]):
        return kinds[0], kinds[1] if len(kinds) == 2 else None
    return kinds[0] if len(kinds) == 1 else None, None


def _deno(source: str) -> Iterator[Default]:
    keyword = ""
    for statement, after_comma in _js_statements(source):
        if found := _JS_NAME.fullmatch(statement):
            keyword = found[1] or (keyword if after_comma else "")
            text, annotation = found[4].strip(), (found[3] or "").strip()
            kind, items = _annotated(annotation)
            shown = _literal_kind(text, "\"'`")
            kind = kind or ("number" if shown == "integer" else shown)
            items = items or _items_kind(text, "\"'`")
            yield Default(found[2], kind, text, items, keyword, annotation)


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
            yield Default(name, kind, text, "text")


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
                yield Default(name, _literal_kind(text.lower(), "'"), text, _items_kind(text, "'"))
        statement = ""


def _literal_kind(text: str, quotes: str) -> str | None:
    if re.fullmatch(_NUMBER, text):
        return "integer" if re.fullmatch(r"[+-]?[\d_]+", text) else "number"
    if text in ("true", "false"):
        return "boolean"
    return {"[": "list", "{": "mapping", **dict.fromkeys(quotes, "text")}.get(text[:1])


def _items_kind(text: str, quotes: str) -> str | None:
    return "text" if re.match(rf"\[\s*[{quotes}]", text) else None
