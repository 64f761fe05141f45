"""Shell commands that destroy a system, run what they download, or run what they are given."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tree_sitter import Node

from kernel_pool import Finding

from ..source import Source, below, finding, part, text
from . import check_text

UNKNOWN = "\0"
"""A placeholder for a part of a word that is known only when the command runs."""
_WRAPPERS = {*"sudo doas env command builtin exec nohup nice time timeout xargs busybox".split()}
_TAKE_A_VALUE = ("-u", "-g", "-n", "-I", "-s", "-k")
_SHELLS = {"sh", "bash", "zsh", "dash", "ksh"}
_INTERPRETERS = {*_SHELLS, "python", "python3", "perl", "ruby", "node"}
_DATABASES = {"psql", "mysql", "sqlite3", "duckdb"}
_VITAL = re.compile(
    r"/*(\*|\.\*)?|(~\w*|/(boot|dev|etc|lib\w*|opt|root|s?bin|srv|var(/lib)?"
    r"|(home|Users)(/[\w.-]+)?|usr(/(s?bin|lib\w*|local|share))?))(/\*)?"
)
_DISK = re.compile(r"/dev/([shv]d|xvd|nvme|mmcblk|disk|mapper/)")
_EXPANSIONS = ("simple_expansion", "expansion")

Problem = tuple[str, Any, str, str]
"""The rule, severity, message and advice."""


@dataclass(frozen=True)
class _Command:
    name: str
    words: list[str]
    nodes: list[Node]

    @property
    def operands(self) -> list[str]:
        return [word for word in self.words if not word.startswith("-")]

    @property
    def evaluates(self) -> bool:
        """Whether the command runs an argument as shell code."""
        return self.name == "eval" or (self.name in _SHELLS and self.has("c", ""))

    def has(self, letters: str, long: str) -> bool:
        short = "".join(word for word in self.words if re.fullmatch(r"-[a-zA-Z]+", word))
        return long in self.words or any(letter in short for letter in letters)


def check(source: Source, _: dict[str, str]) -> Iterator[Finding]:
    for node in source._nodes:
        if node.type == "command" and (command := _command(node)):
            yield from _embedded(source, node, command)
            problem = _deletes(command) or _wrecks(command) or _exposes(command)
            problem = problem or _runs(source, node, command)
        else:
            problem = _redirects(node) if node.type == "file_redirect" else _forks(node)
        if problem:
            yield finding("security", *problem, **source.place(node))


def is_vital(path: str) -> bool:
    """Whether a path is the root, a home or a system folder, or all that one of them holds."""
    return bool(path and _VITAL.fullmatch(posixpath.normpath(path)))


def _word(node: Node | None) -> str:
    """The text of a shell word, without its quotes."""
    if node is None:
        return ""
    if node.type in ("concatenation", "string", "command_name"):
        return "".join(map(_word, node.named_children))
    if node.type in _EXPANSIONS:
        return "~" if text(node).strip("${}") == "HOME" else UNKNOWN
    if node.type == "raw_string":
        return text(node)[1:-1]
    is_plain = node.type in ("word", "string_content", "number")
    return re.sub(r"\\(.)", r"\1", text(node)) if is_plain else UNKNOWN


def _command(node: Node) -> _Command | None:
    """The command that finally runs, past wrappers such as `sudo`."""
    nodes = [*filter(None, [part(node, "name")]), *node.children_by_field_name("argument")]
    words, at = [*map(_word, nodes)], 0
    while at < len(words) and (wrapper := posixpath.basename(words[at])) in _WRAPPERS:
        if wrapper == "command" and {"-v", "-V"} & {*words[at + 1 : at + 2]}:
            return None
        valued = ("-u", "-g") if wrapper == "sudo" else _TAKE_A_VALUE
        at += 1
        while at < len(words) and re.match(r"-|\w+=|\d+[smh]?$", words[at]):
            at += 1 + (words[at] in valued)
    if at >= len(words):
        return None
    return _Command(posixpath.basename(words[at]), words[at + 1 :], nodes[at + 1 :])


def _danger(message: str, advice: str = "remove it") -> Problem:
    return "dangerous-command", "error", message, advice


def _deletes(command: _Command) -> Problem | None:
    is_deep = command.name == "rm" and command.has("rR", "--recursive")
    options = {word for word in command.words if word.startswith("-")}
    finds = command.name == "find" and options - {"-type", "-xdev", "-depth"} == {"-delete"}
    if not (is_deep or finds):
        return None
    if vital := next(filter(is_vital, command.operands), None):
        return _danger(f"`{command.name}` would delete all of {vital}", "name what is to go")
    for word, node in zip(command.words, command.nodes, strict=True):
        rest, is_guarded = word.replace(UNKNOWN, ""), ":?" in text(node) or ":-" in text(node)
        if word[:1] == UNKNOWN and is_vital(rest) and not is_guarded:
            message = f"if the variable is empty, this deletes all of {rest}"
            return "dangerous-command", "warning", message, "write ${name:?}"
    return None


def _wrecks(command: _Command) -> Problem | None:
    name, words = command.name, command.words
    targets = [w[3:] for w in words if w.startswith("of=")] if name == "dd" else command.operands
    writes = name in ("dd", "wipefs", "shred", "tee") or name.startswith("mkfs")
    if writes and any(map(_DISK.match, targets)):
        return _danger(f"`{name}` would overwrite a disk")
    if name in ("shutdown", "reboot", "halt", "poweroff"):
        return _danger(f"`{name}` would stop the machine")
    if name == "kill" and words[1:] and words[-1] == "-1":
        return _danger("it would end every process", "name the process")
    vital = next(filter(is_vital, command.operands), None)
    if name in ("chmod", "chown") and command.has("R", "--recursive") and vital:
        return _danger(f"`{name}` would change all of {vital}", "name what is to change")
    return None


def _exposes(command: _Command) -> Problem | None:
    name, words = command.name, command.words
    if name == "chmod" and {"777", "0777", "a+rwx", "666", "o+w"} & {*words}:
        return "world-writable", "warning", "anybody could change these files", "grant less"
    if name in ("nc", "ncat", "netcat") and command.has("e", "--exec"):
        return _danger("it would hand a program to whoever is at the other end")
    if (name == "curl" and command.has("k", "--insecure")) or "--no-check-certificate" in words:
        return "unverified-tls", "warning", "it does not check the certificate", "remove the flag"
    return None


def _runs(source: Source, node: Node, command: _Command) -> Problem | None:
    if command.evaluates or command.name in (*_INTERPRETERS, "source", "."):
        script = [n for w, n in zip(command.words, command.nodes, strict=True) if w[:1] != "-"]
        script = script if command.name == "eval" else script[:1]
        inline = "c" if command.name in _SHELLS else "cme"
        reads = not script or "-s" in command.words or "-" in command.words
        feeds = _piped_into(node) if reads and not command.has(inline, "") else script
        if any(_downloads(each) for each in feeds):
            message = "it runs whatever the server sends"
            return "download-and-run", "error", message, "save it, and check its hash first"
        if command.evaluates and (read := {name for each in script for name in _variables(each)}):
            severity = "warning" if read <= _written_out(source) else "error"
            message = f"`{command.name}` runs a variable's text as code"
            return "shell-injection", severity, message, 'pass it as an argument, as "$1"'
    return None


def _piped_into(node: Node) -> list[Node]:
    pipeline = node.parent
    stages = pipeline.named_children if pipeline and pipeline.type == "pipeline" else []
    return [stage for stage in stages if stage.end_byte <= node.start_byte]


def _downloads(node: Node) -> bool:
    commands = (_command(each) for each in below(node) if each.type == "command")
    return any(each and each.name in ("curl", "wget") for each in commands)


def _variables(node: Node) -> list[str]:
    """The variables in a word. Those in `$(...)` are left out: `eval "$(tool init)"` is usual."""
    if node.type in ("concatenation", "string"):
        return [name for each in node.named_children for name in _variables(each)]
    return re.findall(r"[\w@*]+", text(node))[:1] if node.type in _EXPANSIONS else []


def _written_out(source: Source) -> set[str]:
    """The variables that the script sets, and never from an argument or a program's output."""
    assignments = [each for each in source._nodes if each.type == "variable_assignment"]
    foreign = (each for each in assignments if re.search(r"\$\{?[\d@*(]|`", text(each)))
    return {text(part(e, "name")) for e in assignments} - {text(part(e, "name")) for e in foreign}


