import contextlib
import io
import json
import os
import sys

import nbformat
import pytest

from kernel_pool.cli.main import main
from kernel_pool_analysis import review
from support import cell, fresh_kpool, kpool, notebook

GITHUB = "ghp_" + "aB3" * 12  # in pieces, so that a review of this file does not find it
TOTAL = '''\
def {}(rows, limit):
    """Sum."""
    {x} = 0
    for row in rows:
        if row.price > limit and row.count:
            {x} += row.price * row.count
        elif row.kind == "gift":
            {x} -= row.price / 2
    return round({x}, 2)
'''
STEPS = "".join(f'cp "part{n}.csv" "out/{n}.csv"\n' for n in range(9))


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`kpool review` in this process, from `tmp_path`, and without pyright unless asked."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, types=False):
        out = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
            code = main(["review", *map(str, arguments), *["--no-types"] * (not types)])
        return code, out.getvalue()

    return run


@pytest.fixture
def findings(command):
    def run(*arguments, **options):
        report = json.loads(command(*arguments, "--format", "json", **options)[1])
        return {
            (each["file"], each["rule"], each["cell"] or each["line"])
            for each in report["findings"]
        }

    return run


def test_a_project_in_four_languages(tmp_path, findings):
    files = {
        "pyproject.toml": '[tool.kpool.review]\nlayers = ["app.web", "app.a | app.b", "app.c"]\nignore = ["documentation"]\nexclude = ["old/"]',
        "app/__init__.py": "from .web import serve",
        "app/web.py": "from app import a, b, c\n\ndef serve():\n    return a.total, b.again, c.one\n\ndef spare(): ...\n",
        "app/a.py": "from . import c\n" + TOTAL.format("total", x="result") + "print(c)",
        "app/b.py": "import app.a\n" + TOTAL.format("again", x="other") + "print(app)",
        "app/c.py": "import typing\nif typing.TYPE_CHECKING:\n    from . import web\nfrom .a import total\none: 'web' = total\n",
        "ui/a.ts": "import { b } from './b.js'\nexport const a = () => b",
        "ui/b.ts": "import { a } from './a.ts'\nexport const b = () => eval(a)",
        "ui/c.js": "export const c = <p>{1 == NaN}</p>",
        "one.sh": STEPS,
        "two.sh": f"#!/bin/sh\n# The same.\n{STEPS}",
        "cells.py": "# %%\nimport math\n%time y = math.pi\n",
        "z.sh": "#!/bin/zsh\n",
        "wipe.sql": ".mode csv\nDELETE FROM t;",
        "model.sql": "SELECT a FROM {{ ref('t') }}",
        **dict.fromkeys(
            ("old/x.py", ".hidden/x.py", "node_modules/x.js", "build/x.py", "x.min.js"), "("
        ),
        ".gitignore": "build/",
    }
    tree(tmp_path, files)
    assert findings(".") == {
        ("app/a.py", "import-cycle", 1),
        ("app/b.py", "duplicate", 2),
        ("app/b.py", "layer-broken", 1),
        ("app/c.py", "layer-broken", 4),
        ("app/web.py", "unused-function", 6),
        ("model.sql", "not-checked", None),
        ("two.sh", "duplicate", 3),
        ("z.sh", "not-checked", None),
        ("ui/a.ts", "import-cycle", 1),
        ("ui/b.ts", "code-injection", 2),
        ("ui/c.js", "use-isnan", 1),
        ("wipe.sql", "destructive-sql", 2),
    }


