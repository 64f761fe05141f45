"""A shell's state as a script, from which a branch's new shell takes it over."""

from __future__ import annotations

import os
import re
import shlex

# bash keeps these for itself.
_OWN = (
    "BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_REMATCH BASH_SUBSHELL "
    "DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME GROUPS HISTCMD LINENO RANDOM SRANDOM"
)
_FIXED = re.compile(
    rb"^declare -\S+ (BASH_(ARGC|ARGV|LINENO|SOURCE|VERSINFO)|BASHOPTS|SHELLOPTS|E?UID|PPID"
    rb"|PIPESTATUS|_)(=.*)?\n",
    re.MULTILINE,
)

# In this order, so that extglob can parse the functions, and no alias is expanded in them again.
DUMP = f"""
(
    builtin shopt -p; builtin echo 'shopt -u expand_aliases'
    for ((__kpool_n = ${{#DIRSTACK[@]}} - 1; __kpool_n > 0; __kpool_n--)); do
        builtin printf 'builtin pushd -n -- %q >/dev/null\\n' "${{DIRSTACK[__kpool_n]}}"
    done
    ((!$#)) || {{ builtin printf 'builtin set --'; builtin printf ' %q' "$@"; builtin echo; }}
    builtin unset -v {_OWN} "${{!__kpool_@}}"
    builtin declare -p; builtin declare -f; builtin umask -p
)
builtin trap -p; builtin alias -p; builtin set +o; builtin shopt -p expand_aliases
"""
_MOVED = b"[[ ${PWD-} -ef . ]] || PWD=$(builtin pwd -P)\n"


def script(dumped: bytes, temporary_folder: str | None) -> bytes:
    """A read-only branch has a `temporary_folder` of its own."""
    moved = f"export TMPDIR={shlex.quote(temporary_folder)}\n" if temporary_folder else ""
    inherited = (name for name in os.environ if re.fullmatch(r"\w+", name, re.ASCII))
    cleared = f"builtin unset -v {' '.join(inherited)}\n".encode()
    return cleared + _FIXED.sub(b"", dumped) + _MOVED + os.fsencode(moved)
