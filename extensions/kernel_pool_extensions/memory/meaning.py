"""Search by meaning: MiniLM's vectors of the snippets, which the database keeps."""

import functools
import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from kernel_pool import InvalidRequest, KernelPoolError
from kernel_pool_analysis.syntax import normalize

from ..database import Database

MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_TOKENIZER = "tokenizer.json"
_BATCH = 256  # vectors that are saved together, so that an interrupt loses little
_SAVE_VECTOR = """INSERT OR REPLACE INTO vectors
SELECT id, ?, ? FROM snippets WHERE id = ? AND description = ? AND tags = ?"""

log = logging.getLogger("kernel_pool")


class Model:
    def __init__(self, name: str, tokenizer: Path, weights: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on by default
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            spec = tokenizer.read_bytes()
            data = weights.read_bytes()
            self._tokenizer = tokenizers.Tokenizer.from_str(spec.decode()).compile()
            self._cut = tokenizers.Truncation(128)  # as it was trained
            self._session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
            self.size = len(self.vector("size"))
        except Exception as error:  # neither library has a base class for its own
            raise InvalidRequest(
                f"the model in {tokenizer.parent} cannot be loaded ({error!s:.200}); "
                "delete it and get it again"
            ) from None
        self.name = f"{name}@{hashlib.sha256(spec + data).hexdigest()[:16]}"
        """The name ends in a digest, since other files of the same name give other vectors."""

    def vector(self, text: str) -> Any:
        """Embed a text as a unit vector. Batches would change a quantized model's result."""
        encoding = self._tokenizer.encode(text, padding=None, truncation=self._cut)
        offered = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        names = (each.name for each in self._session.get_inputs())
        inputs = {name: numpy.array([offered[name]], numpy.int64) for name in names}
        states: Any = self._session.run(None, inputs)[0]
        mean = states[0].mean(axis=0)
        return (mean / numpy.linalg.norm(mean)).astype("<f4")


@functools.lru_cache(maxsize=2)
def model(folder: Path | None) -> Model:
    """Load the model in the folder, or else the default, which is downloaded once."""
    if folder is None:
        return Model(MODEL, _downloaded(_TOKENIZER), _downloaded(_WEIGHTS[0]))
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / _TOKENIZER).is_file():
        raise InvalidRequest(
            f"{folder} holds no model; name a folder with {_TOKENIZER} and model.onnx"
        )
    return Model("local", folder / _TOKENIZER, weights)


def _downloaded(name: str) -> Path:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(MODEL, name), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(MODEL, name))
    except Exception as error:  # the library, its HTTP client or the system may raise
        raise KernelPoolError(
            f"cannot download {MODEL} ({type(error).__name__}: {error!s:.120}); "
            "set KPOOL_EMBEDDINGS to a folder that holds it, or search by words"
        ) from None


def relevance(
    database: Database, ids: Sequence[int], queries: Mapping[str, float], folder: Path | None
) -> dict[int, float]:
    """Score each snippet by the weighted sum of its cosines with the queries."""
    chosen = model(folder)
    blend = sum(weight * chosen.vector(normalize(text)) for text, weight in queries.items())
    return {id: float(vector @ blend) for id, vector in _vectors(database, ids, chosen).items()}


def _text(row: sqlite3.Row) -> str:
    """The text to embed. The description comes first, since the model reads only the start."""
    return " ".join([row["description"], *json.loads(row["tags"]), row["code"]])[:2000]


def _vectors(database: Database, ids: Sequence[int], chosen: Model) -> dict[int, Any]:
    """Load or compute the snippets' vectors. No transaction is open while the model runs."""
    wanted = set(ids)
    with database.reading() as connection:
        kept = connection.execute(
            "SELECT snippet, vector FROM vectors "
            "WHERE model = ? AND typeof(vector) = 'blob' AND length(vector) = ?",
            [chosen.name, 4 * chosen.size],
        )
        found = {id: numpy.frombuffer(data, "<f4") for id, data in kept if id in wanted}
        asked = "SELECT id, description, tags, code FROM snippets WHERE id = ?"
        rows = [row for id in ids if id not in found for row in connection.execute(asked, [id])]
    for start in range(0, len(rows), _BATCH):
        made = []
        for row in rows[start : start + _BATCH]:
            found[row["id"]] = vector = chosen.vector(_text(row))
            made.append((chosen.name, vector.tobytes(), *row[:3]))
        try:
            with database.writing() as connection:
                connection.executemany(_SAVE_VECTOR, made)
        except KernelPoolError as error:  # a file that can only be read can still be searched
            log.info("kpool: the vectors were not saved: %s", error)
    return found
