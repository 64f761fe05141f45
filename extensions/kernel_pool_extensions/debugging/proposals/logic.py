"""Repairs of logic that need no search: a guard against empty input, or one changed operator."""

import ast
import re
from collections.abc import Iterator

from kernel_pool_analysis import syntax

from ...splicing import Editor, indent_of, with_line, with_lines_after
from ..failures import Failure
from .proposal import Proposal, blank_strings, without_comment

_ERRORS_OF_EMPTY_INPUT = re.compile(
    r"ZeroDivision|IndexError|StatisticsError|StopIteration|empty|zero-size|not enough values"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def guards(code: str, failure: Failure) -> Iterator[Proposal]:
    if not 0 < (number := failure.line or 0) <= code.count("\n") + 1:
        return
    if failure.language == "python" and _ERRORS_OF_EMPTY_INPUT.search(failure.headline):
        yield from _in_python(code, number, failure)
    elif failure.language == "deno":
        yield from _in_deno(code, number, failure)
    elif failure.language == "bash" and "division by 0" in failure.message:
        line = code.split("\n")[number - 1]
        divided = r"\$\(\( *([^()]*?[/%] *(\$?[a-z_]\w*|\$#|\$\{#\w+\[@\]\})) *\)\)"
        if (guarded := re.sub(divided, r"$((\2 ? \1 : 0))", line, flags=re.I)) != line:
            yield Proposal(with_line(code, number, guarded), f"line {number}: no items give 0")


def _in_python(code: str, number: int, failure: Failure) -> Iterator[Proposal]:
    tree = syntax.cell_source(code, "python").tree
    around = [node for node in ast.walk(tree or ast.Pass()) if _spans(node, number)]
    is_sum = failure.kind in ("ZeroDivisionError", "StatisticsError")
    for empty in failure.state.empty[:3]:
        is_array = " of shape " in failure.state.values.get(empty, "")
        some, none = (
            (f"len({empty})", f"len({empty}) == 0") if is_array else (empty, f"not {empty}")
        )
        results = [*["0"] * is_sum, "None", "0", "[]", '""', "False", "True", "{}", "-1"]
        function = next((n for n in reversed(around) if isinstance(n, _FUNCTIONS)), None)
        for result in dict.fromkeys(results):
            if function and _is_unchanged_parameter(function, empty):
                guarded = _returning_early(code, function, none, result)
            else:
                guarded = _as_conditional(code, around, empty, some, result)
            if guarded:
                yield Proposal(guarded, f"an empty `{empty}` gives `{result}`")


def _spans(node: ast.AST, number: int) -> bool:
    return getattr(node, "lineno", number + 1) <= number <= getattr(node, "end_lineno", 0)


def _is_unchanged_parameter(function: ast.FunctionDef | ast.AsyncFunctionDef, text: str) -> bool:
    """Whether `text` is a parameter or its attribute, in a function that can return early."""
    root = re.split(r"[.\[]", text)[0]
    nodes = [*ast.walk(function)]
    is_changed = any(
        (isinstance(n, ast.Name) and n.id == root and isinstance(n.ctx, ast.Store))
        or isinstance(n, ast.Yield | ast.YieldFrom)
        for n in nodes
    )
    is_given = any(isinstance(n, ast.arg) and n.arg == root for n in ast.walk(function.args))
    return is_given and not is_changed and "[" not in text


def _returning_early(
    code: str, function: ast.FunctionDef | ast.AsyncFunctionDef, test: str, result: str
) -> str | None:
    lines = code.split("\n")
    has_docstring = ast.get_docstring(function) is not None and len(function.body) > 1
    first = function.body[has_docstring]
    at, outer = first.lineno - 1, indent_of(lines[function.lineno - 1])
    if len(indent := indent_of(lines[at])) <= len(outer):
        return None
    while lines[at - 1].lstrip().startswith("#"):  # the comment belongs to what follows it
        at -= 1
    guard = [f"{indent}if {test}:", f"{indent}{indent[len(outer) :]}return {result}"]
    return with_lines_after(code, at, guard)


def _as_conditional(
    code: str, around: list[ast.AST], empty: str, test: str, result: str
) -> str | None:
    """Guard the failing expression, as in `sum(xs) / len(xs) if xs else 0`."""
    statements = [node for node in around if isinstance(node, ast.stmt)]
    needing = (node for node in around if isinstance(node, ast.expr) and _needs_items(node, empty))
    division = (n for n in around if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Div))
    node = next(needing, None) or next(division, None)
    if node is None or node.lineno != node.end_lineno:
        return None
    edits = Editor(code)
    choice = f"{edits.text(node)} if {test} else {result}"
    is_whole = getattr(statements[-1], "value", None) is node
    edits.replace(node, choice if is_whole else f"({choice})")
    return edits.result()


