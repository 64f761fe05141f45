"""`kpool repo`: its actions and flags. It imports little, so that `--help` is quick."""

import argparse

from .projects import NEEDS, actions_of, approval, checks, sandboxes, steps

SUMMARY = "clone, read and change a git repository, and deliver a change as a pull request"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = actions_of(parser)

    add = action("clone", "clone a repository, and run nothing of it")
    add("url", metavar="URL", help="an address or a path")
    add("to", nargs="?", metavar="DIR", help="default: its name")
    add("--branch", metavar="NAME", help="default: the repository's own")
    add("--depth", type=int, metavar="N", help="only so many commits")
    action("describe", "its files, languages, technologies and dependencies")
    add = action("list", "its files")
    add("paths", nargs="*", metavar="PATTERN", help="as in .gitignore")
    action("read", "print a file", _file)
    action("add", "add a file", _file, _content)
    add = action("edit", "replace a file's text, or a part of it", _file, _content)
    add("--old", metavar="TEXT", help="the part to replace, which the file has once")
    add = action("branch", "switch to a branch, making it if need be")
    add("name", nargs="?", metavar="NAME", help="with none, print the current one")
    add = action("diff", "show the changes, with new files")
    add("against", nargs="?", default="HEAD", metavar="REVISION", help="default: HEAD")
    add = action("commit", "commit the changes")
    add("paths", nargs="*", metavar="PATH", help="default: all")
    add("-m", "--message", required=True, metavar="TEXT")
    action("push", "push a branch, never by force", _remote)
    summary = "add or upgrade a Python package, if the tests pass with it"
    add = action("depend", summary, approval, checks, sandboxes)
    add("requirement", metavar="REQUIREMENT", help="a bare name is for its newest version")
    add("--group", metavar="NAME", help="an extra or a dependency group")
    add("--propose", action="store_true", help="only record the modification")
    add = action("pr", "open a pull request for a branch that is pushed", _remote, _request)
    add("--title", required=True, metavar="TEXT")
    add("--body", default="", metavar="TEXT")
    summary = "take a modification through the pipeline to a pull request"
    add = action("deliver", summary, _remote, _request, steps, approval, sandboxes)
    add("number", nargs="?", type=int, metavar="N", help="default: the latest")


def _file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")


def _content(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", metavar="TEXT", help="default: standard input")


def _remote(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--branch", metavar="NAME", help="default: the current one, or a new one")
    parser.add_argument("--remote", default="origin", metavar="NAME", help="default: origin")


def _request(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", metavar="BRANCH", help="the branch to merge into")
    add("--draft", action="store_true", help="open it as a draft")
    add("--github", metavar="OWNER/NAME", help="default: from the remote's address")


def main(arguments: argparse.Namespace) -> int:
    from kernel_pool.sdk import require_extra

    require_extra("extensions", "kpool repo", *NEEDS)
    from . import repo_actions

    return repo_actions.run(arguments)
