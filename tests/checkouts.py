"""Small projects, and a server that answers as GitHub does for a real bare repository."""

import base64
import contextlib
import http.server
import io
import json
import os
import subprocess
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from kernel_pool.cli.main import main

TOKEN = "tweet-" + "0123456789" * 2
SHOP = {
    "src/shop/__init__.py": "",
    "src/shop/prices.py": "RATE = 2  # percent\n\n\ndef tax(price: int) -> int:\n    # rounded down\n    return price * RATE // 100\n\n\ndef gross(price: int) -> int:\n    extra = tax(price)\n    return price + extra\n",
    "src/shop/cart.py": "from .prices import gross\n\n\ndef total(prices: list[int]) -> int:\n    return sum(gross(each) for each in prices)\n",
    "tests/test_cart.py": "from shop.cart import total\nfrom shop.prices import gross\n\n\ndef test_total():\n    assert total([100, 200]) == 306\n\n\ndef test_gross():\n    assert gross(0) == 0\n",
}
PRICES = "src/shop/prices.py"


def project(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def snapshot(root):
    """Every name, with its bytes and mode."""
    paths = (each for each in root.rglob("*") if ".git" not in each.parts)
    return {
        str(e.relative_to(root)): (e.is_file() and e.read_bytes(), e.lstat().st_mode) for e in paths
    }


def git(folder, *words):
    who = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "init.defaultBranch=main",
    ]
    done = subprocess.run(
        ["git", *who, *map(str, words)], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def committed(root, files):
    git(project(root, files), "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "Begin")
    return root


def command(*words, cwd, input=b""):
    """In this process. Gives its exit code, and all that it printed."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(input)))
        patch.setattr("sys.stdout", out)
        patch.setattr("sys.stderr", io.TextIOWrapper(io.BytesIO()) if "--json" in words else out)
        status = main([*map(str, words)])
    out.flush()
    text = out.buffer.getvalue().decode()
    return status, json.loads(text) if "--json" in words else text


class GitHub(http.server.ThreadingHTTPServer):
    """Serves `folder`/acme/shop.git by git's own backend, and its pull requests by the REST API.

    `script` holds answers, each (status, body, headers), to give before any real one.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.bare = folder, folder / "acme" / "shop.git"
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.pulls, self.heard = [], [], []

    def answer(self, method, path, query, body):
        if path == "/repos/acme/shop":
            return 200, {"default_branch": "main"}
        if path != "/repos/acme/shop/pulls":
            return 404, {"message": "Not Found"}
        if method == "GET":
            return 200, [each for each in self.pulls if [f"acme:{each['head']}"] == query["head"]]
        branches = git(self.bare, "branch", "--format=%(refname:short)").split()
        errors = [
            {"field": end, "code": "invalid"}
            for end in ("head", "base")
            if body[end] not in branches
        ]
        if not errors and not git(self.bare, "rev-list", f"{body['base']}..{body['head']}"):
            errors = [
                {
                    "code": "custom",
                    "message": f"No commits between {body['base']} and {body['head']}",
                }
            ]
        if any(each["head"] == body["head"] for each in self.pulls):
            errors = [
                {
                    "code": "custom",
                    "message": f"A pull request already exists for acme:{body['head']}.",
                }
            ]
        if errors:
            return 422, {
                "message": "Validation Failed",
                "errors": [{"resource": "PullRequest", **e} for e in errors],
            }
        number = len(self.pulls) + 1
        self.pulls.append(
            {**body, "number": number, "html_url": f"{self.url}/acme/shop/pull/{number}"}
        )
        return 201, self.pulls[-1]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = self.headers.get("Authorization", "")
        server.heard.append((self.command, url.path, given))
        if not url.path.startswith("/repos/"):
            if base64.b64decode(given.removeprefix("Basic ")).endswith(f":{TOKEN}".encode()):
                self._by_git(url, data)
            else:
                self._send(401, {}, {"WWW-Authenticate": 'Basic realm="GitHub"'})
        elif server.script:
            self._send(*server.script.pop(0))
        elif given != f"Bearer {TOKEN}":
            self._send(401, {"message": "Bad credentials"})
        elif not self.headers.get("User-Agent"):
            self._send(403, {"message": "Request forbidden by administrative rules."})
        else:
            self._send(
                *server.answer(
                    self.command, url.path, parse_qs(url.query), data and json.loads(data)
                )
            )

    do_POST = do_GET

    def _by_git(self, url, data):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        said = subprocess.run(["git", "http-backend"], input=data, env=env, capture_output=True)
        head, _, body = said.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        self._send(int(headers.pop("Status", "200")[:3]), body, headers)

    def _send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def github(folder, files):
    """With the variables that lead to it, and none of the developer's git settings."""
    with GitHub(folder / "server") as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", str(folder / "gitconfig"))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("KPOOL_GITHUB_API", server.url)
        patch.setenv("GITHUB_TOKEN", TOKEN)
        patch.setenv("no_proxy", "127.0.0.1")
        git(folder, "clone", "--bare", committed(folder / "first", files), server.bare)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
