"""The built-in commands, and the flags of each."""

import argparse
from collections.abc import Callable
from typing import Any

VALUE_MARK = "\0"
"""The parser puts this before a parameter's value, so that a leading dash makes it no flag."""


def unmarked(word: str) -> str:
    return word.removeprefix(VALUE_MARK)


_PAIR: dict[str, Any] = {"nargs": 2, "metavar": ("NAME", "VALUE"), "type": unmarked}


def _add_exec_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("code", nargs="?", metavar="CODE", help="the code, or - to read it")
    source.add_argument("-f", "--file", help="a file that holds the code")
    add = parser.add_argument
    add("-l", "--language", metavar="LANG", help="default: by the file's ending, else python")
    add("--stdin", metavar="TEXT", help="what the code reads as its input")
    add("--json", action="store_true", help="print the result as JSON")
    add_monitoring_flags(parser)
    add_policy_flags(parser)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH")
    add = parser.add_argument_group("which notebooks, and how many at once").add_argument
    add("-j", "--jobs", type=int, metavar="N", help="default: the cores; 1 keeps the order")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="as in .gitignore")
    add("--scheduler", metavar="ADDRESS", help="run them on the workers of this Dask scheduler")
    add("--shard", metavar="I/N", help="run the Ith of N parts")
    add("--share", action="store_true", help="run the cells above a matrix's parameters once")
    add("--separate", dest="share", action="store_false", help="run all cells each time (default)")
    add("-x", "--fail-fast", action="store_true", help="stop at the first that fails")
    group = parser.add_argument_group("results")
    add = group.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="DIR", help="save the notebooks under this folder")
    add("--inplace", action="store_true", help="save each notebook over itself")
    group.add_argument("--junit", metavar="FILE", help="write JUnit XML")
    group.add_argument("--report", metavar="FILE", help="write an HTML page")
    group.add_argument("--json", action="store_true", help="print the results as JSON")
    group.add_argument(
        "--coverage", action="store_true", help="write .coverage for the project's modules"
    )
    group.add_argument(
        "--watch", action="store_true", help="run again at each save, from the first affected cell"
    )
    add = parser.add_argument_group("finding out why a run failed").add_argument
    add("--show-locals", action="store_true", help="print the failing frames' variables")
    add("--pdb", action="store_true", help="open the debugger in the failed kernel")
    add("--until", metavar="CELL", help="stop after this cell: a number, an id or a tag")
    add("--skip-tag", action="append", default=[], metavar="TAG", help="leave out these cells")
    add_notebook_flags(parser)


def add_notebook_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("parameters").add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("-p", "--parameter", **_PAIR, **many, help="typed like its default")
    add("-f", "--parameters-file", metavar="FILE", **many, help="YAML or JSON")
    add("--matrix", metavar="NAME=A,B", **many, help="run every combination")
    add("--secret", metavar="NAME", **many, help="pass this variable, and hide its value")
    add = parser.add_argument_group("what passes").add_argument
    add("-k", "--kernel", help="use this kernel, whatever the notebooks name")
    add("--strict", action="store_true", help="fail on warnings, such as a failed shell command")
    add("--allow-errors", action="store_true", help="let any cell raise")
    add(
        "--expect-saved-errors", action="store_true", help="let a cell raise what it was saved with"
    )
    add("--check-outputs", action="store_true", help="compare with the saved outputs")
    add("--sanitize-with", metavar="FILE", **many, help="nbval's rules for that comparison")
    add("--notebook-timeout", type=float, metavar="SECONDS", help="for all of a notebook's cells")
    add("--cache", action="store_true", help="skip those whose last pass still holds")
    add("--cache-dir", metavar="DIR", help="the same, with the cache in this folder")
    add_monitoring_flags(parser)
    add_policy_flags(parser, project=True)


