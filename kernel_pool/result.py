"""What running a cell gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field

from .errors import InvalidRequest

if TYPE_CHECKING:
    from .formats.html_tables import Table

Status = Literal["ok", "error", "timeout", "out_of_memory", "interrupted", "crashed", "rejected"]
Output = dict[str, Any]
"""One output in nbformat's form."""

_MAX_LISTED, _MAX_LINE, _LEAST_TEXT = 20, 1500, 200


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class CellError(_Model):
    name: str
    message: str
    traceback: str = ""
    """Plain text. The coloured form is in `Result.outputs`."""
    line: int | None = None
    """The deepest line of this cell on the way to the error, counted from 1."""

    @property
    def headline(self) -> str:
        """The name and the first line of the message, as in `KeyError: 3`."""
        first = self.message.strip().partition("\n")[0][:1000]
        return f"{self.name}: {first}" if first else self.name


class Usage(_Model):
    wall_ms: float = 0
    cpu_ms: float = 0
    peak_memory_mb: float = 0


class SandboxInfo(_Model):
    name: str
    unenforced: list[str] = []
    """What this sandbox cannot guarantee on this host, under this policy."""


class Edit(_Model):
    """Put `text` in place of a span, whose end is not part of it."""

    line: int
    column: int
    end_line: int
    end_column: int
    text: str


class Fix(_Model):
    message: str
    edits: list[Edit] = []
    """In the finding's file or cell. With none, the message is advice to follow by hand."""
    safe: bool = False
    """The edits do not change what the code does."""


class Finding(_Model):
    """Something that a hook or an analysis noticed. Places count from 1, columns in characters."""

    rule: str
    message: str
    severity: Literal["info", "warning", "error"] = "warning"
    line: int | None = None
    column: int | None = None
    file: str | None = None
    cell: int | None = None
    category: str | None = None
    fix: Fix | None = None

    @property
    def headline(self) -> str:
        """The finding in one line, as in `warning: line 2: message [rule]`."""
        where = f"line {self.line}: " if self.line else ""
        return f"{self.severity}: {where}{self.message} [{self.rule}]"


@dataclass(frozen=True)
class Image:
    mime: str
    """image/png, image/jpeg, image/gif or image/svg+xml."""
    data: bytes = field(repr=False)


class Result(_Model):
    status: Status
    message: str = ""
    """Why the cell did not end well, with the remedy where there is one."""
    stdout: str = ""
    stderr: str = ""
    text: str | None = None
    """The last expression, as shown."""
    value: Any = None
    """The last expression as JSON data, if it is small and plain."""
    outputs: list[Output] = []
    error: CellError | None = None
    exit_code: int = 0
    files: list[str] = []
    """Files that the cell made or changed in a private working folder."""
    usage: Usage = Usage()
    findings: list[Finding] = []
    truncated: bool = False
    state_lost: bool = False
    """The kernel was replaced, so what earlier cells defined is gone."""
    rolled_back: bool = False
    """An atomic cell failed, so the variables and private files are as they were before it."""
    sandbox: SandboxInfo

    @computed_field
    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def images(self) -> list[Image]:
        """One for each output that is an image, such as a plot."""
        from .formats.output_text import image_in

        found = []
        for bundle in self._bundles():
            if image := image_in(bundle):
                found.append(Image(*image))
            elif drawing := bundle.get("image/svg+xml"):
                found.append(Image("image/svg+xml", drawing.encode(errors="replace")))
        return found

    @property
    def html(self) -> list[str]:
        """The HTML of each output that has some. It is untrusted, and may hold scripts."""
        return [bundle["text/html"] for bundle in self._bundles() if "text/html" in bundle]

    @property
    def tables(self) -> "list[Table]":
        """The tables that the cell showed, such as data frames and the results of queries."""
        from .formats.html_tables import tables_in

        return [table for each in self.html for table in tables_in(each)]

    def for_model(self, limit: int = 10_000) -> str:
        """The outputs and how the cell ended, as plain text of at most `limit` characters.

        A longer output loses its middle. `[image 1]` stands for a PNG, JPEG or GIF image.
        """
        from .formats.output_text import Page

        if type(limit) is not int or limit < _LEAST_TEXT:
            raise InvalidRequest(f"limit is {limit!r:.80}; give {_LEAST_TEXT} characters or more")
        page = Page()
        for output in self.outputs:
            page.add(output)
        text, ending = page.text.removesuffix("\n"), "\n".join(self._ending(limit // 2))
        if len(text) > (room := limit - len(ending) - bool(ending)):
            half = (room - len(f"\n[{len(text):,} characters left out]\n")) // 2
            gap = f"[{len(text) - 2 * half:,} characters left out]"
            text = f"{text[:half]}\n{gap}\n{text[-half:]}"
        return "\n".join(filter(None, (text, ending))) or "[ok, with no output]"

    def _bundles(self) -> list[dict[str, Any]]:
        return [output["data"] for output in self.outputs if "data" in output]

    def _ending(self, room: int, about_files: str = "") -> list[str]:
        """Lines in brackets for the findings, the status and the files, in `room` characters."""
        from .formats.terminal import inert

        findings, status, files = [e.headline for e in self.findings[:_MAX_LISTED]], [], []
        if not self.ok:
            where = f" at line {self.error.line}" if self.error and self.error.line else ""
            status.append(f"{self.status}{where}: {self.message}")
        elif self.message:
            status.append(self.message)
        if names := self.files:
            more = f" and {len(names) - _MAX_LISTED:,} more" if names[_MAX_LISTED:] else ""
            files.append(f"files written: {', '.join(names[:_MAX_LISTED])}{more}{about_files}")
        shown: list[list[str]] = [[], [], []]
        for place, lines in ((1, status), (2, files), (0, findings)):  # what matters most is first
            for line in lines:
                if (size := min(_MAX_LINE, room - 3)) > 20:
                    plain = inert(line[:size], colour=False)
                    shown[place].append(f"[{plain[:size]}]")
                    room -= len(shown[place][-1]) + 1
        return [line for lines in shown for line in lines]
