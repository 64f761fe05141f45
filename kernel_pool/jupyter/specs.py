"""Our kernelspecs: their names, their files, and their place among Jupyter's."""

import contextlib
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.paths import jupyter_data_dir

from ..errors import InvalidRequest
from ..kernels.languages import BUILT_IN, IPYKERNEL, Language

LOGO = "logo-svg.svg"
_LOOKS = {
    "python": ("Python", "Py", "#3572a5"),
    "deno": ("Deno", "TS", "#2b2f36"),
    "bash": ("Bash", "$_", "#3d8b37"),
    "sql": ("SQL", "SQL", "#b97d00"),
    "ipykernel": ("Python with debugger", "Py", "#7a4fb0"),
}


def name_of(language: Language, group: str | None = None) -> str:
    if group is not None and not re.fullmatch(r"\w[\w.-]{0,63}", group, re.ASCII):
        raise InvalidRequest(f"--name cannot be {group!r}: use letters, digits, '.', '_' and '-'")
    return "-".join(filter(None, ("kpool", group and group.lower(), language.name)))


def spec(language: Language, group: str | None, argv: list[str], pooled: bool) -> dict[str, Any]:
    """The content of a kernel.json. With `pooled`, a Jupyter that has our provisioner does not run
    `argv`, and one that lacks it does not offer the kernel.
    """
    title = _LOOKS[language.name][0] if language in BUILT_IN else language.description
    metadata: dict[str, Any] = {"debugger": language is IPYKERNEL, "kpool": {"format": 1}}
    if pooled:
        metadata["kernel_provisioner"] = {"provisioner_name": "kpool"}
    return {
        "argv": argv,
        "display_name": f"{title} (kpool{f', {group}' if group else ''})",
        "language": language.kernelspec[2],
        "interrupt_mode": "message",  # VS Code would send a signal to every descendant
        "env": {},
        "metadata": metadata,
    }


def logo(language: Language) -> str:
    _, letters, colour = _LOOKS.get(language.name, ("", "k", "#808890"))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 64 64">'
        f'<rect x="2" y="2" width="60" height="60" rx="12" fill="none" stroke="{colour}" '
        f'stroke-width="3"/><rect x="8" y="8" width="48" height="48" rx="7" fill="{colour}"/>'
        '<text x="32" y="39" text-anchor="middle" fill="#fff" '
        f'font-family="sans-serif" font-weight="bold" font-size="20">{letters}</text></svg>'
    )


def folder(prefix: str | None) -> Path:
    """The folder of kernelspecs below `prefix`, or else the user's own."""
    return (
        Path(prefix, "share", "jupyter", "kernels")
        if prefix
        else Path(jupyter_data_dir(), "kernels")
    )


def install(name: str, language: Language, content: dict[str, Any], prefix: str | None) -> Path:
    if (place := folder(prefix) / name).exists() and not _is_ours(place):
        raise InvalidRequest(f"{place} is another program's kernel; choose a --name")
    with tempfile.TemporaryDirectory() as staging:
        (source := Path(staging, name)).mkdir()
        (source / "kernel.json").write_text(json.dumps(content, indent=1) + "\n", "utf-8")
        (source / LOGO).write_text(logo(language), "utf-8")
        try:
            KernelSpecManager().install_kernel_spec(str(source), name, not prefix, prefix=prefix)
        except OSError as error:
            raise InvalidRequest(
                f"cannot write to {place.parent}: {error.strerror}; install it elsewhere"
            ) from None
    return place


def uninstall(group: str | None, prefix: str | None) -> list[Path]:
    places = (folder(prefix) / name_of(language, group) for language in BUILT_IN)
    removed = [place for place in places if _is_ours(place)]
    for place in removed:
        if place.is_symlink():
            place.unlink()
        else:
            shutil.rmtree(place)
    return removed


def installed(prefix: str | None) -> list[str]:
    return sorted(place.name for place in folder(prefix).glob("kpool-*") if _is_ours(place))


def _is_ours(place: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return "kpool" in json.loads((place / "kernel.json").read_bytes())["metadata"]
    return False
