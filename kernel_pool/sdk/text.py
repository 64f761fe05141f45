"""Read text in any common encoding, and show untrusted text on a terminal or a page."""

from ..formats.page import html_page, html_table, html_text
from ..formats.terminal import inert, inert_json, log_line, one_line
from ..formats.text_file import encode_like, encoding_of, read_text

__all__ = [
    "encode_like",
    "encoding_of",
    "html_page",
    "html_table",
    "html_text",
    "inert",
    "inert_json",
    "log_line",
    "one_line",
    "read_text",
]
