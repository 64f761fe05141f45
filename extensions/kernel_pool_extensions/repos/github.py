"""Opens a pull request through GitHub's REST API."""

import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel, ConfigDict, ValidationError

from kernel_pool import InvalidRequest, KernelPoolError

from .git import without_credentials

HOSTED = "https://api.github.com"
FIRST_PAUSE, LONGEST_PAUSE, TIMEOUT = 1.0, 60, 30
_TRIES, _LONGEST_TITLE, _LONGEST_BODY = 4, 256, 65_536
_REMOTE = re.compile(r"(?:\w+://)?(?:[^/@]*@)?([^/:]*)")
_REMEDIES = {
    401: "renew the token in GITHUB_TOKEN",
    403: "give the token write access to pull requests",
    404: "check the repository's name, and that the token may see it",
    422: "push the branch, with commits that its base lacks",
}


class PullRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    number: int
    url: str
    created: bool
    """False if the branch had an open pull request already."""


def api_address() -> str:
    """The API's address. Only the user's variables set it, so a checkout cannot get the token."""
    url = os.environ.get("KPOOL_GITHUB_API") or os.environ.get("GITHUB_API_URL") or HOSTED
    is_local = re.match(r"http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", url)
    if not (is_local or re.fullmatch(r"https://[\w.-]+(:\d+)?(/[\w./-]*)?", url)):
        raise InvalidRequest("KPOOL_GITHUB_API is not an https address; write https://HOST/api/v3")
    return url.rstrip("/")


def git_origin() -> str:
    """The scheme and host of the git repositories that the API serves."""
    parts = urlsplit(api_address())
    return f"{parts.scheme}://{parts.netloc.removeprefix('api.')}".lower()


class GitHub:
    """One repository on GitHub. Nothing is sent until `open` is called."""

    def __init__(self, remote: str, name: str | None, token: str | None) -> None:
        self._api, self._token = api_address(), token
        if name is None:
            host = _REMOTE.match(remote)
            if self._api == HOSTED and not (host and host[1].lower().endswith("github.com")):
                raise InvalidRequest(
                    f"{without_credentials(remote)} is not on github.com; give --github "
                    "OWNER/NAME, and for a server of your own set KPOOL_GITHUB_API"
                )
            name = "/".join(re.split(r"[/:\\]", remote.rstrip("/").removesuffix(".git"))[-2:])
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+/(?!\.+$)[\w.-]+", name, re.ASCII)):
            raise InvalidRequest(f"{name!r:.80} is not OWNER/NAME; give --github")
        if not (token and token.isascii()):
            raise InvalidRequest("a pull request needs a token; set GITHUB_TOKEN")
        self._name = name

    def open(self, title: str, body: str, head: str, base: str | None, draft: bool) -> PullRequest:
        """Open a pull request into `base`, or into the default branch if that is None."""
        if not (isinstance(title, str) and title.strip() and isinstance(body, str)):
            raise InvalidRequest("a pull request needs a title, and its body is text; give them")
        if len(body) > _LONGEST_BODY:
            raise InvalidRequest(f"the body is over {_LONGEST_BODY:,} characters; shorten it")
        base = base or str(self._field(self._send("GET", ""), "default_branch"))
        texts = {"title": " ".join(title.split())[:_LONGEST_TITLE], "body": body}
        texts = {key: without_credentials(text, self._token) for key, text in texts.items()}
        wanted = {**texts, "head": head, "base": base, "draft": bool(draft)}
        reply = self._send("POST", "/pulls", json=wanted)
        # Also the answer to a retry, when the first request did arrive.
        is_new = not (reply.status_code == 422 and "already exists" in reply.text)
        if not is_new:
            owned = head if ":" in head else f"{self._name.partition('/')[0]}:{head}"
            query = {"head": owned, "base": base, "state": "open"}
            reply = self._send("GET", "/pulls", params=query)
        number, url = (self._field(reply, *[0] * (not is_new), e) for e in ("number", "html_url"))
        try:
            return PullRequest(number=number, url=url, created=is_new)
        except ValidationError:
            raise self._not_github() from None

    def _send(self, method: str, path: str, **content: Any) -> httpx2.Response:
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self._token}",
            "User-Agent": "kernel-pool",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        url, problem, pause = f"{self._api}/repos/{self._name}{path}", "", 0.0
        for tries in range(_TRIES):
            time.sleep(pause)
            pause = FIRST_PAUSE * 2**tries
            try:
                reply = httpx2.request(
                    method, url, headers=headers, timeout=TIMEOUT, follow_redirects=True, **content
                )
            except httpx2.HTTPError as error:
                problem = f"does not answer ({type(error).__name__})"
                continue
            if (wait := _rate_limit(reply)) is not None:
                problem, pause = f"limits the rate, and asks for {wait:.0f} s", wait
                if wait > LONGEST_PAUSE:
                    break
            elif reply.status_code >= 500:
                problem = f"answers {reply.status_code}"
            else:
                return reply
        raise KernelPoolError(f"GitHub, at {self._api}, {problem}; try again later")

    def _field(self, reply: httpx2.Response, *keys: str | int) -> Any:
        if reply.is_error:
            said = without_credentials(_complaint(reply), self._token)
            remedy = _REMEDIES.get(reply.status_code, "correct that")
            raise InvalidRequest(
                f"GitHub answers {reply.status_code} for {self._name} ({said:.300}); {remedy}"
            )
        try:
            found = reply.json()
            for key in keys:
                found = found[key]
        except (ValueError, LookupError, TypeError):
            raise self._not_github() from None
        return found

    def _not_github(self) -> KernelPoolError:
        return KernelPoolError(f"{self._api} does not answer as GitHub does; correct that address")


def _rate_limit(reply: httpx2.Response) -> float | None:
    """The seconds to wait, in the order of GitHub's own advice."""
    if reply.status_code not in (403, 429):
        return None
    headers = reply.headers
    if (after := headers.get("retry-after", "")).isdecimal():
        return float(after)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 0)
    return 60 if reply.status_code == 429 or "rate limit" in reply.text else None


def _complaint(reply: httpx2.Response) -> str:
    try:
        found = reply.json()
        details = [
            each
            if isinstance(each, str)
            else each.get("message") or f"{each['field']}: {each['code']}"
            for each in found.get("errors", ())
        ]
        return ": ".join([found["message"], *details])
    except (ValueError, LookupError, TypeError, AttributeError):
        return reply.reason_phrase
