"""Gives a Python function a new name and signature, and updates the code that uses it."""

import ast
import dataclasses
import keyword
import re
from collections.abc import Sequence
from typing import Any

import libcst as cst

from kernel_pool import InvalidRequest
from kernel_pool_analysis.syntax import parse_python

from . import signatures
from .parsing import python_tree
from .python_names import Names, below, normal_name
from .signatures import Adapted, Parameter, Parameters, cannot_update

_ONLY_BY_POSITION, _EITHER, _ONLY_BY_NAME = range(3)


def adapted(code: str, function: str, name: str, parameters: Parameters | None) -> Adapted:
    change = _Change(Names(code), function, name, parameters)
    return Adapted(change.names.module.visit(change).code, change.positional)


class _Change(cst.CSTTransformer):
    def __init__(self, names: Names, old: str, new: str, wanted: Parameters | None) -> None:
        super().__init__()
        self.names, self._old_name, self._new_name = names, old, new
        found = signatures.variables(names.uses)
        uses = [use for use, variable in found.items() if variable == (names.top, old)]
        self._function = self._definition(uses, wanted is not None)
        given = self._function.params
        self._old = [each for group in GROUPS for each in getattr(given, group)]
        rest = [each for each in (given.star_arg, given.star_kwarg) if isinstance(each, cst.Param)]
        self._signature = signatures.plan_signature(_named(self._old), wanted, _named(rest))
        self._renames, added = self._signature.renames, self._signature.added
        for each in (new, *self._renames.values(), *added):
            if not (each.isidentifier() and each == normal_name(each)) or keyword.iskeyword(each):
                raise InvalidRequest(f"{each!r:.80} cannot be a name in Python; choose another")
        self._kinds = self._parameter_kinds()
        self.positional = self._positional()
        self._moves_arguments = signatures.moves_arguments(self.positional)
        inside = names.inside(self._function)
        renames = {(inside, name): to for name, to in self._renames.items()}
        renames[names.top, old] = new
        changed = signatures.new_names(names.uses, renames, [(inside, name) for name in added])
        self._new = {use.node: name for use, name in changed.items()}
        self._refuse_dynamic_lookups(inside)
        self._calls = {self._call_of(use.node) for use in uses if not use.binds}

    def _definition(self, uses: list[signatures.Use], is_changed: bool) -> cst.FunctionDef:
        made = [self.names.parents[use.node] for use in uses if use.binds]
        if is_changed and len(made) > 1:
            raise cannot_update(self.names.line(made[1]), f"defines {self._old_name} again")
        return next(each for each in made if isinstance(each, cst.FunctionDef))

    def _parameter_kinds(self) -> list[int]:
        """Say how each parameter is passed. A new one is passed as its neighbours are."""
        given = self._function.params
        old = [kind for kind, group in enumerate(GROUPS) for _ in getattr(given, group)]
        known = [None if p.source is None else old[p.source] for p in self._signature.parameters]
        kinds: list[int] = []
        for place, kind in enumerate(known):
            later = min((k for k in known[place:] if k is not None), default=_ONLY_BY_NAME)
            if kind is None and isinstance(given.star_arg, cst.Param):
                if later != _ONLY_BY_NAME:
                    raise InvalidRequest("the function takes *args; list added parameters last")
                kind = _ONLY_BY_NAME
            kinds.append(max([*kinds, min(later, _EITHER)]) if kind is None else kind)
        if kinds != sorted(kinds):
            raise InvalidRequest("a parameter cannot move past / or *; keep it on its side")
        return kinds

    def _positional(self) -> tuple[Parameter, ...]:
        found = []
        for each in self._signature.parameters[: sum(k != _ONLY_BY_NAME for k in self._kinds)]:
            if each.source is not None and not each.default:
                default = self._old[each.source].default
                text = default and self.names.module.code_for_node(default)
                each = dataclasses.replace(each, default=text)
            found.append(each)
        signatures.check_defaults([(each.name, bool(each.default)) for each in found])
        return tuple(found)

    def _refuse_dynamic_lookups(self, inside: signatures.Scope) -> None:
        is_changed = bool(self._renames or self._signature.added)
        old = {*self._renames, *{self._old_name} - {self._new_name}}
        strings = (each for each in self.names.nodes if isinstance(each, cst.SimpleString))
        is_quoted = any(old.intersection(re.findall(r"\w+", each.value)) for each in strings)
        for use in self.names.uses:
            call = self.names.parents[use.node]
            if isinstance(call, cst.Call) and call.func is use.node:
                lists = use.name in ("locals", "vars") and not call.args and use.scope is inside
                if (lists and is_changed) or (
                    use.name in ("eval", "exec", "globals") and is_quoted
                ):
                    raise cannot_update(self.names.line(call), f"finds names through {use.name}()")

    def _call_of(self, node: cst.Name) -> cst.Call | None:
        """The call that this use of the function's name makes, if it can be updated."""
        parent, line = self.names.parents[node], self.names.line
        if isinstance(parent, cst.Call):
            stars = {each.star for each in parent.args}
            if ("*" in stars and self._moves_arguments) or ("**" in stars and self._renames):
                raise cannot_update(line(node), "unpacks its arguments")
            return parent
        if isinstance(parent, cst.Attribute | cst.NameItem):  # as in `f.cache_clear()`
            return None
        call: Any = self.names.parents[parent] if isinstance(parent, cst.Arg) else None
        named = [each.keyword.value for each in getattr(call, "args", ()) if each.keyword]
        if self._moves_arguments or self._renames.keys() & named:  # as `partial` passes them on
            raise cannot_update(line(node), f"passes {self._old_name} on without calling it")
        return None

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:
        if original_node not in self._new:
            return updated_node
        parent = self.names.parents[original_node]
        if isinstance(parent, cst.ImportAlias):
            raise cannot_update(self.names.line(original_node), f"imports {original_node.value}")
        if isinstance(parent, cst.FormattedStringExpression) and parent.equal:
            raise cannot_update(self.names.line(parent), f"prints the name {original_node.value}")
        return updated_node.with_changes(value=self._new[original_node])

    def leave_SimpleString(
        self, original_node: cst.SimpleString, updated_node: cst.SimpleString
    ) -> cst.SimpleString:
        above: list[Any] = [original_node]
        while len(above) < 5 and above[-1] in self.names.parents:
            above.append(self.names.parents[above[-1]])
        text = updated_node.value
        if above[-1] is self._function and isinstance(above[1], cst.Expr) and self._renames:
            entry = r"(?m)(^[ \t]*\**|:(?:param|type) (?:\w+ )?|`)(\w+)(?= ?:| \(.*\):|`)"
            text = re.sub(entry, lambda m: m[1] + self._renames.get(m[2], m[2]), text)
        elif updated_node.raw_value == self._old_name and any(map(_sets_all, above)):
            text = f"{updated_node.quote}{self._new_name}{updated_node.quote}"
        return updated_node.with_changes(value=text)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if original_node not in self._calls:
            return updated_node
        gathered = _named(self._function.params.posonly_params)
        by_name = {old: new for old, new in self._renames.items() if old in _named(self._old)}
        old = []
        for each in updated_node.args:
            name = normal_name(each.keyword.value) if each.keyword else ""
            if name in by_name and name not in gathered:
                each = each.with_changes(keyword=cst.Name(by_name[name]))
            elif name in (*by_name.values(), *self._signature.added):
                raise signatures.name_taken(name)  # so far, **kwargs gets that keyword
            old.append(each)
        if self._moves_arguments:
            new = self._moved(old, original_node)
            old = with_layout_of(old, new, updated_node.whitespace_before_args)
        return updated_node.with_changes(args=old)

    def _moved(self, old: list[cst.Arg], call: cst.Call) -> list[cst.Arg]:
        """Reorder a call's arguments, or name them if that would skip a default or be unsafe."""
        given = [each for each in old if not (each.keyword or each.star)]
        new = signatures.reorder_arguments(self.positional, given)
        if None not in new and not order_matters(given):
            return [*filter(None, new), *old[len(given) :]]
        kept = next(n for n, each in enumerate([*self.positional, None]) if not _stays(each, n))
        if len(given) > len(self.positional) or _ONLY_BY_POSITION in self._kinds[kept:]:
            raise cannot_update(self.names.line(call), "would have to name its arguments")
        names = {each.source: each.name for each in self.positional}
        return [
            by_keyword(each, names[place]) if kept <= place < len(given) else each
            for place, each in enumerate(old)
        ]

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        if original_node is not self._function:
            return updated_node
        given = updated_node.params
        old = [each for group in GROUPS for each in getattr(given, group)]
        new = [declared(each, old) for each in self._signature.parameters]
        changes: dict[str, Any] = {
            group: [each for each, its in zip(new, self._kinds, strict=True) if its == kind]
            for kind, group in enumerate(GROUPS)
        }
        changed = given.with_changes(**changes)
        if any(p.source != place for place, p in enumerate(self._signature.parameters)):
            opening = updated_node.whitespace_before_params
            spaced = with_layout_of(given.children, changed.children, opening)
            changed = with_children(changed, spaced)
        return updated_node.with_changes(params=changed)


