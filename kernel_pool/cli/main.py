"""Parses the command line, and turns errors into one line and an exit code."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..errors import InvalidRequest, KernelPoolError
from .terminal import one_line

OK, FAILED, BAD_CALL, PLATFORM_FAILED = 0, 1, 2, 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidRequest(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  (None if it was closed)
    try:
        arguments = _parser().parse_args(argv)
        if arguments.version:
            from importlib.metadata import version

            print(f"kpool {version('kernel-pool')}")
            return OK
        if arguments.command is None:
            raise InvalidRequest("name a command: exec, run, doctor or another of `kpool --help`")
        arguments.argv = list(sys.argv[1:] if argv is None else argv)
        _set_up_logging(getattr(arguments, "verbose", 0))
        # Each command's imports are paid only when it runs.
        return importlib.import_module(f".{arguments.command}", __package__).main(arguments)
    except KernelPoolError as error:
        print(f"kpool: {one_line(str(error))}", file=sys.stderr)
        return BAD_CALL if isinstance(error, InvalidRequest) else PLATFORM_FAILED
    except KeyboardInterrupt:
        print("kpool: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `kpool exec ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk, or no descriptors left
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"kpool: {one_line(str(error))}", file=sys.stderr)
        return PLATFORM_FAILED


def _set_up_logging(verbosity: int) -> None:
    import logging

    class Inert(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return one_line(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Inert("%(relativeCreated)6d ms %(message)s" if verbosity else None))
    log = logging.getLogger("kernel_pool")
    log.handlers[:] = [handler]
    log.setLevel((logging.WARNING, logging.INFO, logging.DEBUG)[min(verbosity, 2)])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kpool",
        description="Run code and notebooks on forked, sandboxed Jupyter kernels.",
        epilog="Exit codes: 0 fine, 1 the code failed, 2 bad call or input, 3 the platform failed.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    execute = command("exec", "run one piece of code in a new sandbox")
    source = execute.add_mutually_exclusive_group(required=True)
    source.add_argument("code", nargs="?", metavar="CODE", help="the code, or - to read it")
    source.add_argument("-f", "--file", help="a file that holds the code")
    execute.add_argument(
        "-l", "--language", metavar="LANG", help="default: by the file's ending, else python"
    )
    execute.add_argument("--stdin", metavar="TEXT", help="what the code reads as its input")
    execute.add_argument("--json", action="store_true", help="print the result as JSON")
    _add_monitoring_flags(execute)
    _add_policy_flags(execute)

    run = command("run", "run notebooks, and folders of them")
    run.add_argument("paths", nargs="+", metavar="PATH")
    run.add_argument(
        "-j",
        "--jobs",
        type=int,
        metavar="N",
        help="at a time (default: the cores; 1 keeps the order)",
    )
    run.add_argument("-k", "--kernel", help="use this kernel, whatever the notebooks name")
    saving = run.add_mutually_exclusive_group()
    saving.add_argument(
        "-o", "--output", metavar="DIR", help="save the notebooks under this folder"
    )
    saving.add_argument("--inplace", action="store_true", help="save each notebook over itself")
    _add_monitoring_flags(run)
    _add_policy_flags(run)

    listing = command("languages", "list the languages and their other names")
    listing.add_argument("--json", action="store_true", help="print the list as JSON")

    doctor = command("doctor", "start each sandbox and kernel, and say what is enforced here")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    _add_monitoring_flags(doctor, audit=False)
    _add_policy_flags(doctor)

    stats = command("stats", "sum up an audit file, and group its failures")
    stats.add_argument("file", metavar="FILE", help="what --audit wrote")
    stats.add_argument("--json", action="store_true", help="print the summary as JSON")

    summary = "build a Docker image with the four kernels and your packages"
    actions = command("image", summary).add_subparsers(metavar="ACTION", required=True)
    build = actions.add_parser("build", help=summary, description=summary, allow_abbrev=False)
    build.add_argument(
        "files", nargs="*", metavar="FILE", help="a requirements file or a pyproject.toml"
    )
    build.add_argument("-t", "--tag", metavar="NAME", help="default: kpool:latest")
    build.add_argument("--base", metavar="IMAGE", help="default: python's slim image")
    return parser


def _add_monitoring_flags(parser: argparse.ArgumentParser, audit: bool = True) -> None:
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="log each session and cell; -vv for more"
    )
    if audit:
        parser.add_argument("--audit", metavar="FILE", help="add a line of JSON for each cell")


def _add_policy_flags(parser: argparse.ArgumentParser) -> None:
    """Their values are checked by `settings`, as those from any other source are."""
    group = parser.add_argument_group("policy", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add("--sandbox", metavar="NAME", help="auto, bubblewrap, process, docker or none")
    add("--timeout", metavar="SECONDS", help="for each cell, or none")
    add("--memory", dest="memory_mb", metavar="MB", help="for each session")
    add("--cpus", metavar="N", help="cores' worth of time for each session")
    add("--processes", metavar="N", help="and threads, for each session")
    add("--disk", dest="disk_mb", metavar="MB", help="the size of the private folders")
    add("--max-output", dest="output_mb", metavar="MB", help="kept for each cell")
    add("--network", action="store_true", help="open the network")
    add("--allow-host", dest="allow_hosts", action="append", metavar="HOST", help="open one host")
    add("--read", action="append", metavar="PATH", help="let the code read this path")
    add("--write", action="append", metavar="PATH", help="let the code change this path")
    add("--workdir", metavar="DIR", help="start in this folder")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass or set a variable")
    add("--python", metavar="PATH", help="an interpreter or environment (default: the active one)")
    add("--with", dest="packages", action="append", metavar="PACKAGE", help="add a package to it")
    add("--image", metavar="NAME", help="run in this Docker image")
    add("--oci-runtime", metavar="NAME", help="Docker's runtime, such as runsc")
    add("--hook", dest="hooks", action="append", metavar="NAME", help="attach a hook")
