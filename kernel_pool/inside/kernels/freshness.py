"""Gives a forked Python kernel the state of its own that a new process would have."""

from __future__ import annotations

import os
import sys
import tempfile

from . import seeds


def renew() -> None:
    # The standard library reseeds `random` and its temporary names by itself.
    tempfile.tempdir = None
    sys.path_importer_cache.pop(os.getcwd(), None)
    seeds.renew_libraries()
    if symbols := sys.modules.get("sympy.core.symbol"):  # or two sessions' dummies would be equal
        symbols.Dummy._base_dummy_index = 10**6 + int.from_bytes(os.urandom(4), "big") % (8 * 10**6)
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
