"""What hooks and other extensions may build on. `docs/reference/sdk.md` describes each name.

Three submodules hold the rest: `text`, `project` and `cli`.
"""

from typing import TYPE_CHECKING

from ..lazy import exports as lazy_exports
from ..plugins import install_command, require_extra
from ..plugins import load_all as load_plugins

if TYPE_CHECKING:
    from ..agents.toolbox import Toolbox
    from ..cluster import WorkerLost
    from ..errors import did_you_mean, first_problem
    from ..masking import find_secrets, mask, secret_variables, secrets_of
    from ..masking.outputs import MaskingHook
    from ..masking.shapes import Secret
    from ..runner.coverage_settings import CoverageSettings
    from ..session.loading import LoadedCode, NoAnswer, load
    from ..session.magics import answered_by_a_hook
    from ..session.run import check_cell
    from ..tasks import in_thread
    from ..workdir.copies import File, private_folder
    from .blocking import run_async
    from .cluster import on_cluster
    from .pytest_run import PytestReport, run_tests
    from .sessions import (
        Details,
        Interrupted,
        run_hidden,
        run_through,
        touched_files,
        trial,
        unless_interrupted,
    )
    from .uploads import upload_files
    from .values import decode_value, encode_value

__all__ = [
    "CoverageSettings",
    "Details",
    "File",
    "Interrupted",
    "LoadedCode",
    "MaskingHook",
    "NoAnswer",
    "PytestReport",
    "Secret",
    "Toolbox",
    "WorkerLost",
    "answered_by_a_hook",
    "check_cell",
    "decode_value",
    "did_you_mean",
    "encode_value",
    "find_secrets",
    "first_problem",
    "in_thread",
    "install_command",
    "lazy_exports",
    "load",
    "load_plugins",
    "mask",
    "on_cluster",
    "private_folder",
    "require_extra",
    "run_async",
    "run_hidden",
    "run_tests",
    "run_through",
    "secret_variables",
    "secrets_of",
    "touched_files",
    "trial",
    "unless_interrupted",
    "upload_files",
]

_HOMES = {
    ".runner.coverage_settings": "CoverageSettings",
    ".agents.toolbox": "Toolbox",
    ".cluster": "WorkerLost",
    ".workdir.copies": "File private_folder",
    "cluster": "on_cluster",
    ".session.loading": "LoadedCode NoAnswer load",
    "pytest_run": "PytestReport run_tests",
    ".errors": "did_you_mean first_problem",
    ".masking": "find_secrets mask secret_variables secrets_of",
    ".masking.outputs": "MaskingHook",
    ".masking.shapes": "Secret",
    ".session.magics": "answered_by_a_hook",
    ".session.run": "check_cell",
    ".tasks": "in_thread",
    "blocking": "run_async",
    "uploads": "upload_files",
    "values": "decode_value encode_value",
    "sessions": "Details Interrupted run_hidden run_through touched_files trial unless_interrupted",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(__name__, _HOMES)
