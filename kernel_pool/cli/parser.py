"""Parses a command line. It imports little, so that `--help` is quick."""

import argparse
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .. import plugins
from ..errors import InvalidRequest
from ..formats.terminal import one_line
from .flags import COMMANDS, VALUE_MARK, add_notebook_flags, unmarked

_TAKE_A_PAIR = ("-p", "--parameter", "--parameters", "-r", "--parameters_raw")
# What Jupyter's clients add to a Python kernel's argv.
_FOR_IPYKERNEL = re.compile(r"--[A-Z]\w*\.\w")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidRequest(f"{message}; see `{self.prog} --help`")


def parse(words: Sequence[str]) -> argparse.Namespace:
    has_pairs = bool(words) and words[0] in ("run", "papermill")
    given = _with_values_marked(words) if has_pairs else words
    arguments, rest = _parser(words).parse_known_args(given)
    # argparse takes only the first run of paths, where click takes them between flags too.
    after: list[str] = []
    if "--" in rest and hasattr(arguments, "paths"):
        rest, after = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    for word in map(unmarked, rest):
        if not word.startswith("-") and hasattr(arguments, "paths"):
            arguments.paths.append(word)
            continue
        if arguments.command == "kernel" and _FOR_IPYKERNEL.match(word):
            continue
        free = [
            name for name in ("input_path", "output_path") if getattr(arguments, name, "") is None
        ]
        if (word.startswith("-") and word != "-") or not free:
            command = f"kpool {arguments.command or ''}".strip()
            raise InvalidRequest(f"`{command}` has no argument {word}; see `{command} --help`")
        setattr(arguments, free[0], word)
    if after:
        arguments.paths += after
    return arguments


def parse_for_pytest(words: Sequence[str]) -> argparse.Namespace:
    """Parse those flags of `kpool run` for which pytest has none of its own."""
    parser = _Parser(prog="kpool run", add_help=False, allow_abbrev=False)
    add_notebook_flags(parser)
    return parser.parse_args(_with_values_marked(words))


def _with_values_marked(words: Sequence[str]) -> list[str]:
    marked = list(words)
    for index in range(len(marked) - 2):  # a value has its mark by the time that this reaches it
        if marked[index] == "--":
            break
        if marked[index] in _TAKE_A_PAIR:
            marked[index + 2] = VALUE_MARK + marked[index + 2]
    return marked


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kpool",
        description="Run code and notebooks on forked, sandboxed Jupyter kernels.",
        epilog="Exit codes: 0 fine, 1 the code failed, 2 bad call or input, 3 the platform failed.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    named = next((word for word in words if not word.startswith("-")), None)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    # Adding every command's flags takes long, so that is done only when there are no words at all.
    for name, (summary, add_flags) in COMMANDS.items():
        added = command(name, summary)
        if name == named or not words:
            add_flags(added)
    if named in COMMANDS or "--version" in words:
        return parser
    if words and not named:
        for name, summary in _offered_summaries().items():
            command(name, summary)
        return parser
    for name, offered in _offered_commands(named):
        offered.add_arguments(added := command(name, offered.SUMMARY))
        added.set_defaults(main=offered.main)
    return parser


def _offered_commands(named: str | None) -> Iterator[tuple[str, Any]]:
    """The commands of other packages, or just the named one. A broken one raises only if named."""
    names = sorted(plugins.names(plugins.COMMANDS).difference(COMMANDS))
    for name in [named] if named and named in names else names:
        try:
            yield name, plugins.load(plugins.COMMANDS, name, "command")
        except InvalidRequest:
            if name == named:
                raise


def _offered_summaries() -> dict[str, str]:
    """The lines that `kpool --help` shows for the commands of other packages.

    They are kept in the cache, since importing `importlib.metadata` takes half as long again as all
    the rest of `--help`. Only this text is kept there: no code is ever found through it.
    """
    import json

    from .. import machine
    from ..formats import safe_files

    stamp, path = plugins.installed_stamp(), None
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        path = machine.cache_folder() / "commands.json"
        kept = dict(json.loads(safe_files.read(path))[stamp])
        return {one_line(name): one_line(kept[name]) for name in kept if name not in COMMANDS}
    summaries = {name: offered.SUMMARY for name, offered in _offered_commands(None)}
    if path:
        with contextlib.suppress(OSError):
            safe_files.replace(path, json.dumps({stamp: summaries}).encode())
    return summaries
