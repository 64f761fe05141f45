"""Compiles the C helper that lets a fork keep its threads. The rest is in pyproject.toml.

The helper runs in sandboxes, which are Linux on any host and may be of either processor. So Zig's
C compiler, a build dependency, makes both, and the wheel suits every platform.
"""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE = Path("kernel_pool/inside/branching/threads.c")
FLAGS = "-O2 -Wall -Werror -s -shared -fPIC -fvisibility=hidden -fno-stack-protector -fno-builtin"


class BuildWithHelper(build_py):
    def run(self) -> None:
        super().run()
        folder = SOURCE.parent if self.editable_mode else Path(self.build_lib, SOURCE.parent)
        for machine in ("x86_64", "aarch64"):
            command = [sys.executable, "-m", "ziglang", "cc", *FLAGS.split()]
            command += ["-target", f"{machine}-linux-gnu.2.17", "-Wl,--as-needed"]
            subprocess.run([*command, "-o", folder / f"threads-{machine}.so", SOURCE], check=True)


setup(cmdclass={"build_py": BuildWithHelper})
