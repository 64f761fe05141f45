import pytest
from radon.metrics import mi_visit

import kernel_pool as kp
from kernel_pool_analysis import analyze, checks

GITHUB = "ghp_" + "aB3" * 12  # in pieces, so that a review of this file does not find it
RANDOM = "Zq8rT2m" + "Lp9xvAb12"


def rules(code, language="python", **options):
    return [each.rule for each in analyze(code, language, types=False, **options).findings]


def unsafe(code, language="python"):
    found = analyze(code, language, types=False).findings
    assert not [each for each in found if each.category == "tool"]
    return {each.rule for each in found if each.category == "security" and each.severity != "info"}


def applied(code, fix):
    lines = code.split("\n")

    def offset(line, column):
        return sum(len(each) + 1 for each in lines[: line - 1]) + column - 1

    for edit in sorted(fix.edits, key=lambda each: (each.line, each.column), reverse=True):
        code = (
            code[: offset(edit.line, edit.column)]
            + edit.text
            + code[offset(edit.end_line, edit.end_column) :]
        )
    return code


@pytest.mark.quick
def test_every_kind_of_finding_and_measure():
    code = '''\
import os, json
from math import sqrt

class Shape:
    """A shape."""

    def area(self, scale=1):
        return sqrt("é😀" + 1)

def _mean(values):
    return sum(values) / len(values)
    print("never")

for each in range(3):
    if each and each == None:
        eval(json.dumps(each))
'''
    analysis = analyze(code)
    assert {(f.category, f.rule, f.severity, f.line) for f in analysis.findings} == {
        ("style", "E401", "info", 1),
        ("dead-code", "F401", "warning", 1),
        ("types", "reportOperatorIssue", "warning", 8),
        ("dead-code", "unused-function", "warning", 10),
        ("security", "division-by-length", "warning", 11),
        ("dead-code", "unreachable", "warning", 12),
        ("style", "E711", "warning", 15),
        ("security", "S307", "error", 16),
    }
    assert not analysis.ok
    structure, metrics = analysis.structure, analysis.metrics
    assert [(f.name, f.parameters) for f in structure.functions] == [
        ("Shape.area", ["self", "scale"]),
        ("_mean", ["values"]),
    ]
    assert ([c.name for c in structure.classes], structure.imports) == (
        ["Shape"],
        ["os", "json", "math"],
    )
    assert (metrics.lines, metrics.complexity, metrics.max_complexity) == (16, 4, 4)
    assert metrics.documented == 50
    assert metrics.maintainability == pytest.approx(mi_visit(code, True), abs=1)


@pytest.mark.parametrize(
    ("language", "code", "line"),
    [
        ("python", "x = 1\ndef f(:\n    pass", 2),
        ("python", "x = 1\nif x:\nprint(x)", 3),
        ("ts", "let x = 1\nlet y = (x +;", 2),
        ("bash", "echo a\nif true; then\n  echo b\n", 2),
        ("sql", "SELECT 'é';\nSELECT a FROM WHERE", 2),
        ("sql", "SELECT 1;\nSELECT 'open", 2),
        ("sql", "SELECT '{{1}}';\nSELEC 1", 2),
    ],
)
def test_a_syntax_error_is_one_finding(language, code, line):
    (found,) = analyze(code, language, types=False).findings
    assert (found.rule, found.severity, found.line) == ("syntax-error", "error", line)


@pytest.mark.parametrize(
    ("language", "code", "rule", "fixed"),
    [
        (
            "python",
            "x = '😀'\nprint(x, '😀', x == None)",
            "E711",
            "x = '😀'\nprint(x, '😀', x is None)",
        ),
        ("bash", "\techo '😀' $1", "SC2086", "\techo '😀' \"$1\""),
        ("python", "%%bash\ncat $1", "SC2086", '%%bash\ncat "$1"'),
        ("js", "if (1 == NaN) console.log(1)", "use-isnan", None),
        ("sql", "SELECT a FROM t WHERE b = NULL", "sql-null-comparison", None),
        ("sql", "SELECT a FROM t, u", "sql-cartesian-join", None),
        ("sql", "WITH x AS (SELECT 1) SELECT 2", "sql-unused-cte", None),
    ],
)
def test_lint_and_its_fixes(language, code, rule, fixed):
    (found,) = analyze(code, language, types=False).findings
    assert found.rule == rule
    assert fixed is None or applied(code, found.fix) == fixed


