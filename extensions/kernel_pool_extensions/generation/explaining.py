"""Says what code is for, what it does and which patterns it uses. The code is not run."""

import ast
from collections.abc import Iterator

from kernel_pool import InvalidRequest
from kernel_pool.sdk import in_thread
from kernel_pool.sdk.text import headline
from kernel_pool_analysis import Analysis, analyze, syntax
from kernel_pool_analysis.syntax import Source

from ..comments import comments
from ..model import Model, fenced
from ..verifier import Evidence, Verdict
from . import patterns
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
                f"cannot explain code that does not parse ({headline(each)}); mend it"
            )
    source = syntax.cell_source(code, language)
    if source.tree is None:
        raise InvalidRequest("cannot explain code that is too new for the Python that runs kpool")
    return Explanation(
        language=language,
        purpose=_purpose(code, source, analysis),
        behavior=[*_definitions(analysis), *patterns.effects(source)],
        patterns=patterns.patterns(source),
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
