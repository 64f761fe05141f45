"""Rewrites: their text without a sandbox, and a few of each language through the verifier."""

import ast
import re

import pytest

from kernel_pool.errors import InvalidRequest
from kernel_pool_extensions.rewriting import adapt, add
from kernel_pool_extensions.rewriting.api import ADDITIONS, adapted, added, choose_function
from kernel_pool_extensions.rewriting.parsing import checked
from support import succeeds


def renamed(code, language, old, new):
    code, language = checked(code, language)
    return adapted(code, language, choose_function(code, language, old), new, None).code


def resigned(code, parameters, language="python"):
    return adapted(code, language, "f", "f", parameters).code


# F marks what is renamed, from f to g. A plain f must stay.
RENAMES = [
    ("python", "def F(n):  # f\n    return F(n - 1) + o.f + h(f=F) + len('f')\n"),
    ("python", "def F(): pass\ndef h(f): return f\ndef k(a=F): return [f for f in F()], f'{F()}'"),
    ("python", "def F(): pass\nclass C:\n    f = 1\n    x = f\n    def m(self): return F()\n"),
    ("python", "def F(): pass\ndef h():\n    global F\n    F = None\n__all__ = ['F']\n"),
    ("python", "def F(): pass\ndef h(x):\n    match x:\n        case [f]: return f\n"),
    ("python", "def F(): pass\nmatch 1:\n    case C(f=x): F()\n"),
    ("python", "def F(): pass\ndef h(x):\n    [(f := y) for y in x]\n    return f\n"),
    ("python", "def F(): pass\ndef h():\n    import f.path\n    return f\nfrom a import f as k\n"),
    ("python", "def F(): pass\ndef h():\n    try: pass\n    except E as f: return f\n"),
    ("deno", "function F(n) { return F(n - 1) + o.f + `f ${F(0)}` } // f\nexport { F };"),
    ("deno", "export const F = (x) => x; { let f = 1; f++ } F(f => f); ({ f: F });"),
    ("deno", "function F() {} function h() { if (a) { var f } return f } try {} catch (f) { f }"),
    ("deno", "function F() {} for (const [f] of x) f; F(); (function f() { f() }); let t: typeof F"),
    ("deno", "function F(a: string): void; function F(a) {} import { f as k } from 'é'; F('é')"),
    ("bash", 'F() { echo é f; f=1; x=$(F "$f") | F; command f; } # f\nexport -f F\n'),
    ("bash", "function F { :; }\ntrap 'F 1; echo f' EXIT\ntime F\nls | xargs bash -c 'F'\n"),
    ("sql", "CREATE MACRO F(f) AS f + 1; -- f(\nSELECT 'é f(', F(f), x.F() AS f FROM t; DROP MACRO F"),
    ("sql", "create or replace temp macro F(a) as a; create macro h(a) as F(a); explain select F(1)"),
    ("sql", "create macro F() as 1; create table f(a int); with f(a) as (select F()) from f"),
]  # fmt: skip


@pytest.mark.parametrize(("language", "marked"), RENAMES)
@pytest.mark.quick
def test_a_rename_follows_scopes(language, marked):
    before, after = (marked.replace("F", name).replace(f"{name}ROM", "FROM") for name in "fg")
    assert renamed(before, language, "f", "g") == after


def test_a_shorthand_property_keeps_its_key():
    assert renamed("function f() {} x = { f }", "js", "f", "g") == "function g() {} x = { f: g }"


def test_odd_files_give_what_a_clean_one_does():
    odd = "\ufeffdef größe(x):\r\n\treturn größe(x)\r\n"
    assert renamed(odd, "Python", "größe", "大小") == "def 大小(x):\n\treturn 大小(x)\n"