def _add_papermill_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    switch = argparse.BooleanOptionalAction
    add("input_path", nargs="?", metavar="IN", help="a notebook, or - to read it")
    add("output_path", nargs="?", metavar="OUT", help="where to save it, or - to print it")
    add("-p", "--parameters", **_PAIR, **many, help="a number, True, False, None or else text")
    add("-r", "--parameters_raw", **_PAIR, **many, help="always text")
    add("-f", "--parameters_file", metavar="FILE", **many, help="YAML or JSON")
    add("-y", "--parameters_yaml", metavar="YAML", **many)
    add("-b", "--parameters_base64", metavar="BASE64", **many, help="of YAML")
    for name in ("input-path", "output-path", "paths"):
        add(f"--inject-{name}", action="store_true", help="as PAPERMILL_*_PATH")
    add("--help-notebook", action="store_true", help="list its parameters")
    add("--prepare-only", action="store_true", help="inject the parameters, and run nothing")
    add("--prepare-execute", dest="prepare_only", action="store_false", help=argparse.SUPPRESS)
    add("-k", "--kernel", help="use this kernel, whatever the notebook names")
    add("-l", "--language", help="write the parameters in this language")
    add("--engine", help="only nbclient")
    add("--cwd", metavar="DIR", help="start here (default: the current folder)")
    add("--execution-timeout", type=float, metavar="SECONDS", help="for each cell")
    add("--start-timeout", "--start_timeout", type=float, metavar="SECONDS")
    add("--request-save-on-cell-execute", action=switch, default=True, help="save as it goes")
    add("--autosave-cell-every", type=float, default=30, metavar="SECONDS", help="0 for never")
    add("--report-mode", action=switch, default=False, help="hide the code")
    add("--progress-bar", action=switch, help="on a terminal")
    add("--log-output", action=switch, default=False, help="show the cells' text")
    add("--stdout-file", metavar="FILE")
    add("--stderr-file", metavar="FILE")
    add("--log-level", choices=("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    add("--version", action="store_true", default=argparse.SUPPRESS, help="print the version")
    add_monitoring_flags(parser)
    add_policy_flags(parser, project=True)


def _add_install_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    which = "default: python, deno, bash and sql; ipykernel has the debugger"
    add("-l", "--language", action="append", metavar="LANG", help=which)
    _add_place_flags(parser)
    add("--standalone", action="store_true", help="for a Jupyter in another environment")
    _add_session_flags(parser)


def _add_place_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", help="of this set of kernels, as in kpool-NAME-python")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--sys-prefix", action="store_true", help="in this environment, not for this user")
    add("--prefix", metavar="DIR", help="in the environment at this folder")


def _add_kernel_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--f", dest="file", required=True, help="the connection file")
    parser.add_argument("-l", "--language", metavar="LANG", default="python")
    _add_session_flags(parser)


def _add_session_flags(parser: argparse.ArgumentParser) -> None:
    _add_preload_flag(parser)
    add_monitoring_flags(parser)
    add_policy_flags(parser, project=True)


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    _add_server_flags(parser, port="default: 8877; 0 takes a free one", idle="3600")


def _add_mcp_flags(parser: argparse.ArgumentParser) -> None:
    _add_server_flags(parser, port="also run the gateway, so that people can attach", idle="none")


def _add_server_flags(parser: argparse.ArgumentParser, port: str, idle: str) -> None:
    add = parser.add_argument_group("gateway").add_argument
    add("--port", type=int, metavar="N", help=port)
    add("--token", help="default: KPOOL_TOKEN, else a new one")
    add("--origin", action="append", default=[], metavar="URL", help="that a proxy serves it at")
    add("--max-request", type=float, default=32, metavar="MB", help="default: 32")
    add("--drain", type=float, default=30, metavar="SECONDS", help="for cells at SIGTERM: 30")
    group = parser.add_argument_group("sessions")
    add = group.add_argument
    add("--max-sessions", type=int, default=128, metavar="N", help="default: 128")
    add("--idle-timeout", default=idle, metavar="SECONDS", help=f"then it is closed: {idle}")
    add("--undo", type=int, default=0, metavar="N", help="cells that a session can undo: 0")
    add("--warm", type=int, default=1, metavar="N", help="kernels kept ready: 1")
    _add_preload_flag(group)
    add("--allow-packages", action="store_true", help="let clients add packages from your index")
    add_monitoring_flags(parser)
    add_policy_flags(parser)


def _add_languages_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def _add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_monitoring_flags(parser, audit=False)
    add_policy_flags(parser)


def _add_stats_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="what --audit wrote")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def _add_image_flags(parser: argparse.ArgumentParser) -> None:
    actions, summary = parser.add_subparsers(metavar="ACTION", required=True), parser.description
    build = actions.add_parser("build", help=summary, description=summary, allow_abbrev=False)
    add = build.add_argument
    add("files", nargs="*", metavar="FILE", help="a requirements file or a pyproject.toml")
    add("-t", "--tag", metavar="NAME", help="default: kpool:latest")
    add("--base", metavar="IMAGE", help="default: python's slim image")