def test_notebooks(tmp_path, findings):
    def ran(source, count, outputs=()):
        made = cell(
            source, outputs=[nbformat.v4.new_output("stream", text=each) for each in outputs]
        )
        return made.update(execution_count=count) or made

    notebook(
        tmp_path / "a.ipynb",
        nbformat.v4.new_markdown_cell("# Title"),
        ran("import math, json\nprint(late)", 1),
        ran("%time late = math.sqrt(2)", 5),
        ran("print(gone)", 3, [GITHUB[:9], GITHUB[9:]]),
        "print(never)",
        "broken = (",
        "%%bash\ncat $1",
        "def _f():\n    return last\n_f, broken",
        "last = 1",
    )
    notebook(
        tmp_path / "b.ipynb",
        "name=1",
        'echo "$name" "$other" "$late"',
        "late=1",
        kernel="bash",
        language="bash",
    )
    notebook(
        tmp_path / "c.ipynb",
        "const x = 1; late; const f = () => later",
        "const x = 2, {a: late} = f, later = 1; x",
        ran("gone, Deno, process", 1),
        kernel="deno",
        language="typescript",
    )
    notebook(tmp_path / "r.ipynb", "x <- 1", kernel="ir", language="R")
    assert findings(".", "--ignore", "style") == {
        ("a.ipynb", "F401", 2),
        ("a.ipynb", "used-before-defined", 2),
        ("a.ipynb", "leftover-name", 4),
        ("a.ipynb", "out-of-order", 4),
        ("a.ipynb", "secret-in-output", 4),
        ("a.ipynb", "F821", 5),
        ("a.ipynb", "syntax-error", 6),
        ("a.ipynb", "SC2086", 7),
        ("b.ipynb", "SC2154", 2),
        ("b.ipynb", "used-before-defined", 2),
        ("c.ipynb", "used-before-defined", 1),
        ("c.ipynb", "leftover-name", 3),
        ("r.ipynb", "not-checked", None),
    }


def test_a_file_in_another_spelling_gives_the_same(tmp_path):
    codes = {
        "py": "# é\nx = 'é'; print(x == None)\n",
        "sh": "# é\ncat é $1\n",
        "sql": "-- é\nSELECT 'é' FROM WHERE\n",
        "js": "// é\neval('é')\n",
    }
    spellings = {
        "plain": str.encode,
        "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide": lambda text: text.encode("utf-16"),
        "-odd name's": str.encode,
    }
    files = {
        f"{name}.{end}": spell(code)
        for end, code in codes.items()
        for name, spell in spellings.items()
    }
    files["latin.PY"] = codes["py"].replace("# é", "# coding: latin-1").encode("latin-1")
    by_file = {name: [] for name in files}
    for each in review(tree(tmp_path, files), types=False).findings:
        by_file[os.path.basename(each.file)].append((each.rule, each.line, each.column))
    for name, found in by_file.items():
        assert found and found == by_file[f"plain.{name.rpartition('.')[2].lower()}"]


def test_what_cannot_be_read_is_a_finding(tmp_path, command, findings):
    files = {
        "bytes.py": b"x = '\xff'",
        "null.js": b"abcde\0",
        "bad.ipynb": "{",
        "empty.ipynb": "",
        "big.sql": "-" * (3 << 20),
    }
    tree(
        tmp_path,
        {**files, "deep.py": "1+" * 50_000 + "1", "fine.py": "import os", "syntax.py": "def f(:"},
    )
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "gone.py").symlink_to("nowhere.py")
    unreadable = {(name, "unreadable", None) for name in (*files, "deep.py", "pipe.py", "gone.py")}
    assert findings(".") == {*unreadable, ("fine.py", "F401", 1), ("syntax.py", "syntax-error", 1)}
    assert command(".")[0] == 1


@pytest.mark.quick
def test_a_deep_expression_costs_no_other_file_its_findings(tmp_path, monkeypatch):
    monkeypatch.chdir(tree(tmp_path, {"deep.py": f"[id{'.a' * 600}]", "!odd.py": "import os"}))
    said = review(".", isolated=True, types=False).to_text(everything=True)
    assert said.startswith("!odd.py:1:8: warning") and "deep.py: error: it is nested" in said


