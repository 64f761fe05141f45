"""Reads the text files that a command line names."""

import codecs
import sys

from ..errors import InvalidRequest
from ..session.run import MAX_INPUT


def encoding_of(start: bytes) -> str:
    """UTF-8, unless it is marked as UTF-16, as what PowerShell's `>` writes is."""
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"


def read_code(name: str, remedy: str = "check its name") -> str:
    """`-` is the standard input. `remedy` is for a file that cannot be opened."""
    try:
        with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
            data = file.read(4 * MAX_INPUT + 1)
        if len(data) > 4 * MAX_INPUT:
            raise InvalidRequest(f"{name} is over {MAX_INPUT:,} characters; put its data in a file")
        return data.decode(encoding_of(data)).replace("\r\n", "\n")
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}; {remedy}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{name} is not UTF-8 (at byte {error.start}); save it as UTF-8"
        ) from None
