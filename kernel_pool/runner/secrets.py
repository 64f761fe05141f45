"""Keeps the values of `--secret` out of all that a run writes."""

from collections.abc import Iterable
from typing import Any

from ..formats.notebook_file import Notebook
from ..masking import find_secrets, mask, secret_variables
from ..masking.outputs import Masker, joined
from ..result import Output


class Secrets(Masker):
    """The values of `--secret`. As a hook, it masks each output before anything else sees it."""

    name = "secrets"
    _masks = True
    timeout = None

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.__setstate__({"values": secret_variables(names)})

    def __getstate__(self) -> dict[str, Any]:
        """Only the values are sent to a cluster's workers, which have hooks of their own."""
        return {"values": self.values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.values: dict[str, str] = state["values"]
        super().__init__((*filter(str.strip, self.values.values()),), by_shape=False)
        self._maskers: list[Masker] = [self] if self._secrets else []

    def __bool__(self) -> bool:
        return bool(self.values)

    def follow(self, hooks: Iterable[Any]) -> None:
        """Have reports and saved results also masked by `redact`, if it is among the hooks."""
        others = [hook for hook in hooks if isinstance(hook, Masker) and hook is not self]
        self._maskers = [*([self] if self._secrets else []), *others]

    def mask(self, value: Any, *, pieces: bool = True) -> Any:
        """Mask a text, or a copy of plain data.

        Without `pieces`, only whole values are masked, as suits the user's own code and file names.
        """
        if not pieces:
            if not self._secrets:
                return value
            found = find_secrets(value, self._secrets, by_shape=False)
            return mask(value, found=found, by_shape=False)
        for each in self._maskers:
            value = each._data(value)
        return value

    def mask_outputs(self, outputs: list[Output]) -> list[Output]:
        for name in ("stdout", "stderr") if self._maskers else ():
            # The other stream may have come in the middle of a secret.
            parts = [output for output in outputs if output.get("name") == name]
            texts = [str(joined(part.get("text", ""))) for part in parts]
            if parts[1:] and self.mask("".join(texts)) != "".join(map(self.mask, texts)):
                kept = (each for each in outputs if each is parts[0] or each.get("name") != name)
                outputs = [{**o, "text": "".join(texts)} if o is parts[0] else o for o in kept]
        for each in self._maskers:
            outputs = [*map(each._output, outputs)]
        return outputs

    def mask_results(self, notebook: Notebook) -> None:
        if self._maskers:
            for cell in notebook["cells"]:
                if cell["cell_type"] == "code":
                    cell["outputs"] = self.mask_outputs(cell["outputs"])
            for key in {"widgets", "papermill"} & set(notebook["metadata"]):
                notebook["metadata"][key] = self.mask(notebook["metadata"][key])
