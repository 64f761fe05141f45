"""Makes untrusted text safe to print."""

import re

_COLOUR = r"\x1b\[[0-9;:]*m"
_CONTROLS = re.compile(rf"({_COLOUR})|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def inert(text: str) -> str:
    """Colour, tabs, backspaces and line ends stay. Other controls are spelled out."""
    return _CONTROLS.sub(lambda found: found[1] or ascii(found[0])[1:-1], text)


def without_colour(text: str) -> str:
    return re.sub(_COLOUR, "", text)


def one_line(text: str) -> str:
    """For our own reports, where the text must not move the cursor or colour what follows."""
    return re.sub(r"\s*[\r\n]\s*|\x08", " ", inert(without_colour(text))).strip()
