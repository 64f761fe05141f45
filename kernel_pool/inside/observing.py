"""What a supervisor tells the host after a cell: its notes, and the files that it saved."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from typing import Any

from .noticing import notes

MAX_SAVED = 10_000

_MAX_ENTRIES = 100_000
# What libraries download or build for their own later use, under names that are not hidden.
_CACHES = {
    "home": (
        *("scikit_learn_data", "nltk_data", "seaborn-data", "tensorflow_datasets"),
        *("gensim-data", "stanza_resources", "mne_data"),
    ),
    "tmp": (
        "torchinductor_",
        "hsperfdata_",
        "ipykernel_",
        "joblib_",
        "node-compile-cache",
        "dask-",
    ),
    "work": (),
}
_OF_BASH = ("cell", "cell.failed")


def observe(root: str, order: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"root": root}
    if "notes" in order:
        private = (f"{root}/", *(["/tmp/"] if order["own_tmp"] else []))
        # It does not lack what it has made by now.
        found["notes"] = [
            note
            for note in notes.take(f"{root}/{order['notes']}")
            if not (note[0] == "read" and note[-1].startswith(private) and os.path.exists(note[-1]))
        ]
        found["saved"] = dict(itertools.islice(_saved(root, order), MAX_SAVED + 1))
    found["writable"] = [path for path in order.get("writable", ()) if _is_writable(path)]
    return found


def _saved(root: str, order: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """All but hidden files, caches and temporary files, unless a parameter names them."""
    tops = {f"{root}/home": "home", f"{root}/tmp": "tmp"}
    with contextlib.suppress(OSError):
        if order["own_tmp"]:
            if os.path.samefile("/tmp", f"{root}/tmp"):
                del tops[f"{root}/tmp"]
            tops["/tmp"] = "tmp"
    if order["work"]:
        tops[f"{root}/work"] = "work"
    named, room = tuple(order["named"]), _MAX_ENTRIES
    for top, kind in tops.items():
        pending = [top]
        while pending and room > 0:
            with contextlib.suppress(OSError), os.scandir(folder := pending.pop()) as entries:
                device = os.stat(folder).st_dev
                for entry in entries:
                    room -= 1
                    info = _status(entry)
                    if info is None or info.st_dev != device or entry.path == root:  # or a grant
                        continue
                    is_named = any(f"{each}/".startswith(f"{entry.path}/") for each in named)
                    if not is_named and _is_silent(entry.name, info, kind, folder == top):
                        continue
                    if stat.S_ISDIR(info.st_mode):
                        pending.append(entry.path)
                    elif stat.S_ISREG(info.st_mode):
                        yield entry.path, [info.st_ino, info.st_size, info.st_mtime_ns]


def _status(entry: os.DirEntry[str]) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return entry.stat(follow_symlinks=False)
    return None


def _is_silent(name: str, info: os.stat_result, kind: str, at_top: bool) -> bool:
    if name[0] == "." or name == "__pycache__" or (at_top and name.startswith(_CACHES[kind])):
        return True
    if kind != "tmp" or info.st_mode & 0o077:
        return kind == "tmp" and at_top and name in _OF_BASH
    # Every language's temporary files are made for their owner alone, as all files may be.
    os.umask(mask := os.umask(0o077))
    return mask & 0o077 != 0o077 or name.startswith(("tmp", "pymp-")) or name in _OF_BASH


def _is_writable(path: str) -> bool:
    """Whether a cell could change or replace it."""
    try:
        return os.path.islink(path) or not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return True
