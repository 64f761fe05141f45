"""Says in a few lines what sessions under a policy can reach."""

import sys
from collections.abc import Sequence

from ..formats.terminal import one_line
from ..policy import Policy


def reach(policy: Policy, hooks: Sequence[str], folder: str) -> list[str]:
    """`folder` describes where they work, if the policy names no place."""
    files = [f"{policy.workdir} as the working folder" if policy.workdir else folder]
    files += [f"{path}, writable" for path in policy.write]
    files += [f"{path}, read-only" for path in policy.read]
    hosts = ", ".join(policy.allow_hosts)
    time = f"{policy.timeout:g} s for a cell" if policy.timeout else "no time limit"
    rows = {
        "Sandbox": policy.sandbox,
        "Files": "; ".join(files),
        "Network": "all" if policy.network else hosts or "none",
        "Variables": ", ".join(policy.env) or "none",
        "Python": policy.image or policy.python or sys.executable,
        "Packages": ", ".join(policy.packages),
        "Limits": f"{policy.memory_mb:,} MB of memory, {policy.processes} processes, {time}",
        "Hooks": ", ".join(hooks) or "none",
    }
    if policy.sandbox == "none":
        rows |= dict.fromkeys(("Files", "Network"), "all that you can, as there is no sandbox")
    return [f"  {name:10} {one_line(text)}" for name, text in rows.items() if text]
