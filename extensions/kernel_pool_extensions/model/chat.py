"""A model's settings, and a conversation with it: its turns, its retries and its budget."""

import asyncio
import importlib
import itertools
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from kernel_pool import InvalidRequest, KernelPoolError
from kernel_pool.sdk import did_you_mean, mask, require_extra
from kernel_pool.sdk.project import read_toml, user_file

from .replies import Reply


class ModelFailed(KernelPoolError):
    """The endpoint gave no usable reply. Check it and its settings, or try again later."""


class BudgetSpent(ModelFailed):
    """The job has used all its requests or tokens. Stop, or raise the budget."""


class TryAgain(Exception):
    """A request failed, but a retry may work. `wait` is the seconds that the server asked for."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


Judge = Callable[[Reply], Awaitable[str | None]]
"""Checks a reply. It returns why the reply is refused, or None to accept it."""

ROUNDS = 3
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
_CHARACTERS_PER_TOKEN = 4
_PLACEHOLDER = re.compile(r"\*\*\*hidden\d+\*\*\*")
_ABOUT_PLACEHOLDERS = (
    "\n\nText such as ***hidden1*** stands for a secret. Copy it exactly as it is."
)


@dataclass
class Budget:
    """The requests and tokens that one job may use, and has used. Failed requests count too."""

    max_requests: int
    max_tokens: int
    requests: int = 0
    tokens: int = 0

    def admit(self, prompt_tokens: int) -> int:
        """Counts one request, and returns the tokens that are left for its reply."""
        if self.requests >= self.max_requests:
            raise BudgetSpent(
                f"the budget of {self.max_requests} requests is spent; "
                "raise max_requests in the model's settings"
            )
        if (left := self.max_tokens - self.tokens - prompt_tokens) < 1:
            raise BudgetSpent(
                f"the next request needs about {prompt_tokens:,} tokens, and the budget has "
                f"{max(0, self.max_tokens - self.tokens):,} of {self.max_tokens:,} left; "
                "send less, or raise max_tokens in the model's settings"
            )
        self.requests += 1
        return left


class Chat:
    """A conversation. Each question is sent with the earlier turns, so ask one at a time.

    No secret is sent. Each goes as a numbered placeholder and is put back in the reply, so that
    code which the model rewrites stays whole. Mask any text that is not the user's code beforehand,
    such as an error's, or the model could write its secret into the code.
    """

    def __init__(self, model: "Model", system: str, budget: Budget, secrets: Sequence[str]) -> None:
        self.model, self.budget = model, budget
        self._secrets = (*secrets, *model._secrets)
        self._hidden: dict[str, str] = {}  # each secret, by its placeholder
        self._turns = [_turn("system", system)]

    async def ask(self, text: str) -> Reply:
        """Send a question. If this raises `ModelFailed`, the conversation stays as it was."""
        turns = [*self._turns, _turn("user", await asyncio.to_thread(self._hide, text))]
        reply = await self._with_retries(turns)
        self._turns = [*turns, _turn("assistant", reply.text)]
        whole = _PLACEHOLDER.sub(lambda each: self._hidden.get(each[0], each[0]), reply.text)
        return replace(reply, text=whole)

    async def ask_until_accepted(self, question: str, judge: Judge, rounds: int = ROUNDS) -> bool:
        """Ask, have `judge` check the reply, tell the model why it was refused, and ask again.

        Returns whether a reply was accepted within `rounds`. Raises `ModelFailed`.
        """
        for _ in range(rounds):
            if (objection := await judge(await self.ask(question))) is None:
                return True
            question = (
                f"That was refused, and is not kept:\n{mask(objection, self._secrets)}\n\n"
                "Send your whole answer again, corrected, in the same form."
            )
        return False

    def _hide(self, text: str) -> str:
        # Text that already looks like a placeholder must come back unchanged.
        self._hidden = {each: each for each in _PLACEHOLDER.findall(text)} | self._hidden
        names = {secret: name for name, secret in self._hidden.items()}
        free = (f"***hidden{n}***" for n in itertools.count(1))

        def placeholder(secret: str) -> str:
            if secret not in names:
                names[secret] = next(each for each in free if each not in self._hidden)
                self._hidden[names[secret]] = secret
            return names[secret]

        hidden = mask(text, self._secrets, replace=placeholder)
        return hidden + _ABOUT_PLACEHOLDERS * (hidden != text)

    async def _with_retries(self, turns: list[dict[str, str]]) -> Reply:
        model = self.model
        if model.hosted and not model._key:
            raise InvalidRequest(
                f"the model {model.name!r} has neither an address nor a key; "
                "set KPOOL_MODEL_URL for a server of your own, or KPOOL_MODEL_KEY for OpenAI's"
            )
        require_extra("extensions", "a model", "openai")
        # `openai` takes a second to import, which must not block other sessions on this loop.
        endpoint = await asyncio.to_thread(importlib.import_module, f"{__package__}.endpoint")
        prompt_tokens = sum(_estimated_tokens(turn["content"]) for turn in turns)
        tries = 0
        while True:
            left = self.budget.admit(prompt_tokens)
            tries += 1
            try:
                reply, used = await endpoint.complete(model, turns, min(left, model.reply_tokens))
            except TryAgain as failure:
                pause = self._pause(failure, tries)
            else:
                self.budget.tokens += used or prompt_tokens + _estimated_tokens(reply.text)
                return reply
            await asyncio.sleep(pause)

    def _pause(self, failure: TryAgain, tries: int) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        what = f"the model {self.model.name!r} at {self.model.url} {failure}"
        if (failure.wait or 0) > LONGEST_PAUSE:
            raise ModelFailed(
                f"{what}, and asks for {failure.wait:.0f} s; try again then"
            ) from None
        if tries > self.model.retries or self.budget.requests >= self.budget.max_requests:
            raise ModelFailed(
                f"{what} ({tries} {'try' if tries == 1 else 'tries'}); "
                "check the server and KPOOL_MODEL_URL, or try again later"
            ) from None
        if failure.wait is not None:
            return failure.wait
        return min(FIRST_PAUSE * 2 ** (tries - 1), LONGEST_PAUSE)


def _turn(role: str, text: str) -> dict[str, str]:
    """Make a message. A lone surrogate, as from a file name, is replaced: UTF-8 has none."""
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _estimated_tokens(text: str) -> int:
    """Estimate the tokens of a request before it is sent, or where a server does not count."""
    return len(text) // _CHARACTERS_PER_TOKEN + 1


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
        self.url = HOSTED if url is None else _checked_url(url)
        self._key = _checked_key(key or (os.environ.get("OPENAI_API_KEY") if self.hosted else None))
        self.timeout = _checked_setting("timeout", timeout)
        self.retries = _checked_setting("retries", retries)
        self.max_requests = _checked_setting("max_requests", max_requests)
        self.max_tokens = _checked_setting("max_tokens", max_tokens)
        self.reply_tokens = _checked_setting("reply_tokens", reply_tokens)

    @classmethod
    def configured(cls) -> "Model | None":
        """Read the model from `KPOOL_MODEL*` and from `[model]` in the user's settings file.

        A project's settings are never read: a checkout must not choose where code is sent.
        """
        table = _user_settings()
        given = {
            name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()
        }
        if given["url"] and _checked_url(given["url"]) != _checked_url(table.get("url", HOSTED)):
            table.pop("key", None)  # that key is for the URL in the settings file
        table |= {name: value for name, value in given.items() if value}
        return cls(**table) if "name" in table else None

    @property
    def hosted(self) -> bool:
        return self.url == HOSTED

    def budget(self) -> Budget:
        """Make a new budget, which the conversations of one job can share."""
        return Budget(self.max_requests, self.max_tokens)

    def chat(self, system: str, budget: Budget | None = None, secrets: Sequence[str] = ()) -> Chat:
        """Start a conversation, with a budget of its own unless it is given one to share.

        Neither these `secrets` nor text that looks like a secret is sent to the model.
        """
        return Chat(self, system, budget or self.budget(), secrets)

    @property
    def _secrets(self) -> tuple[str, ...]:
        """The key to mask. A short one, such as "none" or "ollama", is no secret."""
        return (self._key,) if self._key and len(self._key) >= _SHORTEST_SECRET else ()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, url={self.url!r})"


def required(model: Model | None, what: str) -> Model:
    """Return `model`, or else the configured one. With neither, say that `what` needs one."""
    if model is not None and not isinstance(model, Model):
        raise InvalidRequest(f"model cannot be a {type(model).__name__}; give Model(name, url)")
    if found := model or Model.configured():
        return found
    raise InvalidRequest(
        f"{what} needs a model: set KPOOL_MODEL to its name, "
        "and KPOOL_MODEL_URL and KPOOL_MODEL_KEY as its server requires"
    )


def _user_settings() -> dict[str, Any]:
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


def _checked_url(url: Any) -> str:
    """Check and tidy the URL. No error quotes it, since it may hold a key."""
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


def _checked_setting(name: str, value: Any) -> Any:
    low, high = _RANGES[name]
    kinds = (int, float) if name == "timeout" else (int,)
    if type(value) not in kinds or not low <= value <= high:
        number = "a number" if name == "timeout" else "a whole number"
        raise InvalidRequest(
            f"the model's {name} cannot be {value!r}: it should be {number} from {low} to {high:,}"
        )
    return value
