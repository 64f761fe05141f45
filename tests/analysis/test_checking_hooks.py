import psutil
import pytest

import kernel_pool as kp
from kernel_pool.session.hook_chain import close_hooks, load_hooks
from kernel_pool_analysis import Guard, Lint, Types
from support import descendants, notebook, run_json, running, succeeds


@pytest.fixture
def hooked(pool):
    """A session of the shared pool that has these hooks."""
    opened = []

    def open_one(*hooks, language="python", **policy):
        opened.append(pool.session(language, policy=pool.policy.model_copy(update=policy)))
        opened[-1]._session._hooks = load_hooks(hooks)
        return opened[-1]

    yield open_one
    for session in opened:
        session.close()
        pool._portal.call(lambda _, hooks=session._session._hooks: close_hooks(hooks))


def found(session, code, **options):
    return [each.rule for each in session.run(code, **options).findings]


@pytest.mark.quick
def test_lint_knows_the_session(hooked):
    session = hooked("lint")
    for code in (
        "import math, os",
        "%time y = math.sqrt(2)",
        "y == 1",
        "_ or In",
        "from json import *",
        "loads",
    ):
        assert found(session, code) == []
    session.set("given", 1)
    assert found(session, "given") == []
    (finding,) = (result := session.run("print('ran')\nprint(y, nope)")).findings
    assert (finding.rule, finding.severity, finding.cell, finding.line, finding.column) == (
        "F821",
        "error",
        8,
        2,
        10,
    )
    assert result.stdout == "ran\n"
    (finding,) = succeeds(session, "def f():\n    return later").findings
    assert finding.severity == "warning"
    session.run("before = 1; 1 / 0; after = 1")
    assert (found(session, "before"), found(session, "after")) == ([], ["F821"])
    assert succeeds(session, "len(In)").value == 14  # its questions to the kernel leave no mark
    assert found(session, "z = y == None  # noqa: E711\ndel y") == []
    assert found(session, "y") == ["F821"]


def test_lint_follows_rollbacks_and_restarts(hooked):
    session = hooked("lint")
    session.run("kept = 1\n%checkpoint")
    session.run("lost = 1")
    assert found(session, "%undo") == []
    assert (found(session, "kept"), found(session, "lost")) == ([], ["F821"])
    session.run("undone = 1; 1 / 0", atomic=True)
    assert found(session, "undone") == ["F821"]
    session.restart()
    assert found(session, "kept") == ["F821"]


def test_cells_are_checked_in_their_own_language(hooked):
    session = hooked("lint", "security")
    assert found(session, "%%bash --out said\nname=$1; echo $name") == ["SC2086"]
    assert found(session, "%%sql -o rows\nSELECT 1 AS a WHERE 1 = NULL") == ["sql-null-comparison"]
    assert found(session, "%%sql\nDROP TABLE IF EXISTS t") == ["destructive-sql"]
    assert (
        found(session, "%%sql\nCREATE TEMP TABLE u (a INT)")
        == found(session, "%%sql\nDROP TABLE u")
        == []
    )
    assert found(session, "said, rows") == []
    (finding,) = session.run("x = (").findings
    assert finding.rule == "syntax-error"
    shell = hooked("lint", "security", language="bash")
    assert found(shell, "name=1") == found(shell, 'echo "$name"') == []
    assert found(shell, 'echo "$other"') == ["SC2154"]
    deno = hooked("lint", "security", language="deno")
    assert found(deno, "let x = 1; const run = eval") == found(deno, "{a: 1, b: 2}") == []
    assert found(deno, "run('x')") == ["code-injection"]
    assert found(deno, "function f() { const y = 1 }\neval('x')") == [
        "no-unused-vars",
        "code-injection",
    ]


def test_security_advises_and_follows_aliases_across_cells(hooked):
    session = hooked("security")
    assert found(session, "import os as o, pickle\nload = pickle.loads\ncommand = 'true'") == []
    assert found(session, "o.system(command)") == ["S605"]
    result = succeeds(session, "1\nx = load(pickle.dumps(1))")
    assert [(f.rule, f.line, f.column) for f in result.findings] == [("S301", 2, 5)]
    assert found(session, "o.system(command)  # noqa: S605") == []
    assert found(session, "load = len") == found(session, "load(command)") == []


