"""Turns a policy into the exact paths and variables that a sandbox gets."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..errors import InvalidRequest
from ..policy import Policy
from . import git_tokens, protected
from .interpreter import Interpreter
from .variables import CERTIFICATES, image_variables, variables

INSIDE = Path(__file__).resolve().parent.parent / "inside"

_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /sys/devices/system/cpu /var/cache/fontconfig "
    "/etc/ld.so.cache /etc/alternatives /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf "
    "/etc/pki/tls/certs /etc/pki/ca-trust/extracted /etc/ca-certificates/extracted /etc/fonts "
    "/etc/localtime /etc/timezone /etc/os-release /etc/mime.types /etc/nsswitch.conf /etc/services "
    "/etc/protocols /etc/terminfo /etc/matplotlibrc /etc/python3* /etc/java-*"
)
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/gai.conf")
_FONTS = (".fonts", ".local/share/fonts")
_PREFIX_PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_MAX_HOPS = 40  # as many as Linux follows

Mounts = tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Grants:
    """All that a sandbox gets. Sessions with equal grants can be forks of one template."""

    mounts: Mounts
    """(real path, writable), parents first. The deepest that holds a path decides."""
    links: tuple[tuple[str, str], ...]
    """(path, target) of the symbolic links on the way to the mounts."""
    env: tuple[tuple[str, str], ...]
    network: bool
    loopback: bool
    """The kernel speaks ZeroMQ to its relay, or HTTP to the proxy's port."""
    proxy: bool
    """There is an allow-list, which the host enforces over the link."""
    cleaned: tuple[tuple[str, bytes], ...] = ()
    """(path, content) of settings without their tokens, to show in place of the real ones."""
    protected: tuple[Path, ...] = field(default=(), compare=False)
    """Files that the host's programs run on their own, such as git's hooks. Those that exist and
    are not links are mounted read-only.
    """
    searched: Mapping[Path, object] = field(default_factory=dict, compare=False)
    """The settings that were searched for tokens, each with a mark of its version."""

    @property
    def depends_on(self) -> tuple[str, ...]:
        """The host paths that decide the grants. If one changes, they must be worked out again."""
        return tuple(map(str, (*self.protected, *self.searched)))

    def access(self, path: str) -> bool | None:
        """Whether a real path is writable. None if it is not there at all."""
        return _access(self.mounts, path)

    def covers(self, path: str) -> bool:
        return self.access(path) is not None


def grants_for(
    policy: Policy, interpreters: Sequence[Interpreter], extra: Iterable[Path], loopback: bool
) -> Grants:
    """The grants for a policy. The first interpreter is the user's, and sets `PATH` and the other
    variables.
    """
    read, write, guarded = _named(policy)
    mounts, links = _layout([*read, *_needed(policy, interpreters, write), *extra], write)

    def visible(path: str) -> bool:
        spelled = _access(mounts, path) is not None or _within(Path(path), map(Path, links))
        return spelled and _access(mounts, os.path.realpath(path)) is not None

    env = variables(policy, interpreters[0], visible)
    return _grants(policy, mounts, links, env, loopback, guarded, interpreters)


def grants_in_image(policy: Policy, loopback: bool) -> Grants:
    """The grants in a user's image: only what the policy names, as the image has the rest."""
    read, write, guarded = _named(policy)
    return _grants(policy, *_layout(read, write), image_variables(policy), loopback, guarded, [])


def sandbox_path(path: Path) -> str:
    """A host path as a sandbox spells it: `C:\\data` is `/c/data`."""
    if sys.platform != "win32":
        return str(path)
    drive, *parts = PureWindowsPath(path).parts
    if drive[1:2] != ":":
        raise InvalidRequest(f"Docker cannot mount {path}; copy it to a local drive")
    return "/".join(["", drive[0].lower(), *parts])


def host_path(path: str) -> str:
    return str(PureWindowsPath(f"{path[1]}:/{path[3:]}")) if sys.platform == "win32" else path