def test_the_projects_settings_are_followed_and_none_of_its_code_is_run(
    tmp_path, findings, monkeypatch
):
    mark = tmp_path / "ran"
    trap = f"open({str(mark)!r}, 'w').close()\n"
    site = f".venv/lib/python3.{sys.version_info[1]}/site-packages"
    settings = """\
[tool.ruff]
fix = true
exclude = ["made"]
lint = { select = ["T20", "UP032"], ignore = ["S301"], per-file-ignores = { "tools/*" = ["T20"] } }
"""
    files = {
        "pyproject.toml": settings,
        "pyrightconfig.json": '{\n// A comment.\n"include": ["src"], "reportOperatorIssue": "none",\n}',
        "src/app.py": "import os, pickle, theirs, near\nprint('{}'.format(os), 1 + '')\npickle.loads(eval('1'))\ntheirs.f('')\nnear.nope\n",
        "src/near.py": "",
        "tools/t.py": "print(''.nope)",
        "made/m.py": "(",
        **dict.fromkeys(
            ("sitecustomize.py", "json.py", "conftest.py", "setup.py", f"{site}/sitecustomize.py"),
            trap,
        ),
        f"{site}/trap.pth": f"import os; {trap}",
        f"{site}/theirs.py": "def f(n: int): ...",
        ".venv/pyvenv.cfg": "home = /usr/bin",
        ".venv/bin/python": f"\x7fELF{trap}",
        "deno.json": '{"lint": {"plugins": ["./plugin.ts"]}}',
        "plugin.ts": f"Deno.writeTextFileSync({str(mark)!r}, '')",
        ".shellcheckrc": "disable=SC2086",
        "a.sh": "cat $1",
    }
    tree(tmp_path, files)
    (tmp_path / ".venv/bin/python").unlink()
    (tmp_path / ".venv/bin/python").symlink_to(os.path.realpath(sys.executable))
    notebook(tmp_path / "src/n.ipynb", "import near", "%time near.nope")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = sorted(tmp_path.rglob("*"))
    assert findings(".", types=True) == {
        ("src/app.py", "T201", 2),
        ("src/app.py", "UP032", 2),
        ("src/app.py", "S307", 3),
        ("src/app.py", "reportArgumentType", 4),
        ("src/app.py", "reportAttributeAccessIssue", 5),
        ("src/n.ipynb", "reportAttributeAccessIssue", 2),
    }
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "src/app.py").read_text() == files["src/app.py"]


def test_kinds_that_were_false_in_published_packages(tmp_path, findings):
    files = {
        "pyproject.toml": '[build-system]\nbuild-backend = "x"\n[project.scripts]\nx = "lib.core:start"',
        "lib/__init__.py": "from .core import Visitor",
        "lib/compat.py": "from json import loads\ntry:\n    import readline\nexcept ImportError:\n    pass",
        "lib/core.py": '''\
import pickle
from .compat import loads

class Visitor:
    """Public."""

    def visit_Name(self, response):
        response.content
        with self:
            1 / 0
        return loads, pickle.loads(pickle.dumps(1)), "await it._made()"

    def _made(self):
        raise NotImplementedError
        yield

def start():
    """Named in the settings."""

def for_users():
    """Documented, in a library."""
''',
    }
    tree(tmp_path, files)
    assert findings(".") == set()


def test_gates_set_the_exit_code(tmp_path, command):
    tree(
        tmp_path,
        {
            "a.py": "import os\n" + TOTAL.format("a", x="x"),
            "b.py": TOTAL.format("b", x="y") + "def c(): ...",
        },
    )

    def with_settings(text, *flags):
        (tmp_path / "pyproject.toml").write_text(
            f"[tool.kpool]\ntimeout = 5\n[tool.kpool.review]\n{text}"
        )
        return command(".", *flags)

    for passing, failing in {
        "": 'fail-on = "warning"',
        "max_warnings = 1": "max_warnings = 0",
        "max_complexity = 5": "max_complexity = 4",
        "max_duplicated = 50": "max_duplicated = 5.5",
        "min_documented = 60": "min_documented = 70",
        "min_maintainability = 10": "min_maintainability = 99",
    }.items():
        assert with_settings(passing)[0] == 0
        code, said = with_settings(failing)
        assert code == 1 and f"({failing.split()[0].replace('-', '_')})" in said
    assert with_settings('fail_on = "info"', "--fail-on", "never")[0] == 0
    assert with_settings('fail_on = "warning"\nper_file_ignore = { "a.py" = ["F401"] }')[0] == 0
    assert kpool("exec", "1", cwd=tmp_path).returncode == 0  # other commands leave the table alone
    for wrong, remedy in {
        "max_complexty = 1": "max_complexity",
        "types = 1": "boolean",
        'layers = ["a", "bb"]': "bb is not a module",
        "[tool.kpool.reveiw]": "unknown table",
        'sql_dialect = "x"': "postgres",
        "[": "correct it",
    }.items():
        code, said = with_settings(wrong)
        assert code == 2 and remedy in said


