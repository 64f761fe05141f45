"""A scripted OpenAI-compatible server, over real HTTP on the loopback.

with Endpoint(Status(429, retry_after=0), code("def f(): ...")) as endpoint:
    generate("...", model=endpoint.model())
    assert "..." in endpoint.requests[0].prompt
"""

import contextlib
import http.server
import json
import threading
from dataclasses import dataclass, field

from kernel_pool_extensions.model import Model


@dataclass
class Say:
    """A completion. A plain string in a script stands for one."""

    text: object
    finish: str = "stop"
    tokens: int | None = 10


@dataclass
class Status:
    """Any other answer. `body` is bytes, or the message of an error in OpenAI's format."""

    code: int
    body: bytes | str = "scripted failure"
    retry_after: object = None
    headers: dict = field(default_factory=dict)


HANG = object()
"""Never answers."""
DROP = object()
"""Closes the connection without a word."""


def code(source, language="python"):
    """A reply as chat models give them."""
    return f"Here is the code:\n\n```{language}\n{source.rstrip()}\n```\n\nI hope that this helps."


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        """The last thing that the client said."""
        return self.body["messages"][-1]["content"]

    @property
    def text(self):
        """The whole conversation."""
        return "\n".join(message["content"] for message in self.body["messages"])


class Endpoint(http.server.ThreadingHTTPServer):
    """Answers each request with the next step of `script`, and keeps it in `requests`.

    A step may be a function of the request. Past the end of the script, the answer is a 400.
    """

    daemon_threads = False

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = list(script), []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])

    def model(self, **options):
        return Model("scripted", self.url, **options)

    @property
    def variables(self):
        """The environment in which this is the configured model."""
        return {"KPOOL_MODEL": "scripted", "KPOOL_MODEL_URL": self.url}

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self._thread.join()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        self.server.requests.append(request)
        script = self.server.script
        step = script.pop(0) if script else Status(400, "the script has ended")
        step = step(request) if callable(step) else step
        if step is HANG:
            self.server.closing.wait()
        elif step is not DROP:
            with contextlib.suppress(ConnectionError):  # the client may have had enough
                self._send(step if isinstance(step, Status) else _completion(step))

    def _send(self, step):
        body = step.body
        if isinstance(body, str):
            body = json.dumps({"error": {"message": body}}).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **step.headers}
        if step.retry_after is not None:
            headers["Retry-After"] = step.retry_after
        self.send_response(step.code)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _completion(step):
    say = step if isinstance(step, Say) else Say(step)
    message = {"role": "assistant", "content": say.text}
    document = {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": say.finish}],
        "usage": None if say.tokens is None else {"total_tokens": say.tokens},
    }
    return Status(200, json.dumps(document).encode())
