"""Writes Python's parameters and arguments, and lays them out so that each keeps its comment."""

import ast
from collections.abc import Sequence
from typing import Any

import libcst as cst

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import parse_python

from .python_names import below
from .signatures import Parameter
from .text import python_tree

GROUPS = ("posonly_params", "params", "kwonly_params")

_ACTS = (cst.Call, cst.Await, cst.Yield, cst.NamedExpr)
_READS = (*_ACTS, cst.Attribute, cst.Subscript)
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_SPACE = cst.SimpleWhitespace(" ")


def laid_out(old: Sequence[Any], new: Sequence[Any], opening: Any) -> list[Any]:
    """Each place keeps its comma and line break. `opening` is what follows the bracket."""
    if not old:
        return list(new)
    is_stacked = isinstance(opening, cst.ParenthesizedWhitespace) and _has_comma(old[-1])
    is_stacked &= isinstance(_gap(old[-1]), cst.ParenthesizedWhitespace)
    gaps = [_gap(each) for each in old[:-1]]
    spare = gaps[-1] if gaps else opening if is_stacked else _SPACE
    gaps += [spare] * (len(new) - len(old)) + [_gap(old[-1])]
    found = []
    for item, gap in zip(new, gaps, strict=True):
        gap = _with_comments_of(_gap(item), gap)
        has_comma = len(found) < len(new) - 1 or _has_comma(old[-1])
        comma = cst.Comma(whitespace_after=gap) if has_comma else cst.MaybeSentinel.DEFAULT
        changes: dict[str, Any] = {"comma": comma}
        if field := _last_field(item):
            changes[field] = cst.SimpleWhitespace("") if has_comma else gap
        found.append(item.with_changes(**changes))
    return found


def _has_comma(item: Any) -> bool:
    return isinstance(item.comma, cst.Comma)


def _last_field(item: Any) -> str | None:
    fields = ("whitespace_after_param", "whitespace_after_arg")
    return next((field for field in fields if hasattr(item, field)), None)


def _gap(item: Any) -> Any:
    """The white space and comments that follow it."""
    field = _last_field(item)
    last = getattr(item, field) if field else cst.SimpleWhitespace("")
    if isinstance(last, cst.ParenthesizedWhitespace) or not _has_comma(item):
        return last
    return item.comma.whitespace_after


def _with_comments_of(own: Any, gap: Any) -> Any:
    is_broken = isinstance(own, cst.ParenthesizedWhitespace)
    if isinstance(gap, cst.ParenthesizedWhitespace):
        source = own if is_broken else cst.ParenthesizedWhitespace()
        return gap.with_changes(first_line=source.first_line, empty_lines=source.empty_lines)
    return own if is_broken and (own.first_line.comment or own.empty_lines) else gap


def with_children(parameters: cst.Parameters, children: list[Any]) -> cst.Parameters:
    by_old = dict(zip(parameters.children, children, strict=True))
    changes: dict[str, Any] = {
        group: [by_old[each] for each in getattr(parameters, group)] for group in GROUPS
    }
    for field in ("posonly_ind", "star_arg", "star_kwarg"):
        changes[field] = by_old.get(value := getattr(parameters, field), value)
    return parameters.with_changes(**changes)


def order_matters(given: Sequence[cst.Arg]) -> bool:
    """Whether to evaluate one argument could change another."""
    held = [[type(node) for node in below(each)] for each in given]
    acts = any(kind in _ACTS for kinds in held for kind in kinds)
    reads = sum(any(kind in _READS for kind in kinds) for kinds in held)
    return (acts and reads > 1) or any(cst.NamedExpr in kinds for kinds in held)


def by_keyword(argument: cst.Arg, name: str) -> cst.Arg:
    value = argument.value
    if isinstance(value, cst.NamedExpr | cst.GeneratorExp) and not value.lpar:
        value = value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return argument.with_changes(keyword=cst.Name(name), equal=_TIGHT, value=value)


def declared(wanted: Parameter, old: list[cst.Param]) -> cst.Param:
    made = cst.Param(cst.Name(wanted.name)) if wanted.source is None else old[wanted.source]
    if wanted.annotation:
        made = made.with_changes(annotation=cst.Annotation(_expression(wanted.annotation)))
    if wanted.default:
        made = made.with_changes(default=_expression(wanted.default))
    if made.default and (wanted.annotation or wanted.default):
        made = made.with_changes(equal=cst.AssignEqual() if made.annotation else _TIGHT)
    return made


def _expression(text: str) -> cst.BaseExpression:
    """Just one, with no comment, so that it cannot reach past its place."""
    try:
        match parse_python(f"f(a={text})").body:
            case [ast.Expr(ast.Call(ast.Name(), [], [_]) as call)]:
                if call.end_col_offset == len(f"f(a={text})".encode()):
                    python_tree(text)
                    return cst.parse_expression(text)
    except (SyntaxError, cst.ParserSyntaxError):
        pass
    raise InvalidRequest(f"{text!r:.80} is not one Python expression; correct it")
