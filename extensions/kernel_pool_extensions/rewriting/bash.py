"""Renames bash functions, and adds logging, comment stubs and error handling to them."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from tree_sitter import Node

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import Source, below, part, text

from ..splicing import Editor, Text
from .parsing import indent_unit, name_as_sentence, no_functions, syntax_tree
from .signatures import cannot_update, name_taken

_NAME = re.compile(r"[^\W\d][\w:.-]*")
_RESERVED = """case coproc do done elif else esac fi for function if in select then time until while
break continue declare eval exec exit export local readonly return set shift trap unset""".split()
_TAKE_CODE = ("trap", "eval")
_TAKE_A_COMMAND = (*_TAKE_CODE, "time", "type", "coproc")
_INNER = "_unguarded"
_LOGS = re.compile(r'echo "\S+ called with \$# arguments" >&2')


def functions(root: Node) -> Iterator[tuple[str, Node]]:
    for statement in root.named_children:
        node = part(statement, "body") if statement.type == "redirected_statement" else statement
        if node and node.type == "function_definition":
            yield text(part(node, "name")), node


def renamed(code: str, old: str, new: str) -> str:
    if not _NAME.fullmatch(new) or new in _RESERVED:
        raise InvalidRequest(f"{new!r:.80} cannot name a bash function; choose another name")
    edits = Editor(code)
    for start, name in _commands(code, syntax_tree(code, "bash")):
        if name == old:
            edits.put(start, start + len(old), new)
        elif name == new:
            raise name_taken(new)
    return edits.result()


def _commands(code: str, root: Node, offset: int = 0) -> set[tuple[int, str]]:
    """Find the offset and text of each word that names a command or a function."""
    found, places = set(), Text(code)
    for node in below(root):
        words, holds_code = _command_words(node)
        for word in words:
            is_quoted = word.type in ("string", "raw_string")
            start, name = offset + places.start(word) + is_quoted, text(word)
            name = name[1:-1] if is_quoted else name
            found.add((start, name))
            if is_quoted and holds_code and not offset:
                found |= _commands(name, Source(name, "bash").tree, start)
    return found


def _command_words(node: Node) -> tuple[list[Node], bool]:
    """The node's words that name a command, and whether a string among them holds code."""
    if node.type in ("declaration_command", "unset_command"):
        words = node.named_children
        return (words if any(re.fullmatch(r"-\w*[fF]\w*", text(w)) for w in words) else []), False
    if node.type not in ("command", "function_definition") or not (name := part(node, "name")):
        return [], False
    words, given = name.named_children or [name], node.children_by_field_name("argument")
    if text(name) in _TAKE_A_COMMAND:
        words += [each for each in given if not text(each).startswith("-")][:1]
        return words, text(name) in _TAKE_CODE
    flags = [text(each) for each in given]
    starts = [n for n in range(len(flags)) if [text(name), *flags][n : n + 2] == ["bash", "-c"]]
    return [*words, *(each for n in starts for each in given[n + 1 : n + 2])], bool(starts)


def added(code: str, what: Collection[str]) -> str:
    root, edits, unit = syntax_tree(code, "bash"), Editor(code), indent_unit(code)
    found = list(functions(root))
    if not found:
        raise no_functions()
    names = dict(found)
    declarations = (each for each in below(root) if each.type == "declaration_command")
    exported = {
        text(w): w.start_point[0] + 1 for each in declarations for w in _command_words(each)[0]
    }
    for name, function in found:
        if not _NAME.fullmatch(name):
            raise InvalidRequest(f"{name!r:.80} cannot be quoted in a message; rename it first")
        is_inner = name.endswith(_INNER) and name.removesuffix(_INNER) in names
        is_guard = name + _INNER in names
        if "docstrings" in what and not is_inner:
            _document(edits, name, function, names.get(name + _INNER, function))
        if "error-handling" in what and not (is_inner or is_guard):
            if name in exported:
                raise cannot_update(exported[name], f"passes on the definition of {name}")
            _guard(edits, name, function, unit)
        if "logging" in what and not is_guard:
            _log(edits, name.removesuffix(_INNER) if is_inner else name, function, unit)
    return edits.result()


def _document(edits: Editor, name: str, function: Node, work: Node) -> None:
    above, before = function.prev_sibling, edits.before(function)
    if above and above.type == "comment" and above.end_point[0] + 1 == function.start_point[0]:
        is_beside_code = bool(edits.before(above).strip())
        if not (is_beside_code or text(above).startswith(("#!", "# shellcheck"))):
            return
    if before.strip():
        return
    used = {text(each) for each in below(work) if each.type.endswith("variable_name")}
    places = sorted((each for each in used if re.fullmatch("[1-9][0-9]?", each)), key=int)
    lines = [f"#   ${each}: TODO" for each in places + ["@"] * bool(used & {"@", "*"})]
    lines = [f"# {name_as_sentence(name)}", *["# Arguments:"] * bool(lines), *lines]
    edits.insert(edits.start(function), "".join(f"{line}\n{before}" for line in lines))


def _log(edits: Editor, name: str, function: Node, unit: str) -> None:
    """Log the number of arguments. Their values are left out, as one may be a password."""
    body: Any = part(function, "body")
    line = f'echo "{name} called with $# arguments" >&2'
    if not (body.type in ("compound_statement", "subshell") and text(body)[:2] != "(("):
        edits.insert(edits.start(body), f"{{ {line}; ")
        edits.insert(edits.end(body), "; }")
        return
    first = next((each for each in body.named_children if each.type != "comment"), None)
    if not first or _LOGS.match(text(first)):
        return
    if re.search(r"\$\{?(\?|PIPESTATUS)", text(first)):  # an echo would overwrite that status
        return
    if edits.before(first).strip():
        edits.insert(edits.start(first), f"{line}; ")
        return
    opening = body.children[0]
    if (beside := opening.next_sibling).start_point[0] == opening.start_point[0]:
        opening = beside
    edits.insert(edits.end(opening), f"\n{edits.indent(first) or unit}{line}")


def _guard(edits: Editor, name: str, function: Node, unit: str) -> None:
    """Report failures by wrapping the function in another.

    `|| ...` would turn `set -e` off within it, and an ERR trap would replace the caller's.
    """
    lines = [
        f'{name}{_INNER} "$@"',
        "local status=$?",
        f'if ((status)); then echo "{name} failed with status $status" >&2; fi',
        'return "$status"',
    ]
    margin = edits.indent(function)
    body = "".join(f"{margin}{unit}{line}\n" for line in lines)
    edits.insert(edits.start(function), f"{name}() {{\n{body}{margin}}}\n\n{margin}")
    word: Any = part(function, "name")
    edits.insert(edits.end(word), _INNER)
