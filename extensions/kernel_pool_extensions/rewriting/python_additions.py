"""Adds logging, docstring stubs and error handling to Python functions and methods."""

import ast
from collections.abc import Collection, Sequence
from typing import Any

import libcst as cst
from libcst import matchers as m

from .parsing import is_sensitive, name_as_sentence, no_functions
from .python_names import Names, below

_NESTED = (cst.FunctionDef, cst.Lambda, cst.ClassDef)
_RAISE_BY_DESIGN = ("__next__", "__anext__", "__getattr__", "__getattribute__")


def _line(*statements: Any) -> m.SimpleStatementLine:
    return m.SimpleStatementLine([*statements, m.ZeroOrMore()])


_DOCSTRING = _line(m.Expr(m.SimpleString() | m.ConcatenatedString()))
_IMPORT = _line(m.Import() | m.ImportFrom())
_PLACEHOLDER = _line(m.Pass() | m.Expr(m.Ellipsis()))
_CALLED = m.Arg(m.SimpleString(m.MatchRegex(r'"\S+ called( with .*)?"')))
_LOGS = _line(m.Expr(m.Call(m.Attribute(attr=m.Name("debug")), [_CALLED, m.ZeroOrMore()])))
_RAISES = m.IndentedBlock([m.ZeroOrMore(), _line(m.Raise(None))])
_HANDLES = m.Try(handlers=[m.ZeroOrMore(), m.ExceptHandler(_RAISES, m.Name("Exception"))])
_GETS_LOGGER = m.Call(m.Attribute(m.Name(), m.Name("getLogger")))
_SETS_LOGGER = _line(m.Assign([m.AssignTarget(m.Name())], _GETS_LOGGER))


def added(code: str, what: Collection[str]) -> str:
    names = Names(code)
    adder = _Adder(what, *_logger(names), names.module.default_indent)
    module = names.module.visit(adder)
    if not adder.found:
        raise no_functions()
    return (_with_logger(module, names, adder.logger) if adder.needs_logger else module).code


def _logger(names: Names) -> tuple[str, bool]:
    """Choose the logger's name, and say whether the code already creates that logger in time."""
    for statement in names.module.body:
        if isinstance(statement, cst.BaseCompoundStatement):
            break
        if m.matches(statement, _SETS_LOGGER):
            line: Any = statement
            name = line.body[0].targets[0].target.value
            if _is_bound_once(names, name):
                return name, True
    return _unused(names, "logger"), False


def _is_bound_once(names: Names, name: str) -> bool:
    return sum(use.binds for use in names.uses if use.name == name) == 1


def _unused(names: Names, name: str) -> str:
    taken = {use.name for use in names.uses}
    choices = (name, f"_{name}", *(f"{name}{number}" for number in range(2, len(taken) + 3)))
    return next(each for each in choices if each not in taken)


def _with_logger(module: cst.Module, names: Names, logger: str) -> cst.Module:
    body: list[Any] = list(module.body)
    start = end = int(m.matches(body[0], _DOCSTRING))
    while m.matches(body[end], _IMPORT):
        end += 1
    imports = [ast.unparse(ast.parse(module.code_for_node(each))) for each in body[start:end]]
    library, new = "logging", []
    if "import logging" not in imports or not _is_bound_once(names, library):
        library = _unused(names, library)
        line = "import logging" + f" as {library}" * (library != "logging")
        new.append(cst.parse_statement(line))
    blank = cst.EmptyLine(indent=False)
    made = cst.parse_statement(f"{logger} = {library}.getLogger(__name__)")
    lines = list(body[end].leading_lines)
    header = list(module.header)
    while end == 0 and header and header[-1].comment and not _is_for_the_file(header[-1].comment):
        lines.insert(0, header.pop())  # the comment just above a function is that function's
    spaced = next((n for n, each in enumerate(lines) if each.comment), len(lines))
    wanted = 2 if isinstance(body[end], cst.FunctionDef | cst.ClassDef) else 1
    body[end] = body[end].with_changes(leading_lines=[blank] * (wanted - spaced) + lines)
    if new and start == end == 1:
        new[0] = new[0].with_changes(leading_lines=[blank])
    body[end:end] = [*new, made.with_changes(leading_lines=[blank])]
    return module.with_changes(body=body, header=header)


def _is_for_the_file(comment: cst.Comment) -> bool:
    return comment.value.startswith(("#!", "# ///")) or "coding:" in comment.value