def _add_preload_flag(parser: Any) -> None:
    parser.add_argument(
        "--preload", action="append", default=[], metavar="MODULE", help="import it ahead"
    )


def add_monitoring_flags(parser: argparse.ArgumentParser, audit: bool = True) -> None:
    """Add `--verbose` and, with `audit`, `--audit` to a command."""
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="log each session and cell; -vv for more"
    )
    if audit:
        parser.add_argument("--audit", metavar="FILE", help="add a line of JSON for each cell")


def add_policy_flags(
    parser: argparse.ArgumentParser, project: bool = False, writes: bool = True
) -> None:
    """Add the flags of a policy to a command. `load_settings` reads and checks their values.

    `project` adds `--read-only`. `writes=False` leaves out `--write`, for a command that drops all
    that its code writes.
    """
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
    if writes:
        add("--write", action="append", metavar="PATH", help="let the code change this path")
    if project:
        add("--read-only", action="store_true", default=False, help="the project is not writable")
    add("--workdir", metavar="DIR", help="start in this folder")
    add("--env", action="append", metavar="NAME[=VALUE]", help="pass or set a variable")
    add(
        "--unset",
        action="append",
        metavar="NAME",
        help="confirm that the cells are not to have this variable",
    )
    add("--python", metavar="PATH", help="an interpreter or environment (default: the active one)")
    add("--with", dest="packages", action="append", metavar="PACKAGE", help="add a package to it")
    add("--image", metavar="NAME", help="run in this Docker image")
    add("--oci-runtime", metavar="NAME", help="Docker's runtime, such as runsc")
    add("--hook", dest="hooks", action="append", metavar="NAME", help="attach a hook")


COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "exec": ("run one piece of code in a new sandbox", _add_exec_flags),
    "run": ("run notebooks, and folders of them", _add_run_flags),
    "papermill": ("run one notebook, with papermill's arguments", _add_papermill_flags),
    "install": ("register sandboxed kernels with Jupyter", _add_install_flags),
    "uninstall": ("remove the kernels that `kpool install` registered", _add_place_flags),
    "kernel": ("be one Jupyter kernel; this is what a kernelspec runs", _add_kernel_flags),
    "serve": ("serve kernels over HTTP, to Jupyter, programs and agents", _add_serve_flags),
    "mcp": ("serve agents by the Model Context Protocol, on the standard streams", _add_mcp_flags),
    "languages": ("list the languages and their other names", _add_languages_flags),
    "doctor": ("start each sandbox and kernel, and say what is enforced here", _add_doctor_flags),
    "stats": ("sum up an audit file, and group its failures", _add_stats_flags),
    "image": ("build a Docker image with the four kernels and your packages", _add_image_flags),
}
"""Each command's summary, and the function that adds its flags."""
