"""A file that the user names for a result, fixed before any cell can move it."""

import os
import sys
from pathlib import Path

from ..errors import InvalidRequest
from ..formats import safe_files


class Destination:
    def __init__(self, name: str) -> None:
        """`-` is standard output."""
        self.to_stdout = name in ("-", "/dev/stdout")
        self.path: Path | None = None
        if self.to_stdout or name == os.devnull:
            return
        named = Path(name).expanduser()
        self.path = path = named.parent.resolve() / named.name
        nearest = next(up for up in path.parents if os.path.exists(up))
        if os.path.lexists(path) and not (path.is_symlink() or path.is_file()):
            raise InvalidRequest(f"{name or '.'} is not a regular file; name one")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK) or nearest == Path("/dev"):
            raise InvalidRequest(f"{name} cannot be made in {nearest}; name another place")

    def write(self, data: bytes) -> None:
        if self.to_stdout:
            sys.stdout.write(data.decode())
            sys.stdout.flush()
        elif self.path:
            try:
                safe_files.replace(self.path, data)
            except OSError as error:
                raise InvalidRequest(f"cannot save {self.path}: {error.strerror}") from None
