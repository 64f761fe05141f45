"""`auto` finds a sandbox by starting it, and never settles for less in silence."""

import json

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
