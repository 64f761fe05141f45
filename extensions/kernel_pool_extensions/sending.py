"""Runs a module from an `inside/` folder in a Python kernel, where it leaves no name behind."""

import functools
from pathlib import Path

from kernel_pool import AsyncSession, sdk
from kernel_pool.runner import probes

_SECONDS = 30


@functools.cache
def source_of(module: str) -> str:
    """`module` is its path below this package, such as `asking/inside/inventory`."""
    return (Path(__file__).parent / f"{module}.py").read_text(encoding="utf-8")


def cell_of(module: str, statements: str) -> str:
    """The statements see the module's names, and `json`."""
    text = f"{source_of(module)}\nimport json\n{statements}"
    return f"exec(compile({text!r}, '<kpool>', 'exec'), {{'__name__': 'kpool'}})"


async def installed(session: AsyncSession, module: str) -> str:
    """An expression for the module, which now stays in the kernel and in its forks."""
    name = f"_kpool_{module.rpartition('/')[2]}"
    made = (
        f"__import__('sys').modules.setdefault({name!r}, __import__('types').ModuleType({name!r}))"
    )
    await probes.tell(
        session, f"exec(compile({source_of(module)!r}, '<kpool>', 'exec'), vars({made}))"
    )
    return f"__import__({name!r})"


async def printed(session: AsyncSession, code: str) -> str:
    """By code of ours, in any language. It has passed the hooks that mask secrets."""
    return (await sdk.run_hidden(session, code, timeout=_SECONDS)).stdout


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]