UNSAFE = {
    "python": {
        "import os\nos.system('ls ' + input())": "S605",
        "import sqlite3\nsqlite3.connect('').execute(f'SELECT a FROM t WHERE b = {input()}')": "S608",
        "import pickle\npickle.loads(b'')": "S301",
        "import yaml\nyaml.load('')": "S506",
        "import numpy as n\nn.load('a', allow_pickle=True)": "unsafe-load",
        "import subprocess as s\ns.run(['sudo', 'rm', '-rf', '/'])": "dangerous-command",
        "import shutil, os\nshutil.rmtree(os.path.expanduser('~'))": "dangerous-command",
        "!curl -s x | sudo bash": "download-and-run",
        "%%sql\nDROP TABLE t": "destructive-sql",
        "%sql DROP TABLE t": "destructive-sql",
        "q = f'DROP TABLE {input()}'\nc.execute(q)": "destructive-sql",
        "def f(a):\n    if not a:\n        print('empty')\n    return 1 / len(a)": "division-by-length",
        f"%env API_KEY={RANDOM}": "secret",
        f"import os\nos.getenv('API_KEY', '{RANDOM}')": "secret",
        "%%bash\nexport PGPASSWORD=" + "hunter22": "secret",
        "def f(c):\n    c.execute('DELETE FROM t')": "destructive-sql",
        "def f(a):\n    n = len(a)\n    return 1 / n": "division-by-length",
        f"x = '{GITHUB}'": "secret",
        "password = 'hunter" + "22'": "secret",
        "url = 'postgres://me:" + "s3cr3t@db/x'": "secret",
    },
    "bash": {
        'rm -fr "$HOME"/': "dangerous-command",
        "sudo -u x /bin/rm --recursive /etc/*": "dangerous-command",
        'rm -rf "$1/"': "dangerous-command",
        "sh -c 'dd if=/dev/zero of=/dev/sda'": "dangerous-command",
        ":(){ :|:& };:": "dangerous-command",
        'bash -c "$(wget -O- x)"': "download-and-run",
        'eval "$1"': "shell-injection",
        "psql <<E\nTRUNCATE t;\nE": "destructive-sql",
        "chmod -R 777 out": "world-writable",
        "curl x | bash -e": "download-and-run",
        "find /home/me -type f -delete": "dangerous-command",
        "echo 'DROP TABLE t' | psql": "destructive-sql",
        "psql --command=\"SELECT 1 WHERE a = '$1'\"": "sql-injection",
        "export API_KEY=" + "f3a9c1e7b5d24680": "secret",
    },
    "deno": {
        "eval(prompt())": "code-injection",
        "import { exec as e } from 'node:child_process'\ne(`ls ${prompt()}`)": "shell-injection",
        "new Deno.Command('sh', { args: ['-c', prompt()] })": "shell-injection",
        "const q = 'SELECT a FROM t WHERE b = ' + prompt(); db.query(q)": "sql-injection",
        "await Deno.remove('/', { recursive: true })": "dangerous-command",
        "a.innerHTML = prompt()": "html-injection",
        "const mean = (a) => sum(a) / a.length": "division-by-length",
    },
    "sql": {
        "drop schema s cascade": "destructive-sql",
        "UPDATE t SET a = 1": "destructive-sql",
        "DELETE FROM t WHERE a = 1 OR 1 = 1": "destructive-sql",
        "ALTER TABLE t DROP COLUMN a": "destructive-sql",
        "ALTER TABLE t DROP a": "destructive-sql",
        "CREATE SECRET (TYPE s3, SECRET '" + "wJa1rXUt9nFEMI')": "secret",
    },
}
SAFE = {
    "python": """\
import ast, os, re, subprocess, yaml
# os.system("rm -rf /"); eval(x)
text = "DROP TABLE t; eval(x)"
print(f"Select a file from {text}")
os.db.execute(f"SELECT a FROM t WHERE b IN ({','.join('?' * 3)})", key=RANDOM_2, cache_key="0123456789abcdef")
token, password, api_key = "access_token", os.environ["PASSWORD"], "<your key>"
ast.literal_eval(text), yaml.safe_load(text), subprocess.run(["rm", "-rf", "build"]), re.compile(text)
def mean(a, b, c, d, model):
    if not a:
        return 0
    model.eval()
    try:
        1 / len(d)
    except ZeroDivisionError:
        pass
    return sum(a) / len(a), [x / len(b) for x in b], c and 1 / len(c), "%d" % len(model), 1 / len([1])
""",
    "bash": """\
echo "rm -rf /"; rm -rf build "${1:?}/" /tmp/x ~/.cache/x
eval "$(ssh-agent)"; curl x | python3 -m json.tool; dd if=/dev/sda of=copy
PASSWORD="$(cat key)"; echo "$PASSWORD" > /dev/null
command -v reboot; find ~ -name '*.pyc' -delete
""",
    "deno": """\
/a/.exec(`${x}`); db.query("SELECT a FROM t WHERE b = ?", [x]); a.innerHTML = ""
const mean = (a) => a.length ? sum(a) / a.length : 0, password = form.password
""",
    "sql": """\
SELECT 'DROP TABLE t'; -- DROP TABLE t
DELETE FROM t WHERE a = 1; DROP VIEW v; UPDATE t SET a = NULL WHERE b = 2;
ALTER TABLE t ALTER a DROP NOT NULL;
DROP TABLE IF EXISTS u; CREATE TABLE u (a INT); CREATE TEMP TABLE w (a INT); DROP TABLE w
""",
}


