"""Interpreters other than our own must simply work."""

import getpass
import os
import ssl
import subprocess
import sys
import textwrap

import pytest

import kernel_pool as kp
from support import ROOT, kpool, succeeds, tool_python

UV = ROOT / ".venv" / "bin" / "uv"


@pytest.mark.parametrize(
    ("name", "variable", "sandbox"),
    [
        ("venv", "VIRTUAL_ENV", "process"),
        ("uv", "VIRTUAL_ENV", "bubblewrap"),
        ("conda", "CONDA_PREFIX", "bubblewrap"),
        ("conda", "CONDA_PREFIX", "docker"),
    ],
    indirect=["sandbox"],
)
def test_another_environment_is_the_one_that_runs(open_session, name, variable):
    prefix = str(tool_python(name).parent.parent)
    session = open_session(python=prefix)
    code = f"import os, sys, ssl, sqlite3, zoneinfo; [sys.prefix, os.environ['{variable}']]"
    assert succeeds(session, code).value == [prefix, prefix]
    assert session.run("import kernel_pool").error.name == "ModuleNotFoundError"
    assert session.run("open(os.__file__, 'a')").error.name in ("OSError", "PermissionError")
    where = "python -c 'import sys; print(sys.prefix)'"
    assert succeeds(session, f"!{where}").stdout.strip() == prefix
    assert succeeds(open_session("bash", python=prefix), where).stdout.strip() == prefix
    assert succeeds(open_session("sql", python=prefix), "SELECT 1 a").value == [{"a": 1}]


def test_the_oldest_python_takes_the_fork_path(open_session):
    session = open_session(python=tool_python("conda"))
    code = "import asyncio, sys; await asyncio.sleep(0)\nsys.version[:3], type(get_ipython().kernel).__name__"
    assert succeeds(session, code).value == ["3.9", "PythonKernel"]
    assert session.run("\n1 / 0").error.line == 2
    assert not session.run("while True: pass", timeout=1).state_lost


def test_conda_activation_variables_pass_and_others_do_not(monkeypatch):
    prefix = tool_python("conda").parent.parent
    monkeypatch.setenv("PROJ_DATA", f"{prefix}/share/proj")
    monkeypatch.setenv("API_TOKEN", "secret")
    code = "import os; [os.environ.get(name) for name in ('PROJ_DATA', 'API_TOKEN')]"
    assert kp.execute(code, policy=kp.Policy(python=prefix)).value == [f"{prefix}/share/proj", None]


@pytest.fixture
def environment(tmp_path):
    """A virtual environment, reached through a link, that borrows our packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "real"], check=True)
    (tmp_path / "env").symlink_to("real")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(os.path.dirname(os.path.dirname(pytest.__file__)))
    return tmp_path / "env", site


@pytest.mark.parametrize("layout", ["src/mine", "mine"], ids=["by path", "by import hook"])
def test_an_editable_install_is_importable(environment, tmp_path, layout, open_session):
    project = tmp_path / "project"
    (project / layout).mkdir(parents=True)
    (project / layout / "__init__.py").write_text("answer = 42")
    (project / ".env").write_text("secret")
    (project / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"')
    install = [UV, "-q", "pip", "install", "--no-build-isolation", "--no-deps", "-e", project]
    subprocess.run([*install, "--python", environment[0]], check=True, cwd=tmp_path)
    session = open_session(python=environment[0])
    assert succeeds(session, "import mine; mine.answer").value == 42
    assert not session.run("open(mine.__file__, 'a')").ok
    assert not session.run(f"open('{project}/.env')").ok


def test_start_up_code_of_the_interpreter_runs_only_in_the_sandbox(environment, tmp_path, sandbox):
    prefix, site = environment
    canary = tmp_path / "canary"
    start_up = f"""
        try: open("{canary}", "w").close()
        except OSError: pass
        RAN = True
    """
    (site / "start_up.py").write_text(textwrap.dedent(start_up))
    (site / "start_up.pth").write_text("import start_up")
    code = "import sys; sys.modules['start_up'].RAN"
    for language in ("python", "ipykernel"):
        result = kp.execute(code, language, policy=kp.Policy(sandbox=sandbox, python=prefix))
        assert result.value is True and not canary.exists()
    assert kp.execute(code, policy=kp.Policy(sandbox="none", python=prefix)).ok and canary.exists()


def test_an_environment_without_ipykernel_gets_the_install_command(environment):
    prefix, site = environment
    (site / "borrowed.pth").unlink()
    done = kpool("exec", "1", "--python", prefix)
    assert done.returncode == 3 and done.stderr.count("\n") == 1
    assert f"{prefix}/bin/python -m pip install ipykernel" in done.stderr


def test_the_command_line_uses_the_active_environment():
    prefix = str(tool_python("venv").parent.parent)
    code, active = "import sys; print(sys.prefix)", {"VIRTUAL_ENV": prefix}
    assert kpool("exec", code, env=active).stdout.strip() == prefix
    assert kpool("exec", code, "--python", sys.executable, env=active).stdout.strip() == sys.prefix


def test_locale_time_zone_certificates_and_home(sandbox, monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    code = (
        "import getpass, locale, pathlib, ssl, time\n(pathlib.Path.home() / 'x').touch()\n"
        "[time.tzname[0], locale.getpreferredencoding(), getpass.getuser(),"
        " len(ssl.create_default_context().get_ca_certs())]"
    )
    trusted = len(ssl.create_default_context().get_ca_certs())
    result = kp.execute(code, policy=kp.Policy(sandbox=sandbox))
    assert result.value == ["JST", "UTF-8", getpass.getuser(), trusted]
