"""Builds an HTML page that needs no other file, and that can run no script but its own."""

import base64
import hashlib
import html
from collections.abc import Iterable
from pathlib import Path

from .terminal import inert, without_colour
from .text_file import read_text


def html_page(title: str, body: Iterable[str], style: str = "", script: str = "") -> str:
    """A whole page, in light and dark, whose content security policy lets it load nothing.

    `title` is text. The parts of `body` are markup, so pass all untrusted text through `html_text`.
    `style` adds to the base style. Only a page with a `script` may call the server that it is from.
    """
    style = read_text(Path(__file__).with_suffix(".css")) + style
    rules = "default-src 'none'; img-src data:; base-uri 'none'; style-src "
    if script:
        rules += f"{_hash(style)}; script-src {_hash(script)}; connect-src 'self'"
    else:
        rules += "'unsafe-inline'"  # which a `style` attribute needs
    lines = (
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{rules}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{html_text(title)}</title><link rel="icon" href="data:,"><style>{style}</style>',
        *body,
        f'<script type="module">{script}</script></html>\n' if script else "</html>\n",
    )
    return "\n".join(lines)


def html_text(value: object) -> str:
    """The value as text for an element or a quoted attribute, without colour codes or controls."""
    return html.escape(inert(without_colour(str(value))))


def html_table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A table whose headings and cells are markup already, or "" if there are no rows."""
    body = "".join(f"\n<tr>{''.join(f'<td>{cell}' for cell in row)}" for row in rows)
    return body and f"<table><tr>{''.join(f'<th>{each}' for each in headings)}{body}</table>"


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
