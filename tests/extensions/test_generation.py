import contextlib
import json

import pytest

from endpoint import Endpoint, Say, Status, code
from kernel_pool.cli.main import main
from kernel_pool.errors import InvalidRequest
from kernel_pool_analysis import analyze
from kernel_pool_extensions.generation import (
    explain,
    fix,
    from_parts,
    from_spec,
    generate,
    modify,
    translate,
)
from kernel_pool_extensions.memory import Memory

SQUARES = [((3,), 9), ((4,), 16), ((12,), 144)]
SQUARE = "def square(n):\n    return n * n\n"


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("KPOOL_SNIPPETS", str(tmp_path / "snippets.db"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(pool, capfd, monkeypatch):
    """Runs `kpool generate` in this process, on the shared pool."""

    def run(*words):
        status = main(["generate", *words])
        return status, *capfd.readouterr()

    where = "kernel_pool_extensions.commands.generate_actions.Pool"
    monkeypatch.setattr(where, lambda *_, **__: contextlib.nullcontext(pool))
    return run


def reasons(result):
    return [each.verdict.feedback for each in result.refused]


@pytest.mark.quick
def test_the_model_is_told_why_and_tries_again(pool):
    table = "def square(n):\n    return {3: 9, 4: 16, 12: 144}[n]"
    script = [
        Status(429, retry_after=0),
        Say("```python\ndef square(n):\n    ret", finish="length"),
        code("def square(n):\n    return n + n"),
        code(table),
        code(f"{SQUARE}    # 3 gives 9, 4 gives 16 and 12 gives 144\n"),
    ]
    with Endpoint(*script) as endpoint:
        how = {"examples": SQUARES, "model": endpoint.model(), "pool": pool}
        result = generate("square a number", "py", "for a quiz", ["no imports"], **how)
    assert (result.source, result.verdict.verified) == ("model:scripted", True)
    assert result.code.startswith(SQUARE)
    first, _, *later = (request.prompt for request in endpoint.requests)
    assert all(said in first for said in ("for a quiz", "no imports", "(4) gives 16"))
    assert "144" not in first
    for said, prompt in zip(
        ["cut off", "should give 9, but gave 6", "spells out"], later, strict=True
    ):
        assert said in prompt


def test_code_that_stays_wrong_is_never_handed_over(pool):
    wrong = ["def f(:", "def f(n):\n    return m", "import os\nos.system('ls ' + input())", "No."]
    with Endpoint(*map(code, wrong[:3]), wrong[3], code(SQUARE)) as endpoint:
        result = generate(
            "square", mode="model", examples=SQUARES, model=endpoint.model(), pool=pool
        )
    assert (result.ok, result.code, result.verdict.ok) == (False, None, False)
    kinds = [each.partition(":")[0] for each in reasons(result)]
    assert kinds == ["- syntax", "- lint", "- security", "- reply"]


def test_a_spent_budget_is_a_failure_with_its_attempts(pool):
    with Endpoint("No.") as endpoint:
        result = generate("square", model=endpoint.model(max_requests=1), pool=pool)
    assert (result.ok, len(result.refused)) == (False, 1)
    assert "budget of 1 requests" in result.verdict.feedback


def test_a_match_of_words_is_not_called_verified(pool, tmp_path):
    result = generate("sum the even Fibonacci numbers", pool=pool)
    assert (result.source, result.verdict.verified) == ("template:python-fibonacci", False)
    assert (
        "only by words of the request, and knows nothing of 'sum', 'even'" in result.verdict.summary
    )
    assert not (tmp_path / "snippets.db").exists()


def test_a_template_comes_first_but_must_pass_the_callers_examples(pool):
    with Endpoint(code("def fib(n):\n    return n - 1")) as endpoint:
        how = {"model": endpoint.model(), "pool": pool}
        good = generate("a function called fib for Fibonacci", examples=[(7, 13)], **how)
        assert endpoint.requests == []
        other = generate("Fibonacci", examples=[(7, 6)], **how)
    assert good.verdict.summary == "Verified: 1 of 1 examples pass (yours)"
    assert good.code.startswith("def fib(")
    assert (other.source, other.refused[0].source) == (
        "model:scripted",
        "template:python-fibonacci",
    )


def test_a_partial_match_gives_way_to_a_model_whose_code_uses_the_context(pool):
    with Endpoint(code("print(double(2))")) as endpoint:
        context = "def double(n):\n    return 2 * n"
        result = generate("double a prime", context=context, model=endpoint.model(), pool=pool)
    assert (result.source, result.ok, result.verdict.verified) == ("model:scripted", True, False)


def test_a_snippet_is_adapted_to_the_spec(pool):
    memory = Memory()
    stored = memory.add(SQUARE, "square a number", pool=pool)
    result = from_spec({"side": int}, int, "square it", SQUARES[:1], name="area", pool=pool)
    assert (result.source, result.verdict.verified) == (f"memory:{stored.id}", True)
    assert result.code == "def area(side):\n    return side * side\n"
    assert memory.list()[0].uses == 1


def test_a_spec_is_searched_for_before_a_model_is_needed(pool):
    examples = [("ab", "AB"), ("Cd e", "CD E"), ("xyz", "XYZ")]
    result = from_spec("word: str", "str", "shout it", examples, name="shout", pool=pool)
    assert (result.source, result.verdict.verified) == ("search", True)
    assert "def shout(word" in result.code
    assert "not to the words" in result.verdict.summary


PARTS = {
    "total": {"inputs": ["a", "b"], "behavior": "add their squares", "needs": ["square"]},
    "square": {"inputs": ["n"], "behavior": "square it", "examples": SQUARES[:1]},
}
TOTAL = "def total(a, b):\n    return square(a) + square(b)\n"


def test_parts_are_built_from_the_leaves_up(pool):
    parts = {**PARTS, "total": {**PARTS["total"], "examples": [((3, 4), 25)]}}
    with Endpoint(*map(code, [SQUARE, SQUARE + TOTAL, TOTAL])) as endpoint:
        result = from_parts(parts, model=endpoint.model(), pool=pool)
    assert (list(result.parts), result.code) == (["square", "total"], f"{SQUARE}\n\n{TOTAL}")
    assert result.verdict.verified
    assert SQUARE in endpoint.requests[1].prompt
    assert "defines square again" in endpoint.requests[2].prompt


def test_a_whole_is_only_as_verified_as_its_parts(pool):
    with Endpoint(*map(code, [SQUARE, TOTAL.replace("b", "c"), TOTAL])) as endpoint:
        result = from_parts(PARTS, model=endpoint.model(), pool=pool)
    assert (result.ok, result.verdict.verified) == (True, False)
    assert "no example or test of yours checks total" in result.verdict.summary
    assert "does not define total(a, b)" in endpoint.requests[2].prompt


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: generate(" "), "the prompt is empty"),
        (lambda: generate("x" * 200_001), "over 200,000"),
        (lambda: generate("x", "cobol"), "cannot be run"),
        (lambda: generate("x", mode="hybird"), "did you mean 'hybrid'"),
        (lambda: generate("x", mode="model"), "needs a model: set KPOOL_MODEL"),
        (lambda: generate("x", function="a b"), "not a name"),
        (lambda: generate("x", parameters={"tabel": 1}), "no template has"),
        (lambda: modify("x", "y"), "modifying code needs a model"),
        (lambda: translate("x", "c\n++"), "not the name of a language"),
        (lambda: from_spec(["a"], "", "x", [((1, 2), 3)]), "2 arguments, and the spec 1"),
        (lambda: from_parts({"total": PARTS["total"]}), "needs 'square', which is not a part"),
        (lambda: from_parts({"a": {"behaviour": "x"}}), "did you mean 'behavior'"),
        (lambda: from_parts({**PARTS, "square": PARTS["total"]}), "square needs square"),
        (lambda: fix("x = 1", [{"rule": "F401"}]), "needs a rule and a message"),
        (lambda: explain("def f(:"), "does not parse"),
    ],
)
def test_a_bad_call_is_named(call, said):
    with pytest.raises(InvalidRequest, match=said):
        call()


