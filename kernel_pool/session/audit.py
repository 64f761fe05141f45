"""The audit file: one line of JSON for each cell."""

import errno
import hashlib
import json
import os
import stat
from dataclasses import dataclass
from datetime import UTC, datetime

from ..errors import InvalidRequest, KernelPoolError
from ..masking import mask
from ..result import Result

FORMAT = 1
_CODE_KEPT, _MESSAGE_KEPT = 10_000, 2000
_SECRETS_KEPT = 256


@dataclass
class Origin:
    """Where a cell comes from."""

    session: str
    name: str | None
    language: str
    notebook: str | None = None
    cell: int = 0


class AuditFile:
    """The open audit file. It is never opened through a link, which a cell may have planted."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidRequest(f"audit must be a file's path, not {type(path).__name__}")
        self._secrets: tuple[str, ...] = ()
        self._path = path = os.path.expanduser(path)
        careful = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
        try:
            self._file = open(  # noqa: SIM115
                path, "a+b", 0, opener=lambda name, flags: os.open(name, flags | careful, 0o600)
            )
        except (OSError, ValueError) as error:
            is_link = getattr(error, "errno", None) == errno.ELOOP
            reason = "it is a link" if is_link else getattr(error, "strerror", None) or error
            raise InvalidRequest(f"cannot write to {path}: {reason}; give --audit a file") from None
        info = os.fstat(self._file.fileno())
        if not stat.S_ISREG(info.st_mode):
            self._file.close()
            raise InvalidRequest(f"{path} is not a regular file; give --audit one")
        self._file.seek(max(0, info.st_size - 1))
        self._prefix = "" if self._file.read(1) in (b"", b"\n") else "\n"  # after a cut-off line

    def hide(self, values: tuple[str, ...]) -> None:
        """Mask these values too, beside whatever looks like a secret."""
        if not {*values} <= {*self._secrets}:
            older = [each for each in self._secrets if each not in values][-_SECRETS_KEPT:]
            self._secrets = (*older, *values)

    def write(self, origin: Origin, code: str, result: Result) -> None:
        """Append a cell's record in one write, so that several processes can share the file."""
        error, code = result.error, mask(code, self._secrets)
        record = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **vars(origin),
            "notebook": origin.notebook and mask(origin.notebook, self._secrets),
            "sandbox": result.sandbox.name,
            "unenforced": result.sandbox.unenforced,
            "status": result.status,
            "error": error and error.name[:200],
            "line": error and error.line,
            "message": mask(result.message, self._secrets)[:_MESSAGE_KEPT],
            **vars(result.usage),
            "code": code[:_CODE_KEPT],
            "code_sha256": hashlib.sha256(code.encode(errors="surrogatepass")).hexdigest(),
        }
        self.append(f"{json.dumps(record)}\n".encode())

    def append(self, lines: bytes) -> None:
        line = self._prefix.encode() + lines
        self._prefix = "\n"
        try:
            if self._file.write(line) != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise KernelPoolError(
                f"a cell ran, but cannot be recorded in {self._path}: {error.strerror}; make room"
            ) from None
        self._prefix = ""

    @property
    def closed(self) -> bool:
        return self._file.closed

    def close(self) -> None:
        self._file.close()
