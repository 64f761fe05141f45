"""The form in which a model changes files: blocks of text to find, and to put in its place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernel_pool import InvalidRequest

from ..model import Reply

FORM = (
    "Reply with one block for each change, in exactly this form:\n\n"
    "path/of/the/file\n<<<<<<< SEARCH\nwhole lines, exactly as they are, that occur once\n"
    "=======\nthe lines to put in their place\n>>>>>>> REPLACE\n\n"
    "For a new file, leave the part to search for empty. Keep the comments."
)
_BLOCK = re.compile(
    r"^<{5,9} SEARCH[ \t]*\n(.*?)^={5,9}[ \t]*\n(.*?)^>{5,9} REPLACE", re.MULTILINE | re.DOTALL
)


@dataclass(frozen=True)
class Replacement:
    heading: str
    """The line above it, which should be a file's name."""
    old: str
    new: str

    def applied(self, text: str) -> str:
        """Raises InvalidRequest, in words for the model."""
        if not self.old.strip():
            if text.strip():
                raise InvalidRequest("the part to search for is empty, but the file exists")
            return self.new
        ended = text if text.endswith("\n") else f"{text}\n"
        if (count := f"\n{ended}".count(f"\n{self.old}")) != 1:
            raise InvalidRequest(f"these lines occur {count} times, and not once:\n{self.old}")
        changed = f"\n{ended}".replace(f"\n{self.old}", f"\n{self.new}")[1:]
        return changed if ended == text else changed.removesuffix("\n")


def replacements(reply: Reply) -> Iterator[Replacement]:
    """None of a reply that was cut off, which would be half a change."""
    text, done, heading = "" if reply.cut_off else reply.text.replace("\r\n", "\n"), 0, ""
    for found in _BLOCK.finditer(text):
        above = [line for line in text[done : found.start()].split("\n") if line.strip()]
        above = [line.strip(" \t`*#:") for line in above if not line.lstrip().startswith("```")]
        heading, done = above[-1] if above else heading, found.end()
        yield Replacement(heading, found[1], found[2])
