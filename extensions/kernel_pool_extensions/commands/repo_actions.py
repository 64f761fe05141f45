"""What each action of `kpool repo` does."""

import argparse
import sys
from typing import Any

from .. import texts, worktree
from ..changes.workspace import NotApplied
from ..repos.git import split_credential
from ..repos.github import PullRequest
from ..repos.repository import Repository, folder_for
from . import pipeline, printing
from .projects import about, applied, path_of, pool_for, refusal, terms_of

Shown = tuple[Any, object]
"""An action's result, as JSON data and as text."""


def run(arguments: argparse.Namespace) -> int:
    action = arguments.action
    if action == "clone":
        to = path_of(arguments, arguments.to or folder_for(split_credential(arguments.url)[0]))
        made = Repository.clone(arguments.url, to, branch=arguments.branch, depth=arguments.depth)
        printing.either(arguments.json, {"root": str(made.root)}, f"Cloned into {made.root}")
        return 0
    repo = Repository(arguments.project or ".")
    if action in ("depend", "deliver"):
        with pool_for(arguments, repo.root) as pool:
            work = _depend if action == "depend" else _deliver
            return work(arguments, Repository(repo.root, pool=pool))
    if action in ("read", "diff"):
        is_file = action == "read"
        text = (
            repo.read(path_of(arguments, arguments.file))
            if is_file
            else repo.diff(arguments.against)
        )
        if arguments.json:
            printing.document({"text" if is_file else "diff": text})
        else:
            printing.exactly(text)
    else:
        printing.either(arguments.json, *_plain(arguments, repo))
    return 0


def _plain(arguments: argparse.Namespace, repo: Repository) -> Shown:
    match arguments.action:
        case "describe":
            return (found := repo.describe()), found
        case "list":
            return {"files": (names := repo.files(*arguments.paths))}, "\n".join(names)
        case "branch":
            return {"branch": (name := repo.branch(arguments.name))}, name or "no branch"
        case "commit":
            commit = repo.commit(
                arguments.message, [path_of(arguments, e) for e in arguments.paths]
            )
            return {"commit": commit}, f"Committed {commit[:10]}"
        case "push":
            name = repo.push(arguments.branch, arguments.remote)
            return {"branch": name}, f"Pushed {name} to {arguments.remote}"
        case "pr":
            opened = repo.pull_request(arguments.title, arguments.body, **_request(arguments))
            return opened, _opened(opened)
    return _written(arguments, repo)


def _written(arguments: argparse.Namespace, repo: Repository) -> Shown:
    path, text = path_of(arguments, arguments.file), arguments.text
    content = sys.stdin.buffer.read(worktree.MAX_SIZE + 1) if text is None else text
    if arguments.action == "add":
        repo.add(path, content)
    else:
        text = content if isinstance(content, str) else texts.Saved.of(content, "the input").text
        repo.edit(path, text, old=arguments.old)
    name = worktree.name_in(repo.root, path)
    return {"file": name}, f"Saved {name}; `kpool evolve rollback` undoes it."


def _request(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        each: getattr(arguments, each) for each in ("branch", "base", "draft", "remote", "github")
    }


def _opened(found: PullRequest) -> str:
    state = "is open" if found.created else "was open already"
    return f"Pull request {found.number} {state}: {found.url}"


def _depend(arguments: argparse.Namespace, repo: Repository) -> int:
    found = repo.depend(
        arguments.requirement, group=arguments.group, **terms_of(arguments, repo.root)
    )
    result, said = {"applied": False}, f"Modification {found.id} is recorded, and not applied."
    if not arguments.propose:
        result, said = applied(repo.workspace, found, printing.approval(arguments.yes, "Apply it?"))
    printing.either(
        arguments.json, about(found) | result, f"{found.description}\n{found.diff}{said}"
    )
    return int(not (result["applied"] or arguments.propose))


def _deliver(arguments: argparse.Namespace, repo: Repository) -> int:
    from ..delivery.delivering import deliver

    try:
        done = deliver(
            repo,
            arguments.number,
            **_request(arguments),
            only=arguments.step,
            approve=printing.approval(arguments.yes, "Go on?"),
            dry_run=arguments.dry_run,
            on_step=lambda step: pipeline.show(step, arguments.json),
        )
    except NotApplied as error:
        result = {"ok": False, "verdict": error.verdict, "message": str(error)}
        printing.either(arguments.json, result, refusal(error))
        return 1
    end = _opened(done.pull_request) if done.pull_request else f"{done.branch} was not made."
    printing.either(arguments.json, done, f"{pipeline.ending(done.pipeline)}\n{end}")
    return int(not done.ok)
