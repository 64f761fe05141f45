"""Says what code is for, what effects it has and which patterns it uses. The code is not run."""

import ast
from collections.abc import Iterator
from typing import Any

from kernel_pool import InvalidRequest
from kernel_pool.sdk import in_thread
from kernel_pool_analysis import Analysis, analyze, syntax
from kernel_pool_analysis.syntax import Source

from ..comments import comments
from ..model import Model, fenced
from ..verifier import Evidence, Verdict
from .results import Explanation

_SYSTEM = (
    "You explain code to an experienced programmer. In a few plain sentences, say what it is for, "
    "how it behaves, also at its edges, and which patterns it uses. Do not repeat the code."
)
_MARKS = ("#", "//", "/*", "--")


async def explain(code: str, language: str, model: Model | None) -> Explanation:
    found = await in_thread(_from_structure, code, language)
    if model is None:
        return found
    reply = await model.chat(_SYSTEM).ask(fenced(code, language))
    why = f"the prose is the model {model.name}'s, and nothing has checked it"
    note = Evidence("prose", None, f"{why}; it was cut off" if reply.cut_off else why)
    return found.model_copy(
        update={"prose": reply.text.strip() or None, "verdict": found.verdict.plus(note)}
    )


def _from_structure(code: str, language: str) -> Explanation:
    analysis = analyze(code, language, types=False)
    for each in analysis.findings:
        if each.category == "syntax" and each.severity == "error":
            raise InvalidRequest(
                f"cannot explain code that does not parse ({each.headline}); correct it"
            )
    source = syntax.cell_source(code, language)
    if source.tree is None:
        raise InvalidRequest("cannot explain code that is too new for the Python that runs kpool")
    return Explanation(
        language=language,
        purpose=_purpose(code, source, analysis),
        behavior=[*_definitions(analysis), *effects(source)],
        patterns=patterns(source),
        verdict=Verdict(
            evidence=[
                Evidence("syntax", True),
                Evidence(
                    "runs", None, "this is read from the code's structure, and it was not run"
                ),
            ],
            findings=analysis.findings,
        ),
    )


def _purpose(code: str, source: Source, analysis: Analysis) -> str:
    if said := _documentation(code, source):
        return " ".join(said.partition("\n\n")[0].split())
    structure = analysis.structure
    names = [each.name for each in (*structure.classes, *structure.functions)]
    if names := [name for name in names if "." not in name and name != "<anonymous>"]:
        return f"It defines {', '.join(names)}, and does not say what for."
    kind = "SQL" if source.language == "sql" else "a script"
    return f"It is {kind} that does not say what it is for."


def _documentation(code: str, source: Source) -> str | None:
    """The module's docstring, else a comment at the top, else its first definition's docstring."""
    tree = source.tree if source.language == "python" else None
    if tree and (text := ast.get_docstring(tree)):
        return text
    body = code.partition("\n")[2] if code.startswith("#!") else code
    if body.lstrip().startswith(_MARKS) and (found := comments(body, source.language)):
        return found[0]
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    documented = (each for each in (tree.body if tree else ()) if isinstance(each, kinds))
    return next((f"{e.name}: {text}" for e in documented if (text := ast.get_docstring(e))), None)


def _definitions(analysis: Analysis) -> Iterator[str]:
    structure = analysis.structure
    if structure.imports:
        yield f"It imports {', '.join(structure.imports)}."
    for each in sorted([*structure.classes, *structure.functions], key=lambda each: each.line):
        if each.kind == "class":
            yield f"Line {each.line} defines the class {each.name}."
        elif each.name != "<anonymous>":
            count = each.complexity - 1
            yield (
                f"Line {each.line} defines {each.name}({', '.join(each.parameters)}), "
                f"which makes {count or 'no'} {'decision' if count == 1 else 'decisions'}."
            )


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
    """Describe the code's effects. They are guessed from the names that it calls."""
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
