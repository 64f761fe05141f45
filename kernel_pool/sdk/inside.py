"""What code that `sdk.load` has sent to a kernel may import, by `from kernel_pool.sdk.inside`."""

from ..inside.sdk import FILENAME, arcs, python_command
from ..inside.sdk.forks import Fork
from ..inside.sdk.pytest_run import PytestRun

__all__ = ["FILENAME", "Fork", "PytestRun", "arcs", "python_command"]
