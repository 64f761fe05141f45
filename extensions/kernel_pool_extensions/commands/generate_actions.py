"""What each action of `kpool generate` does. Code goes to stdout, and its verdict to stderr."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernel_pool import InvalidRequest, Pool
from kernel_pool.sdk.cli import pool_options
from kernel_pool.sdk.project import open_regular, replace_file
from kernel_pool.sdk.text import encode_like, log_line, one_line, read_text

from .. import generation
from ..generation import Generated, changing
from ..verifier import Verdict, dialect_of
from . import inputs, printing

Arguments = argparse.Namespace


@dataclasses.dataclass(frozen=True)
class _Outcome:
    code: str | None
    document: dict[str, Any]
    remarks: list[str]


def run(action: str, words: list[str], arguments: Arguments) -> int:
    if action == "templates":
        return _templates(arguments)
    if action == "explain":
        return _explain(words[0], arguments)
    _check_output(arguments)
    with Pool(warm=0, **pool_options(arguments)) as pool:
        outcome = _ACTIONS[action](words, arguments, pool)
    if outcome.code is not None and arguments.output is not None:
        _write_output(outcome.code, arguments)
    if arguments.json:
        printing.document(
            {**outcome.document, "ok": outcome.code is not None, "code": outcome.code}
        )
    else:
        code = outcome.code if arguments.output is None else None
        printing.code(code + "\n" * (not code.endswith("\n")) if code else "")
        for remark in outcome.remarks:
            printing.remark(remark)
    return 1 if outcome.code is None else 0


def _prompt(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    result = generation.generate(
        inputs.read("-") if words[0] == "-" else words[0],
        inputs.language_of(arguments.output or "", arguments),
        arguments.context and inputs.read(arguments.context),
        arguments.require,
        mode=_mode(arguments),
        parameters=_parameters(words[0], arguments),
        templates=arguments.templates,
        pool=pool,
        **inputs.checks(arguments),
    )
    return _outcome_of(result)


def _spec(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    from ..generation.specs import request_of

    spec = inputs.table(words[0])
    named = spec.pop("language", "python")
    language = dialect_of(arguments.language or named)
    how = {"language": language, "mode": _mode(arguments), "templates": arguments.templates}
    if "parts" in spec:
        for key in (key for key in spec if key != "parts"):
            raise InvalidRequest(f"{words[0]} has {key!r:.80} outside `parts`; move it into a part")
        return _outcome_of(generation.from_parts(spec["parts"], pool=pool, **how))
    name = spec.pop("name", "f")
    if "needs" in spec:
        raise InvalidRequest(
            f"{words[0]} has `needs` but no `parts`; put each spec under parts.NAME"
        )
    request_of(name, spec, language)  # names a field that is unknown or missing
    spec = {"inputs": (), "outputs": None, **spec}
    return _outcome_of(generation.from_spec(**spec, name=name, pool=pool, **how))


def _modify(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    code, language = _source(words[0], arguments)
    return _outcome_of(
        generation.modify(code, words[1], language, pool=pool, **inputs.checks(arguments))
    )


def _fix(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    code, language = _source(words[0], arguments)
    findings, remarks = arguments.rule, []
    if arguments.findings is not None:
        listed = changing.findings_of(_findings(arguments.findings, words[0])) or []
        # A review has rules that need the whole project. They must not hold up the others.
        left = changing.undetected(code, dialect_of(language), listed)
        if 0 < len(left) < len(listed):
            listed = [each for each in listed if each not in left]
            rules = ", ".join(
                sorted({each if isinstance(each, str) else each.rule for each in left})
            )
            remarks.append(f"left alone, as they are not found in this file by itself: {rules}")
        findings = [*(findings or ()), *listed]
    how = {"mode": _mode(arguments), **inputs.checks(arguments)}
    outcome = _outcome_of(generation.fix(code, findings, language, pool=pool, **how))
    return dataclasses.replace(outcome, remarks=[*remarks, *outcome.remarks])


def _translate(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    if arguments.to is None:
        raise InvalidRequest("name the target, as in --to typescript")
    code, language = _source(words[0], arguments)
    calls = [inputs.data(each, f"--input {each!r:.80}", "[2, 3]") for each in arguments.input or ()]
    how = {"function": arguments.function, "inputs": calls}
    return _outcome_of(generation.translate(code, arguments.to, language, pool=pool, **how))


def _rewrite(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    from .. import rewriting

    code, language = _source(words[0], arguments)
    how = {
        "language": language,
        "function": arguments.function,
        "examples": inputs.examples(arguments),
    }
    if words[1:]:
        result = rewriting.add(code, words[1:], pool=pool, **how)
    else:
        how |= {"name": arguments.name, "parameters": arguments.parameter}
        result = rewriting.adapt(code, pool=pool, **how)
    code = result.code if result.verdict.ok else None
    return _Outcome(code, result.model_dump(mode="json"), [result.verdict.summary])


def _from_examples(_: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    from ..synthesis import from_examples

    result = from_examples(inputs.examples(arguments), pool=pool, **_seconds(arguments))
    document = {
        "message": result.message,
        "verdict": result.verdict.model_dump(mode="json"),
        "ambiguous": result.ambiguous,
        "alternatives": [dataclasses.asdict(each) for each in result.alternatives],
    }
    return _Outcome(result.code if result.ok else None, document, [result.message])


def _tests(words: list[str], arguments: Arguments, pool: Pool) -> _Outcome:
    from ..testing import generate_tests

    source = inputs.read("-") if words[0] == "-" else Path(words[0])
    functions = None if arguments.function is None else arguments.function.split(",")
    result = generate_tests(source, functions, pool=pool, **_seconds(arguments))
    measured = result.coverage
    remarks = [
        *(f"{name} is left out: {why}" for name, why in result.left_out.items()),
        *result.notes,
        f"they cover {measured.covered_branches} of {measured.branches} branches, "
        f"and {measured.covered_lines} of {measured.lines} lines",
        result.verdict.summary,
    ]
    code = result.code if result.code and result.verdict.ok else None
    return _Outcome(code, result.model_dump(mode="json"), remarks)


_ACTIONS: dict[str, Callable[[list[str], Arguments, Pool], _Outcome]] = {
    "": _prompt,
    "spec": _spec,
    "modify": _modify,
    "fix": _fix,
    "translate": _translate,
    "adapt": _rewrite,
    "add": _rewrite,
    "examples": _from_examples,
    "tests": _tests,
}


def _explain(name: str, arguments: Arguments) -> int:
    result = generation.explain(*_source(name, arguments), mode=_mode(arguments))
    if arguments.json:
        printing.document(result.model_dump(mode="json"))
        return 0
    lines = [f"Purpose: {result.purpose}", *(f"- {each}" for each in result.behavior)]
    lines += [f"Patterns: {', '.join(result.patterns)}"] if result.patterns else []
    lines += ["", "A model's prose, unverified:", *result.prose.split("\n")] if result.prose else []
    printing.code("".join(f"{log_line(line)}\n" for line in lines))
    printing.remark(result.verdict.summary)
    return 0


def _templates(arguments: Arguments) -> int:
    language = arguments.language and dialect_of(arguments.language)
    known = generation.list_templates(arguments.templates)
    found = [each for each in known if language in (None, each.language)]
    if arguments.json:
        shown = {"name", "language", "description", "parameters"}
        printing.document({"templates": [each.model_dump(include=shown) for each in found]})
        return 0
    for each in found:
        given = " ".join(f"{name}={value!r}" for name, value in each.parameters.items())
        printing.code(f"{one_line(f'{each.name}: {each.description} ({given})')}\n")
    return 0


def _outcome_of(result: Generated) -> _Outcome:
    # The last of those that were refused may be the verdict itself.
    refused = [each for each in result.refused if each.verdict != result.verdict]
    remarks = [f"{each.source}: {each.verdict.summary}" for each in refused]
    remarks += _about_findings(result.verdict)
    source = f"{result.source}: " if result.ok and result.source else ""
    remarks.append(source + result.verdict.summary)
    return _Outcome(result.code, result.model_dump(mode="json"), remarks)


def _about_findings(verdict: Verdict) -> list[str]:
    gone = [each.detail for each in verdict.evidence if each.kind == "findings" and each.passed]
    return gone if verdict.ok else []


def _source(name: str, arguments: Arguments) -> tuple[str, str]:
    return inputs.read(name), inputs.language_of(name, arguments)


def _mode(arguments: Arguments) -> Any:
    return "hybrid" if arguments.mode is None else arguments.mode


def _seconds(arguments: Arguments) -> dict[str, Any]:
    return {} if arguments.seconds is None else {"seconds": arguments.seconds}


def _parameters(prompt: str, arguments: Arguments) -> dict[str, Any]:
    """Read `--set`. A value is text if the template's default is, and otherwise JSON."""
    known = generation.list_templates(arguments.templates)
    defaults = {
        name: value
        for each in sorted(known, key=lambda each: each.name == prompt)
        for name, value in each.parameters.items()
    }
    found = {}
    for pair in arguments.set or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--set {pair!r:.80} has no value; write NAME=VALUE")
        default = defaults.get(name, "")
        is_text = isinstance(default, str)
        found[name] = value if is_text else inputs.data(value, f"--set {name}", repr(default))
    return found


