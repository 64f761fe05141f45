"""The images that containers start from. Every call blocks.

Those that kpool makes for itself are named by a hash of what is in them, so each is made once.
"""

import hashlib
import io
import json
import logging
import tarfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from ...formats import requirements
from ..base import CannotStart
from ..grants import INSIDE
from . import daemon

log = logging.getLogger("kernel_pool")

DEFAULT = "kpool:latest"
INSIDE_IMAGE = "/opt/kpool"
"""Where the code that runs inside is, in a container that has no files of the host."""
FETCHED = "/opt/kpool-deno"
SETTINGS = "/opt/kpool-indexes"
"""Where a build finds the host's settings for pip and npm."""

Image = dict[str, Any]
Files = tuple[tuple[str, bytes], ...]

_REPOSITORY = "kpool-cache"
_PIP = ("python3", "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check")
_making: dict[str, threading.Lock] = {}


def bare_root(
    api: Any, links: Iterable[tuple[str, str]], user: tuple[int, int], name: str
) -> Image:
    """An image with only what mounts cannot provide: symbolic links, and the user's name."""
    files = {
        "etc/passwd": f"{name}:x:{user[0]}:{user[1]}::/tmp/.kpool/home:/bin/sh\n".encode(),
        "etc/group": f"{name}:x:{user[1]}:\n".encode(),
    }
    data = archive(files, {path.lstrip("/"): target for path, target in links})
    return _cached(api, data, lambda tag: api.import_image_from_data(data, _REPOSITORY, tag))


def with_our_code(
    api: Any, name: str | None, packages: Sequence[str], settings: Files, owner: str
) -> Image:
    """The user's image and one more layer, so that any image works with any version of kpool."""
    image = _find(api, name or DEFAULT)
    if image is None and name is None:
        raise CannotStart("its containers need an image here; make one with `kpool image build`")
    if image is None:
        log.warning("kpool: pulling the image %s", name)
        with daemon.explained(f"the image {name} is not here, and cannot be pulled"):
            _follow(api.pull(name, stream=True, decode=True), None)
            image = api.inspect_image(name)
    base = _with_packages(api, image, packages, dict(settings)) if packages else image
    sources = (path for path in INSIDE.rglob("*") if path.suffix in (".py", ".js", ".bash", ".so"))
    root = INSIDE_IMAGE.lstrip("/")
    data = archive({f"{root}/{p.relative_to(INSIDE).as_posix()}": p.read_bytes() for p in sources})

    def make(tag: str) -> None:
        config = {
            "Image": base["Id"],
            "Entrypoint": ["true"],
            "Labels": {daemon.OWNER_LABEL: owner},
        }
        container = api.create_container_from_config(config)["Id"]  # it is never started
        try:
            api.put_archive(container, "/", data)
            api.commit(container, _REPOSITORY, tag, conf={"Labels": {daemon.OWNER_LABEL: ""}})
        finally:
            daemon.remove(api, container)

    return _cached(api, base["Id"].encode() + data, make)


def build(
    api: Any,
    base: str,
    steps: Sequence[Sequence[str]],
    included: Mapping[str, str],
    settings: Mapping[str, bytes],
    tag: str,
    on_line: Callable[[str], None] | None,
    last_command: Sequence[str] = (),
) -> None:
    """pip installs each step's requirements in a container. They may name the `included` files.

    The files of `settings` give pip what the image's own settings leave open.
    """
    # Newer pips refuse a distribution's Python without this, and older ones refuse the flag.
    dockerfile = f"FROM {base}\nUSER root\nARG PIP_BREAK_SYSTEM_PACKAGES=1\n"
    dockerfile += f"COPY settings {SETTINGS}\n"
    files = {f"settings/{name}": data for name, data in settings.items()}
    for number, lines in enumerate(steps):
        texts = {**(included if number else {}), "all.txt": "\n".join(lines)}
        files |= {f"{number}/{name}": text.encode() for name, text in texts.items()}
        folder = f"/opt/kpool-requirements/{number}"
        command = [
            "env",
            f"XDG_CONFIG_DIRS={SETTINGS}:/etc/xdg",
            *_PIP,
            "--requirement",
            f"{folder}/all.txt",
        ]
        dockerfile += f"COPY {number} {folder}\nRUN {json.dumps(command)}\n"
    dockerfile += f"RUN {json.dumps(last_command)}\n" if last_command else ""
    context = io.BytesIO(archive({"Dockerfile": dockerfile.encode(), **files}))
    with daemon.explained("cannot build the image"):
        bridged = any(network["Name"] == "bridge" for network in api.networks())
        progress = api.build(
            fileobj=context,
            custom_context=True,
            tag=tag,
            rm=True,
            forcerm=True,
            decode=True,
            network_mode=None if bridged else "host",
        )
        _follow(progress, on_line)


def archive(files: Mapping[str, bytes], links: Mapping[str, str] | None = None) -> bytes:
    """A reproducible tar archive of these files, which root owns and anyone may read."""
    links = links or {}
    folders = {str(up) for name in (*files, *links) for up in PurePosixPath(name).parents}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in sorted({*folders, *files, *links} - {"."}):
            entry = tarfile.TarInfo(name)
            if name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[name]
            elif name in files:
                entry.size = len(files[name])
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry, io.BytesIO(files.get(name, b"")))
    return buffer.getvalue()


def _with_packages(
    api: Any, image: Image, packages: Sequence[str], settings: Mapping[str, bytes]
) -> Image:
    deno = sorted(filter(requirements.for_deno, packages))
    python = sorted({*packages} - {*deno})

    def make(tag: str) -> None:
        log.warning("kpool: adding %s to the image", ", ".join(packages))
        fetch = ["env", f"DENO_DIR={FETCHED}", "DENO_TLS_CA_STORE=mozilla,system"]
        if settings[".npmrc"]:
            fetch[1:1] = ["-u", "NPM_CONFIG_REGISTRY", f"HOME={SETTINGS}"]
        last = [*fetch, "deno", "cache", *deno] if deno else []
        build(
            api,
            image["Id"],
            [python] if python else [],
            {},
            settings,
            f"{_REPOSITORY}:{tag}",
            None,
            last,
        )

    return _cached(api, repr((image["Id"], python, deno, settings)).encode(), make)


def _cached(api: Any, contents: bytes, make: Callable[[str], object]) -> Image:
    tag = hashlib.sha256(contents).hexdigest()[:24]
    if image := _find(api, f"{_REPOSITORY}:{tag}"):
        return image
    with _making.setdefault(tag, threading.Lock()), daemon.explained("cannot make an image"):
        if not _find(api, f"{_REPOSITORY}:{tag}"):
            make(tag)
        return api.inspect_image(f"{_REPOSITORY}:{tag}")


def _find(api: Any, name: str) -> Image | None:
    from docker.errors import NotFound

    with daemon.explained(f"cannot look for the image {name}"):
        try:
            return api.inspect_image(name)
        except NotFound:
            return None


def _follow(steps: Iterable[dict[str, Any]], on_line: Callable[[str], None] | None) -> None:
    errors: deque[str] = deque(maxlen=1)
    for step in steps:
        for line in step.get("stream", "").splitlines():
            errors.extend([line] if "ERROR" in line or "No module named" in line else [])
            if on_line and line.strip():
                on_line(line)
        if "error" in step:
            raise CannotStart(errors[0][:500] if errors else step["error"][:500])
