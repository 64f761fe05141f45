"""The log of a session's cells and their outputs, as a notebook would hold them."""

import copy
import itertools
import logging
from collections import deque
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..inside.protocol import Message, output_of
from ..kernels.languages import Language
from ..result import Output

if TYPE_CHECKING:
    from nbformat import NotebookNode

log = logging.getLogger("kernel_pool")

_FOLDED = {"clear_output", "update_display_data", "comm_open", "comm_msg", "comm_close"}
_CLIENT_STATE = ("_display_id_map", "widget_state", "widget_buffers", "comm_objects")
_DROPPED = {"output_type": "stream", "name": "stderr", "text": "[kpool: output no longer kept]\n"}


class CellLog:
    """The cells and their outputs.

    nbclient applies display updates, `clear_output` and widgets' messages. It takes a third of a
    second to import, so plain outputs are simply appended until a message needs it.
    """

    def __init__(self, max_size: int | None) -> None:
        """Past `max_size` bytes of output, the oldest cells lose theirs."""
        self.cells: list[dict[str, Any]] = []
        self.max_size = max_size
        self._sizes: deque[int] = deque()  # of the last cells, which still have their outputs
        self.size = 0
        self._client: Any = None
        self._widget_updates: dict[str, tuple[Message, Message]] = {}

    def copy(self) -> "CellLog":
        """A copy for a fork. The two share the data of their outputs, which is never changed."""
        other = copy.copy(self)
        other.cells = [
            {**cell, "outputs": [*map(copy.copy, cell["outputs"])]} for cell in self.cells
        ]
        other._sizes, other._widget_updates = self._sizes.copy(), {}
        if self._client:
            other._client = other._new_client()
            same = {id(self._client): other._client, id(self._client.kc): other._client.kc}
            for name in _CLIENT_STATE:
                setattr(other._client, name, copy.deepcopy(getattr(self._client, name), same))
        return other

    def begin(self, source: str) -> None:
        while self.max_size is not None and self.size > self.max_size:
            index = len(self.cells) - len(self._sizes)
            if size := self._sizes.popleft():
                self.size -= size
                self.cells[index]["outputs"] = [dict(_DROPPED)]
                if self._client:
                    self._client.clear_display_id_mapping(index)
        cell = {"source": source, "outputs": [], "execution_count": None, "metadata": {}}
        self.cells.append(cell)
        self._sizes.append(0)
        if self._client:
            self._client.clear_before_next_output = False

    def drop_last(self) -> None:
        """Take out the cell that was begun last."""
        self.cells.pop()
        self.size -= self._sizes.pop()
        if self._client:
            self._client.clear_display_id_mapping(len(self.cells))

    def add(self, message: Message) -> None:
        """Apply an iopub message to the latest cell."""
        output = output_of(message)
        if output is None and message["msg_type"] not in _FOLDED:
            return
        size = message.get("size", 512)
        self._sizes[-1] += size
        self.size += size
        transient = message["content"].get("transient") if output and "data" in output else None
        if not self._client and message["msg_type"] not in _FOLDED and not transient:
            self.cells[-1]["outputs"].append(output)
            return
        self._client = self._client or self._new_client()
        message["parent_header"] = message["parent_header"] or {}
        cell = _Cell(self.cells[-1])
        try:
            self._client.process_message(message, cell, len(self.cells) - 1)
        except Exception:  # a widget message from the sandbox can have any shape
            log.debug("nbclient refused a %s message", message["msg_type"], exc_info=True)

    def take_widget_updates(self) -> list[tuple[Message, Message]]:
        """(content, parent header) of the messages that a front end would send the kernel."""
        updates, self._widget_updates = self._widget_updates, {}
        return list(updates.values())

    def outputs(self, index: int = -1) -> list[Output]:
        """A copy of a cell's outputs, with each run of one stream joined."""
        joined = []
        for name, run in itertools.groupby(self.cells[index]["outputs"], lambda o: o.get("name")):
            if name:
                text = "".join(output["text"] for output in run)
                joined.append({"output_type": "stream", "name": name, "text": text})
            else:
                joined += map(_plain, run)
        return joined

    def widget_metadata(self) -> dict[str, Any]:
        """What belongs in a notebook's metadata for its widgets."""
        if not self._client:
            return {}
        self._client.set_widgets_metadata()
        return _plain(self._client.nb.metadata)

    def to_notebook(self, language: Language, language_info: dict[str, Any]) -> "NotebookNode":
        import nbformat

        cells = [
            {
                **cell,
                "cell_type": "code",
                "id": f"cell-{index + 1}",
                "outputs": self.outputs(index),
            }
            for index, cell in enumerate(self.cells)
        ]
        metadata = {
            "kernelspec": dict(
                zip(("name", "display_name", "language"), language.kernelspec, strict=True)
            ),
            "language_info": language_info,
            **self.widget_metadata(),
        }
        notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        return nbformat.from_dict(notebook)  # pyright: ignore[reportReturnType]

    def _new_client(self) -> Any:
        from nbclient import NotebookClient
        from nbformat import NotebookNode

        notebook = NotebookNode(metadata=NotebookNode(), cells=self.cells)
        client: Any = NotebookClient(notebook, record_timing=False, log=log.getChild("nbclient"))
        client.log.setLevel(logging.CRITICAL)
        client.clear_before_next_output = False
        # An Output widget sends its whole state after each change, and only the last matters.
        client.kc = SimpleNamespace(
            session=SimpleNamespace(msg=lambda _, content, parent, metadata: (content, parent)),
            shell_channel=SimpleNamespace(
                send=lambda update: self._widget_updates.update({update[0]["comm_id"]: update})
            ),
        )
        return client


class _Cell(dict[str, Any]):
    """nbclient reads `outputs` as an attribute."""

    @property
    def outputs(self) -> list[Output]:
        return self["outputs"]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
