"""Gives a JavaScript or TypeScript function a new name and signature, and updates its callers."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from tree_sitter import Node

from kernel_pool import InvalidRequest
from kernel_pool.sdk.project import RESERVED_IN_DENO
from kernel_pool_analysis.syntax import below, part, text

from ..splicing import Editor
from . import deno_names, signatures
from .deno_names import SHORTHANDS, Names, items, pattern
from .parsing import indent_unit, syntax_tree
from .signatures import Adapted, Parameter, Parameters, cannot_update

_IN_STRICT_MODE = "arguments eval implements interface package private protected public".split()
_RESERVED = {*RESERVED_IN_DENO, *_IN_STRICT_MODE}
_HAVE_EFFECTS = {"call_expression", "new_expression", "await_expression", "yield_expression"}
_READ_STATE = {*_HAVE_EFFECTS, "member_expression", "subscript_expression"}
_WRITES = {"update_expression", "assignment_expression", "augmented_assignment_expression"}


def adapted(code: str, function: str, name: str, parameters: Parameters | None) -> Adapted:
    root = syntax_tree(code, "deno")
    node, names, edits = dict(deno_names.functions(root))[function], Names(root), Editor(code)
    given = deno_names.parameters(node)
    rest = [each for each in given if pattern(each).type == "rest_pattern"]
    old = [each for each in given if each not in rest]
    if isinstance(parameters, list | tuple) and any(pattern(p).type != "identifier" for p in old):
        raise InvalidRequest("a destructured parameter cannot be listed; rename with a mapping")
    gathering = [text(pattern(each)).lstrip(". ") for each in rest]
    signature = signatures.plan_signature(
        [text(pattern(each)) for each in old], parameters, gathering
    )
    _rename(names, node, function, name, signature, edits)
    positional = tuple(_with_default(each, old) for each in signature.parameters)
    if isinstance(parameters, list | tuple):
        _check_order(signature.parameters, positional, old)
        lists = _ListWriter(edits, indent_unit(code))
        if signature.added or signatures.moves_arguments(positional):
            for call in reversed(_calls(names, node, function)):  # inner ones first
                lists.update_call(call, positional)
        declared = [lists.parameter(each, old) for each in signature.parameters]
        declared += [(edits.take(each), each) for each in rest]
        lists.put(part(node, "parameters") or given[0], declared)
    return Adapted(edits.result(), positional)


def _rename(
    names: Names, node: Node, old: str, new: str, signature: signatures.Signature, edits: Editor
) -> None:
    for each in (new, *signature.renames.values(), *signature.added):
        if not each.replace("$", "_").isidentifier() or each in _RESERVED:
            raise InvalidRequest(f"{each!r:.80} cannot be a name in JavaScript; choose another")
    inside = names.scopes[node]
    renames = {(inside, name): to for name, to in signature.renames.items()}
    renames[names.top, old] = new
    added = [(inside, name) for name in signature.added]
    changed = signatures.new_names(names.uses, renames, added)
    for use in names.uses:
        if use.name == "eval" and changed:
            raise cannot_update(_line(use.node), "finds names through eval()")
    for use, name in changed.items():
        edits.replace(use.node, f"{use.name}: {name}" if use.node.type in SHORTHANDS else name)
    if comment := deno_names.comment_above(node):
        entry = r"(@param +(?:\{[^{}]*\} +)?\[?)([\w$]+)"
        now = re.sub(entry, lambda m: m[1] + signature.renames.get(m[2], m[2]), text(comment))
        edits.replace(comment, now)


def _with_default(parameter: Parameter, old: Sequence[Node]) -> Parameter:
    if parameter.default or parameter.source is None:
        return parameter
    node = old[parameter.source]
    default = "undefined" if node.type == "optional_parameter" else text(part(node, "value"))
    return dataclasses.replace(parameter, default=default or None)


def _check_order(wanted: Sequence[Parameter], full: Sequence[Parameter], old: list[Node]) -> None:
    signatures.check_defaults([(each.name, bool(each.default)) for each in full])
    for place, each in enumerate(wanted):
        later = {text(pattern(old[p.source])) for p in wanted[place:] if p.source is not None}
        value = None if each.source is None or each.default else part(old[each.source], "value")
        used = {text(n) for n in below(value) if n.type == "identifier"} if value else set()
        for name in later & used:
            raise InvalidRequest(f"the default of {each.name} uses {name}; list {name} first")


def _calls(names: Names, function: Node, name: str) -> list[Node]:
    """Find the argument list of each call. Any other use of the function is refused."""
    own = {(names.top, name), (names.scopes[function].parent, text(part(function, "name")))}
    found, definitions = [], 0
    for use, variable in signatures.variables(names.uses).items():
        parent = use.node.parent
        if (
            use.name == "arguments"
            and function.start_byte < use.node.start_byte < function.end_byte
        ):
            raise cannot_update(_line(use.node), "reads `arguments`")
        if variable not in own or parent.type in ("export_specifier", "export_statement"):
            continue
        arguments = part(parent, "arguments")
        if use.binds:
            if (definitions := definitions + (variable[0] is names.top)) > 1:
                raise cannot_update(_line(use.node), f"defines {name} again")
        elif arguments and arguments.type == "arguments":
            found.append(arguments)
        else:
            raise cannot_update(_line(use.node), f"passes {name} on without calling it")
    return found


def _line(node: Node) -> int:
    return node.start_point[0] + 1


class _ListWriter:
    """Rewrites lists of parameters and of arguments."""

    def __init__(self, edits: Editor, unit: str) -> None:
        self._edits, self._unit = edits, unit

    def update_call(self, arguments: Node, positional: Sequence[Parameter]) -> None:
        given = items(arguments)
        if any(each.type == "spread_element" for each in given):
            raise cannot_update(_line(arguments), "spreads its arguments")
        new = signatures.reorder_arguments(positional, given)
        held = [{node.type for node in below(each)} for each in given]
        acts = (
            any(kinds & _HAVE_EFFECTS for kinds in held)
            and sum(bool(k & _READ_STATE) for k in held) > 1
        )
        if [*filter(None, new)] != given and (acts or any(kinds & _WRITES for kinds in held)):
            raise cannot_update(_line(arguments), "may depend on the order of its arguments")
        self.put(
            arguments, [(self._edits.take(each) if each else "undefined", each) for each in new]
        )

    def parameter(self, wanted: Parameter, old: Sequence[Node]) -> tuple[str, Node | None]:
        node = None if wanted.source is None else old[wanted.source]
        if node and not (wanted.annotation or wanted.default):
            return self._edits.take(node), node
        annotation, default, mark = wanted.annotation, wanted.default, ""
        if node:
            kept = [part(node, "type"), part(node, "value")]
            was, value = (self._edits.take(each) if each else "" for each in kept)
            annotation, default = annotation or was.lstrip(": "), default or value
            mark = "?" * (node.type == "optional_parameter" and not default)
            self._edits.take(node)
        made = wanted.name + mark + f": {annotation}" * bool(annotation)
        made += f" = {default}" * bool(default)
        _check_parameter(made)
        return made, node

    def put(self, brackets: Node, new: Sequence[tuple[str, Node | None]]) -> None:
        """Replace a list. A multi-line or commented list gets a line for each item."""
        old = items(brackets)
        if old and [node for _, node in new] == old:
            for made, node in zip((made for made, _ in new), old, strict=True):
                self._edits.replace(node, made)
            return
        before, after = _comments(brackets)
        inner = ", ".join(made for made, _ in new)
        if before or after or (old and _line(old[0]) > _line(brackets)):
            margin, lines = self._edits.indent(brackets), []
            for made, node in new:
                comma = "" if node and pattern(node).type == "rest_pattern" else ","
                lines += before.get(node, []) if node else []
                lines.append(" ".join([made + comma, *after.get(node, [])]))
            lines += before.get(None, [])
            inner = "".join(f"\n{margin}{self._unit}{line}" for line in lines) + f"\n{margin}"
        self._edits.replace(brackets, f"({inner})")


def _comments(brackets: Node) -> tuple[dict[Any, list[str]], dict[Any, list[str]]]:
    """Return the comments above each item of a list, and those beside each."""
    before: dict[Any, list[str]] = {}
    after: dict[Any, list[str]] = {}
    listed = items(brackets)
    for comment in (each for each in brackets.named_children if each.type == "comment"):
        earlier = [each for each in listed if each.start_byte < comment.start_byte]
        following = next(iter(listed[len(earlier) :]), None)
        leads = following and _line(following) == _line(comment)
        if earlier and earlier[-1].end_point[0] == comment.start_point[0] and not leads:
            after.setdefault(earlier[-1], []).append(text(comment))
        else:
            before.setdefault(following, []).append(text(comment))
    return before, after


def _check_parameter(made: str) -> None:
    """Check that the text is exactly one parameter, so that it cannot inject other code."""
    with contextlib.suppress(InvalidRequest):
        root = syntax_tree(f"function f({made}) {{}}", "deno")
        if [text(each) for each in deno_names.parameters(root.children[0])] == [made]:
            return
    raise InvalidRequest(f"{made!r:.80} is not one TypeScript parameter; correct it")
