"""Small packages, and indexes on the loopback that serve them."""

import base64
import contextlib
import hashlib
import inspect
import io
import json
import tarfile

from support import web_server

BACKEND = """
import os, pathlib, urllib.request
def build_wheel(folder, config_settings=None, metadata_directory=None):
    found = {{"secret": [v for v in os.environ.values() if "tweet" in v]}}
    for name, probe in [("file", lambda: open({canary!r}, "a").write("!")),
                        ("port", lambda: urllib.request.urlopen({url!r}))]:
        try: found[name] = bool(probe())
        except OSError: found[name] = False
    import index_wheel
    name, data = index_wheel.wheel("built", "1.0", {{"built.py": f"found = {{found!r}}"}})
    pathlib.Path(folder, name).write_bytes(data)
    return name
"""


def wheel(name, version, files, requires=()):
    """It imports what it needs itself, since a build runs a copy of its source."""
    import io
    import zipfile

    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", buffer.getvalue()


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def source_distribution(canary, url):
    """`built.found` says what its build could reach of a file, a port and a secret."""
    backend = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {
        "pyproject.toml": backend,
        "backend.py": BACKEND.format(canary=str(canary), url=url),
        "index_wheel.py": inspect.getsource(wheel),
    }
    return "built-1.0.tar.gz", tarball({f"built-1.0/{name}": text for name, text in files.items()})


def guard(server, login):
    """Have it refuse a request whose Authorization is not `login`."""

    class Guarded(server.RequestHandlerClass):
        def do_HEAD(self):
            if self.headers.get("Authorization") == login:
                return super().do_HEAD()
            server.heard.append(self)
            self.send_response(401)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return b""

    server.RequestHandlerClass = Guarded


@contextlib.contextmanager
def python_index(*archives):
    pages = {}
    for name, data in archives:
        page = f"/simple/{name.partition('-')[0]}/"
        pages[page] = pages.get(page, b"") + f'<a href="/{name}">{name}</a>'.encode()
        pages[f"/{name}"] = data
    with web_server(pages) as server:
        yield server


@contextlib.contextmanager
def npm_registry(name, code, after_install):
    about = {"name": name, "version": "1.0.0", "scripts": {"postinstall": after_install}}
    data = tarball({"package/package.json": json.dumps(about), "package/index.js": code})
    pages = {"/it.tgz": data}
    with web_server(pages) as server:
        digest = base64.b64encode(hashlib.sha512(data).digest()).decode()
        about["dist"] = {"tarball": f"{server.url}/it.tgz", "integrity": f"sha512-{digest}"}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
        pages[f"/{name}"] = pages[f"/{name.replace('/', '%2f')}"] = json.dumps(listing).encode()
        yield server
