"""Guarantee 7: the host follows no link and waits on no FIFO that a cell left."""

import os

import pytest

import kernel_pool as kp
from kernel_pool.sandboxes.grants import grants_in_image
from support import kpool, notebook, saved, succeeds


def test_transfers_and_clean_up(sandbox, canary):
    before = canary.parent.stat().st_mode
    with kp.Pool(kp.Policy(sandbox=sandbox), warm=0) as pool, pool.session("bash") as session:
        traps = f"ln -s {canary} file; ln -s {canary.parent} folder; mkfifo fifo; echo -n own > own"
        succeeds(session, f"{traps}; ln -s own alias; cp -a . ~; cp -a . $TMPDIR")
        for name in ("file", "folder/canary.txt", "fifo"):
            with pytest.raises(kp.InvalidRequest, match="cannot download"):
                session.download(name)
        for name in ("file", "folder/canary.txt"):
            with pytest.raises(kp.InvalidRequest, match="cannot upload"):
                session.upload(b"overwritten", name)
        assert session.download("own") == session.download("alias") == b"own"
    assert (canary.read_text(), canary.parent.stat().st_mode) == ("tweet", before)


def test_saving_notebooks_and_the_audit_file(sandbox, canary, tmp_path):
    project = tmp_path / "project"
    traps = (
        f"mkdir out; ln -s {canary} out/a.ipynb; mkfifo out/b.ipynb; ln -s {canary.parent} out/sub\n"
        f"rm audit d.ipynb; ln -s {canary} audit; mkfifo d.ipynb"
    )
    notebook(project / "a.ipynb", traps, kernel="bash")
    for name in ("b", "d", "sub/c"):
        notebook(project / f"{name}.ipynb", "true", kernel="bash")
    command = ["run", ".", "-j1", "-o", "out", "--audit", "audit", "--sandbox", sandbox]
    done = kpool(*command, cwd=project)
    assert "2 passed, 0 failed, 2 not run or not saved" in done.stdout
    assert all(saved(project / "out" / f"{name}.ipynb").cells[0].execution_count for name in "ab")
    assert "it is a link" in kpool(*command, cwd=project).stderr
    assert os.listdir(canary.parent) == ["canary.txt"] and canary.read_text() == "tweet"


def test_a_run_is_not_led_astray_by_links_that_an_earlier_notebook_left(canary, tmp_path):
    """Each later notebook declares a package, so that its sandbox is worked out late."""
    project, outside = tmp_path / "project", canary.parent
    probe = f'# /// script\n# dependencies = ["idna"]\n# ///\nopen("{canary}", "a").write("!")'
    for name in ("linked.ipynb", "stays.ipynb", "sub/moved.ipynb", "z/nested.ipynb"):
        notebook(project / name, probe)
        notebook(outside / os.path.basename(name), probe)
    for name in (".git", "z/.git", "out"):
        (project / name).mkdir()
    swaps = f"rm -r sub z out; for name in sub z out; do ln -s {outside} $name; done"
    notebook(project / "a.ipynb", f"{swaps}; ln -sf {outside}/linked.ipynb .", kernel="bash")
    command = ["run", ".", "-j1", "--write", "out"]
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "UV_NO_INDEX": "1"}
    report = kpool(*command, cwd=project, env=cache).stdout
    assert "1 passed, 2 failed, 2 not run" in report and report.count("a link has taken") == 2
    assert canary.read_text() == "tweet"
    # Named by the user, the link that is there now does grant it.
    assert kpool("run", "stays.ipynb", "--write", "out", cwd=project, env=cache).returncode == 0


def test_the_longest_chain_of_links_grants_only_its_end(tmp_path):
    (tmp_path / "0").mkdir()
    for number in range(40):  # as many as Linux follows
        (tmp_path / str(number + 1)).symlink_to(str(number))
    grants = grants_in_image(kp.Policy(write=[tmp_path / "40"]), loopback=False)
    assert grants.mounts == ((str(tmp_path / "0"), True),)
