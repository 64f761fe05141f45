"""`auto` finds a sandbox by starting it, and never settles for less in silence."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import kernel_pool as kp
from support import fresh_kpool, kpool, notebook


def test_auto_prefers_bubblewrap_and_has_nothing_to_say():
    done = fresh_kpool("exec", "1", "--json")
    assert json.loads(done.stdout)["sandbox"] == {"name": "bubblewrap", "unenforced": []}
    assert done.stderr == ""


def test_auto_falls_back_and_says_why_once(broken_bubblewrap):
    done = kpool("exec", "1", "--json", env=broken_bubblewrap)
    sandbox = json.loads(done.stdout)["sandbox"]
    assert sandbox["name"] == "process" and done.stderr.count("\n") == 1
    assert "uid map" in done.stderr and all(gap in done.stderr for gap in sandbox["unenforced"])


@pytest.mark.quick
def test_a_named_sandbox_never_falls_back(broken_bubblewrap):
    done = kpool("exec", "print('ran')", "--sandbox", "bubblewrap", env=broken_bubblewrap)
    assert (done.returncode, done.stdout) == (3, "") and "AppArmor" in done.stderr


def test_none_says_what_it_is():
    done = kpool("exec", "print(1)", "--sandbox", "none")
    assert done.stdout == "1\n" and "'none' sandbox does not enforce: files, network" in done.stderr


def test_several_languages_do_not_repeat_the_notice(broken_bubblewrap, tmp_path):
    for kernel in ("bash", "deno"):
        notebook(tmp_path / f"{kernel}.ipynb", "true", kernel=kernel)
    notices = kpool("run", tmp_path, env=broken_bubblewrap).stderr
    assert [notices.count(word) for word in ("uid map", "process_list", "listening")] == [1, 1, 1]


def under(*wrapper, setting):
    command = [sys.executable, "-P", "-m", "kernel_pool", "exec", "1", "--json"]
    shell = ["sh", "-c", f'{setting}; exec "$@"', "sh"]
    return subprocess.run([*wrapper, *shell, *command], capture_output=True, text=True)


@pytest.mark.parametrize("most", [10, 24])
def test_too_few_descriptors_are_an_error_and_no_reason_for_a_weaker_sandbox(most):
    done = under(setting=f"ulimit -n {most}")
    assert (done.returncode, done.stdout) == (3, "")
    assert "short of file descriptors" in done.stderr and "ulimit -n" in done.stderr


def test_namespaces_that_are_used_up_differ_from_those_that_are_forbidden():
    def with_limit(most):  # of a user namespace of its own
        setting = f"echo {most} > /proc/sys/user/max_pid_namespaces"
        return under("unshare", "--user", "--map-root-user", setting=setting)

    done = with_limit(1)
    assert (done.returncode, done.stdout) == (3, "") and "/proc/sys/user" in done.stderr
    assert json.loads(with_limit(0).stdout)["sandbox"]["name"] == "process"


def test_a_passing_failure_is_named_and_not_remembered(tmp_path, monkeypatch):
    real, program = shutil.which("bwrap"), tmp_path / "bwrap"
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    failing = "echo 'bwrap: Creating new namespace failed: {}' >&2".format
    with kp.Pool(warm=0) as pool:
        for script, said in [
            (failing("Resource temporarily unavailable"), "short of processes"),
            (failing("Cannot allocate memory"), "short of memory"),
            (failing("No space left on device"), "short of disk space"),
            ("kill -KILL $$", "failed as it started"),
            ("exec sleep 60", "did not start in 0.1 s"),
        ]:
            program.write_text(f"#!/bin/sh\n{script}")
            program.chmod(0o755)
            with monkeypatch.context() as patch, pytest.raises(kp.KernelStartError, match=said):
                if "sleep" in script:
                    patch.setattr("kernel_pool.kernels.family.START_TIMEOUT", 0.1)
                pool.session("bash")
        program.unlink()
        program.symlink_to(real)
        assert pool.session("bash").run("true").sandbox.name == "bubblewrap"
