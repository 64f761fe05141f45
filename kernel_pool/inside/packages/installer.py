"""Installs what this interpreter lacks into a folder: `installer UV FOLDER ARGUMENT...`."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile

from . import pip_settings


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed() -> dict[str, str]:
    """The version of each package, by its name. It is the one that an import would find first."""
    found = map(_name_and_version, reversed(list(importlib.metadata.distributions())))
    return {normal(name): version for name, version in found if name}


def _name_and_version(distribution: importlib.metadata.Distribution) -> tuple[str, str]:
    """Read the two from the top of the metadata, since parsing it all is ten times slower."""
    start = r"Metadata-Version: .*\nName: (\S+)\nVersion: (\S+)\n"
    if found := re.match(start, distribution.read_text("METADATA") or ""):
        return found[1], found[2]
    metadata = distribution.metadata
    return metadata["Name"], metadata["Version"]


def install(uv: str, target: str, arguments: list[str], has_index: bool = False) -> int:
    """Install what is missing, and return uv's status.

    uv's `--target` alone would ignore the environment, and fetch everything again.
    """
    command = [uv, "pip", "install", "--python", sys.executable, "--link-mode", "copy"]
    env, flags = pip_settings.for_uv(pip_settings.in_force(), os.environ, has_index)
    command += flags
    trial = ["--dry-run", "--output-format", "json", "--break-system-packages"]
    plain = [word for word in arguments if word not in ("-q", "--quiet")]
    quiet = ["--quiet"] if plain != arguments else []  # only once, or it hides its errors too
    trial += plain
    planned = subprocess.run(
        [*command, *trial], env=env, capture_output=True, text=True, errors="replace"
    )
    if planned.returncode:
        sys.stderr.write(re.sub(r"^Using .*\n", "", planned.stderr))
        return planned.returncode
    changes = json.loads(planned.stdout)["changes"]
    wanted = {normal(c["name"]): c["version"] for c in changes if c["action"] != "uninstalled"}
    kept = {name for name, version in installed().items() if wanted.get(name, version) == version}
    if not wanted.keys() - kept:
        return 0
    if local := (wanted.keys() - kept) & set(os.environ.get("KPOOL_LOCAL_PACKAGES", "").split()):
        names = ", ".join(sorted(local))
        sys.stderr.write(f"{names}: yours is in a find-links folder, which a session cannot see\n")
        return 1
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/pins.txt", "w") as file:
            file.writelines(f"{name}=={wanted[name]}\n" for name in wanted.keys() - kept)
        with open(f"{folder}/kept.txt", "w") as file:
            file.writelines(f"{name}\n" for name in kept)
        lists = ["--requirements", f"{folder}/pins.txt", "--excludes", f"{folder}/kept.txt"]
        return subprocess.call([*command, "--target", target, *lists, *quiet, *plain], env=env)


def main() -> None:
    uv, target, *arguments = sys.argv[1:]
    sys.exit(install(uv, target, ["--quiet", *arguments]))
