"""Makes untrusted text safe to print."""

import re

_COLOUR = r"\x1b\[[0-9;:]*m"
_CONTROLS = re.compile(rf"({_COLOUR})|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_BARE_IN_JSON = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}
# GitHub's and Azure's runners obey these anywhere in a line.
_COMMAND = re.compile(r"##(?=(vso)?\[)")


def inert(text: str, colour: bool = True) -> str:
    """The text with control characters spelled out, except tab, backspace and line ends.

    Its colour codes stay, or are removed if `colour` is False.
    """
    text = text if colour else without_colour(text)
    return _CONTROLS.sub(lambda found: found[1] or ascii(found[0])[1:-1], text)


def inert_json(document: str) -> str:
    """The same JSON value, with escapes for whatever a terminal or a CI runner would obey."""
    return _COMMAND.sub(r"#\\u0023", document.translate(_BARE_IN_JSON))


def without_colour(text: str) -> str:
    """The text without its colour codes."""
    return re.sub(_COLOUR, "", text)


def one_line(text: str) -> str:
    """The text as one plain line, which can neither move the cursor nor colour what follows."""
    return re.sub(r"\s*[\r\n]\s*|\x08", " ", _defused(inert(text, colour=False))).strip()


def log_line(text: str) -> str:
    """The text as one line of a log, with its indent, that no CI runner takes for a command."""
    text = re.sub(r"[\r\n\x08\x85\u2028\u2029]", " ", inert(text, colour=False)).rstrip()
    return re.sub(r"^(\s*)::", r"\1\\::", _defused(text))


def _defused(text: str) -> str:
    return _COMMAND.sub(r"#\\#", text)