def test_a_baseline_lets_only_new_findings_fail(tmp_path, command, findings, monkeypatch):
    old = "def f(x):\n" + "    x and print(1)\n" * 5 + "    eval(x)\n"
    settings = (
        '[tool.kpool.review]\nbaseline = "base.json"\nmax_complexity = 3\nmin_documented = 90'
    )
    tree(tmp_path, {"src/a.py": old, "src/b.sql": "DROP TABLE t", "pyproject.toml": settings})
    assert command(".")[0] == 2
    assert command(".", "--write-baseline")[0] == 0
    tree(tmp_path, {"src/a.py": f"\n\n# It has moved.\n{old}"})
    assert command("src/a.py", "--write-baseline")[0] == 0  # which keeps the other file's
    monkeypatch.chdir(tmp_path / "src")
    code, said = command(".")
    assert code == 0 and "in the baseline" in said
    tree(tmp_path, {"src/a.py": f"{old}    eval(x)\n"})
    assert (command(".")[0], findings(".")) == (1, {("a.py", "S307", 8)})
    tree(tmp_path, {"src/a.py": old.replace("    x and print(1)\n", "", 1)})
    assert command(".")[0] == 0
    tree(tmp_path, {"src/a.py": f"{old}    x and print(1)\n"})
    assert ("a.py", "too-complex", 1) in findings(".")
    assert command(".", "--json", "-o", "../base.json")[0] == 2
    assert command(".", "--baseline", "a.py", "--write-baseline")[0] == 2
    tree(tmp_path, {"base.json": '{"version": 2, "findings": []}'})
    assert "later kpool" in command(".")[1]


def test_a_baseline_of_version_1_is_read(tmp_path, command):
    entry = {"file": "a.sql", "rule": "destructive-sql", "id": "19f502eaf2f5bbd2"}
    tree(
        tmp_path,
        {"a.sql": "DROP TABLE t", "base.json": json.dumps({"version": 1, "findings": [entry]})},
    )
    assert (command(".")[0], command(".", "--baseline", "base.json")[0]) == (1, 0)


def test_a_tool_that_fails_is_never_a_pass(tmp_path, command):
    tree(tmp_path, {"a.py": "", "ruff.toml": "lint.select = 3", "pyrightconfig.json": "{"})
    flags = ".", "--fail-on", "never", "--ignore", "tool-failed"
    code, said = command(*flags, types=True)
    assert code == 3 and "ruff failed" in said and "pyright failed" in said and "passed" not in said
    assert command(*flags, "--baseline", "b.json", "--write-baseline")[0] == 3
    assert not (tmp_path / "b.json").exists()
    sarif = json.loads(command(*flags, "--format", "sarif")[1])
    assert sarif["runs"][0]["invocations"][0]["executionSuccessful"] is False
    assert command(".", "--isolated")[0] == 0
    for misspelt in ('{"include": ["scr"]}', '{"typeCheckingMode": "strcit"}'):
        tree(tmp_path, {"ruff.toml": "", "pyrightconfig.json": misspelt})
        assert command(".", types=True)[0] == 3