def check_paths(policy: Policy) -> None:
    for flag, paths in (("read", policy.read), ("write", policy.write)):
        for path in paths:
            if not os.path.exists(path):
                raise InvalidRequest(f"{path} does not exist; create it or correct --{flag}")
    if policy.workdir and not os.path.isdir(policy.workdir):
        raise InvalidRequest(f"{policy.workdir} is not a folder; create it or correct --workdir")


def opens_more(policy: Policy, than: Policy) -> str | None:
    """A path that the first policy opens more widely than the second, if there is one."""
    first, second = (_layout(*_named(each)[:2])[0] for each in (policy, than))
    ranks = {None: 0, False: 1, True: 2}
    places = (path for path, _ in (*first, *second))
    return next((p for p in places if ranks[_access(first, p)] > ranks[_access(second, p)]), None)


def private_links(policy: Policy) -> dict[str, str]:
    """Links in the private folders, so that `data/x.csv` and `~/data` mean what they do outside."""
    home = Path.home()
    granted = [*policy.read, *policy.write]
    places = [("home", home, granted + [home / name for name in _FONTS])]
    if policy.workdir is None:
        places.append(("work", Path.cwd(), granted))
    return {
        f"{name}/{path.relative_to(base).as_posix()}": sandbox_path(path)
        for name, base, paths in places
        for path in paths
        if base in path.parents and path.exists()
    }


def font_caches() -> list[Path]:
    """matplotlib's list of fonts, which would otherwise be built again in every sandbox."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "matplotlib"
    return sorted(Path(os.environ.get("MPLCONFIGDIR") or cache).glob("fontlist-*.json"))


def plot_settings() -> dict[str, Path]:
    """The user's `matplotlibrc` and styles, by their names in matplotlib's folder."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "matplotlib"
    folder = Path(os.environ.get("MPLCONFIGDIR") or usual)
    found = (*folder.glob("matplotlibrc"), *sorted(folder.glob("stylelib/*.mplstyle")))
    return {path.relative_to(folder).as_posix(): path for path in found if path.is_file()}


def _named(policy: Policy) -> tuple[list[Path], list[Path], list[Path]]:
    """What the policy grants for reading and for writing, and what is protected in the latter."""
    check_paths(policy)
    read, write = [*policy.read], [*policy.write]
    # By its spelling too: inside a writable grant, a cell may have made it a link to anywhere.
    if (folder := policy.workdir) and not (
        _within(folder, write) or _within(folder.resolve(), _real(read + write))
    ):
        write.append(folder)
    by_name = _real(write)
    found = {path for top in by_name for path in protected.within(top, policy.workdir)}
    guarded = sorted(path for path in found if path.resolve() not in by_name)
    # A link could lead anywhere, so it is only watched.
    return read + [path for path in guarded if path.resolve() == path], write, guarded


def _layout(read: list[Path], write: list[Path]) -> tuple[Mounts, dict[str, str]]:
    links: dict[str, str] = {}
    wanted: dict[str, bool] = {}
    for paths, writable in ((read, False), (write, True)):
        for path in filter(os.path.exists, paths):
            real = sandbox_path(path.resolve()) if sys.platform == "win32" else _follow(path, links)
            wanted[real] = writable
    return _fewest(wanted), links


def _grants(
    policy: Policy,
    mounts: Mounts,
    links: dict[str, str],
    env: dict[str, str],
    loopback: bool,
    guarded: list[Path],
    interpreters: Sequence[Interpreter],
) -> Grants:
    proxy = bool(policy.allow_hosts) and not policy.network
    outside = sorted(link for link in links.items() if _access(mounts, link[0]) is None)
    settings = tuple(sorted(env.items()))
    files = {file: git_tokens.stamp(file) for file in _searched(policy, mounts, interpreters)}
    copies = ((sandbox_path(file), git_tokens.cleaned(file)) for file in files)
    return Grants(
        mounts,
        tuple(outside),
        settings,
        policy.network,
        loopback or proxy,
        proxy,
        tuple((path, content) for path, content in copies if content is not None),
        tuple(guarded),
        files,
    )


