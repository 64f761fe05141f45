"""What the syntax of code shows: the effects that it has, and the patterns that it uses."""

import ast
from collections.abc import Iterator
from typing import Any

from kernel_pool_analysis import syntax
from kernel_pool_analysis.syntax import Source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = "for_statement for_in_statement c_style_for_statement while_statement do_statement".split()

# Each pattern, and the kinds of node that show it, in any of the three kinds of tree.
_BY_NODE = {
    "loop": f"For AsyncFor While {' '.join(_LOOPS)}",
    "comprehension": "ListComp SetComp DictComp GeneratorExp",
    "generator": "Yield YieldFrom yield_expression",
    "context manager": "With AsyncWith",
    "error handling": "Try TryStar try_statement",
    "asynchronous code": "Await AsyncFunctionDef await_expression",
    "pattern matching": "Match switch_statement case_statement",
    "class": "ClassDef class_declaration",
    "pipeline": "pipeline",
    "regular expression": "regex",
    "join": "sql:Join",
    "aggregation": "sql:Group",
    "window function": "sql:Window",
    "common table expression": "sql:CTE",
    "subquery": "sql:Subquery",
    "set operation": "sql:Union sql:Intersect sql:Except",
    "sorting": "sql:Order",
}
_BY_CALL = {
    "sorting": "sorted sort toSorted",
    "map, filter or reduce": "map filter reduce flatMap",
    "regular expression": "re.* RegExp grep sed",
    "memoisation": "cache lru_cache cached_property",
    "data class": "dataclass",
}
_EFFECTS = {
    "prints": "print console.* echo printf",
    "reads its input": "input prompt",
    "uses files": "open read_text write_text read_csv to_csv shutil.* readTextFile writeTextFile"
    " readTextFileSync writeTextFileSync cp mv rm mkdir touch tee",
    "uses the network": "requests.* httpx.* urlopen socket.* fetch curl wget",
    "runs other programs": "subprocess.* os.system os.popen Deno.Command",
    "depends on chance or the time": "random.* Math.random now today time.time date",
}
_SQL_VERBS = {
    "Create": "creates",
    "Insert": "adds rows to",
    "Update": "changes rows of",
    "Delete": "deletes rows of",
    "Drop": "drops",
    "Alter": "alters",
}


def patterns(source: Source) -> list[str]:
    kinds = set(_kinds(source))
    found = [name for name, shown in _BY_NODE.items() if kinds.intersection(shown.split())]
    found += _called(source, _BY_CALL)
    if source.language == "python":
        found += _python_patterns(source.tree)
    elif source.language != "sql":
        found += _tree_patterns(source.tree)
    return sorted(set(found))


def effects(source: Source) -> list[str]:
    """Judged by the names that it calls, so they are neither certain nor complete."""
    if source.language == "sql":
        return [text for tree in source.tree for text in _statement(tree)]
    found = [f"It {effect}." for effect in _called(source, _EFFECTS)]
    if source.language == "python":
        raised = (node.exc for node in ast.walk(source.tree) if isinstance(node, ast.Raise))
        names = [ast.unparse(getattr(each, "func", each)) for each in raised if each]
    else:
        thrown = (node for node in syntax.below(source.tree) if node.type == "throw_statement")
        names = [syntax.text(syntax.part(node.named_children[0], "constructor")) for node in thrown]
    return found + [f"It may raise {name}." for name in dict.fromkeys(names) if name]


def _kinds(source: Source) -> Iterator[str]:
    if source.language == "python":
        return (type(node).__name__ for node in ast.walk(source.tree))
    if source.language == "sql":
        return (f"sql:{type(node).__name__}" for tree in source.tree for node in tree.walk())
    return (node.type for node in syntax.below(source.tree))


def _called(source: Source, table: dict[str, str]) -> list[str]:
    names = set()
    for name in _callees(source.tree) if source.language != "sql" else ():
        names |= {name, name.rpartition(".")[2], f"{name.partition('.')[0]}.*"}
    return [entry for entry, shown in table.items() if names.intersection(shown.split())]


def _callees(tree: Any) -> Iterator[str]:
    if isinstance(tree, ast.AST):
        for node in ast.walk(tree):
            used = [node.func] if isinstance(node, ast.Call) else []
            yield from map(_dotted, [*used, *getattr(node, "decorator_list", ())])
        return
    fields = {"call_expression": "function", "new_expression": "constructor", "command": "name"}
    for node in (node for node in syntax.below(tree) if node.type in fields):
        yield syntax.text(syntax.part(node, fields[node.type]))


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _python_patterns(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.For | ast.While):
            inner = (each for part in node.body for each in ast.walk(part))
            if any(isinstance(each, ast.For | ast.While) for each in inner):
                yield "nested loops"
        if not isinstance(node, _FUNCTIONS):
            continue
        if {node.name, f"self.{node.name}"}.intersection(_callees(node)):
            yield "recursion"
        if node.decorator_list:
            yield "decorator"
        first = node.body[min(bool(ast.get_docstring(node)), len(node.body) - 1)]
        leaves = isinstance(first, ast.If) and isinstance(first.body[-1], ast.Return | ast.Raise)
        if leaves and first is not node.body[-1]:
            yield "guard clause"


def _tree_patterns(tree: Any) -> Iterator[str]:
    for node in syntax.below(tree):
        if node.type in _LOOPS and any(each.type in _LOOPS for each in syntax.above(node)):
            yield "nested loops"
        is_function = node.type in ("function_declaration", "function_definition")
        if is_function and syntax.text(syntax.part(node, "name")) in _callees(node):
            yield "recursion"


def _statement(tree: Any) -> Iterator[str]:
    from sqlglot import exp

    own = {each.alias for each in tree.find_all(exp.CTE)}
    tables = [each.name for each in tree.find_all(exp.Table) if each.name and each.name not in own]
    if verb := _SQL_VERBS.get(type(tree).__name__):
        subject = tree.this.find(exp.Table) if hasattr(tree.this, "find") else None
        if name := subject.name if subject else next(iter(tables), None):
            yield f"It {verb} {name}."
            tables.remove(name)
    if tables:
        yield f"It reads {', '.join(dict.fromkeys(tables))}."
    if isinstance(tree, exp.Select):
        columns = (each.output_name or each.sql("duckdb") for each in tree.selects)
        yield f"It gives the columns {', '.join(columns)}."
