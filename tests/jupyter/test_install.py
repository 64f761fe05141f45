"""`kpool install` and `kpool uninstall`."""

import json
import sys

import pytest
from jupyter_client.kernelspec import KernelSpecManager

from front_ends import install
from kernel_pool.cli.kernel import options_of_spec
from kernel_pool.cli.main import main
from kernel_pool.kernels import languages
from support import tool_python

FOUR = {"kpool-python", "kpool-deno", "kpool-bash", "kpool-sql"}


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    monkeypatch.chdir(tmp_path)


def ours():
    return {name for name in KernelSpecManager().get_all_specs() if name.startswith("kpool")}


def test_it_keeps_the_policy_and_says_what_the_kernels_reach(tmp_path, capsys, monkeypatch):
    (tmp_path / "my {data}").mkdir()
    flags = ["--read", "my {data}", "--allow-host", "example.org", "--env", "KEY=s3cret"]
    install(*flags, "--memory", 300, "--timeout", "none", "--read-only", "--preload", "json")
    said, warned = capsys.readouterr()
    assert "the value of KEY is now in kernel.json" in warned
    assert ours() == FOUR
    for fact in (
        "project, read-only",
        f"{tmp_path}/my {{data}}, read-only",
        "example.org",
        "KEY",
        "300 MB",
    ):
        assert fact in said
    assert "s3cret" not in said
    monkeypatch.chdir("/")
    options = options_of_spec(KernelSpecManager().get_kernel_spec("kpool-sql").argv)
    policy, _ = options.read(tmp_path, tmp_path)
    assert (options.language.name, options.preload, policy.write) == ("sql", ("json",), ())
    assert (policy.read, policy.env) == ((tmp_path, tmp_path / "my {data}"), {"KEY": "s3cret"})
    assert (policy.memory_mb, policy.timeout, policy.allow_hosts) == (300, None, ("example.org",))


def test_sets_live_side_by_side_and_are_removed_by_name(tmp_path, capsys):
    install()
    install("--name", "Old", "--python", tool_python("venv"), "-l", "py")
    install("--sys-prefix", "-l", "sql")
    spec = KernelSpecManager().get_kernel_spec("kpool-old-python")
    assert (spec.display_name, spec.argv[-1]) == (
        "Python (kpool, Old)",
        f"--python={tool_python('venv')}",
    )
    assert languages.resolve("kpool-old-python").name == "python"
    assert not any(name.startswith("kpool") for name in languages.kernelspecs())
    assert (tmp_path / "env/share/jupyter/kernels/kpool-sql/kernel.json").exists()
    assert main(["uninstall"]) == 0
    assert "Still installed: kpool-old-python" in capsys.readouterr().out
    assert not [*(tmp_path / "env/share/jupyter/kernels").iterdir()]
    assert main(["uninstall", "--name", "old"]) == 0
    assert not ours()


def test_another_environments_jupyter_gets_specs_that_need_no_provisioner(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "other/bin").mkdir(parents=True)
    (tmp_path / "other/bin/python").touch()
    install("--prefix", "other")
    spec = json.loads((tmp_path / "other/share/jupyter/kernels/kpool-bash/kernel.json").read_text())
    assert "kernel_provisioner" not in spec["metadata"]


def test_another_programs_kernel_is_left_alone(tmp_path, capsys):
    (theirs := tmp_path / "user/kernels/kpool-python/kernel.json").parent.mkdir(parents=True)
    theirs.write_text("{}")
    assert (main(["install"]), main(["uninstall"]), theirs.read_text()) == (2, 0, "{}")
    assert "another program's kernel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--name", "../x"], "--name cannot be"),
        (["-l", "pyhton"], "did you mean 'python'"),
        (["--read", "absent"], "does not exist"),
        (["--python", "absent"], "no Python interpreter"),
        (["--hook", "absent"], "unknown hook"),
        (["--memory", "lots"], "--memory"),
    ],
)
def test_a_bad_call_installs_nothing(flags, said, capsys):
    assert main(["install", *flags]) == 2
    assert said in capsys.readouterr().err
    assert not ours()
