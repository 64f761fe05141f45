"""Masks a cell's outputs, widgets' state and results. `redact` and `--secret` are both this."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequest
from ..result import Output, Result
from ..tasks import in_thread
from . import MASK, SHORTEST, covered, granted, spans
from .views import LONGEST, Span, compiled

if TYPE_CHECKING:
    from ..hooks import Cell

_CONTEXT = 512
_LARGE = 1 << 14
_GRANTED_KEPT = 256
# A front end finds a widget and its code by these, and a short secret could be in one by chance.
_WIRING = r"(?:model_id|method|buffer_paths|_(?:model|view)_(?:name|module|module_version))\Z"
_WIDGET_ID = r"(?:IPY_MODEL_[0-9a-f]{32})\Z"


class _Stream:
    shown: str = ""
    """The end of the text already passed on, unmasked. It may hold a secret's name or start."""
    held: str = ""
    ends_masked: bool = False


class Masker:
    """A hook that masks `_secrets`, and with `_by_shape` also what looks like a secret."""

    required = True

    def __init__(self, values: tuple[str, ...], *, by_shape: bool) -> None:
        self._secrets, self._by_shape = values, by_shape
        self._streams: weakref.WeakKeyDictionary[Cell, dict[str, _Stream]] = (
            weakref.WeakKeyDictionary()
        )

    async def on_output(self, cell: "Cell", output: Output) -> Output:
        if output["output_type"] != "stream":
            return await in_thread(self._output, output)
        stream = self._streams.setdefault(cell, {}).setdefault(output["name"], _Stream())
        stream.held += output["text"]
        if len(stream.held) > _LARGE:  # it would hold up other sessions
            return {**output, "text": await in_thread(self._release, stream, False)}
        return {**output, "text": self._release(stream, False)}

    async def flush_output(self, cell: "Cell") -> list[Output]:
        streams = self._streams.get(cell, {}).items()
        held = [(name, self._release(stream, True)) for name, stream in streams if stream.held]
        return [
            {"output_type": "stream", "name": name, "text": text} for name, text in held if text
        ]

    def _spans(self, text: str) -> list[Span]:
        return spans(text, self._secrets, by_shape=self._by_shape)

    def _text(self, text: str) -> str:
        return covered(text, self._spans(text))

    def _release(self, stream: _Stream, is_all: bool) -> str:
        """Mask and return the held text that no later output affects, or all of it if `is_all`."""
        text, start = stream.shown + stream.held, len(stream.shown)
        found = self._spans(text)
        cut = len(text) if is_all else max(start, self._undecided(text, found))
        if cut == start:
            return ""
        inside = [
            (max(a, start) - start, min(b, cut) - start) for a, b in found if start < b and a < cut
        ]
        said = covered(text[start:cut], inside)
        if stream.ends_masked and any(first < start < last for first, last in found):
            said = said.removeprefix(MASK)
        stream.ends_masked = bool(inside) and inside[-1][1] == cut - start
        # A secret that has just gone by may go on, on this line or the next.
        recent = [first for first, last in found if cut - _CONTEXT < last and first < cut]
        kept = max(0, cut - LONGEST, min([cut, *recent]) - _CONTEXT)
        stream.shown, stream.held = text[kept:cut], text[cut:]
        return said

    def _undecided(self, text: str, found: list[Span]) -> int:
        from . import known, shapes

        skipped = max(0, len(text) - LONGEST)
        tail = text[skipped:]
        half_a_colour = compiled(r"\x1b(?:\[[0-9;:]{0,40})?\Z").search(tail, len(tail) - 50)
        tail = tail[: half_a_colour.start()] if half_a_colour else tail
        places = [len(tail)]
        if self._secrets:
            near = max(0, len(tail) - _CONTEXT)
            places.append(near + known.index(self._secrets).undecided(tail[near:]))
        if self._by_shape:
            late = [(max(0, a - skipped), b - skipped) for a, b in found if b > skipped]
            places.append(shapes.undecided(tail, late))
        return skipped + min(places)

    def _output(self, output: Output) -> Output:
        masked = dict(output)
        for key in {"ename", "evalue", "metadata"} & set(output):
            masked[key] = self._data(output[key])
        if "text" in output:
            masked["text"] = self._data(joined(output["text"]))
        if "traceback" in output:
            masked["traceback"] = self._data(output["traceback"])
        if isinstance(data := output.get("data"), dict):
            masked["data"] = {mime: self._shown(mime, value) for mime, value in data.items()}
        return masked

    def _shown(self, mime: str, value: Any) -> Any:
        if mime.endswith("json"):
            return self._data(value)
        is_text = mime.startswith("text/") or mime.endswith(("xml", "javascript"))
        # The base64 of a picture would match a short secret by chance, and be broken.
        if not is_text and compiled(r"[A-Za-z0-9+/=\s]{64,}").fullmatch(str(joined(value))):
            return value
        return self._data(joined(value))

    def _data(self, value: Any, key: Any = "") -> Any:
        """A masked copy of plain data."""
        if isinstance(value, dict):
            return self._members(value)
        if isinstance(value, list):
            return [self._data(item) for item in value]
        if type(value) in (int, float):
            return MASK if any(each.strip() == str(value) for each in self._secrets) else value
        if not isinstance(value, str) or len(value) < 3 or compiled(_WIDGET_ID).match(value):
            return value
        return self._named(value, key)

    def _named(self, value: str, key: Any) -> str:
        lead = f'{key}: "' if key and self._by_shape else ""  # its name may give it away
        found = self._spans(f'{lead}{value}"' if lead else value)
        size = len(lead)
        return covered(value, [(max(0, a - size), b - size) for a, b in found if b > size])

    def _members(self, members: dict[Any, Any]) -> dict[Any, Any]:
        if isinstance(members.get("output_type"), str):  # in an Output widget
            return self._output(members)
        if members.keys() == {"encoding", "path", "data"} and isinstance(members["path"], list):
            return members  # a saved widget's buffer, which was masked as it came
        masked = {
            self._data(name): item if compiled(_WIRING).match(str(name)) else self._data(item, name)
            for name, item in members.items()
        }
        if members.get("_model_name") == "PasswordModel" and members.get("value"):
            masked["value"] = MASK
        return masked

    def _comm(self, content: dict[str, Any], buffers: list[bytes]) -> tuple[Any, list[bytes]]:
        """A comm message's content and buffers, masked."""
        data = content.get("data")
        masked = self._data(data)
        if isinstance(data, dict) and data.get("method") == "echo_update":
            # The front end would put the mask in the box that is being typed in, and send it back.
            said, state = data.get("state"), masked.get("state")
            if isinstance(said, dict):
                masked["state"] = {k: v for k, v in said.items() if state.get(k) == v}
        return {**content, "data": masked}, [*map(self._buffer, buffers)]

    def _buffer(self, buffer: bytes) -> bytes:
        """Mask the text in a binary buffer. The length stays, since it may be an array."""

        def stars(line: str) -> str:
            return "*" * len(line.encode())

        def masked(data: bytes) -> bytes:
            text = data.decode()
            return covered(text, self._spans(text), stars).encode()

        try:
            return masked(bytes(buffer))
        except UnicodeError:
            return compiled(rb"[\t-\r -~]{8,}").sub(lambda run: masked(run[0]), buffer)

    def _result(self, result: Result) -> Result:
        """Mask the parts of a result that did not pass through `on_output`."""
        findings = [
            e.model_copy(update={"message": self._text(e.message)}) for e in result.findings
        ]
        value = result.value if self._data(result.value) == result.value else None
        changed = {"message": self._text(result.message), "findings": findings, "value": value}
        return result.model_copy(update=changed)


class MaskingHook(Masker):
    """A hook that masks these `values`, whatever looks like a secret, and the granted variables
    that are named like secrets.
    """

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._given = (*values,)
        if any(len(value.strip()) < SHORTEST for value in self._given):
            raise InvalidRequest(
                f"a value of under {SHORTEST} characters is too short to hide; leave it out"
            )
        super().__init__(self._given, by_shape=True)

    async def before_cell(self, cell: "Cell") -> None:
        if new := [each for each in granted(cell.session.policy.env) if each not in self._secrets]:
            earlier = self._secrets[len(self._given) :][-_GRANTED_KEPT:]
            self._secrets = (*self._given, *earlier, *new)


def joined(text: Any) -> Any:
    """Join a text that a notebook's file has stored as a list of lines."""
    return "".join(map(str, text)) if isinstance(text, list) else text
