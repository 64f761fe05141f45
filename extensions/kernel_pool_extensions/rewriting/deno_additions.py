"""Adds logging, JSDoc stubs and error handling to JavaScript and TypeScript functions."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tree_sitter import Node

from kernel_pool_analysis.syntax import below, part, text

from ..splicing import Editor
from . import deno_names
from .deno_names import DECLARATIONS, VALUES, items, pattern
from .parsing import indent_unit, is_sensitive, name_as_sentence, no_functions, syntax_tree

_Step = Callable[[Editor, str, Node], None]

_LOGS = re.compile(r'(globalThis\.)?console\.error\("\S+ called')
_NEW_LINE = re.compile(r"\n(?!\n)")
_RETHROWS = re.compile(r"catch \((\w+)\) \{.*\bthrow \1;?\s*\}", re.DOTALL)


def added(code: str, what: Collection[str]) -> str:
    style = _Adder(code)
    steps: list[_Step] = []
    steps += [style.document] * ("docstrings" in what)
    if "logging" in what or "error-handling" in what:
        steps.append(style.open_body)
    steps += [style.log] * ("logging" in what) + [style.guard] * ("error-handling" in what)
    for step in steps:
        code = _each_function(code, step)
    return code


def _each_function(code: str, step: _Step) -> str:
    edits, found = Editor(code), list(_functions(syntax_tree(code, "deno")))
    if not found:
        raise no_functions()
    for name, function in found:
        step(edits, name, function)
    return edits.result()


def _functions(root: Node) -> Iterator[tuple[str, Node]]:
    yield from deno_names.functions(root)
    for statement in root.named_children:
        node = part(statement, "declaration") or statement
        for each in items(part(node, "body")) if node.type.endswith("class_declaration") else ():
            if each.type == "method_definition":
                yield (
                    f"{text(part(node, 'name'))}.{''.join(text(part(each, 'name')).split())}",
                    each,
                )


def _parameter_names(function: Node) -> list[str]:
    """The names that the parameters bind, including those in destructuring patterns."""
    found, waiting = [], [pattern(each) for each in deno_names.parameters(function)]
    while waiting:
        node = waiting.pop(0)
        if node.type in ("identifier", "shorthand_property_identifier_pattern"):
            found.append(text(node))
        else:
            inner = part(node, "left") or part(node, "value")
            waiting[:0] = [inner] if inner else items(node)
    return found


def _parts(function: Node) -> tuple[Any, list[Node], list[Node]]:
    """Return the body, its leading directives and logging line, and its other statements."""
    body = part(function, "body")
    rest, head = items(body), []
    while rest and (_LOGS.match(text(rest[0])) or re.match(r"[\"']use \w+[\"']", text(rest[0]))):
        head.append(rest.pop(0))
    return body, head, rest


def _last_beside(node: Any) -> Node:
    """The last comment that follows the node on its line, or else the node."""
    after = node.next_sibling
    is_beside = after and after.type == "comment" and after.start_point[0] == node.end_point[0]
    return _last_beside(after) if is_beside else node


class _Adder:
    def __init__(self, code: str) -> None:
        self._unit = indent_unit(code)
        uses = deno_names.Names(syntax_tree(code, "deno")).uses
        is_hidden = any(use.binds and use.name == "console" for use in uses)
        self._report = f"{'globalThis.' * is_hidden}console.error"  # stdout stays as it was

    def document(self, edits: Editor, name: str, function: Node) -> None:
        statement, comment = deno_names.statement_of(function), deno_names.comment_above(function)
        is_shared = edits.before(statement).strip() or (
            function.parent
            and function.parent.type == "variable_declarator"
            and function.parent.prev_named_sibling
        )
        if is_shared or text(comment).startswith("/**"):
            return
        body: Any = part(function, "body")
        lines = [name_as_sentence(name.rpartition(".")[2])]
        lines += [f"@param {each} TODO" for each in _parameter_names(function)]
        if body.type != "statement_block" or _returns(body):
            lines.append("@returns TODO")
        margin = edits.indent(statement)
        stub = "".join(f"{margin} * {line}\n" for line in lines)
        # A directive must stay just above the line that it is for.
        is_directive = re.match(r"// *(@ts-|deno-|eslint-)", text(comment))
        first = comment if comment and is_directive else statement
        edits.insert(edits.start(first), f"/**\n{stub}{margin} */\n{margin}")

    def open_body(self, edits: Editor, _: str, function: Node) -> None:
        """Makes the body a block whose braces have lines of their own."""
        body: Any = part(function, "body")
        margin = edits.indent(function)
        inner = f"\n{margin}{self._unit}"
        if body.type != "statement_block":
            edits.put(edits.end(body.prev_sibling), edits.start(body), "")
            lead = "\n" + margin if body.prev_sibling.type == "comment" else " "
            edits.insert(edits.start(body), f"{lead}{{{inner}return ")
            edits.insert(edits.end(body), f";\n{margin}}}")
        elif statements := items(body):
            first: Any = statements[0]
            last = body.children[-2]
            if first.start_point[0] == body.start_point[0]:
                edits.put(edits.end(first.prev_sibling), edits.start(first), inner)
            if last.end_point[0] == body.end_point[0]:
                edits.put(edits.end(last), edits.end(body) - 1, f"\n{margin}")

    def log(self, edits: Editor, name: str, function: Node) -> None:
        body, head, rest = _parts(function)
        if not rest or any(_LOGS.match(text(each)) for each in head):
            return
        shown = [f'{n}: "***"' if is_sensitive(n) else n for n in _parameter_names(function)]
        values = f", {{ {', '.join(shown)} }}" if shown else ""
        message = _quoted(f"{name} called{' with' * bool(shown)}")
        line = f"\n{edits.indent(rest[0])}{self._report}({message}{values});"
        edits.insert(edits.end(_last_beside(head[-1] if head else body.children[0])), line)

    def guard(self, edits: Editor, name: str, function: Node) -> None:
        body, head, rest = _parts(function)
        is_handled = len(rest) == 1 and _RETHROWS.fullmatch(text(part(rest[0], "handler")))
        if not rest or is_handled or name.endswith(".constructor"):  # super() cannot be in a block
            return
        margin, unit = edits.indent(rest[0]), self._unit
        start = edits.end(_last_beside(head[-1] if head else body.children[0]))
        end = edits.end(body.children[-2])
        edits.insert(start, f"\n{margin}try {{")
        strings = [each for each in below(body) if each.type in ("template_string", "string")]
        spans = [edits.span(each) for each in strings if each.start_point[0] != each.end_point[0]]
        for line in _NEW_LINE.finditer(edits.code, start, end):
            if not any(first < line.end() < last for first, last in spans):
                edits.insert(line.end(), unit)
        report = f"{self._report}({_quoted(f'{name} failed:')}, error);"
        lines = ["} catch (error) {", unit + report, f"{unit}throw error;", "}"]
        edits.insert(end, "".join(f"\n{margin}{line}" for line in lines))


def _quoted(message: str) -> str:
    return json.dumps(message.replace("%", "%%"), ensure_ascii=False)


def _returns(node: Node) -> bool:
    if node.type == "return_statement":
        return bool(items(node))
    own = (n for n in items(node) if n.type not in (*DECLARATIONS, *VALUES, "method_definition"))
    return any(map(_returns, own))