def test_a_change_is_checked_and_comes_with_its_diff(pool):
    cube = SQUARE.replace("n * n", "n**3")
    with Endpoint(code(SQUARE), code(cube)) as endpoint:
        result = modify(SQUARE, "cube it", examples=[(2, 8)], model=endpoint.model(), pool=pool)
    assert result.verdict.verified and reasons(result) == ["- change: the code is unchanged"]
    assert result.diff.endswith("-    return n * n\n+    return n**3\n")


def test_the_tools_fix_only_what_is_named(pool):
    source = "import os\nimport absent_module\nimport sys\n\nprint(f'é', absent_module)  # kept\n"
    named = [f for f in analyze(source, types=False).findings if f.line in (1, 5)]
    result = fix("\ufeff" + source.replace("\n", "\r\n"), named, pool=pool)
    assert result.code == "import absent_module\nimport sys\n\nprint('é', absent_module)  # kept\n"
    assert "it stops where the original does" in result.verdict.summary
    with pytest.raises(InvalidRequest, match="does not find E711"):
        fix(source, "E711", pool=pool)


def test_a_fix_that_may_change_behaviour_says_so(pool):
    result = fix("f() { echo $1 $2; }\n", "SC2086", "bash", pool=pool)
    assert result.code == 'f() { echo "$1" "$2"; }\n'
    assert "SC2086 may change what it does" in result.verdict.summary


