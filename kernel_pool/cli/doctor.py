"""`kpool doctor`: starts each sandbox and kernel, and says what is enforced here."""

import argparse
import asyncio
import json
import logging
import platform
import socket
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..errors import KernelPoolError, SandboxUnavailable
from ..formats.terminal import one_line
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..project import settings
from ..sandboxes import cgroups, choice, gaps
from .main import OK, PLATFORM_FAILED

_CELLS = {"python": "print(42)", "deno": "console.log(42)", "bash": "echo 42", "sql": "SELECT 42"}
_PROBE = """
import os, socket
def succeeds(action):
    try: action()
    except OSError: return False
    return True
tried = {{"files": lambda: open({canary!r}).close(),
    "network": lambda: socket.create_connection(("127.0.0.1", {port}), 2).close()}}
[name for name, action in tried.items() if succeeds(action)]
"""


@dataclass
class Examined:
    name: str
    problem: str | None = None
    """Why the sandbox does not start."""
    kernels: dict[str, float | str] = field(default_factory=dict)
    """For each language, the seconds to its first result, or what went wrong."""
    unenforced: list[str] = field(default_factory=list)
    remedies: dict[str, list[str]] = field(default_factory=dict)
    """Each remedy, with the gaps that it closes."""


def main(arguments: argparse.Namespace) -> int:
    chosen_settings = settings.load_settings(arguments, settings.find_project(Path.cwd()))
    policy = chosen_settings.policy(cpus=1, timeout=120)
    tried = choice.candidates(policy)
    names = _sandboxes_to_examine(policy)
    if not arguments.verbose:  # the report says it all
        logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    found = [asyncio.run(_examine(policy.model_copy(update={"sandbox": n}))) for n in names]
    chosen = next((each for each in found if each.name in tried and not each.problem), None)
    host = f"{platform.system()} {platform.release()}, {platform.machine()}"
    if arguments.json:
        summary = {"host": host, "cgroups": cgroups.describe(), "chosen": chosen and chosen.name}
        print(json.dumps({**summary, "sandboxes": [asdict(each) for each in found]}, indent=2))
    else:
        print(f"{host}; cgroups {cgroups.describe()}\n")
        _print_table(found)
        _print_remedies(found)
        print(f"\nCells run in {chosen.name}." if chosen else "\nNo cell can run here.")
    working = chosen and all(isinstance(outcome, float) for outcome in chosen.kernels.values())
    return OK if working else PLATFORM_FAILED


def _sandboxes_to_examine(policy: Policy) -> list[str]:
    """Every sandbox that this system could have, unless the policy asks for one kind."""
    if policy.sandbox == "auto" and not (policy.image or policy.oci_runtime):
        names = [name for name in choice.names() if name != "none"]
    else:
        names = choice.candidates(policy)
    return [name for name in names if sys.platform == "linux" or name == "docker"]


async def _examine(policy: Policy) -> Examined:
    examined = Examined(policy.sandbox)
    open_now: list[str] = []
    async with AsyncPool(policy, warm=0) as pool:
        for language, code in _CELLS.items():
            began = time.perf_counter()
            try:
                async with pool.session(language) as session:
                    result = await session.run(code)
                    seconds = round(time.perf_counter() - began, 2)
            except SandboxUnavailable as error:
                examined.problem = error.refusals.get(policy.sandbox, str(error))
                examined.remedies[gaps.to_start(policy.sandbox, examined.problem)] = []
                return examined
            except KernelPoolError as error:
                examined.kernels[language] = str(error)
                continue
            answered = "42" in result.stdout + (result.text or "")
            examined.kernels[language] = seconds if answered else result.message or "no answer"
            open_now += result.sandbox.unenforced
        open_now += await _probe(pool)
    examined.unenforced = list(dict.fromkeys(open_now))
    for gap in examined.unenforced:
        examined.remedies.setdefault(gaps.to_close(gap, policy.sandbox), []).append(gap)
    return examined


async def _probe(pool: AsyncPool) -> list[str]:
    """Check that a cell cannot reach a test file and port, and find gaps that grants open."""
    found: list[str] = []
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        canary, project = Path(folder, "canary"), Path(folder, "project")
        canary.touch()
        (project / ".git").mkdir(parents=True)
        code = _PROBE.format(canary=str(canary), port=server.getsockname()[1])
        for grants in ({"workdir": project}, {"allow_hosts": ("kpool.invalid",)}):
            policy = pool.policy.model_copy(
                update={"network": False, "read": (), "write": (), **grants}
            )
            try:
                async with pool.session(policy=policy) as session:
                    result = await session.run(code)
            except KernelPoolError:  # such as a remote engine, which mounts nothing
                continue
            found += result.sandbox.unenforced
            found += [gap for gap in ("files", "network") if gap in (result.value or ())]
    return found


def _print_table(found: list[Examined]) -> None:
    def kernel(each: Examined, language: str) -> str:
        outcome = each.kernels[language]
        return f"{outcome:.1f} s" if isinstance(outcome, float) else "FAILS"

    def enforced(each: Examined, topic: str) -> str:
        open_now = [gap for gap in each.unenforced if gap in gaps.GAPS]
        if not (weakened := {gap for gap in open_now if gaps.GAPS[gap].weakens == topic}):
            return "yes"
        return "NO" if weakened & {"files", "network", "host_processes", "privileges"} else "weaker"

    rows = [["", *(each.name for each in found)]]
    rows.append(["Starts", *("NO" if each.problem else "yes" for each in found)])
    for label in _CELLS:
        rows.append([label, *("-" if e.problem else kernel(e, label) for e in found)])
    for label in dict.fromkeys(gap.weakens for gap in gaps.GAPS.values()):
        rows.append([label, *("-" if e.problem else enforced(e, label) for e in found)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_remedies(found: list[Examined]) -> None:
    for each in found:
        lines = [each.problem] if each.problem else []
        lines += [f"{name}: {why}" for name, why in each.kernels.items() if isinstance(why, str)]
        if lines or each.remedies:
            print(f"\n{each.name}")
        for line in lines:
            print(f"  {one_line(line)}")
        for remedy, closed in each.remedies.items():
            for gap in closed:
                print(f"  {gap}" + (f": {gaps.GAPS[gap].meaning}" if gap in gaps.GAPS else ""))
            print("  -> " + remedy.replace("\n", "\n       "))
