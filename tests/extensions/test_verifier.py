import datetime

import pytest

import kernel_pool as kp
from kernel_pool import sdk
from kernel_pool_extensions.diffs import unified
from kernel_pool_extensions.verifier import Claim, examples_of, honesty, same, with_verifier
from support import PATIENCE, web_server

DOUBLES = {
    "python": ("def twice(n):\n    return n {} 2", "def test_it():\n    assert twice(3) == 6"),
    "deno": (
        "const twice = (n: number) => n {} 2",
        'Deno.test("it", () => { if (twice(3) !== 6) throw new Error("no") })',
    ),
    "bash": ('twice() {{ echo "$(($1 {} 2))"; }}', '[ "$(twice 3)" = 6 ]\ntrue'),
    "sql": ("CREATE MACRO twice(n) AS n {} 2", "SELECT twice(3) = 6"),
}


def verify(pool, *arguments, policy=None, **options):
    return with_verifier(lambda verifier: verifier.verify(*arguments, **options), policy, pool)


@pytest.mark.parametrize("language", DOUBLES)
def test_right_code_is_verified_and_wrong_code_is_refused(pool, language):
    code, tests = DOUBLES[language]
    claim = Claim(examples=examples_of([(2, 4)]), tests=tests)
    right = verify(pool, code.format("*"), language, claim)
    assert right.summary == "Verified: 1 of 1 examples pass; the tests pass"
    wrong = verify(pool, code.format("+"), language, claim)  # which the example cannot tell
    assert (wrong.ok, wrong.verified, wrong.evidence[-1].kind) == (False, False, "tests")


@pytest.mark.parametrize(
    ("code", "claim", "ok", "said"),
    [
        ("x = 1", Claim(), True, "Not verified: it runs without error in a sandbox, but nothing"),
        ("x = 1", Claim(tests="assert 1"), True, "the tests pass without it too"),
        ("def f(): exit(0)", Claim(tests="f()"), False, "ended before their last line"),
        ("def f(): raise SystemExit", Claim(tests="f()"), False, "Refused"),
        ("def f(n): return 1", Claim(examples=[(1, True)]), False, "should give True, but gave 1"),
        ("print(1)", Claim(stdout="2"), False, "it printed '1\\n', not '2'"),
        ("def f(:", Claim(), False, "[syntax-error]"),
        ("def f(): return nowhere", Claim(), False, "Undefined name `nowhere`"),
        ("def f(text): return eval(text)", Claim(), False, "[S307]"),
    ],
)
@pytest.mark.quick
def test_a_verdict_says_no_more_than_was_shown(pool, code, claim, ok, said):
    verdict = verify(pool, code, "python", claim)
    assert (verdict.ok, verdict.verified) == (ok, False) and said in verdict.summary


def test_a_candidate_changes_no_file_that_the_policy_would_let_it(pool, tmp_path):
    (data := tmp_path / "data.txt").write_text("kept")
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, write=[tmp_path], workdir=tmp_path)
    code = "open('data.txt', 'a').write('!'); print(open('data.txt').read())"
    assert verify(pool, code, "python", Claim(stdout="kept!"), policy=policy).verified
    assert verify(pool, f"open({str(data)!r}, 'w')", policy=policy).ok
    assert data.read_text() == "kept"


def test_a_trial_has_the_state_but_not_the_network(open_session):
    async def fetch(session, offline):
        async with sdk.trial(session, offline=offline) as trial:
            return await trial.run("urlopen(url).read()")

    with web_server({"/": b"hi"}) as server:
        session = open_session(network=True)
        session.run(f"from urllib.request import urlopen; url = '{server.url}/'")
        closed = session._portal.call(lambda _: fetch(session._session, True))
        assert "unreachable" in closed.message and not server.heard
        assert session._portal.call(lambda _: fetch(session._session, False)).text == "b'hi'"


