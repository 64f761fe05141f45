"""Finding what installed packages offer."""

import os
import subprocess
import sys

from kernel_pool import sdk


def install(site, name, entry_points):
    (info := site / f"{name}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_bytes(entry_points)
    os.utime(site, ns=(0, len(os.listdir(site))))  # two installs may fall in one tick of the clock


def test_a_new_package_is_seen_and_a_damaged_one_hides_no_other(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert sdk.load_plugins("trial.things", "thing") == {}
    install(tmp_path, "binary", b"\xff\xfe[")
    install(tmp_path, "garbled", b"[trial.things]\nno sign\n")
    install(tmp_path, "sound", b"[trial.things]\njoin = os.path:join\n")
    assert sdk.load_plugins("trial.things", "thing") == {"join": os.path.join}


def test_help_remembers_the_commands_of_other_packages_until_one_is_installed(tmp_path):
    def show_help():
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(site)}
        words = [sys.executable, "-P", "-X", "importtime", "-m", "kernel_pool", "--help"]
        done = subprocess.run(words, env=env, capture_output=True, text=True, check=True)
        return done.stdout, "importlib.metadata" in done.stderr

    (site := tmp_path / "site").mkdir()
    (site / "greeting.py").write_text("SUMMARY = 'say hello'")
    first, looked = show_help()
    assert looked and "review" in first and show_help() == (first, False)
    (tmp_path / "cache/kpool/commands.json").write_text("[damaged")
    assert show_help() == (first, True)
    install(site, "greeting", b"[kernel_pool.commands]\ngreet = greeting\n")
    assert "say hello" in show_help()[0]
