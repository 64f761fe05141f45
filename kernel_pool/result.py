"""What running a cell gives back."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field

Status = Literal["ok", "error", "timeout", "out_of_memory", "interrupted", "crashed", "rejected"]
Output = dict[str, Any]
"""One output in nbformat's form."""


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
