"""The examples in the manual run as written."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT

EXAMPLES = [
    pytest.param(language, code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, (language, code) in enumerate(
        re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)
    )
    if language == "python" or "kpool " in code
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, tmp_path):
    # One notebook stands for them all here. tests/runner/test_examples.py runs the rest.
    slow = shutil.ignore_patterns("python-*", "deno-*", "sql-*", "live-*")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks", ignore=slow)
    commands = "\n".join(line for line in code.splitlines() if line.startswith("kpool "))
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", commands]
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