def _findings(name: str, source: str) -> list[Any]:
    """Read the findings from a review's JSON, and keep those that are about `source`."""
    found = inputs.data(inputs.read(name), name, "the output of `kpool review --json`")
    found = found.get("findings") if isinstance(found, dict) else found
    if not isinstance(found, list):
        raise InvalidRequest(
            f"{name} has no list of findings; give the output of `kpool review --json`"
        )

    def is_here(finding: Any) -> bool:
        file = finding.get("file") if isinstance(finding, dict) else None
        whole = Path(source).resolve().as_posix()
        return not isinstance(file, str) or source == "-" or whole.endswith(f"/{file.lstrip('/')}")

    return list(filter(is_here, found))


def _check_output(arguments: argparse.Namespace) -> None:
    """Check `--output` before the work starts, so that its result is not lost."""
    if (name := arguments.output) is None:
        return
    if os.path.isdir(name) or not Path(name).parent.is_dir():
        raise InvalidRequest(f"--output cannot be {name!r}; name a file in a folder that exists")
    if os.path.lexists(name) and not arguments.force:
        raise InvalidRequest(f"{name} exists; choose another name, or add --force to replace it")


def _write_output(code: str, arguments: argparse.Namespace) -> None:
    """Write `--output`, keeping an old file's line ends and encoding. On failure, print it."""
    path = Path(os.path.realpath(arguments.output))
    try:
        if not (arguments.force and path.exists()):
            with open(path, "xb") as file:
                file.write(code.encode())
            return
        with open_regular(path) as file:
            start = file.read(1 << 16)
        first_line = read_text(start, errors="replace", keep_ends=True).partition("\n")[0]
        text = code.replace("\n", "\r\n") if first_line.endswith("\r") else code
        replace_file(path, encode_like(start, text))
    except OSError as error:
        printing.code(code)
        raise InvalidRequest(
            f"cannot write {arguments.output}: {error.strerror}; choose another --output"
        ) from None