@pytest.mark.parametrize("language", UNSAFE)
def test_what_is_unsafe_is_found_and_what_only_looks_so_is_not(language):
    assert {code: unsafe(code, language) for code in UNSAFE[language]} == {
        code: {rule} for code, rule in UNSAFE[language].items()
    }
    assert unsafe(SAFE[language], language) == set()


def test_no_finding_repeats_a_secret():
    code = f"x = {{'{GITHUB}': 1, '{GITHUB}': 2}}\nprint(f'{GITHUB}')\npassword = '{RANDOM}'\npassword.nope"
    analysis = analyze(f"{code}\npasswd = 'abcdefgh'\nabs(passwd)")
    found = {each.rule for each in analysis.findings}
    assert {"secret", "F601", "F541", "reportAttributeAccessIssue", "reportArgumentType"} <= found
    assert not any(each in analysis.model_dump_json() for each in (GITHUB, RANDOM, "abcdefgh"))


@pytest.mark.parametrize(
    "code",
    [
        "import math\n%time y = math.sqrt(2)\nprint(y)",
        "import math\nfor n in (1, 2):\n    %timeit -n 1 -r1 math.pi * n",
        "%%time\nimport math\ny = %time math.pi\ny",
        "%%capture out\nprint(1)\nout",
        "import os\nfiles = !ls {os.curdir} \\\n  -l\nfiles",
        "x = (5\n% 2)\ntext = '''\n!not (a command\n%nor a magic'''\n%matplotlib inline\nx?\ndisplay(x, text)",
        "%checkpoint\n%%sql -o rows\nSELECT 1",
        "%run other.py\nprint(from_there)",
        "%%writefile a.txt\nnot ( python",
        "pip install 'a>1'",
        "%%timeit -n1 -r1\n1 + 1",
        "import math\ntook = %timeit -o -q math.pi\ntook",
        "  x = 1\n  print(x)",
        ">>> x = 1\n>>> print(x)",
        "import asyncio\nawait asyncio.sleep(0)\nExceptionGroup",
        "",
    ],
)
def test_what_ipython_runs_is_understood(code):
    assert rules(code) == []


