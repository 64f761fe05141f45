"""What an agent is told about a cell: a short text, and the call that reads the rest."""

import time

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

from ..errors import KernelPoolError
from ..formats.output_text import Page, PageImage
from ..service.service import Job
from .toolbox import MAX_TEXT

MAX_IMAGES = 4
MAX_IMAGE = 1_400_000  # characters of base64


class Reader:
    """Remembers how much of a cell's output a client has read."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._page = Page()
        self._rendered = self._read = 0

    def news(self) -> CallToolResult:
        """The output that the client has not read yet. If that is long, its head and its tail."""
        text, start = self._text(), self._read
        self._read, end = self._page.settled, len(text)
        start = min(start, self._read)
        spans = [(start, end)]
        shown = text[start:]
        if end - start > MAX_TEXT:
            cut, resumed = start + MAX_TEXT // 2, end - MAX_TEXT // 2
            spans = [(start, cut), (resumed, end)]
            gap = f"[{resumed - cut:,} characters left out: {self._call(cut)} reads on from here]"
            shown = f"{text[start:cut]}\n{gap}\n{text[resumed:]}"
        return self._report(shown, spans, self._state())

    def part(self, offset: int) -> CallToolResult:
        text = self._text()
        end = min(offset + MAX_TEXT, len(text))
        crowded = [each for each in self._page.images if offset <= each.at < end][MAX_IMAGES:]
        end = crowded[0].at if crowded else end
        self._read = max(self._read, end)
        more = [f"[{len(text) - end:,} more characters: {self._call(end)}]"]
        notes = more if end < len(text) else self._state() or ["[the end of the output]"]
        return self._report(text[offset:end], [(offset, end)], notes, may_fail=False)

    def _text(self) -> str:
        for output in self._job.outputs[self._rendered :]:
            self._page.add(output)
        self._rendered = len(self._job.outputs)
        return self._page.text

    def _call(self, offset: int | None = None) -> str:
        place = "" if offset is None else f", offset={offset}"
        return f'code_read_output(handle="{self._job.id}"{place})'

    def _state(self) -> list[str]:
        job = self._job
        try:
            if result := job.result():
                gone = "; they are gone, as only a named session keeps files" * job.once
                return result._ending(MAX_TEXT // 2, gone)
        except KernelPoolError as error:
            return [f"[{error}]"]
        doing = "running" if job.has_begun else "waiting for the session's earlier cell"
        return [
            f"[still {doing} after {time.monotonic() - job.began:.0f} s: {self._call()} waits for "
            f'more, and code_stop(handle="{job.id}") stops it]'
        ]

    def _report(
        self, text: str, spans: list[tuple[int, int]], notes: list[str], may_fail: bool = True
    ) -> CallToolResult:
        within = [i for i in self._page.images if any(a <= i.at < b for a, b in spans)]
        fitting = [each for each in within if len(each.data) <= MAX_IMAGE]
        if len(fitting) < len(within):
            notes = ["[an image over 1 MB was left out; draw it smaller]", *notes]
        if more := fitting[MAX_IMAGES:]:
            notes = [f"[{len(more)} more images: {self._call(more[0].at)}]", *notes]
        said = "\n".join(filter(None, (text.removesuffix("\n"), *notes))) or "[ok, with no output]"
        content: list[ContentBlock] = [TextContent(type="text", text=said)]
        content += map(_block, fitting[:MAX_IMAGES])
        outcome = self._job.outcome
        failed = may_fail and outcome is not None and not getattr(outcome, "ok", False)
        return CallToolResult(content=content, is_error=failed)


def _block(image: PageImage) -> ImageContent:
    return ImageContent(type="image", data=image.data, mime_type=image.mime)
