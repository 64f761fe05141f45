"""The examples in the manual run as written, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support import ROOT, kpool

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *PAGES]
    for number, (language, code) in enumerate(
        re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)
    )
    if language == "python" or "kpool " in code
]


def needs_a_shell(code, commands):
    """Other commands are forks, which saves their imports. One stands for the installed script."""
    unquoted = re.sub(r"""'[^']*'|"[^"$`\\]*"| #.*""", "", "\n".join(commands))
    return "kpool languages" in code or not re.fullmatch(r"[\w\s./=,-]*", unquoted)


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, tmp_path):
    # One notebook stands for them all here. tests/runner/test_examples.py runs the rest.
    slow = shutil.ignore_patterns("python-*", "deno-*", "sql-*", "live-*", "repairs.*")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks", ignore=slow)
    commands = [line for line in code.splitlines() if line.startswith("kpool ")]
    if language == "sh" and not needs_a_shell(code, commands):
        for line in commands:
            done = kpool(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
            assert done.returncode == 0, done.stderr
        return
    script = "\n".join(commands)
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", script]
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def prose(page):
    return re.sub(r"(?ms)^(`{3,}).*?^\1$", "", page.read_text())


def links(page):
    """The file and the anchor that each relative link of a page leads to."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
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
    assert not broken


@pytest.mark.quick
def test_the_index_lists_every_page():
    index = DOCS / "index.md"
    assert not set(PAGES) - {index, *(target for target, _ in links(index))}
