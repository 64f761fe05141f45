"""What hooks and other extensions may build on. `docs/reference/sdk.md` describes each name."""

from typing import TYPE_CHECKING

from ..lazy import exports as _exports

if TYPE_CHECKING:
    from ..agents.toolbox import Toolbox
    from ..cluster import WorkerLost
    from ..masking import mask, secrets_of
    from ..session.loading import LoadedCode, NoAnswer, load
    from ..workdir.copies import File, private_folder, upload_files
    from .cluster import on_cluster
    from .pytest_run import PytestOutcome, PytestReport, run_tests
    from .sessions import (
        Details,
        Interrupted,
        run_hidden,
        run_through,
        touched_files,
        trial,
        unless_interrupted,
    )

__all__ = [
    "Details",
    "File",
    "Interrupted",
    "LoadedCode",
    "NoAnswer",
    "PytestOutcome",
    "PytestReport",
    "Toolbox",
    "WorkerLost",
    "load",
    "mask",
    "on_cluster",
    "private_folder",
    "run_hidden",
    "run_tests",
    "run_through",
    "secrets_of",
    "touched_files",
    "trial",
    "unless_interrupted",
    "upload_files",
]

_HOMES = {
    ".agents.toolbox": "Toolbox",
    ".cluster": "WorkerLost",
    ".workdir.copies": "File private_folder upload_files",
    "cluster": "on_cluster",
    ".session.loading": "LoadedCode NoAnswer load",
    "pytest_run": "PytestOutcome PytestReport run_tests",
    ".masking": "mask secrets_of",
    "sessions": "Details Interrupted run_hidden run_through touched_files trial unless_interrupted",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _exports(__name__, _HOMES)