@pytest.mark.parametrize(
    ("language", "code", "new", "why"),
    [
        ("python", "def f(x): return sum(x)", "sum", "already used"),
        ("python", "def f(): pass\ndef h(g): return f()", "g", "already used"),
        ("python", "import g\ndef f(): pass", "g", "already used"),
        ("python", "def f(): pass\neval('f()')", "g", "through eval"),
        ("python", "def f(): pass", "class", "cannot be a name"),
        ("python", "def f(): pass", "g(): pass\ndef h", "cannot be a name"),
        ("python", "def f(:", "g", "does not parse at line 1"),
        ("python", "def ff(): pass", "g", "did you mean 'ff'"),
        ("python", "def f(): return " + "-" * 150 + "1", "g", "nested over 100"),
        ("python", "#" * 100_001, "g", "over the limit"),
        ("deno", "function f(x) { return parseInt(x) }", "parseInt", "already used"),
        ("deno", "function f() {}", "new", "cannot be a name"),
        ("deno", "function f() {\n  let = = 1 }", "g", "does not parse at line 2"),
        ("bash", "f() { sort; }", "sort", "already used"),
        ("bash", "f() { :; }", "a;b", "cannot name"),
        ("sql", "create macro f(a) as UPPER(a)", "upper", "already used"),
        ("sql", "create macro f(a) as a", "select", "cannot name"),
        ("sql", "select 1", "g", "defines no function"),
        ("rust", "fn f() {}", "g", "use python, deno, bash or sql"),
    ],
    ids=lambda value: value[:20],
)
def test_a_rename_is_refused(language, code, new, why):
    with pytest.raises(InvalidRequest, match=why):
        renamed(code, language, "f", new)


# fmt: off
SIGNATURES = [
    ("python", {"a": "b", "b": "a"}, "def f(a, b): return f(a=b, b=a - 1)", "def f(b, a): return f(b=a, a=b - 1)"),
    ("python", ["x", "y"], "def f(a, b=a): return lambda a: a + b", "def f(x, y=a): return lambda a: a + y"),
    ("python", ["b", "a as n", "c: int = 3"], "def f(a, b): return f(b, a % b)", "def f(b, n, c: int = 3): return f(n % b, b)"),
    ("python", ["b", "a"], "def f(a, b): pass\nf(x.pop(), x[0]); f(1, b=2)", "def f(b, a): pass\nf(a=x.pop(), b=x[0]); f(a=1, b=2)"),
    ("python", ["a", "n=0", "b"], "def f(a, b=1): pass\nf(1); f(1, 2)", "def f(a, n=0, b=1): pass\nf(1); f(1, b=2)"),
    ("python", ["a", "n=0"], "def f(a, *r, **k): pass\nf(1, 2)", "def f(a, *r, n=0, **k): pass\nf(1, 2)"),
    ("python", ["a", "n=0", "c", "b"], "def f(a, /, *, b, c): pass", "def f(a, /, n=0, *, c, b): pass"),
    ("python", ["n=0"], "def f(): pass", "def f(n=0): pass"),
    ("python", {"a": "n"}, "def f(a):\n    def h():\n        nonlocal a\n        a += 1\n", "def f(n):\n    def h():\n        nonlocal n\n        n += 1\n"),
    ("python", {"a": "n"}, 'def f(a):\n    """Give a thing.\n\n    a: see `a`\n    """\n', 'def f(n):\n    """Give a thing.\n\n    n: see `n`\n    """\n'),
    ("python", ["b", "a", "c=1"], "def f(\n    a,  # one\n    b,  # two\n): pass", "def f(\n    b,  # two\n    a,  # one\n    c=1,\n): pass"),
    ("python", ["b", "a"], "def f(\n    a,  # one\n    b  # two\n): pass", "def f(\n    b,  # two\n    a  # one\n): pass"),
    ("deno", {"a": "n"}, "/** @param a x */\nconst f = a => ({ a, b: (a) => a });", "/** @param n x */\nconst f = n => ({ a: n, b: (a) => a });"),
    ("deno", ["a", "n: number = 1"], "const f = a => a; f(1)", "const f = (a, n: number = 1) => a; f(1)"),
    ("deno", ["b", "a as n"], "function f(a: A, b: B) { return f(a - 1, f(a, b)) }", "function f(b: B, n: A) { return f(f(b, n), n - 1) }"),
    ("deno", ["a", "n=0", "b=2"], "function f(a, b?: B, ...r) {} f(1, 2, 3)", "function f(a, n = 0, b: B = 2, ...r) {} f(1, undefined, 2, 3)"),
    ("deno", ["b", "a"], "function f(\n  a, // one\n  b, // two\n) {}", "function f(\n  b, // two\n  a, // one\n) {}"),
]
# fmt: on


@pytest.mark.parametrize(("language", "parameters", "before", "after"), SIGNATURES)
def test_a_new_signature(language, parameters, before, after):
    assert resigned(before, parameters, language) == after


