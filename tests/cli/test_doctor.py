import json

import pytest

from kernel_pool.sandboxes import gaps
from support import ALL_SANDBOXES, LANGUAGES, available, kpool


def test_it_starts_every_sandbox_and_kernel():
    available("docker")
    done = kpool("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["chosen"], done.stderr) == (0, "bubblewrap", "")
    assert [each["name"] for each in report["sandboxes"]] == ALL_SANDBOXES
    for each in report["sandboxes"]:
        assert list(each["kernels"]) == LANGUAGES and all(s > 0 for s in each["kernels"].values())
        assert sorted(gap for some in each["remedies"].values() for gap in some) == sorted(
            each["unenforced"]
        )


def test_its_probes_notice_a_sandbox_that_holds_nothing_back(monkeypatch, capsys):
    from kernel_pool.cli.main import main

    monkeypatch.setattr("kernel_pool.sandboxes.base.Unconfined.unenforced", lambda *_: [])
    assert main(["doctor", "--sandbox", "none"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Files", "NO"] in rows and ["Network", "NO"] in rows and ["Privileges", "yes"] in rows


def test_a_sandbox_that_does_not_start_gets_its_reason_and_a_remedy(broken_bubblewrap):
    done = kpool("doctor", "--sandbox", "bubblewrap", env=broken_bubblewrap)
    assert done.returncode == 3 and "uid map" in done.stdout and "\n  -> " in done.stdout
    assert done.stdout.endswith("No cell can run here.\n")


@pytest.mark.parametrize(
    ("switch", "in_container", "command"),
    [
        ({"kernel.apparmor_restrict_unprivileged_userns": "1"}, False, "apparmor_parser --replace"),
        ({"user.max_user_namespaces": "0"}, False, "sysctl user.max_user_namespaces="),
        ({"kernel.apparmor_restrict_unprivileged_userns": "1"}, True, "seccomp=unconfined"),
    ],
)
def test_the_remedy_fits_the_host(monkeypatch, switch, in_container, command):
    monkeypatch.setattr(gaps, "_sysctl", switch.get)
    monkeypatch.setattr(gaps, "_in_a_container", lambda: in_container)
    assert command in gaps.to_start("bubblewrap", "no permission")


def test_a_missing_library_is_not_blamed_on_the_kernel():
    assert " libseccomp" in gaps.to_start("process", "Unable to find libseccomp").splitlines()[1]