def _needs_items(node: ast.expr, empty: str) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
        return empty in ast.unparse(node.right)
    if isinstance(node, ast.Subscript):
        return ast.unparse(node.value).removesuffix(".iloc") == empty
    called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return called in ("max", "min", "mean", "median", "pop", "next") and empty in ast.unparse(node)


def _in_deno(code: str, number: int, failure: Failure) -> Iterator[Proposal]:
    line = code.split("\n")[number - 1]
    if "of empty array" in failure.message:
        used = re.search(r"([\w$.]+)\.reduce", line)
    else:
        used = "undefined" in failure.message and re.search(r"([\w$.]+)(?:\[0\]|\.at\()", line)
    if not used:
        return
    value = (
        rf"(.*(?:\breturn|=>|(?<![=!<>])=) +)(.*?{re.escape(used[0])}.*?)(;? *(?:\}} *)?(?://.*)?)"
    )
    if returned := re.fullmatch(value, line[:1000]):
        for result in ("0", "undefined", "null", "[]", '""')[not used[0].endswith("reduce") :]:
            guarded = f"{returned[1]}{used[1]}.length ? {returned[2]} : {result}{returned[3]}"
            yield Proposal(
                with_line(code, number, guarded), f"an empty `{used[1]}` gives `{result}`"
            )


_KINDS = [
    "< <= > >=",
    "=== !==",
    "== !=",
    "= <>",
    "+ - * / %",
    "+= -= *=",
    "++ --",
    "&& ||",
    "-lt -le -gt -ge",
    "-eq -ne",
    "true false",
    "min max",
    "floor ceil round",
    "AND OR",
    "ASC DESC",
    "MIN MAX",
    "SUM COUNT AVG",
]
_NUMBERS_RANK = 3
_TOKEN = re.compile(r"=>|->|[=!]==|<>|[<>=!+*-]=|\+\+|--|&&|\|\||-[a-z]{2}\b|\w+|[<>=+*/%-]")


def other_operators(code: str, language: str) -> Iterator[Proposal]:
    """Change one operator or number, in a language whose tests give no coverage.

    Every line's likeliest change comes before any second one, and operators before numbers.
    """
    found = []
    for number, line in enumerate(code.split("\n"), 1):
        text = without_comment(line, language)[0]
        for token in _TOKEN.finditer(text if language == "bash" else blank_strings(text)):
            first = _NUMBERS_RANK if token[0].isdecimal() else 0
            for rank, new in enumerate(_others(token[0], language), first):
                found.append(
                    (rank, number, line[: token.start()], token[0], new, line[token.end() :])
                )
    for _, number, before, old, new, after in sorted(found, key=lambda each: each[:2]):
        changed = with_line(code, number, before + new + after)
        yield Proposal(changed, f"line {number}: `{old}` becomes `{new}`")


def _others(token: str, language: str) -> list[str]:
    if token.isdecimal() and len(token) < 10:
        return [str(each) for each in (int(token) - 1, int(token) + 1) if each >= 0]
    if token == "=" and language != "sql":
        return []
    for words in map(str.split, _KINDS):
        if token in words:
            return [each for each in words if each != token]
        if language == "sql" and token.upper() in words:
            return [each.lower() for each in words if each != token.upper()]
    return []