def _searched(policy: Policy, mounts: Mounts, interpreters: Sequence[Interpreter]) -> list[Path]:
    """The settings of git and pip that a cell could read, though they were not granted by name."""
    editable = [path for each in interpreters for path in each.editable]
    of_pip = _real(filter(os.path.isfile, (each.prefix / "pip.conf" for each in interpreters)))
    read, write = _real(policy.read), _real(policy.write)
    folders = dict.fromkeys([*read, *write, *_real(filter(None, [policy.workdir, *editable]))])
    tops = [folder for folder in folders if folders.keys().isdisjoint(folder.parents)]
    opened = [path for path in write if path.name == ".git"]
    return [
        file
        for file in (*git_tokens.settings_files(tops), *of_pip)
        if file not in folders and not _within(file, opened)
        if _access(mounts, sandbox_path(file)) is not None
    ]


def _needed(
    policy: Policy, interpreters: Sequence[Interpreter], write: list[Path]
) -> Iterator[Path]:
    """What any kernel must read: the system, the interpreters and the code that runs inside."""
    home = Path.home().resolve()
    writable = _real(write)
    yield from (Path(path) for pattern in _SYSTEM.split() for path in glob.glob(pattern))
    yield from (Path(path) for path in _NETWORK if policy.network)
    yield from (
        Path(os.environ[name]) for name in CERTIFICATES if os.environ.get(name, "")[:1] == "/"
    )
    yield from (home / name for name in _FONTS)
    yield INSIDE.parent
    for interpreter in interpreters:
        yield interpreter.executable
        for prefix in interpreter.installed:
            # A prefix that is also a home or a project holds more than an environment.
            if any(p.is_relative_to(prefix.resolve()) for p in (home, home / ".local", *writable)):
                yield from (prefix / part for part in _PREFIX_PARTS)
            else:
                yield prefix
        for path in interpreter.editable:
            # Inside a writable folder it is there already, and a cell could make it a link to
            # anything. A whole home is never opened unasked.
            if not _within(path, write + writable) and not home.is_relative_to(path.resolve()):
                yield path


def _real(paths: Iterable[Path]) -> list[Path]:
    return [path.resolve() for path in paths]


def _within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _access(mounts: Sequence[tuple[str, bool]], path: str) -> bool | None:
    for mount, writable in reversed(mounts):
        if path == mount or path.startswith(mount.rstrip("/") + "/"):
            return writable
    return None


def _follow(path: Path, links: dict[str, str]) -> str:
    """The real path. Each symbolic link on the way is added to `links`."""
    real = "/"
    parts = list(reversed(path.parts))
    hops = 0
    while parts:
        step = os.path.normpath(os.path.join(real, parts.pop()))
        if os.path.islink(step):
            if (hops := hops + 1) > _MAX_HOPS:
                raise InvalidRequest(f"{path} leads through over {_MAX_HOPS} links; name its end")
            links[step] = os.readlink(step)
            parts += reversed(Path(links[step]).parts)
        else:
            real = step
    return real


def _fewest(wanted: dict[str, bool]) -> Mounts:
    mounts: list[tuple[str, bool]] = []
    for path in sorted(wanted, key=lambda path: (len(PurePosixPath(path).parts), path)):
        above = _access(mounts, path)
        if above and not wanted[path]:
            # Renaming a parent would undo a read-only mount, but a mount cannot be renamed.
            for parent in map(str, reversed(PurePosixPath(path).parents)):
                if _access(mounts, parent) and (parent, True) not in mounts:
                    mounts.append((parent, True))
        if above is not wanted[path]:
            mounts.append((path, wanted[path]))
    return tuple(mounts)