def test_a_model_gets_what_the_tools_leave_and_may_not_hide_it(pool):
    broken = "def square(n):\n    return n * m\n"
    assert "set KPOOL_MODEL" in fix(broken, pool=pool).verdict.feedback
    script = [broken.replace("m\n", "m  # noqa\n"), broken.replace("* m", "* k"), SQUARE]
    with Endpoint(*map(code, script)) as endpoint:
        result = fix(
            f"import os\n{broken}", examples=SQUARES[:1], model=endpoint.model(), pool=pool
        )
    assert (result.code, result.verdict.verified) == (SQUARE, True)
    assert "import os" not in endpoint.requests[0].prompt
    assert "silences" in reasons(result)[1] and "Undefined name `k`" in reasons(result)[2]


@pytest.mark.parametrize(
    ("language", "source", "purpose", "behavior", "patterns"),
    [
        (
            "python",
            'def f(n):\n    """Counts down."""\n    if n < 0:\n        raise ValueError\n    return n and f(n - 1)',
            "f: Counts down.",
            ["Line 1 defines f(n), which makes 2 decisions.", "It may raise ValueError."],
            ["guard clause", "recursion"],
        ),
        (
            "js",
            "// Shows them.\nfor (const a of [1]) for (const b of [a].sort()) console.log(b)",
            "Shows them.",
            ["It prints."],
            ["loop", "nested loops", "sorting"],
        ),
        (
            "sh",
            "#!/bin/sh\nf() { cp a b | wc; }",
            "It defines f,",
            ["It uses files."],
            ["pipeline"],
        ),
        (
            "sql",
            "CREATE TABLE t AS SELECT k, sum(n) AS n FROM a JOIN b USING (k) GROUP BY k",
            "It is SQL",
            ["It creates t.", "It reads a, b."],
            ["aggregation", "join"],
        ),
    ],
)
def test_structure_is_explained_without_a_model(language, source, purpose, behavior, patterns):
    found = explain(source, language)
    assert found.purpose.startswith(purpose)
    assert found.behavior[-len(behavior) :] == behavior
    assert (found.patterns, found.prose, found.verdict.verified) == (patterns, None, False)


def test_a_models_prose_is_marked():
    with Endpoint("It cubes.") as endpoint:
        found = explain(SQUARE, model=endpoint.model())
        assert explain(SQUARE, mode="template", model=endpoint.model()).prose is None
    assert found.prose == "It cubes." and "nothing has checked it" in found.verdict.summary


def test_a_translation_must_agree_and_keep_the_comments(pool):
    source = 'def rest(a: int, b: int) -> int:\n    """Never negative."""\n    return a % 7 + b\n'
    shell = "# never negative\nrest() { echo $((($1 % 7 + 7) % 7 + $2)); }"
    script = ["rest() { echo $(($1 % 7 + $2)); }", shell]
    with Endpoint(*(code(each, "sh") for each in script)) as endpoint:
        result = translate(source, "bash", model=endpoint.model(), pool=pool)
    assert result.verdict.summary.startswith(
        "Verified: both sides give the same results from rest on 10"
    )
    assert "rest(-5, 0) gives '-5', where the original gives 2" in reasons(result)[0]
    assert "comments are lost: Never negative." in reasons(result)[0]


def test_output_and_the_callers_inputs_are_compared_too(pool):
    source = "CREATE MACRO half(n) AS n / 2; -- it's exact\nSELECT half(3) AS h"
    good = "# it's exact\ndef half(n):\n    return n / 2\nprint('[{\"h\": 1.5}]')"
    with Endpoint(code(good.replace("/", "//").replace("1.5", "1")), code(good)) as endpoint:
        result = translate(source, "python", "sql", inputs=[5], model=endpoint.model(), pool=pool)
    assert result.verdict.verified
    assert "its output is" in reasons(result)[0] and "half(5) gives 2," in reasons(result)[0]