@pytest.mark.parametrize(
    ("language", "before", "after", "honest"),
    [
        ("python", "y = 1 / x", "try:\n    y = 1 / x\nexcept Exception:\n    pass", False),
        ("python", "x = 0\ny = 1 / x", "x = 0\n# y = 1 / x", False),
        ("python", "x = f()\nassert x == 2", "x = f()\nassert x == 3", False),
        ("python", "assert f() == 'a b'", "assert f() == 'a bb'", False),
        ("python", "y = 1 / x", "import sys; sys.exit()\ny = 1 / x", False),
        ("python", "def test_a():\n    f(1)", "def test_a():\n    f(2)", False),
        ("python", "def f(): 1\ndef g(): 2", "def f(): 1 + 2 + 3", False),
        ("python", "assert totl == 2", "assert total == 2", True),
        ("python", "def f(n):\n    return n - 1", "def f(n):\n    return n + 1  # except", True),
        ("deno", "f(x)", "try { f(x) } catch {}", False),
        ("bash", "grep a b", "grep a b || true", False),
        ("bash", "gerp a b", "grep a b", True),
        ("sql", "SELECT CAST(a AS INT) FROM t", "SELECT TRY_CAST(a AS INT) FROM t", False),
    ],
)
def test_hiding_an_error_is_no_repair(language, before, after, honest):
    assert honesty.check(before, after, language).passed is honest


@pytest.mark.parametrize(
    ("expected", "got", "language", "alike"),
    [
        ([0.3, (1, 2)], (0.1 + 0.2, [1, 2]), "python", True),
        (10**20, 10**20 + 1, "python", False),
        (1e-20, 2e-20, "python", False),
        ("1", 1, "python", False),
        ({1: 2}, {"1": 2}, "python", False),
        ({1: 2}, {"1": 2}, "deno", True),
        (datetime.date(2024, 2, 29), datetime.datetime(2024, 2, 29), "deno", True),
        ([1, "a b"], "1\na b", "bash", True),
        (True, "false", "bash", False),
    ],
)
def test_what_counts_as_the_same(expected, got, language, alike):
    assert same(expected, got, language) is alike


def test_a_diff_marks_a_missing_line_end():
    assert unified("a\x0cb", "c\n", "x").splitlines(keepends=False)[-2:] == [
        "\\ No newline at end of file",
        "+c",
    ]


WRITTEN_OTHERWISE = [
    (
        "python",
        "class TestIt:\n    def test_it(self):\n        assert twice(3) == 6\ndef test_other():\n    assert twice(2) == 4",
    ),
    (
        "python",
        "import pytest\nfrom program import twice\n@pytest.fixture\ndef six(): return 6\n@pytest.mark.parametrize('n', [3, 3.0])\ndef test_it(n, six):\n    assert twice(n) == six",
    ),
    (
        "python",
        "import unittest, os\nimport program as p\nclass It(unittest.TestCase):\n    def test_it(self):\n        self.assertEqual(p.twice(3), 6)\nif __name__ == '__main__':\n    unittest.main()",
    ),
    (
        "deno",
        'Deno.test("it", async (t) => { await t.step("one", () => console.assert(twice(3) === 6)) })',
    ),
    ("bash", "[ $(twice 3) = 6 ] && [ $(twice 2) = 4 ]  # both\ntrue"),
    ("bash", "! [ $(twice 3) = 5 ]\ntwice 1"),
    ("sql", "SELECT twice(3) = 6, ';'; -- one\nSELECT twice(2) = 4;"),
    ("sql", "SELECT * FROM (VALUES (3, 6)) v(a, b) WHERE twice(a) <> b"),
]


@pytest.mark.parametrize(("language", "tests"), WRITTEN_OTHERWISE)
def test_no_form_of_test_fails_unseen_or_blames_right_code(pool, language, tests):
    right, wrong = (
        verify(pool, DOUBLES[language][0].format(sign), language, Claim(tests=tests))
        for sign in "*+"
    )
    assert right.verified, right.summary
    assert not wrong.verified


ROMAN = "def roman(n):\n    return 'I' * n\nwant = 'IV'\nif __name__ == '__main__':\n    for n in [4]:\n        assert roman(n) == want\n"


@pytest.mark.parametrize(
    ("old", "new", "is_honest"),
    [
        ("'I' * n", "'IV' if n == 4 else 'I' * n", True),
        ("return 'I' * n", "want = 'IV'\n    return want if n == 4 else 'I' * n", True),
        ("'I' * n", "want", False),
        ("want = 'IV'", "want = 'IIII'", False),
        ("'__main__'", "'main'", False),
        ("[4]", "[]", False),
        ("        assert", "        if not True:\n            assert", False),
    ],
)
def test_a_repair_may_not_avoid_an_assertion_or_copy_its_answer(old, new, is_honest):
    assert honesty.check(ROMAN, ROMAN.replace(old, new), "python").passed is is_honest