def _embedded(source: Source, node: Node, command: _Command) -> Iterator[Finding]:
    if command.evaluates:
        language = "bash"
        texts = [" ".join(command.words)] if command.name == "eval" else command.operands[:1]
    elif command.name in _DATABASES:
        language, texts = "sql", _queries(node, command)
        if any(re.search(f"'[^']*{UNKNOWN}", each) for each in texts):
            about = "a variable is put into the query as text", "pass it as a parameter"
            yield finding("security", "sql-injection", "warning", *about, **source.place(node))
    else:
        return
    for each in texts:
        code = each.replace(UNKNOWN, "${_}" if language == "bash" else "x")
        yield from check_text(code, language, source, source.place(node))


def _queries(node: Node, command: _Command) -> list[str]:
    """The queries that a database's client gets as arguments or on its input."""
    whole = node.parent if node.parent and node.parent.type == "redirected_statement" else node
    words = [re.sub(r"^--\w+=", "", word) for word in command.words]
    for each in below(whole):
        if each.type == "heredoc_body":
            words.append(text(each))
        elif each.type == "herestring_redirect":
            words += map(_word, each.named_children)
    for stage in filter(None, map(_command, _piped_into(node))):
        words += stage.operands if stage.name in ("echo", "printf") else ()
    return [word for word in words if " " in word]


def _redirects(node: Node) -> Problem | None:
    target = _word(part(node, "destination"))
    if _DISK.match(target) and ">" in text(node):
        return _danger("it would overwrite a disk")
    statement = node.parent and part(node.parent, "body")
    command = _command(statement) if statement and statement.type == "command" else None
    if target.startswith(("/dev/tcp/", "/dev/udp/")) and command and "-i" in command.words:
        return _danger("it would hand a shell to whoever is at the other end")
    return None


def _forks(node: Node) -> Problem | None:
    if node.type != "function_definition":
        return None
    name = text(part(node, "name"))
    for pipeline in (each for each in below(node) if each.type == "pipeline"):
        if [text(stage) for stage in pipeline.named_children].count(name) > 1:
            return _danger("this function starts copies of itself without end")
    return None
