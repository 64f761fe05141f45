"""`auto` finds a sandbox by starting it, and never settles for less in silence."""

import json
import os

import pytest

import kernel_pool as kp
from kernel_pool.inside import landlock
from support import kpool, notebook


@pytest.fixture
def broken_bubblewrap(tmp_path):
    """As on a host that forbids user namespaces."""
    program = tmp_path / "bin" / "bwrap"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def test_auto_prefers_bubblewrap_and_has_nothing_to_say():
    done = kpool("exec", "1", "--json")
    assert json.loads(done.stdout)["sandbox"] == {"name": "bubblewrap", "unenforced": []}
    assert done.stderr == ""


def test_auto_falls_back_and_says_why_once(broken_bubblewrap):
    done = kpool("exec", "1", "--json", env=broken_bubblewrap)
    sandbox = json.loads(done.stdout)["sandbox"]
    assert sandbox["name"] == "process" and done.stderr.count("\n") == 1
    assert "uid map" in done.stderr and all(gap in done.stderr for gap in sandbox["unenforced"])


def test_a_named_sandbox_never_falls_back(broken_bubblewrap):
    done = kpool("exec", "print('ran')", "--sandbox", "bubblewrap", env=broken_bubblewrap)
    assert (done.returncode, done.stdout) == (3, "") and "AppArmor" in done.stderr


def test_with_no_sandbox_no_cell_runs(broken_bubblewrap, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", broken_bubblewrap["PATH"])
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    with pytest.raises(kp.SandboxUnavailable, match=r"uid map.*no Landlock"):
        kp.execute("open('ran', 'w')", policy=kp.Policy(workdir=tmp_path))
    assert not (tmp_path / "ran").exists()


def test_none_says_what_it_is():
    done = kpool("exec", "print(1)", "--sandbox", "none")
    assert done.stdout == "1\n" and "'none' sandbox does not enforce: files, network" in done.stderr


def test_several_languages_do_not_repeat_the_notice(broken_bubblewrap, tmp_path):
    for kernel in ("bash", "deno"):
        notebook(tmp_path / f"{kernel}.ipynb", "true", kernel=kernel)
    notices = kpool("run", tmp_path, env=broken_bubblewrap).stderr
    assert [notices.count(word) for word in ("uid map", "process_list", "listening")] == [1, 1, 1]
