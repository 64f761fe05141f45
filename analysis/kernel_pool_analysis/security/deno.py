"""Injection and destruction in JavaScript and TypeScript."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from kernel_pool import Finding

from ..source import Source, above, finding, part, text
from . import check_text
from .bash import UNKNOWN, Problem, is_vital

_EVALUATE = {"eval", "Function", *(f"vm.runIn{kind}Context" for kind in ("", "New", "This"))}
_SHELL = {"child_process.exec", "child_process.execSync"}
_SPAWN = {
    "Deno.Command",
    *(f"child_process.{n}{s}" for n in ("spawn", "execFile") for s in ("", "Sync")),
}
_REMOVE = re.compile(r"Deno\.remove(Sync)?|fs(\.promises|/promises)?\.rm(dir)?(Sync)?")
_SQL = re.compile(
    r"\s*(select\s.*\sfrom|insert\s+into|update\s.*\sset|delete\s+from|drop\s+table|truncate)\s",
    re.IGNORECASE | re.DOTALL,
)
_QUERIES = ("query", "execute", "exec", "run", "all", "prepare", "raw", "queryObject", "queryArray")
_GLOBAL = re.compile(r"^(globalThis|window|self)\.")
_FUNCTIONS = ("function_declaration", "function_expression", "arrow_function", "method_definition")


def check(source: Source, names: dict[str, str]) -> Iterator[Finding]:
    texts: dict[str, str] = {}
    for node in source._nodes:
        problem = None
        if node.type == "import_statement":
            names.update(_imported(node))
        elif node.type == "variable_declarator":
            _declare(node, names, texts)
        elif node.type in ("call_expression", "new_expression"):
            name = _resolve(part(node, "function") or part(node, "constructor"), names)
            listed = part(node, "arguments")
            given = listed.named_children if listed and listed.type == "arguments" else []
            values = [_string(each, texts) for each in given]
            yield from _embedded(source, node, name, given, values)
            problem = _call(node, name, given, values) if given else None
        elif node.type in ("assignment_expression", "augmented_assignment_expression"):
            is_markup = text(part(node, "left")).endswith((".innerHTML", ".outerHTML"))
            if is_markup and UNKNOWN in _string(part(node, "right"), texts):
                message = "text that goes in here is read as HTML"
                problem = "html-injection", "warning", message, "set textContent, or escape it"
        elif node.type == "binary_expression":
            problem = _division(node)
        if problem:
            yield finding("security", *problem, **source.place(node))


def _call(node: Node, name: str, given: list[Node], values: list[str]) -> Problem | None:
    first = values[0]
    is_timer = name in ("setTimeout", "setInterval") and first != UNKNOWN
    if (name in _EVALUATE and (name == "eval" or UNKNOWN in values[-1])) or is_timer:
        message = f"`{name}` runs text as code"
        return "code-injection", "error", message, "parse it, or call a function"
    if UNKNOWN in _script(name, given, values):
        message = "the shell runs whatever is put into this command"
        return "shell-injection", "error", message, "pass the arguments as a list, with no shell"
    if _is_query(name, first) and UNKNOWN in first:
        return "sql-injection", "error", "a value is put into the query as text", "use a parameter"
    if _REMOVE.fullmatch(name) and is_vital(first) and "recursive" in text(node):
        return "dangerous-command", "error", f"it would delete all of {first}", "name what is to go"
    return None


def _embedded(
    source: Source, node: Node, name: str, given: list[Node], values: list[str]
) -> list[Finding]:
    if not given:
        return []
    if _is_query(name, values[0]):
        return check_text(values[0].replace(UNKNOWN, "x"), "sql", source, source.place(node))
    script = _script(name, given, values)
    if not script and name in _SPAWN:
        script = " ".join([values[0], *_arguments(given)])
    found = script and check_text(script.replace(UNKNOWN, "x"), "bash", source, source.place(node))
    return found or []


def _is_query(name: str, first: str) -> bool:
    return name.rpartition(".")[2] in _QUERIES and bool(_SQL.match(first[:2000]))


def _script(name: str, given: list[Node], values: list[str]) -> str:
    """The script that a call gives to a shell. It is empty if the call starts none."""
    if name in _SHELL:
        return values[0]
    if name not in _SPAWN:
        return ""
    words = _arguments(given)
    if re.search(r"\bshell\s*:\s*true", text(given[-1])):
        return " ".join([values[0], *words])
    is_shell = values[0].rpartition("/")[2] in ("sh", "bash", "zsh")
    return words[1] if is_shell and words[:1] == ["-c"] and words[1:] else ""


def _arguments(given: list[Node]) -> list[str]:
    listed = given[1] if given[1:] else None
    if listed and listed.type == "object":
        pairs = (each for each in listed.named_children if text(part(each, "key")) == "args")
        listed = next((part(each, "value") for each in pairs), None)
    items = listed.named_children if listed and listed.type == "array" else []
    return [_string(each, {}) for each in items]


def _string(node: Node | None, texts: dict[str, str]) -> str:
    """The text of a string expression, with `UNKNOWN` for each part that is computed."""
    pieces, waiting = [], [node]
    while waiting:
        each = waiting.pop()
        kind = each.type if each else ""
        if each and kind in ("string", "template_string", "parenthesized_expression"):
            waiting += reversed(each.named_children)
        elif each and kind == "binary_expression" and text(part(each, "operator")) == "+":
            waiting += part(each, "right"), part(each, "left")
        elif each and kind == "template_substitution":
            waiting += each.named_children[:1]
        elif kind in ("string_fragment", "number", "escape_sequence"):
            pieces.append(" " if kind == "escape_sequence" else text(each))
        else:
            pieces.append(texts.get(text(each), UNKNOWN) if kind == "identifier" else UNKNOWN)
    return "".join(pieces)[:10_000]


def _resolve(node: Node | None, names: dict[str, str]) -> str:
    members = []
    while node and node.type in (
        "member_expression",
        "await_expression",
        "parenthesized_expression",
    ):
        members += [text(part(node, "property"))] if node.type == "member_expression" else []
        node = part(node, "object") or next(iter(node.named_children), None)
    head = "?"
    if node and node.type == "identifier":
        head = names.get(text(node), text(node))
    elif (
        node
        and node.type == "call_expression"
        and text(part(node, "function")) in ("require", "import")
    ):
        head = _module(part(node, "arguments"))
    return _GLOBAL.sub("", ".".join([head, *reversed(members)]))


def _module(node: Node | None) -> str:
    return text(node).strip("()'\"` ").removeprefix("node:")


def _imported(node: Node) -> Iterator[tuple[str, str]]:
    module = _module(part(node, "source"))
    for clause in (each for each in node.named_children if each.type == "import_clause"):
        for each in clause.named_children:
            if each.type != "named_imports":
                yield text(each).split()[-1], module
            for item in each.named_children if each.type == "named_imports" else ():
                name = text(part(item, "name"))
                yield text(part(item, "alias")) or name, f"{module}.{name}"


def _declare(node: Node, names: dict[str, str], texts: dict[str, str]) -> None:
    target, value = part(node, "name"), part(node, "value")
    full = _resolve(value, names)
    if target and target.type == "object_pattern":
        for item in target.named_children:
            key = text(part(item, "key")) or text(item)
            names[text(part(item, "value")) or key] = f"{full}.{key}"
    else:
        names[text(target)] = full
        is_fixed = text(node.parent and node.parent.child(0)) == "const"
        texts[text(target)] = _string(value, texts) + ("" if is_fixed else UNKNOWN)


def _division(node: Node) -> Problem | None:
    right = part(node, "right")
    if text(part(node, "operator")) != "/" or not right or right.type != "member_expression":
        return None
    if text(part(right, "property")) != "length":
        return None
    scope = next((each for each in above(node) if each.type in _FUNCTIONS or not each.parent), node)
    length = text(right)
    if text(scope).count(length) > 1:  # it is tested, or looped over
        return None
    message = f"`{length}` is zero when it is empty, and the result is then not a number"
    return "division-by-length", "warning", message, "handle the empty case first"
