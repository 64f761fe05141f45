"""Which model to ask, where, and within which limits."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from kernel_pool import InvalidRequest
from kernel_pool.sdk import did_you_mean
from kernel_pool.sdk.project import read_toml, user_file

from .chat import Budget, Chat

HOSTED = "https://api.openai.com/v1"

_VARIABLES = {"name": "KPOOL_MODEL", "url": "KPOOL_MODEL_URL", "key": "KPOOL_MODEL_KEY"}
_SHORTEST_SECRET = 8
_RANGES = {
    "timeout": (0.001, 86_400),
    "retries": (0, 20),
    "max_requests": (1, 10**6),
    "max_tokens": (1, 10**10),
    "reply_tokens": (1, 10**6),
}


class Model:
    """A chat model behind an OpenAI-compatible endpoint. Making one sends nothing.

    With no `url` it is OpenAI's own service. Only then does `OPENAI_API_KEY` stand in for `key`.
    `timeout` is in seconds for one request, and a failed request is sent `retries` more times.
    One piece of work may use `max_requests` and `max_tokens`, and one reply `reply_tokens`.
    """

    def __init__(
        self,
        name: str,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 120,
        retries: int = 3,
        max_requests: int = 20,
        max_tokens: int = 200_000,
        reply_tokens: int = 4096,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidRequest(
                f"a model's name cannot be {name!r}; give the server's name for it"
            )
        self.name = name.strip()
        self.url = HOSTED if url is None else _address(url)
        self._key = _checked_key(key or (os.environ.get("OPENAI_API_KEY") if self.hosted else None))
        self.timeout = _within("timeout", timeout)
        self.retries = _within("retries", retries)
        self.max_requests = _within("max_requests", max_requests)
        self.max_tokens = _within("max_tokens", max_tokens)
        self.reply_tokens = _within("reply_tokens", reply_tokens)

    @classmethod
    def configured(cls) -> "Model | None":
        """The model of `KPOOL_MODEL*`, then of `[model]` in the user's own settings file.

        A project's settings are never read: a checkout must not choose where code is sent.
        """
        table = _table()
        given = {
            name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()
        }
        if given["url"] and _address(given["url"]) != _address(table.get("url", HOSTED)):
            table.pop("key", None)  # it belongs to the address beside it
        table |= {name: value for name, value in given.items() if value}
        return cls(**table) if "name" in table else None

    @property
    def hosted(self) -> bool:
        return self.url == HOSTED

    def budget(self) -> Budget:
        """A fresh allowance, for several conversations that make up one piece of work."""
        return Budget(self.max_requests, self.max_tokens)

    def chat(self, system: str, budget: Budget | None = None, secrets: Sequence[str] = ()) -> Chat:
        """A new conversation. It has a budget of its own unless it is given one to share.

        It is sent neither these `secrets` nor what looks like one.
        """
        return Chat(self, system, budget or self.budget(), secrets)

    @property
    def _secrets(self) -> tuple[str, ...]:
        """Its key, unless that is a word such as "none" or "ollama", as local servers are given."""
        return (self._key,) if self._key and len(self._key) >= _SHORTEST_SECRET else ()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, url={self.url!r})"


def required(model: Model | None, what: str) -> Model:
    """`model`, else the configured one, else an error that says how `what` can have one."""
    if model is not None and not isinstance(model, Model):
        raise InvalidRequest(f"model cannot be a {type(model).__name__}; give Model(name, url)")
    if found := model or Model.configured():
        return found
    raise InvalidRequest(
        f"{what} needs a model: set KPOOL_MODEL to its name, "
        "and KPOOL_MODEL_URL and KPOOL_MODEL_KEY as its server requires"
    )


def _table() -> dict[str, Any]:
    path = user_file()
    table = read_toml(path).get("model", {})
    if not isinstance(table, dict):
        raise InvalidRequest(f'model in {path} is not a table; write [model], then name = "..."')
    known = [*_VARIABLES, *_RANGES]
    table = {name.replace("-", "_"): value for name, value in table.items()}
    for name in (name for name in table if name not in known):
        raise InvalidRequest(
            f"unknown setting {name!r} under [model] in {path}{did_you_mean(name, known)}; "
            "remove it"
        )
    return table


def _address(url: Any) -> str:
    """The value is never quoted, since a key may have been put in it."""
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (AttributeError, ValueError):
        parts, sound = urlsplit(""), False
    if not sound or re.search(r"[\x00-\x20\x7f]", url.strip()):
        raise InvalidRequest(
            "the model's URL is not an HTTP address; write one like http://localhost:11434/v1"
        )
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidRequest(
            "the model's URL holds a user, a query or a fragment; "
            "take it out, and give a key in KPOOL_MODEL_KEY"
        )
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")


def _checked_key(key: Any) -> str | None:
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"\s*[!-~]*\s*", key)):
        raise InvalidRequest("the model's key is not one word of ASCII text; copy it again")
    return (key or "").strip() or None


def _within(name: str, value: Any) -> Any:
    low, high = _RANGES[name]
    kinds = (int, float) if name == "timeout" else (int,)
    if type(value) not in kinds or not low <= value <= high:
        number = "a number" if name == "timeout" else "a whole number"
        raise InvalidRequest(
            f"the model's {name} cannot be {value!r}: it should be {number} from {low} to {high:,}"
        )
    return value
