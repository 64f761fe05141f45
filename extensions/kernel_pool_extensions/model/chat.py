"""A conversation with a model: its turns, its retries and what it may spend."""

import asyncio
import importlib
import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kernel_pool import InvalidRequest
from kernel_pool.sdk import mask, require_extra

from .failures import BudgetSpent, ModelFailed, TryAgain
from .replies import Reply

if TYPE_CHECKING:
    from .client import Model

Judge = Callable[[Reply], Awaitable[str | None]]
"""Checks a reply. It returns why the reply is refused, or None to accept it."""

ROUNDS = 3
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
_CHARACTERS_PER_TOKEN = 4
_STAND_IN = re.compile(r"\*\*\*hidden\d+\*\*\*")
_ABOUT_STAND_INS = "\n\nText such as ***hidden1*** stands for a secret. Copy it exactly as it is."


@dataclass
class Budget:
    """What one piece of work may use, and has used. A request that failed counts too."""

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
    """Each question is sent with those before it and their answers. Ask one at a time.

    No secret is sent. Each goes as a numbered stand-in, and is put back in the reply, so that code
    which the model rewrites stays whole. What is no part of the user's code, such as an error's
    text, should be masked beforehand, or the model could write that secret into the code.
    """

    def __init__(self, model: "Model", system: str, budget: Budget, secrets: Sequence[str]) -> None:
        self.model, self.budget = model, budget
        self._secrets = (*secrets, *model._secrets)
        self._hidden: dict[str, str] = {}  # by stand-in
        self._turns = [_turn("system", system)]

    async def ask(self, text: str) -> Reply:
        """Raises `ModelFailed`, and then the question is no part of the conversation."""
        turns = [*self._turns, _turn("user", await asyncio.to_thread(self._hide, text))]
        reply = await self._with_retries(turns)
        self._turns = [*turns, _turn("assistant", reply.text)]
        whole = _STAND_IN.sub(lambda each: self._hidden.get(each[0], each[0]), reply.text)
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
        # What only looks like a stand-in keeps its own meaning.
        self._hidden = {each: each for each in _STAND_IN.findall(text)} | self._hidden
        names = {secret: name for name, secret in self._hidden.items()}
        free = (f"***hidden{n}***" for n in itertools.count(1))

        def stand_in(secret: str) -> str:
            if secret not in names:
                names[secret] = next(each for each in free if each not in self._hidden)
                self._hidden[names[secret]] = secret
            return names[secret]

        hidden = mask(text, self._secrets, replace=stand_in)
        return hidden + _ABOUT_STAND_INS * (hidden != text)

    async def _with_retries(self, turns: list[dict[str, str]]) -> Reply:
        model = self.model
        if model.hosted and not model._key:
            raise InvalidRequest(
                f"the model {model.name!r} has neither an address nor a key; "
                "set KPOOL_MODEL_URL for a server of your own, or KPOOL_MODEL_KEY for OpenAI's"
            )
        require_extra("extensions", "a model", "openai")
        # The SDK takes a second to import, which other sessions on this loop should not wait for.
        wire = await asyncio.to_thread(importlib.import_module, f"{__package__}.wire")
        prompt_tokens = sum(_tokens(turn["content"]) for turn in turns)
        tries = 0
        while True:
            left = self.budget.admit(prompt_tokens)
            tries += 1
            try:
                reply, used = await wire.complete(model, turns, min(left, model.reply_tokens))
            except TryAgain as failure:
                pause = self._pause(failure, tries)
            else:
                self.budget.tokens += used or prompt_tokens + _tokens(reply.text)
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
    """A lone surrogate, as from a file name, cannot be sent as UTF-8."""
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _tokens(text: str) -> int:
    """An estimate, for a request not yet sent and for servers that do not count."""
    return len(text) // _CHARACTERS_PER_TOKEN + 1
