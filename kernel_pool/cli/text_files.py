"""The encoding of a text file that a command line names."""

import codecs


def encoding_of(start: bytes) -> str:
    """UTF-8, unless it is marked as UTF-16, as what PowerShell's `>` writes is."""
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"
