"""Keeps a command at its work when what it prints can go nowhere."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import Any


class Outlet(io.RawIOBase):
    """A standard stream. After a write has failed, the rest is dropped and `error` says why."""

    def __init__(self, raw: Any) -> None:
        self.error: OSError | None = None
        self._raw = raw

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def isatty(self) -> bool:
        return self._raw.isatty()

    def write(self, data: Any) -> int:
        try:
            while (count := self._raw.write(data)) is None:  # its reader made it non-blocking
                select.select([], [self._raw], [])
        except OSError as error:
            self.error = self.error or error
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            return len(data)
        return count


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Within this, printing never raises. Streams that a caller has redirected are left alone."""
    with contextlib.ExitStack() as stack:
        for name, redirect in (
            ("stdout", contextlib.redirect_stdout),
            ("stderr", contextlib.redirect_stderr),
        ):
            if (stream := getattr(sys, name)) is None:  # it was closed
                setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
            elif stream is getattr(sys, f"__{name}__"):
                stream.flush()
                outlet = Outlet(getattr(stream.buffer, "raw", stream.buffer))
                by_line = stream.line_buffering or stream.write_through
                ours = io.TextIOWrapper(
                    io.BufferedWriter(outlet), stream.encoding, stream.errors, None, by_line
                )
                stack.callback(stack.enter_context(redirect(ours)).flush)
        yield


def output_error() -> OSError | None:
    """Why some of standard output was dropped, if some was."""
    sys.stdout.flush()
    outlet = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return outlet.error if isinstance(outlet, Outlet) else None