@pytest.mark.parametrize(
    ("language", "code", "parameters", "why"),
    [
        ("python", "def f(a): b = 1", {"a": "b"}, "already used"),
        ("python", "def f(a): return [a for b in c]", {"a": "b"}, "already used"),
        ("python", "def f(a): return len(a)", ["a", "len=1"], "already used"),
        ("python", "def f(a, **k): pass\nf(1, b=2)", ["a", "b=1"], "already used"),
        ("python", "def f(a, b): pass", {"a": "b"}, "two parameters"),
        ("python", "def f(a, b): pass", ["a", "c=1"], "b is left out"),
        ("python", "def f(a): pass", ["a", "c"], "needs a default"),
        ("python", "def f(a): pass", {"x": "y"}, "no parameter 'x'"),
        ("python", "def f(a): pass", "a, b", "must be a list"),
        ("python", "def f(a, b=1): pass", ["b", "a"], "cannot follow"),
        ("python", "def f(a, *, b): pass", ["b", "a"], "cannot move past"),
        ("python", "def f(a): pass", ["a", "b=1, c=2"], "not one Python expression"),
        ("python", "def f(a): pass", ["a", "b=1) #"], "not one Python expression"),
        ("python", "def f(a, b): pass\nf(*x)", ["b", "a"], "line 2 unpacks"),
        ("python", "def f(a, b): pass\nreduce(f, x)", ["b", "a"], "line 2 passes f on"),
        ("python", "def f(a): pass\npartial(f, a=1)", ["b"], "line 2 passes f on"),
        ("python", "def f(a): return locals()", ["b"], "through locals"),
        ("python", "def f(a): return f'{a=}'", ["b"], "prints the name"),
        ("deno", "function f(a) { let b }", {"a": "b"}, "already used"),
        ("deno", "function f(a) {}\nx.map(f)", ["a", "b=1"], "line 2 passes f on"),
        ("deno", "function f(a, b) { arguments[0] }", ["b", "a"], "reads `arguments`"),
        ("deno", "function f(a, b) {} f(i++, i)", ["b", "a"], "order of its arguments"),
        ("deno", "function f(a = 1, b = a) {}", ["b", "a"], "list a first"),
        ("deno", "function f(a) {}", ["a", "b=1) {} function g(c"], "not one TypeScript"),
        ("bash", "f() { :; }", ["a"], "have no names"),
        ("sql", "create macro f(a) as a", ["b"], "told from columns"),
    ],
)
def test_a_signature_is_refused(language, code, parameters, why):
    with pytest.raises(InvalidRequest, match=why):
        resigned(code, parameters, language)


PROGRAMS = {
    "python": '''\
# Shares a sum.
def share_out(total, ways, password=None):  # not rounded
    # The label has two lines.
    label = """a
  b"""
    return [total / ways, label]


class Box:
    def __repr__(self): return "box"
''',
    "deno": """\
// Shares a sum.
function shareOut(total: number, ways: number, password?: string) { // not rounded
  // The label has two lines.
  const label = `a
  b`;
  if (!ways) throw new RangeError("no ways");
  return [total / ways, label];
}
const twice = ({ x }: { x: number }) => 2 * x;
class Box { constructor(public n: number) { this.n++ } size() { return this.n } }
""",
    "bash": """\
share_out() { # not rounded
  # It may fail.
  (($2)) || return 7
  echo $(($1 / $2))
}
twice() { echo $((2 * $1)); }
""",
}


def test_python_additions_keep_comments_and_layout():
    assert added(PROGRAMS["python"], "python", ADDITIONS).startswith('''\
import logging

logger = logging.getLogger(__name__)


# Shares a sum.
def share_out(total, ways, password=None):  # not rounded
    """Share out.

    Args:
        total: TODO
        ways: TODO
        password: TODO

    Returns:
        TODO
    """
    logger.debug("share_out called with total=%r, ways=%r, password=***", total, ways)
    try:
        # The label has two lines.
        label = """a
  b"""
        return [total / ways, label]
    except Exception:
        logger.exception("share_out failed")
        raise
''')


@pytest.mark.parametrize("language", PROGRAMS)
def test_additions_are_idempotent_and_may_come_one_by_one(language):
    whole = added(PROGRAMS[language], language, ADDITIONS)
    assert added(whole, language, ADDITIONS) == whole
    assert all(line in whole for line in re.findall(r"(?:#|//) .*", PROGRAMS[language]))
    code = PROGRAMS[language]
    for what in reversed(ADDITIONS):
        before, code = code, added(code, language, what)
        assert code != before
    assert code == whole