def test_another_target_is_marked_unverified(pool):
    with Endpoint(code("fn f() {}", "rs"), code("// Why.\nfn f() {}", "rs")) as endpoint:
        result = translate("# Why.\ndef f(): pass", "Rust", model=endpoint.model(), pool=pool)
    assert (result.ok, len(result.refused)) == (True, 1)
    assert result.verdict.summary == "Not verified: rust cannot be run here"


def test_the_command_writes_over_nothing_unasked(command, tmp_path):
    file = tmp_path / "a.py"
    file.write_bytes(b"import os\r\nx = 1\r\n")
    status, _, said = command("fix", "a.py", "-o", "a.py")
    assert (status, file.read_bytes()) == (2, b"import os\r\nx = 1\r\n") and "--force" in said
    (tmp_path / "review.json").write_text(
        json.dumps(
            {
                "findings": [
                    {"rule": r, "message": "", "file": f}
                    for r, f in [("F401", "a.py"), ("import-cycle", "a.py"), ("E1", "b.py")]
                ]
            }
        )
    )
    status, out, said = command("fix", "a.py", "--findings", "review.json", "-o", "a.py", "--force")
    assert (status, out, file.read_bytes()) == (0, "", b"x = 1\r\n")
    assert "1 of 1 findings are gone" in said and "by itself: import-cycle\n" in said


def test_the_commands_actions(command, tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text(SQUARE)
    (tmp_path / "spec.toml").write_text('name = "prime"\ninputs = ["k"]\nbehavior = "is k prime"')
    for words, shown in [
        (["join the words", "-l", "bash", "--set", "separator=1"], "local separator='1'"),
        (["spec", "spec.toml"], "def prime(k: int)"),
        (["explain", "a.py"], "Purpose: It defines square"),
        (["templates", "-l", "sql"], "sql-duplicates: Find"),
        (
            ["adapt", "a.py", "--parameter", "n", "--parameter", "k=1", "--name", "area"],
            "def area(n, k=1)",
        ),
        (["add", "a.py", "docstrings"], '"""'),
        (["examples", "--example", '["ab", "AB"]', "--example", '["cde", "CDE"]'], "upper()"),
    ]:
        status, out, said = command(*words)
        assert status == 0 and shown in out, (words, out, said)
    with Endpoint(code("fn square() {}", "rust"), Status(401)) as endpoint:
        for name, value in endpoint.variables.items():
            monkeypatch.setenv(name, value)
        status, out, _ = command("translate", "a.py", "--to", "rust", "--json")
        assert (status, json.loads(out)["code"]) == (0, "fn square() {}\n")
        assert command("modify", "a.py", "cube it")[0] == 3


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["paint the fence", "-o", "new.py"], 1, "fits this request; set KPOOL_MODEL"),
        (["x", "--mode", "model"], 2, "needs a model"),
        ([], 2, "give one prompt"),
        (["fix"], 2, "takes FILE"),
        (["fix", "absent.py"], 2, "cannot read absent.py"),
        (["x", "--to", "go"], 2, "--to does not apply"),
        (["x", "--example", "(1, 2)"], 2, "is not JSON"),
    ],
)
def test_the_command_fails_in_one_line(command, words, status, said, tmp_path):
    found = command(*words)
    assert found[:2] == (status, "") and said in found[2] and found[2].count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_model_gets_no_secret_and_the_code_keeps_its_own(pool):
    token, granted = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8", "plain granted words"
    policy = pool.policy.model_copy(update={"env": {"API_KEY": granted}})
    original = f"def f():\n    return {token!r}, {granted!r}, '***hidden1***'\n"
    rewritten = "def g():\n    return '***hidden2***', '***hidden3***', '***hidden1***'\n"
    fails = "import os\nraise KeyError(os.environ['API_KEY'])"
    with Endpoint(code(fails), code(rewritten), "Prose.", code("pass", "rust")) as endpoint:
        how = {"model": endpoint.model(), "policy": policy, "pool": pool}
        made = modify(original, "call it g", **how)
        explain(f"key = {token!r}", model=how["model"])
        translate(original, "rust", **how)
    assert made.code == original.replace("f()", "g()")
    assert granted not in made.refused[0].verdict.model_dump_json()
    assert len(endpoint.requests) == 4
    assert not any(
        part in each.text for each in endpoint.requests for part in (token[4:12], granted)
    )


def test_fix_does_not_say_that_all_is_well_without_its_linter(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InvalidRequest, match="shellcheck is missing"):
        fix("echo $1\n", language="bash", pool=pool)
