"""Whole commands, installed as a user would have them, beside Python and a stock kernel."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import describe_machine

ROUNDS = 21
ROOT = Path(__file__).resolve().parent.parent
STOCK = """
from jupyter_client.manager import KernelManager
manager = KernelManager()
manager.start_kernel(extra_arguments=["--HistoryManager.hist_file=:memory:"])
client = manager.client()
client.start_channels(hb=False, stdin=False)
client.execute("print(1)")
client.shell_channel.get_msg(60)
client.stop_channels()
manager.shutdown_kernel(now=True)
"""


def installed(folder):
    """Not editable: that adds an import to every start of Python, which would flatter us."""
    uv = [Path(sys.executable).with_name("uv"), "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "env"], check=True)
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "source"], check=True)
    words = ["pip", "install", "--python", folder / "env", "--compile-bytecode", folder / "source"]
    subprocess.run([*uv, *words, "--constraint", ROOT / "constraints.txt"], check=True)
    return folder / "env" / "bin"


def medians(commands, folder):
    samples = [[] for _ in commands]
    for _ in range(ROUNDS):
        for words, times in zip(commands, samples, strict=True):
            began = time.perf_counter()
            subprocess.run(words, cwd=folder, check=True, capture_output=True)
            times.append(1000 * (time.perf_counter() - began))
    return map(statistics.median, samples)


if __name__ == "__main__":
    describe_machine("ipykernel", "jupyter_client")
    reached = True
    print("| Command | Ours | Peer | Ratio | At most |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        programs = installed(Path(name))
        for words, code, most in [(["exec", "print(1)"], STOCK, 1), (["--help"], "pass", 6)]:
            pair = [programs / "kpool", *words], [programs / "python", "-c", code]
            ours, peer = medians(pair, name)
            reached &= ours / peer <= most
            row = f"{ours:.0f} ms | {peer:.0f} ms | {ours / peer:.2f} | {most}"
            print(f"| `kpool {' '.join(words)}` | {row} |")
    sys.exit(not reached)
