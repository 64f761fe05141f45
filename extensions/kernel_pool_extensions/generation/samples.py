"""Reads the signatures of functions, and makes up inputs from the types that they declare."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from kernel_pool_analysis import syntax
from kernel_pool_analysis.syntax import Source

from ..rewriting import bash, deno_names

# Zero and below come late: a loop may never end on them, and no call follows one that hangs.
_VALUES: dict[str, list[Any]] = {
    "int": [3, 7, 12, 2, 1, 0, -5, 20],
    "str": ["hello", "Hello World", "a,b,c", "level", "x", " two  words ", "42", ""],
    "ints": [[3, 1, 2], [5], [4, 4, 9, 1], [1, 2, 3, 4, 5], [10, 9, 100], [7, 7], [-2, 0, 2], []],
    "strs": [["b", "a"], ["x"], ["a", "a", "c"], ["Pear", "fig"], ["1", "10", "9"], [""], []],
    "float": [2.5, 10.0, 0.25, 7.75, 1.0, 0.0, -1.5, 100.5],
    "bool": [True, False, False, True, True],
}
_KINDS = {
    "strs": r"(list|sequence|iterable|array)[\[<]str(ing)?[\]>]|(string|varchar|text)\[\]",
    "ints": r"(list|sequence|iterable|array)([\[<](int|float|number)[\]>])?"
    r"|(number|\w*int\w*|double)\[\]",
    "str": r"str|string|varchar|text",
    "bool": r"bool|boolean",
    "float": r"float|double",
    "int": r"int|integer|bigint|number",
}
_MACRO = re.compile(r"\b(?:macro|function)\s+(\w+)\s*\(([^)]*)\)\s*as\b", re.I)


def signatures(code: str, language: str) -> dict[str, list[str]]:
    """For each function at the top level, the declared type of each positional parameter, or ""."""
    if language == "sql":
        return {
            name: [" ".join(each.split()[1:2]) for each in listed.split(",") if _is_needed(each)]
            for name, listed in _MACRO.findall(code)
        }
    tree = Source(code, language).tree
    if language == "python":
        return {
            node.name: [
                ast.unparse(each.annotation) if each.annotation else ""
                for each in (*node.args.posonlyargs, *node.args.args)
            ]
            for node in (tree.body if tree else ())
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
    return dict(_in_bash(tree) if language == "bash" else _in_deno(tree))


def parameters(code: str, language: str) -> dict[str, list[str]]:
    """The names of each top-level function's parameters. In bash the lists are empty."""
    top = signatures(code, language)
    defined = syntax.definitions(Source(code, language))
    # An inner function of the same name comes later, and must not win.
    return {each.name: each.parameters for each in reversed(defined) if each.name in top}


def inputs_for(types: list[str]) -> Iterator[list[tuple[Any, ...]]]:
    """Yield lists of sample calls. Each list guesses another type for untyped parameters."""
    kinds = [_kind(each) for each in types]
    for guess in ("int", "str", "ints", "strs") if None in kinds else ("",):
        columns = [_VALUES[kind or guess] for kind in kinds]
        rows = [
            # Each column is rotated by its index, so that swapped arguments are noticed.
            tuple(values[(row - place) % len(values)] for place, values in enumerate(columns))
            for row in range(8 if columns else 1)
        ]
        # Languages round and take remainders differently when the signs differ.
        numbers = [at for at, value in enumerate(rows[0]) if type(value) in (int, float)]
        for at in numbers[:2] if len(numbers) > 1 else ():
            rows.append(tuple(-each if n == at else each for n, each in enumerate(rows[1])))
        yield rows


def _kind(declared: str) -> str | None:
    text = re.sub(r"\s|^:|\w+\.|readonly ", "", declared.lower())
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, text)), None)


def _is_needed(parameter: str) -> bool:
    return bool(parameter.strip()) and ":=" not in parameter


def _in_bash(tree: Any) -> Iterator[tuple[str, list[str]]]:
    for name, node in bash.functions(tree):
        used = re.findall(r"\$\{?#?([1-9@*])", syntax.text(node))
        count = max((3 if each in "@*" else int(each) for each in used), default=0)
        # Any command accepts any word, so a failure would not tell numbers from text.
        kind = "int" if re.search(r"\(\(|-(eq|ne|lt|le|gt|ge)\b", syntax.text(node)) else "str"
        yield name, [kind] * count


def _in_deno(tree: Any) -> Iterator[tuple[str, list[str]]]:
    for name, node in deno_names.functions(tree):
        yield name, [syntax.text(syntax.part(each, "type")) for each in deno_names.parameters(node)]
