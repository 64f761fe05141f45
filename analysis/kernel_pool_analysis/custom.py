"""The rules that other packages add through the entry points `kernel_pool.rules`."""

import functools
from collections.abc import Callable, Iterable

from kernel_pool import Finding, InvalidRequest
from kernel_pool.sdk import load_plugin, plugin_names

from .source import Source, finding

GROUP = "kernel_pool.rules"

Rule = Callable[[Source], Iterable[Finding] | None]


@functools.cache
def _installed() -> dict[str, Rule | InvalidRequest]:
    found: dict[str, Rule | InvalidRequest] = {}
    for name in sorted(plugin_names(GROUP)):
        try:
            found[name] = load_plugin(GROUP, name, "rule")
        except InvalidRequest as error:
            found[name] = error
    return found


def check(source: Source) -> list[Finding]:
    """In the source's own places. A rule that breaks is reported as a tool that does is."""
    found = []
    for name, rule in _installed().items():
        if isinstance(rule, InvalidRequest):
            found.append(finding("tool", "tool-failed", "error", str(rule)))
        elif source.language != "python" or source.tree:
            try:
                found += [_checked(each) for each in rule(source) or ()]
            except Exception as error:
                message = f"the rule {name!r} raised {error!r:.200}; mend or uninstall it"
                found.append(finding("tool", "tool-failed", "error", message))
    return found


def _checked(item: object) -> Finding:
    if not isinstance(item, Finding):
        raise TypeError(f"it gave a {type(item).__name__}, not a Finding")
    return item if item.category else item.model_copy(update={"category": "custom"})
