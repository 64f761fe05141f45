"""Read text in any common encoding, and show untrusted text on a terminal or a page."""

from typing import TYPE_CHECKING

from ..formats.page import html_page, html_table, html_text
from ..formats.terminal import inert, inert_json, log_line, one_line, without_colour
from ..formats.text_file import encode_like, encoding_of, read_text

if TYPE_CHECKING:
    from ..result import CellError, Finding

__all__ = [
    "encode_like",
    "encoding_of",
    "headline",
    "html_page",
    "html_table",
    "html_text",
    "inert",
    "inert_json",
    "log_line",
    "one_line",
    "read_text",
    "without_colour",
]


def headline(problem: "Finding | CellError") -> str:
    """A finding as `warning: line 2: message [rule]`, or a cell's error as `Name: first line`."""
    from ..result import Finding

    return problem._line if isinstance(problem, Finding) else problem._headline