def test_guard_rejects_before_anything_runs(hooked):
    session = hooked("guard")
    succeeds(session, "import importlib, os as o\ne = eval\n!echo fine")
    for code in (
        "import subprocess as s  # noqa",
        "from os import system as s",
        "from os import *\nsystem('true')",
        "o.system('true')",
        "run = getattr(o, 'po' + 'pen')",
        "importlib.import_module('ctypes.util')",
        "__import__('socket')",
        "# ruff: noqa\neval(input())  # noqa: S307",
        "e('1')",
        "%time import pty",
        "x = %timeit -o -n1 -r1 o.system('true')",
        "z = o if o else None; z.system('true')",
        "def f():\n    import json as o\no.system('true')",
        "%run -m socket",
        "!echo {eval('1')}",
        "!rm -rf /nowhere/../etc  # noqa",
        "def f(:",
    ):
        result = session.run(f"ran = True\n{code}")
        assert (code, result.status) == (code, "rejected")
    for code in (
        "%%python\nimport socket",
        "%%prun -q import socket\npass",
        "%%bash -s {o.system('true')}\n:",
        "%%sql\nDROP TABLE t -- noqa",
        "%%time\n%%bash\nmkfs /dev/sdzz",
    ):
        assert session.run(code).status == "rejected"
    assert (
        succeeds(session, "'ran' in dir(), 'import subprocess', o.getpid() > 0").value[0] is False
    )
    message = session.run("x = 1\nimport socket").message
    assert message == "the hook 'guard' refused it: line 2: `socket` is blocked [blocked-import]"


def test_settings_of_the_guard_that_are_no_table(monkeypatch, tmp_path):
    (tmp_path / "kpool").mkdir()
    (tmp_path / "kpool/config.toml").write_text("guard = true")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(kp.InvalidRequest, match="is not a table"):
        Guard()


def test_guard_is_set_by_the_user(hooked, monkeypatch, tmp_path):
    (tmp_path / "kpool").mkdir()
    (tmp_path / "kpool/config.toml").write_text('[guard]\nseverity = "warning"\nblocked = ["math"]')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("KPOOL_GUARD_BLOCKED", "json, xml.etree")
    session = hooked("guard")
    cells = (
        "import math, socket",
        "import json",
        "from xml import etree",
        "import pickle; pickle.loads(b'')",
    )
    assert [session.run(code).status for code in cells] == [
        "ok",
        "rejected",
        "rejected",
        "rejected",
    ]
    assert hooked(Lint(reject="error")).run("nope").status == "rejected"
    for wrong in ({"severity": "high"}, {"blocked": "os,sys"}, {"blocked": ["os.*"]}):
        with pytest.raises(kp.InvalidRequest):
            Guard(**wrong)


def test_types_knows_the_session_and_its_server_ends_with_the_pool(hooked, canary):
    hook = Types()
    session = hooked(hook)
    assert (
        found(session, "import math\ndef half(n: int) -> float:\n    return n / 2\nname: str = 'a'")
        == []
    )
    (finding,) = session.run("'😀'; %time half(name)".replace("; ", "\n")).findings
    assert (finding.rule, finding.line, finding.column) == ("reportArgumentType", 2, 12)
    assert found(session, "name = 3") == found(session, "half(name), unknown") == []
    assert found(session, "math.sqr(name)") == ["reportAttributeAccessIssue"]
    for _ in range(15):  # past the depth that it keeps
        assert found(session, "name = name + 1") == []
    canary.with_suffix(".py").write_text("KEY = 'tweet'")
    module = "." * 9 + ".".join(canary.with_suffix("").parts[1:])
    assert found(session, f"from {module} import KEY\nKEY.x") == []
    (server,) = (each for each in running(descendants()) if each.name() in ("node", "MainThread"))
    server.kill()
    psutil.wait_procs([server])
    assert found(session, "half('')") == ["reportArgumentType"]
    servers = [each for each in running(descendants()) if each.name() in ("node", "MainThread")]
    kp.Pool(warm=0, hooks=[hook]).close()
    assert servers and not running(servers)


def test_run_lints_with_the_whole_notebook_in_view(tmp_path):
    cells = "import json, math", "def f():\n    return g()", "def g():\n    return math.pi", "f()"
    notebook(tmp_path / "a.ipynb", *cells)
    notebook(tmp_path / "b.ipynb", "key = 'ghp_" + "aB3" * 12 + "'; print(late)", "late = 1")
    code, reports = run_json(".", "--hook", "lint", "--hook", "security", cwd=tmp_path)
    for failure in reports["b"]["failures"]:
        del failure["traceback"]  # which is the kernel's output, and for `redact` to mask
    assert "aB3" not in str(reports)
    warnings = {
        name: [(w["kind"], w["cell"]) for w in each["warnings"]] for name, each in reports.items()
    }
    assert warnings == {"a": [("F401", 1)], "b": [("used-before-defined", 1), ("secret", 1)]}
    assert (code, reports["a"]["status"]) == (1, "passed")
    assert run_json("a.ipynb", "--hook", "lint", "--strict", cwd=tmp_path)[0] == 1
