"""The examples in the manual run as written."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support import ROOT, kpool

EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