def test_a_logger_takes_no_name_that_is_in_use():
    code = added('"""Doc."""\nlogging = 1\ndef f(logger):\n\treturn logger\n', "python", "logging")
    assert ast.get_docstring(ast.parse(code)) == "Doc."
    assert "import logging as _logging\n" in code
    assert '\n\t_logger.debug("f called with logger=%r", logger)\n' in code
    own = "import logging\nlog = logging.getLogger('a')\ndef f():\n    return 1\n"
    assert added(own, "python", "logging") == own.replace(
        "    r", '    log.debug("f called")\n    r'
    )


@pytest.mark.parametrize(
    ("language", "code", "what", "why"),
    [
        ("sql", "select 1", "logging", "SQL has no"),
        ("python", "print(1)", "logging", "no function"),
        ("python", "def f(): pass", "loging", "did you mean 'logging'"),
        ("python", "def f(): pass", [], "cannot be added"),
        ("bash", "f() { :; }\nexport -f f", "error-handling", "line 2 passes on"),
    ],
)
def test_an_addition_is_refused(language, code, what, why):
    with pytest.raises(InvalidRequest, match=why):
        added(code, language, what)


@pytest.mark.parametrize(
    ("language", "result", "failing", "error"),
    [
        ("python", [3, "a\n  b"], "logging.basicConfig(level=10); share_out(1, 0, 'sesame')", "ZeroDivisionError"),
        ("deno", [3, "a\n  b"], "shareOut(1, 0, 'sesame')", "RangeError"),
        ("bash", 3, "share_out 1 0 sesame", None),
    ],
)  # fmt: skip
def test_additions_keep_results_and_swallow_no_error(pool, language, result, failing, error):
    function = "shareOut" if language == "deno" else "share_out"
    how = {"language": language, "function": function, "pool": pool}
    done = add(PROGRAMS[language], ADDITIONS, examples=[((6, 2), result)], **how)
    assert done.verdict.verified, done.verdict.summary
    assert "the original gives the same results" in done.verdict.summary
    with pool.session(language) as session:
        succeeds(session, done.code)
        failed = session.run(failing)
    assert failed.error.name == error if error else failed.exit_code == 7
    assert f"{function} called" in failed.stderr
    assert f"{function} failed" in failed.stderr
    assert "sesame" not in failed.stderr.partition("Traceback")[0]
    assert not failed.stdout


def test_bash_still_stops_at_an_error_under_set_e(pool):
    code = added("f() {\n  false\n  echo went on\n}\n", "bash", "error-handling")
    with pool.session("bash") as session:
        result = session.run(f"{code}(set -e; f)")
    assert (result.exit_code, result.stdout) == (1, "")


POWER = "def power(base, n, unit=1):\n    return base * power(base, n - 1, unit) if n else unit\n"


def test_examples_follow_the_new_signature(pool):
    parameters = ["n as exponent", "base", "verbose=False", "unit"]
    examples = [((2, 3), 8), ((2, 3, 10), 80)]
    done = adapt(POWER, name="raised", parameters=parameters, examples=examples, pool=pool)
    assert done.verdict.verified, done.verdict.summary
    assert done.function == "raised"
    assert "+def raised(exponent, base, verbose=False, unit=1):\n" in done.diff


def test_a_change_of_behaviour_is_not_verified(pool):
    code = "def f():\n    return f.__name__\n"
    changed = adapt(code, name="g", examples=[((), "f")], pool=pool).verdict
    assert not changed.ok and "should give 'f', but gave 'g'" in changed.summary
    unlike = adapt(code, name="g", examples=[((), "g")], pool=pool).verdict
    assert not unlike.ok and "the original fails example 1" in unlike.summary


def test_without_examples_the_verdict_says_how_little_was_checked(pool):
    code = "CREATE MACRO inc(x) AS x + 1; SELECT INC(1)"
    done = adapt(code, name="succ", language="sql", pool=pool)
    assert done.code == "CREATE MACRO succ(x) AS x + 1; SELECT succ(1)"
    assert done.verdict.ran and not done.verdict.verified
    assert "not compared with the original" in done.verdict.summary


def test_the_function_is_chosen_only_when_it_is_plain(pool):
    with pytest.raises(InvalidRequest, match=r"several functions \(a, b\)"):
        adapt("def a(): pass\ndef b(): pass\n", name="c", pool=pool)
    assert choose_function("def a(): return b()\ndef b(): pass\n", "python", None) == "a"
