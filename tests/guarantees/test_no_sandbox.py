"""Guarantee 11: with no working sandbox, no cell runs."""

import pytest

import kernel_pool as kp
from kernel_pool.inside import landlock
from support import available


def test_auto_tries_all_three_and_then_refuses(broken_bubblewrap, monkeypatch, tmp_path):
    def leave_a_mark(**policy):
        return kp.execute("touch ran", "bash", policy=kp.Policy(workdir=tmp_path, **policy))

    available("docker")
    monkeypatch.setenv("PATH", broken_bubblewrap["PATH"])
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
        with pytest.raises(kp.SandboxUnavailable, match=r"uid map.*no Landlock.*Docker engine"):
            leave_a_mark()
    # One that is named never gives way to another, though Docker works.
    for named in ({"sandbox": "bubblewrap"}, {"sandbox": "process"}, {"oci_runtime": "missing"}):
        with pytest.raises(kp.SandboxUnavailable, match="nothing ran"):
            leave_a_mark(**named)
    assert not (tmp_path / "ran").exists()
    assert leave_a_mark().sandbox.name == "docker" and (tmp_path / "ran").exists()
