"""The names in Python code, each with its scope."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import metadata

from ..edits.source import does_not_parse
from .parsing import python_tree
from .signatures import Scope, Use

_CAPTURES = (cst.MatchAs, cst.MatchStar, cst.MatchMapping)


def parsed(code: str) -> cst.Module:
    python_tree(code)  # `ast` gives better errors, and copes with deeper nesting
    try:
        return cst.parse_module(code)
    except cst.ParserSyntaxError as error:
        raise does_not_parse(error.raw_line, "libcst cannot read it") from None


def normal_name(name: str) -> str:
    """Normalise a name's Unicode, as Python does before it compares names."""
    return unicodedata.normalize("NFKC", name)


def below(node: cst.CSTNode, but: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yield the node and its descendants in source order, skipping those of the types in `but`."""
    waiting = [node]
    while waiting:
        yield (each := waiting.pop())
        waiting += [child for child in reversed(each.children) if not isinstance(child, but)]


class Names:
    """Every use of a name in a module, with its scope.

    libcst gives the scopes. Its own bindings are not used, since they miss `match` captures, `:=`
    in comprehensions, and the names in `global` and `nonlocal`.
    """

    def __init__(self, code: str) -> None:
        self._wrapper = metadata.MetadataWrapper(parsed(code), unsafe_skip_copy=True)
        self.module = self._wrapper.module
        self.parents = self._wrapper.resolve(metadata.ParentNodeProvider)
        self._cst_scopes = self._wrapper.resolve(metadata.ScopeProvider)
        self._contexts = self._wrapper.resolve(metadata.ExpressionContextProvider)
        self.top = Scope()
        self._scopes: dict[Any, Scope] = {}
        self.nodes = list(below(self.module))
        found = (self._use(node) for node in self.nodes if isinstance(node, cst.Name))
        self.uses = [use for use in found if use]

    def line(self, node: cst.CSTNode) -> int:
        return self._wrapper.resolve(metadata.PositionProvider)[node].start.line

    def inside(self, function: cst.FunctionDef) -> Scope:
        return self._scope(self._cst_scopes[function.body])

    def _scope(self, theirs: Any) -> Scope:
        if isinstance(theirs, metadata.GlobalScope):
            return self.top
        if theirs not in self._scopes:
            is_class = isinstance(theirs, metadata.ClassScope)
            self._scopes[theirs] = Scope(self._scope(theirs.parent), is_class)
        return self._scopes[theirs]

    def _use(self, node: cst.Name) -> Use | None:
        parent, name = self.parents[node], normal_name(node.value)
        if isinstance(parent, cst.NameItem):
            statement = self.parents[parent]
            scope = self._scope(self._cst_scopes[statement])
            scope.declared[name] = "global" if isinstance(statement, cst.Global) else "nonlocal"
            return Use(name, scope, False, node)
        if (theirs := self._cst_scopes.get(node)) is None:
            alias = self._imported_by(node)
            return Use(name, self._scope(self._cst_scopes[alias]), True, node) if alias else None
        if isinstance(parent, cst.MatchKeywordElement) and parent.key is node:
            return None
        if isinstance(parent, cst.NamedExpr) and parent.target is node:
            while isinstance(theirs, metadata.ComprehensionScope):
                theirs = theirs.parent
        context = self._contexts.get(node, metadata.ExpressionContext.LOAD)
        binds = context is not metadata.ExpressionContext.LOAD or isinstance(parent, _CAPTURES)
        return Use(name, self._scope(theirs), binds, node)

    def _imported_by(self, node: cst.CSTNode) -> cst.ImportAlias | None:
        parent = self.parents[node]
        if isinstance(parent, cst.AsName):
            alias = self.parents[parent]
            return alias if isinstance(alias, cst.ImportAlias) else None
        if isinstance(parent, cst.Attribute) and parent.value is node:
            return self._imported_by(parent)
        return parent if isinstance(parent, cst.ImportAlias) and not parent.asname else None
