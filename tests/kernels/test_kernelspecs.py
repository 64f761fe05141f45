"""Any installed kernelspec runs by its name, in each sandbox."""

import json

import pytest

import kernel_pool as kp
from support import ALL_SANDBOXES, available, succeeds, tool_python


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))

    def write(name, *argv):
        spec = {"argv": [*map(str, argv), "-f", "{connection_file}"], "env": {"FROM_SPEC": "yes"}}
        (tmp_path / "kernels" / name).mkdir(parents=True)
        about = {"display_name": name, "language": "python"}
        (tmp_path / "kernels" / name / "kernel.json").write_text(json.dumps(spec | about))

    return write


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
def test_it_runs_by_its_name(install, open_session, sandbox, canary):
    available(sandbox)
    install("mine", "python", "-m", "ipykernel_launcher")
    session = open_session("mine")
    assert succeeds(session, "import os; os.system('echo $FROM_SPEC');").stdout == "yes\n"
    assert session.run(f"open('{canary}')").status == "error"


def test_it_gets_its_environment_and_the_files_that_its_command_names(install, tmp_path):
    prefix = tool_python("conda").parent.parent
    # A program of that environment which is not Python, and which finds the rest by itself.
    (tmp_path / "start.tcl").write_text(
        f"exec {prefix}/bin/python -m ipykernel_launcher {{*}}$argv"
    )
    install("other", prefix / "bin" / "tclsh", tmp_path / "start.tcl")
    assert kp.execute("import sys; print(sys.prefix)", "other").stdout == f"{prefix}\n"


def test_one_that_does_not_start_says_why(install):
    install("broken", "sh", "-c", "echo cannot open /opt/thing >&2; exit 4")
    with pytest.raises(kp.KernelStartError, match=r"code 4: .*cannot open /opt/thing.*--read"):
        kp.execute("1", "broken")
