"""Writes a Python requirement into pyproject.toml or requirements.txt, keeping their layout."""

import re
from dataclasses import dataclass

import tomlkit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from tomlkit import TOMLDocument
from tomlkit.exceptions import TOMLKitError

from kernel_pool import InvalidRequest, KernelStartError, sdk
from kernel_pool.sdk.project import is_by_name

from ..changes.draft import Draft
from ..verifier import Verifier
from .describing import LINE, lists_in, requirement

_PYPROJECT, _TEXT = "pyproject.toml", "requirements.txt"
_FOR_TESTS = ("", "test", "tests", "testing")
_PRINT_VERSION = """
from importlib.metadata import distributions
print(next((each.version for each in distributions(name={!r})), ""))
"""


@dataclass(frozen=True)
class Edited:
    description: str
    packages: list[str]
    """The packages to install for the tests."""


def checked(text: object) -> Requirement:
    if not (found := requirement(text)) or found.url:
        raise InvalidRequest(f"{text!r:.80} is not a requirement; write NAME or 'NAME>=VERSION'")
    return found


async def newest(name: str, verifier: Verifier) -> str:
    """The newest version of a package that a sandbox can install from the index."""

    async def installed(*packages: str) -> str | None:
        policy = verifier.policy.model_copy(update={"packages": packages})
        async with verifier.pool.session(policy=policy) as session:
            result = await sdk.run_hidden(session, _PRINT_VERSION.format(name))
        if not result.ok:
            raise sdk.NoAnswer(f"cannot find the version of {name}: {result.message}")
        try:
            return Version(result.stdout).public
        except InvalidVersion:
            return None

    if not (present := await installed()):
        return await installed(name) or "0"
    try:
        return await installed(f"{name}>{present}") or present
    except (InvalidRequest, KernelStartError):  # the index has none that is newer
        return present


def edit(draft: Draft, wanted: Requirement, version: str | None, group: str | None) -> Edited:
    """Add or replace a requirement in the draft. A `version` is pinned as the old one was."""
    try:
        document = tomlkit.parse(draft.text(_PYPROJECT) if draft.file(_PYPROJECT) else "")
        lists = lists_in(document)
    except (TOMLKitError, TypeError, AttributeError) as error:
        raise InvalidRequest(f"cannot read {_PYPROJECT} ({error}); correct it") from None
    text = draft.text(_TEXT) if draft.file(_TEXT) else ""
    written: list[str] = []

    def renewed(old: object) -> str | None:
        found = requirement(old)
        if not found or canonicalize_name(found.name) != canonicalize_name(wanted.name):
            return None
        written.append(_spelled(wanted, version, found))
        return written[-1]

    for items in (each for name, each in lists.items() if group in (None, name)):
        for index, item in enumerate(items):
            if new := renewed(item):
                items[index] = new
    if not group:
        text = LINE.sub(lambda line: line[0].replace(line[1], renewed(line[1]) or line[1]), text)
    if is_new := not written:
        written.append(new := _spelled(wanted, version, None))
        text = _added(draft, document, text, new, group)
    _save(draft, {_PYPROJECT: tomlkit.dumps(document), _TEXT: text})
    return Edited(
        f"{'Add' if is_new else 'Require'} {written[0]}", _needed(document, text, written)
    )


def _added(draft: Draft, document: TOMLDocument, text: str, new: str, group: str | None) -> str:
    """Add a requirement to pyproject.toml, or else to requirements.txt's `text`. Return `text`."""
    if group or ("project" in document and not _is_dynamic(document)):
        _list_for(document, group or "").append(new)
        return text
    if not draft.file(_TEXT) and (draft.file(_PYPROJECT) or draft.file("setup.py")):
        raise InvalidRequest(f"neither [project] nor {_TEXT} lists dependencies; use a diff")
    return "\n".join([*text.splitlines(), new, ""])


def _needed(document: TOMLDocument, text: str, written: list[str]) -> list[str]:
    own = canonicalize_name(str(document.get("project", {}).get("name", "")))
    listed = [e for name, items in lists_in(document).items() if name in _FOR_TESTS for e in items]
    needed = filter(None, map(requirement, [*written, *listed, *LINE.findall(text), "pytest"]))
    packages = (str(each) for each in needed if canonicalize_name(each.name) != own)
    return [*dict.fromkeys(filter(is_by_name, packages))]


def _save(draft: Draft, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        if text and not (draft.file(name) and draft.text(name) == text):
            if "--hash=" in text:
                raise InvalidRequest(f"{name} pins hashes; change it with the tool that wrote it")
            draft.put_text(name, text)


def _spelled(wanted: Requirement, version: str | None, old: Requirement | None) -> str:
    """The new requirement as text. It keeps the old one's extras and markers, unless it has its
    own.
    """
    pin = re.match(r"==|~=", str(old.specifier)) if old else None
    versions = f"{pin[0] if pin else '>='}{version}" if version else str(wanted.specifier)
    extras, marker = wanted.extras or (old and old.extras), wanted.marker or (old and old.marker)
    name = (old or wanted).name + (f"[{','.join(sorted(extras))}]" if extras else "")
    return name + versions + (f"; {marker}".replace('"', "'") if marker else "")


def _is_dynamic(document: TOMLDocument) -> bool:
    return "dependencies" in document.get("project", {}).get("dynamic", ())


def _list_for(document: TOMLDocument, group: str) -> list[str]:
    if not re.fullmatch(r"[\w.-]*", group):
        raise InvalidRequest(f"{group!r:.80} is not the name of a group; use one word")
    if group not in lists_in(document):
        table = document.setdefault("dependency-groups" if group else "project", {})
        table[group or "dependencies"] = []
    return lists_in(document)[group]