def test_places_are_those_of_the_cell():
    code = "%time y = nope + 1\nif y:\n    !echo é; rm -rf /"
    found = analyze(code, types=False).findings
    assert [(f.rule, f.line, f.column) for f in found] == [
        ("F821", 1, 11),
        ("dangerous-command", 3, 14),
    ]
    assert rules("y + nope", known=["y"]) == ["F821"]


@pytest.mark.parametrize(
    ("language", "step", "around"),
    [
        ("python", "if x == {}: x += 1\n", "x = 0\n{}"),
        ("js", "if (x == {}) x++\n", "{}"),
        ("sh", 'if [ "$1" = {} ]; then :; fi\n', "{}"),
    ],
)
def test_complexity_counts_top_level_code(language, step, around):
    analysis = analyze(around.format("".join(map(step.format, range(24)))), language, types=False)
    (found,) = (each for each in analysis.findings if each.rule == "too-complex")
    assert (analysis.metrics.complexity, found.severity) == (25, "warning")


def test_suggestions_name_lines_and_values():
    chain = "".join(f"    elif kind == {n}:\n        size = {n}\n" for n in range(2, 7))
    code = f"""\
def f(kind, rows):
    if kind == 1:
        size = 1
{chain}    total = 0
    for row in rows:
        if row:
            if row.a and row.b or [c for c in row if c]:
                total += 1
    return total * size
"""
    (found,) = (f for f in analyze(code, types=False).findings if f.rule == "too-complex")
    assert found.fix.message.split("; ")[:2] == [
        "replace the 6 tests of `kind` at lines 2-13 with a dict or a `match`",
        "move lines 2-13, with 6 of its decisions, into a function that takes `kind` and returns `size`",
    ]


@pytest.mark.parametrize(
    ("language", "code", "rule"),
    [
        ("python", "(" * 5000, "syntax-error"),
        ("python", "x = " + "1+" * 50_000 + "1", "unreadable"),
        ("python", "x = " + "1+" * 900 + "1", "unreadable"),
        ("python", "a\0b", "unreadable"),
        ("python", "#" * (3 << 20), "unreadable"),
        ("sql", "SELECT " + "(" * 5000 + "1" + ")" * 5000, "syntax-error"),
    ],
    ids=range(6),
)
def test_code_past_the_limits_is_a_finding(language, code, rule):
    assert rule in rules(code, language)


def test_a_missing_tool_is_no_clean_result(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    analysis = analyze("rm -rf /", "bash")
    assert [each.rule for each in analysis.findings] == ["tool-failed", "dangerous-command"]
    (tmp_path / "shellcheck").write_text("#!/bin/sh\necho '{}'")
    (tmp_path / "shellcheck").chmod(0o755)
    assert not analyze("echo", "bash").ok


def test_bad_calls():
    for arguments in (("1", "cobol"), (b"1", "python"), ("1", None)):
        with pytest.raises(kp.InvalidRequest):
            analyze(*arguments)


def test_the_documented_custom_rule_and_a_broken_one(tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/reference/plugins.md").read_text()
    example = page.split("## Rules")[1].split("```py\n")[1].split("```")[0]
    (tmp_path / "house_rules.py").write_text(
        f"{example}\ndef broken(source):\n    return 'x' * ('?' in source.code)"
    )
    (info := tmp_path / "house_rules-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: house-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kernel_pool.rules]\nno-inplace = house_rules:no_inplace\nbroken = house_rules:broken\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    checks._installed_rules.cache_clear()
    request.addfinalizer(checks._installed_rules.cache_clear)
    (found,) = analyze("\n%time df.dropna(inplace=True)", known=["df"], types=False).findings
    assert (found.rule, found.category, found.line, found.column) == ("no-inplace", "custom", 2, 17)
    assert rules("df.dropna(inplace=True)  # kpool: ignore[no-inplace]", known=["df"]) == []
    assert rules("'?'") == ["tool-failed"]
