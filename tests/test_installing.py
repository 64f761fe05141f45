"""The product as users get it: built, installed elsewhere, and run in a project of their own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from checkouts import committed, git, project
from support import ROOT, notebook, printed, tool_python

pytestmark = pytest.mark.xdist_group("installing")
CACHE = os.environ.get("UV_CACHE_DIR") or os.environ.get(
    "XDG_CACHE_HOME", Path.home() / ".cache"
) / Path("uv")
PACKAGES = ("kernel_pool", "analysis", "extensions")


def uv(*words):
    done = subprocess.run(
        [Path(sys.executable).with_name("uv"), "--cache-dir", CACHE, *words],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The checkout as it is now, committed."""
    tops = ("pyproject.toml", "setup.py", "README.md", *PACKAGES)
    names = git(ROOT, "ls-files", "-co", "--exclude-standard", *tops).split("\n")
    return committed(
        tmp_path_factory.mktemp("source"),
        {e: (ROOT / e).read_bytes() for e in names if (ROOT / e).exists()},
    )


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    uv("build", "--wheel", "--out-dir", folder := tmp_path_factory.mktemp("dist"), source)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_and_no_bare_name(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = git(source, "ls-files", *PACKAGES).split("\n")
    sources = {name.removeprefix("analysis/").removeprefix("extensions/") for name in tracked}
    helpers = {f"kernel_pool/inside/branching/threads-{each}.so" for each in ("x86_64", "aarch64")}
    assert found == sources | helpers


@pytest.mark.parametrize(
    ("origin", "extras"), [("wheel", ""), ("git", ""), ("wheel", "[extensions]"), ("git", "[all]")]
)
def test_it_runs_a_project_that_has_its_own_analysis_and_environment(
    source, wheel, tmp_path, origin, extras
):
    address = wheel.as_uri() if origin == "wheel" else f"git+{source.as_uri()}"
    uv("venv", "--python", sys.executable, tmp_path / "tool")
    uv(
        "pip",
        "install",
        "--python",
        tmp_path / "tool",
        "-c",
        ROOT / "constraints.txt",
        f"kernel-pool{extras} @ {address}",
    )
    root = project(
        tmp_path / "work",
        {"analysis/__init__.py": "ANSWER = 42\n", "extensions.py": "", "a.py": "print(missing)\n"},
    )
    theirs = tool_python("venv").parent.parent
    notebook(
        root / "a.ipynb",
        "import analysis, importlib.util as u, sys\nprint(analysis.ANSWER, sys.prefix, u.find_spec('kernel_pool'))",
    )

    def kpool(*words):
        env = os.environ | {"VIRTUAL_ENV": str(theirs)}
        return subprocess.run(
            [tmp_path / "tool/bin/kpool", *words], cwd=root, env=env, capture_output=True, text=True
        )

    done = kpool("run", ".", "-o", "out", "--junit", "junit.xml")
    assert done.returncode == 0, done
    assert printed(root / "out/a.ipynb") == f"42 {theirs} None\n" and (root / "junit.xml").exists()
    review = kpool("review", "a.py", "--no-types", "--json")
    if extras:
        assert json.loads(review.stdout)["findings"][0]["rule"] == "F821"
        assert "uniform-crossover" in kpool("evolve", "strategies").stdout
    else:
        assert (
            review.returncode == 2
            and f"pip install 'kernel-pool[analysis] @ {address}" in review.stderr
        )
        helped = "import kernel_pool_analysis as a, kernel_pool_extensions as e; help(a), help(e)"
        subprocess.run(
            [tmp_path / "tool/bin/python", "-c", helped], capture_output=True, check=True
        )
        assert "kernel-pool[dask]" in kpool("run", ".", "--scheduler", "127.0.0.1:1").stderr
    shutil.rmtree(tmp_path / "tool")


def test_the_first_commands_of_the_readme_work_in_a_new_environment(
    source, tmp_path, broken_bubblewrap
):
    readme = (ROOT / "README.md").read_text()
    install, commands = readme.split("```sh\n")[1].split("```")[0].split("\n", 1)
    example = readme.split("```python\n")[1].split("```")[0]
    clone = shutil.copytree(source, tmp_path / "clone")
    shutil.copytree(ROOT / "notebooks", clone / "notebooks")
    uv("venv", "--python", sys.executable, tool := tmp_path / "tool")
    pinned = ["--python", tool, "-c", ROOT / "constraints.txt", "--compile-bytecode"]
    uv("--directory", clone, *shlex.split(install), *pinned)

    # A fresh machine may have no bubblewrap that works.
    for path in (os.environ["PATH"], broken_bubblewrap["PATH"]):
        env = os.environ | {"PATH": f"{tool / 'bin'}:{path}", "VIRTUAL_ENV": str(tool)}
        for command in (["sh", "-ec", commands], [tool / "bin/python", "-P", "-c", example]):
            done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done
    shutil.rmtree(tool)