class _Adder(cst.CSTTransformer):
    def __init__(self, what: Collection[str], logger: str, has_logger: bool, unit: str) -> None:
        super().__init__()
        self._what, self.logger, self._has_logger, self._unit = what, logger, has_logger, unit
        self.found = self.needs_logger = False
        self._indents: list[str] = []
        self._classes: list[str] = []

    def visit_IndentedBlock(self, node: cst.IndentedBlock) -> None:
        self._indents.append(node.indent or self._unit)

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.IndentedBlock:
        self._indents.pop()
        return updated_node

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self._classes.append(node.name.value)

    def leave_ClassDef(
        self, original_node: cst.ClassDef, updated_node: cst.ClassDef
    ) -> cst.ClassDef:
        name, block = self._classes.pop(), _as_block(updated_node.body)
        self.found |= "docstrings" in self._what
        if "docstrings" not in self._what or m.matches(block.body[0], _DOCSTRING):
            return updated_node
        first, *rest = block.body
        spaced = first.with_changes(leading_lines=_after_a_blank(first))
        stub = cst.parse_statement(f'"""{name_as_sentence(name)}"""')
        return updated_node.with_changes(body=block.with_changes(body=[stub, spaced, *rest]))

    def visit_FunctionDef(self, node: cst.FunctionDef) -> bool:
        return False  # nested functions are left alone

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        self.found = True
        block = _as_block(updated_node.body)
        name = ".".join([*self._classes, updated_node.name.value])
        rest = list(block.body)
        head = [rest.pop(0)] if m.matches(rest[0], _DOCSTRING) else []
        if "docstrings" in self._what and not head:
            margin = "".join([*self._indents, block.indent or self._unit])
            head.append(self._docstring(updated_node, margin))
        if not all(m.matches(each, _PLACEHOLDER) for each in rest):
            if m.matches(rest[0], _LOGS):
                head.append(rest.pop(0))
            elif "logging" in self._what:
                head.append(self._entry(updated_node, name))
            is_handled = not rest or (len(rest) == 1 and m.matches(rest[0], _HANDLES))
            is_handled |= updated_node.name.value in _RAISE_BY_DESIGN
            if "error-handling" in self._what and not is_handled:
                rest = [self._guarded(rest, name, block.indent)]
        if [*head, *rest] == list(block.body):
            return updated_node
        return updated_node.with_changes(body=block.with_changes(body=[*head, *rest]))

    def _parameters(self, function: cst.FunctionDef) -> list[cst.Param]:
        """The parameters less `self`, whose `__repr__` may be the method that is logged."""
        found = [each for each in function.params.children if isinstance(each, cst.Param)]
        static = m.Decorator(m.Name("staticmethod"))
        is_bound = self._classes and not any(m.matches(d, static) for d in function.decorators)
        return found[1:] if is_bound and found and not found[0].star else found

    def _entry(self, function: cst.FunctionDef, name: str) -> cst.BaseStatement:
        self.needs_logger = not self._has_logger
        names = [each.name.value for each in self._parameters(function)]
        shown = ", ".join(f"{each}={'***' if is_sensitive(each) else '%r'}" for each in names)
        message = f'"{name} called with {shown}"' if names else f'"{name} called"'
        values = [each for each in names if not is_sensitive(each)]
        return cst.parse_statement(f"{self.logger}.debug({', '.join([message, *values])})")

    def _guarded(self, body: Sequence[cst.BaseStatement], name: str, indent: str | None) -> cst.Try:
        self.needs_logger = not self._has_logger
        report = [f'{self.logger}.exception("{name} failed")', "raise"]
        handler = cst.IndentedBlock([cst.parse_statement(each) for each in report], indent=indent)
        handlers = [cst.ExceptHandler(handler, cst.Name("Exception"))]
        return cst.Try(cst.IndentedBlock(body, indent=indent), handlers)

    def _docstring(self, function: cst.FunctionDef, margin: str) -> cst.BaseStatement:
        own = list(below(function.body, _NESTED))
        raised = (each.exc for each in own if isinstance(each, cst.Raise))
        errors = (each.func if isinstance(each, cst.Call) else each for each in raised)
        names = [each.value for each in errors if isinstance(each, cst.Name)]
        stars = [(p.star if isinstance(p.star, str) else "", p) for p in self._parameters(function)]
        sections = {
            "Args": [f"{star}{each.name.value}: TODO" for star, each in stars],
            "Yields": ["TODO"] * any(isinstance(each, cst.Yield) for each in own),
            "Returns": ["TODO"] * any(isinstance(n, cst.Return) and bool(n.value) for n in own),
            "Raises": [f"{name}: TODO" for name in dict.fromkeys(names) if name[0].isupper()],
        }
        text = ""
        for title, entries in sections.items():
            lines = "".join(f"{margin}{self._unit}{entry}\n" for entry in entries)
            text += f"\n{margin}{title}:\n{lines}" if entries else ""
        text = name_as_sentence(function.name.value) + (f"\n{text}{margin}" if text else "")
        return cst.SimpleStatementLine([cst.Expr(cst.SimpleString(f'"""{text}"""'))])


def _after_a_blank(statement: Any) -> list[cst.EmptyLine]:
    lines = list(statement.leading_lines)
    return lines if lines and not lines[0].comment else [cst.EmptyLine(indent=False), *lines]


def _as_block(body: Any) -> cst.IndentedBlock:
    """Give a one-line body, as in `def f(): return 1`, an indented block."""
    if isinstance(body, cst.IndentedBlock):
        return body
    bare = (each.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for each in body.body)
    lines = [cst.SimpleStatementLine([each]) for each in bare]
    return cst.IndentedBlock(lines, header=body.trailing_whitespace)
