"""What may be asked for as a package, and what a script or a notebook declares that it needs."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidRequest

_MOST = 1000
_FOR_DENO = r"(?:npm|jsr):/?(?:@[\w.-]+/)?\w[\w.-]*(?:@[\w.^~*<>=+-]+)?(?:/[\w./-]*)?"
_DENO_IMPORT = re.compile(rf"""\b(?:from|import)\s*\(?\s*["']({_FOR_DENO})["']""")
_JS_COMMENT = re.compile(r"^[ \t]*(?://.*|/\*(?s:.*?)(?:\*/|\Z))", re.MULTILINE)
_ADDRESS = re.compile(r"(git\+)?https?://\S+|git\+ssh://\S+")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True)
class Declared:
    """What a script or a notebook says that it needs."""

    packages: tuple[str, ...] = ()
    python: str | None = None
    """The versions of Python that the code accepts."""
    uv: dict[str, Any] = field(default_factory=dict, hash=False)
    """The block's `[tool.uv]`, which is checked and not followed."""

    def check_python(self, version: object) -> None:
        """Raise InvalidRequest if the code does not accept the kernel's `version` of Python."""
        if self.python and (found := re.match(r"\d{1,4}(\.\d{1,4}){0,2}", str(version))):
            from packaging.specifiers import SpecifierSet

            if not SpecifierSet(self.python).contains(found[0]):
                raise InvalidRequest(
                    f"it needs Python {self.python}, and this is {found[0]}; "
                    "name another with --python"
                )


def checked(text: str) -> str:
    """Check a requirement, a package's address, an archive's path or a Deno import.

    Returns it, with a path made absolute. Raises ValueError.
    """
    text = text.strip()
    if not text.isprintable() or len(text) > 2000:
        raise ValueError("write one requirement, such as 'pandas>=2'")
    if for_deno(text) or _ADDRESS.fullmatch(text):
        return text
    if text.endswith(_ARCHIVES) and "://" not in text:
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(text))):
            raise ValueError("there is no such file")
        return path
    from packaging.requirements import Requirement

    try:
        Requirement(text)
    except ValueError:
        raise ValueError(
            "write a requirement such as 'pandas>=2', a wheel's path or 'npm:NAME'"
        ) from None
    return text


def for_deno(package: str) -> bool:
    return bool(re.fullmatch(_FOR_DENO, package, re.ASCII))


def is_by_name(package: str) -> bool:
    """Whether a requirement comes from the user's own index, and names no file or address."""
    return for_deno(package) or not re.search(r"[@/\\]", package.partition(";")[0])


def declared(sources: Iterable[str], language: str) -> Declared:
    """Read what code declares: Deno's `npm:` and `jsr:` imports, or Python's PEP 723 block."""
    if language == "deno":
        found = (_DENO_IMPORT.findall(_JS_COMMENT.sub("", source)) for source in sources)
        packages = tuple(dict.fromkeys(package for some in found for package in some))
        return Declared(packages[:_MOST])
    blocks = [block for source in sources for block in _blocks(source)]
    if not blocks or language != "python":
        return Declared()
    if len(blocks) > 1:
        raise InvalidRequest("it has two `# /// script` blocks; merge them")
    try:
        return _parse(blocks[0])
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"its `# /// script` block is wrong ({error}); correct it") from None


def _blocks(source: str) -> Iterable[str]:
    """The text of each `# /// script` block. It ends at the last `# ///` of its comments."""
    lines: list[str] | None = None
    for line in (*source.replace("\r\n", "\n").split("\n"), ""):
        line = line.rstrip()
        if lines is None:
            lines = [] if line == "# /// script" else None
        elif line == "#" or line.startswith("# "):
            lines.append(line[2:])
        else:
            if "///" in lines:
                yield "\n".join(lines[: len(lines) - 1 - lines[::-1].index("///")])
            lines = None


def _parse(block: str) -> Declared:
    from packaging.specifiers import SpecifierSet

    table = tomllib.loads(block)
    packages, python = table.get("dependencies", []), table.get("requires-python")
    if not isinstance(packages, list) or not all(isinstance(each, str) for each in packages):
        raise ValueError("dependencies must be a list of strings")
    if len(packages) > _MOST:
        raise ValueError(f"it has over {_MOST:,} dependencies")
    if python is not None:
        SpecifierSet(python := str(python))
    for package in packages:
        if not is_by_name(package) or package.strip().endswith(_ARCHIVES):
            raise ValueError(f"{package[:200]!r} is a path or a URL, which only --with may name")
        try:
            checked(package)
        except ValueError:
            raise ValueError(f"{package[:200]!r} is not a requirement") from None
    uv = tool.get("uv", {}) if isinstance(tool := table.get("tool", {}), dict) else None
    if not isinstance(uv, dict):
        raise ValueError("tool.uv must be a table")
    return Declared(tuple(packages), python, uv)