def _named(parameters: Any) -> list[str]:
    return [normal_name(each.name.value) for each in parameters]


def _stays(parameter: Parameter | None, place: int) -> bool:
    return parameter is not None and parameter.source == place


def _sets_all(node: cst.CSTNode) -> bool:
    target = node.targets[0].target if isinstance(node, cst.Assign) else None
    return isinstance(target, cst.Name) and target.value == "__all__"


GROUPS = ("posonly_params", "params", "kwonly_params")

_HAVE_EFFECTS = (cst.Call, cst.Await, cst.Yield, cst.NamedExpr)
_READ_STATE = (*_HAVE_EFFECTS, cst.Attribute, cst.Subscript)
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_SPACE = cst.SimpleWhitespace(" ")


def with_layout_of(old: Sequence[Any], new: Sequence[Any], opening: Any) -> list[Any]:
    """Give the new items the old commas and line breaks. `opening` follows the bracket."""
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
    """The white space and comments that follow a parameter or an argument."""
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
    """Whether evaluating one argument could change the value of another."""
    held = [[type(node) for node in below(each)] for each in given]
    acts = any(kind in _HAVE_EFFECTS for kinds in held for kind in kinds)
    reads = sum(any(kind in _READ_STATE for kind in kinds) for kinds in held)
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
    """Parse exactly one expression, with no comment, so that it cannot inject other code."""
    try:
        match parse_python(f"f(a={text})").body:
            case [ast.Expr(ast.Call(ast.Name(), [], [_]) as call)]:
                if call.end_col_offset == len(f"f(a={text})".encode()):
                    python_tree(text)
                    return cst.parse_expression(text)
    except (SyntaxError, cst.ParserSyntaxError):
        pass
    raise InvalidRequest(f"{text!r:.80} is not one Python expression; correct it")