def test_the_default_output_is_short_and_inert(tmp_path, command):
    files = {f"m{n}.py": "import os\nimport sys\n" for n in range(40)}
    tree(tmp_path, {**files, "z\x1b[2J\n::error::.py": "eval('1')"})
    lines = command(".")[1].splitlines()
    assert len(lines) < 15 and "and 75 more (75 F401)" in lines[-5]
    assert (
        lines[-6]
        == r"z\x1b[2J ::error::.py:1:1: error: Use of possibly insecure function; consider using `ast.literal_eval` [S307]"
    )
    assert len(command(".", "--all")[1].splitlines()) == 85


def test_sarif(tmp_path, command):
    tree(tmp_path, {"a b.py": "import os\n"})
    notebook(tmp_path / "n.ipynb", "1", "eval('1')")
    assert "1 error" in command(".", "--format", "sarif", "-o", "out/r.sarif")[1]
    (run,) = json.loads((tmp_path / "out/r.sarif").read_text())["runs"]
    unused, unsafe = run["results"]
    assert [run["tool"]["driver"]["rules"][each["ruleIndex"]]["id"] for each in run["results"]] == [
        "F401",
        "S307",
    ]
    assert unused["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 1, "startColumn": 8},
    }
    assert (
        unused["fixes"][0]["artifactChanges"][0]["replacements"][0]["deletedRegion"]["endLine"] == 2
    )
    assert unsafe["level"] == "error" and unsafe["message"]["text"].startswith("cell 2, line 1: ")


def test_bad_calls(tmp_path, command):
    tree(tmp_path, {"a.txt": "", "a.py": "x = 1", "empty/.keep": ""})
    for arguments in (
        ["nope"],
        ["a.txt"],
        ["empty"],
        [".", "-o", "a.py"],
        [".", "--max-complexity", "0"],
        [".", "--write-baseline"],
    ):
        code, said = command(*arguments)
        assert code == 2 and len(said.splitlines()) == 1
    assert "review" in fresh_kpool("--help").stdout


def test_what_ruff_is_kept_from_is_still_read_for_secrets(tmp_path, command, findings):
    settings = '[tool.ruff]\nexclude = ["migrations"]\n'
    old = f"import os\nkey = {GITHUB!r}\nother = {GITHUB!r}  # kpool: ignore[secret]\n"
    tree(tmp_path, {"pyproject.toml": settings, "a.py": "", "migrations/old.py": old})
    assert findings(".") == {("migrations/old.py", "secret", 2)}
    code, said = command(".", "--format", "html")
    assert code == 1 and GITHUB not in said
    assert command(".", "--format", "sarif")[0] == 1 and command(".", "--exclude", "old.py")[0] == 0


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python parses it")
def test_python_that_kpool_cannot_parse_does_not_pass(tmp_path, command):
    tree(tmp_path, {"a.py": "import shutil\n\nshutil.rmtree('/')\nprint(t'new')\n"})
    code, said = command(".")
    assert code == 1 and "install kpool on a newer Python" in said
    assert command(".", "--ignore", "not-checked")[0] == 0


def test_a_wrapped_secret_in_a_saved_output_is_found(tmp_path, findings):
    output = nbformat.v4.new_output("stream", text=f"{GITHUB[:20]}\n{GITHUB[20:]}\n")
    notebook(tmp_path / "a.ipynb", cell("print(1)", outputs=[output]))
    assert findings(".") == {("a.ipynb", "secret-in-output", 1)}


def test_a_table_that_sql_reads_is_a_use_of_its_import(tmp_path, findings):
    cells = ["from data import sales", "from data import spare", "%%sql\nSELECT n FROM Sales, own"]
    notebook(tmp_path / "a.ipynb", *cells)
    assert {each for each in findings(".") if each[1][0] == "F"} == {("a.ipynb", "F401", 2)}
    said = json.loads(kpool("run", "a.ipynb", "--hook", "lint", "--json", cwd=tmp_path).stdout)
    assert "data.sales" not in json.dumps(said["notebooks"][0]["warnings"])
