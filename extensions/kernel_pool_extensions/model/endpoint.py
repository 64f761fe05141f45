"""One request to the endpoint, through the `openai` SDK. What comes back is untrusted."""

import asyncio
import email.utils
import json
import math
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import httpx2
import openai

from kernel_pool.sdk import mask
from kernel_pool.sdk.text import one_line

from .chat import ModelFailed, TryAgain
from .replies import Reply, without_reasoning

if TYPE_CHECKING:
    from .chat import Model

MAX_BYTES = 2 << 20

_PLAIN_HEADERS = ("host", "accept", "content-type", "content-length", "user-agent")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REMEDIES = {
    401: "check KPOOL_MODEL_KEY",
    403: "check KPOOL_MODEL_KEY",
    404: "check KPOOL_MODEL, and KPOOL_MODEL_URL, which usually ends in /v1",
}


async def complete(model: "Model", turns: list[dict[str, str]], limit: int) -> tuple[Reply, int]:
    """Send one request. Return the reply, and the tokens that the server counted or 0.

    Raises `TryAgain` or `ModelFailed`. The errors of `openai` hold the request, and so the key.
    They are never chained to ours.
    """
    # OpenAI's newer models refuse the old name, and several other servers ignore the new one.
    length = {"max_completion_tokens" if model.hosted else "max_tokens": limit}
    try:
        async with asyncio.timeout(model.timeout), _client(model) as client:
            # Ask for the raw response, since `openai` would accept any JSON as a completion.
            request = {"model": model.name, "messages": turns, **length}
            answer = await client.post("/chat/completions", cast_to=httpx2.Response, body=request)
    except openai.APIStatusError as error:
        failure = _error_for(model, error.response)
    except (TimeoutError, openai.APITimeoutError):
        failure = TryAgain(f"gave no reply in {model.timeout:g} s")
    except (openai.OpenAIError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        failure = TryAgain(f"cannot be reached: {_quoted(model, str(error.__cause__ or error))}")
    else:
        return _read(model, answer.content)
    raise failure


def _client(model: "Model") -> openai.AsyncOpenAI:
    async def before(request: httpx2.Request) -> None:
        """Set the headers. Those that come from `OPENAI_*` variables go only to OpenAI."""
        if not model.hosted:
            for name in [name for name in request.headers if name not in _PLAIN_HEADERS]:
                del request.headers[name]
        request.headers["accept-encoding"] = "identity"
        if model._key:
            request.headers["authorization"] = f"Bearer {model._key}"

    async def after(response: httpx2.Response) -> None:
        response.headers.pop("content-encoding", None)  # decompressing could exceed MAX_BYTES
        response.stream = _BoundedStream(response.stream, model)

    address = urlsplit(model.url)
    plain_and_local = address.scheme == "http" and address.hostname in _LOOPBACK
    transport = httpx2.AsyncClient(
        follow_redirects=False,
        trust_env=not plain_and_local,  # never send a loopback request to a proxy
        event_hooks={"request": [before], "response": [after]},
    )
    return openai.AsyncOpenAI(
        api_key="unset", base_url=model.url, timeout=None, max_retries=0, http_client=transport
    )


class _BoundedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, model: "Model") -> None:
        self._stream, self._model = stream, model

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_BYTES:
                raise ModelFailed(
                    f"{self._model.url} sent more than {MAX_BYTES >> 20} MiB for one reply; "
                    "check KPOOL_MODEL_URL"
                )
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def _error_for(model: "Model", response: httpx2.Response) -> Exception:
    status = response.status_code
    said = _quoted(model, _error_message(response.content))
    reason = f"answered {status}: {said}" if said else f"answered {status}"
    if status in (408, 409, 429) or status >= 500:
        return TryAgain(reason, _retry_after(response.headers.get("retry-after", "")))
    remedy = _REMEDIES.get(status, "check the model's settings, or send less")
    if status < 400:
        remedy = "redirects are not followed, so set KPOOL_MODEL_URL to the final address"
    return ModelFailed(f"the model {model.name!r} at {model.url} {reason}; {remedy}")


def _error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError, RecursionError):
        return body.decode(errors="replace")


def _retry_after(header: str) -> float | None:
    """Read the seconds to wait from `Retry-After`, which holds a number or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return max(0.0, seconds) if math.isfinite(seconds) else None


def _read(model: "Model", body: bytes) -> tuple[Reply, int]:
    try:
        document = json.loads(body)
        choice = document["choices"][0]
        text = choice["message"].get("content") or choice["message"].get("refusal") or ""
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part.get("type") == "text")
        text = text.encode(errors="replace").decode()
        cut_off = choice.get("finish_reason") in ("length", "content_filter")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise TryAgain(f"sent no chat completion: {_quoted(model, _error_message(body))}") from None
    # The key must not reach a sandbox. Text that only looks like a secret is the model's own.
    text = mask(text, model._secrets, by_shape=False)
    usage = document.get("usage")
    used = usage.get("total_tokens") if isinstance(usage, dict) else 0
    return Reply(without_reasoning(text), cut_off), used if type(used) is int and used > 0 else 0


def _quoted(model: "Model", text: str) -> str:
    """Shorten a server's text for an error. The key is masked first, so no part of it stays."""
    return one_line(mask(text, [model._key] if model._key else ())[:300])
