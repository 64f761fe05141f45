"""The examples in the manual run as written, and its links lead somewhere.

In the README, the guides and the reference, each `python` block and each `sh` block stands alone. In
a tutorial the blocks run in order, `py` blocks are notebook cells, and `text` blocks show output.
"""

import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from kernel_pool import sdk
from support import ROOT, kpool, notebook, saved

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
TUTORIALS = sorted(DOCS.glob("tutorials/*.md"))


def blocks(page):
    """The language and the code of each fenced block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text())


def run(command, cwd, **variables):
    """Run a command as a reader would, with this environment active. Returns it with its output."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "PATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture
def clone(tmp_path):
    """One notebook stands for them all here. tests/runner/test_examples.py runs the rest."""
    slow = shutil.ignore_patterns("python-*", "deno-*", "sql-*", "live-*", "repairs.*")
    shutil.copytree(ROOT / "notebooks", tmp_path / "clone/notebooks", ignore=slow)
    return tmp_path / "clone"


EXAMPLES = [
    pytest.param(language, code, id=f"{page.parent.name}-{page.stem}-{number}".lstrip("-"))
    for page in PAGES
    if page not in TUTORIALS
    for number, (language, code) in enumerate(blocks(page))
    if language == "python" or (language == "sh" and "kpool " in code)
]


def needs_a_shell(code, commands):
    """Other commands are forks, which saves their imports. One stands for the installed script."""
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*"| #.*""", "", "\n".join(commands))
    return "kpool languages" in code or not re.fullmatch(r"[\w\s./=,-]*", unquoted)


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, clone):
    commands = [line for line in code.splitlines() if line.startswith("kpool ")]
    if language == "sh" and not needs_a_shell(code, commands):
        for line in commands:
            done = kpool(*shlex.split(line, comments=True)[1:], cwd=clone)
            assert done.returncode == 0, done.stderr
        return
    script = "\n".join(commands)
    done = run(
        [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", script], clone
    )
    assert done.returncode == 0, done.stdout


class Reader:
    """Follows a tutorial. Each method takes blocks of one language, and returns their output."""

    def __init__(self, folder):
        self.folder = folder

    def sh(self, codes):
        output, place = "", self.folder.parent / "place"
        for code in codes:
            done = run(["sh", "-ec", f"trap 'pwd > {place}' EXIT\n{code}"], self.folder)
            assert done.returncode == ("# exits with 1" in code), done.stdout
            self.folder, output = Path(place.read_text().strip()), output + done.stdout
        return output

    def python(self, codes):
        done = run([sys.executable, "-c", "\n".join(codes)], self.folder)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def py(self, codes):
        path = notebook(self.folder / "cells.ipynb", *codes, kernel="kpool-python")
        done = run(["jupyter", "execute", "--allow-errors", "--inplace", path], self.folder)
        assert done.returncode == 0, done.stdout
        return "".join(
            f"{each.ename}: {each.evalue}\n" if "ename" in each else each.get("text", "")
            for cell in saved(path).cells
            for each in cell.outputs
        )


def assert_shows(output, expected):
    """The expected lines are in the output, in order. `...` stands for any text within a line."""
    rest = output
    for line in expected:
        found = re.search(".*".join(map(re.escape, line.split("..."))), rest)
        assert found, f"{line!r} is missing from:\n{output}"
        rest = rest[found.end() :]


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_tutorial(page, clone, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    steps = [
        (language, code) for language, code in blocks(page) if language not in ("console", "text")
    ]
    reader = Reader(clone)
    output = "".join(
        getattr(reader, language)([code for _, code in group])
        for language, group in itertools.groupby(steps, key=lambda step: step[0])
    )
    expected = "".join(code for language, code in blocks(page) if language == "text")
    assert expected
    assert_shows(output, expected.splitlines())


WAYS_TO_LOSE_DATA = """
import pytest

with kp.Pool(hooks=["keep"]) as pool, pool.session() as session:
    session.upload(b"1", "data/raw.csv")
    assert session.run("import os; os.rename('data', 'old')").status == "rejected"
    assert session.run("input(); open('data/raw.csv', 'w')", stdin="yes").status == "rejected"
    assert session.run("def save(mode): mode == 'w' and open('data/raw.csv', mode)").ok
    with pytest.raises(kp.CallFailed, match="cannot try a call"):
        session.call("save", "w")
    assert session.download("data/raw.csv") == b"1"
"""


def test_the_package_of_the_hook_guide_installs_and_works(tmp_path):
    found = blocks(DOCS / "guides/writing-a-hook.md")
    [project] = [code for language, code in found if language == "toml"]
    module, usage = [code for language, code in found if language == "py"]
    (folder := tmp_path / "keep-data").mkdir()
    (folder / "pyproject.toml").write_text(project)
    (folder / "keep_data.py").write_text(module)
    install = ["uv", "pip", "install", "--offline", "--no-deps", "--no-build-isolation"]
    done = run([*install, "--python", sys.executable, "--target", "site", folder], tmp_path)
    assert done.returncode == 0, done.stdout
    script = usage + WAYS_TO_LOSE_DATA
    done = run([sys.executable, "-c", script], tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0, done.stdout


def test_the_session_method_in_contributing_works(python, tmp_path):
    page = (DOCS.parent / "CONTRIBUTING.md").read_text()
    [example] = re.findall(r"(?s)```py\n(.*?)```", page)
    (module := tmp_path / "method.py").write_text(textwrap.dedent(example))
    has = runpy.run_path(str(module))["has"]
    python.run("x = 1")

    async def work(session, _):
        return [await has(session, name) for name in "xy"]

    assert sdk.run_async(python, work) == [True, False]


def prose(page):
    return re.sub(r"(?ms)^(`{3,}).*?^\1$", "", page.read_text())


def links(page):
    """The file and the anchor that each relative link of a page leads to."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.quick
def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in [*ROOT.glob("*.md"), *PAGES]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.quick
def test_the_index_lists_every_page():
    index = DOCS / "index.md"
    assert not set(PAGES) - {index, *(target for target, _ in links(index))}


def test_the_architecture_names_only_files_that_exist():
    packages = [ROOT / "kernel_pool", ROOT / "analysis", ROOT / "extensions", ROOT / "tests"]
    files = [path.as_posix() for package in packages for path in package.rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|js))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []
