# Read by the bash kernel's shell before its first cell. A cell is a sourced file.

shopt -s expand_aliases
# Each command of the cell that fails goes in a file, which a subshell can reach too, as LINE:STATUS.
trap '{ __kpool_note $? $LINENO; } 2>/dev/null' ERR
# shellcheck disable=SC2154  # the kernel sets __kpool_cell
__kpool_note() {
    [[ ${BASH_SOURCE[-1]} == "$__kpool_cell" ]] || return 0
    __kpool_line=$2
    ((${#BASH_SOURCE[@]} < 3)) || __kpool_line=${BASH_LINENO[-2]} # where the cell calls it
    ((++__kpool_failures > 50)) || builtin echo "$__kpool_line:$1" >> "$__kpool_cell.failed" || :
}

# As a cell ends, note its options and turn two off: `set -e` would take the status of `source` for
# a failure, and `set -x` would trace our commands.
__kpool_leave='__kpool_options=${__kpool_options:-$-}; set +ex'
trap '{ [[ ${BASH_SOURCE[0]-} ]] || eval "$__kpool_leave"; } 2>/dev/null' RETURN

# On an interrupt, return from each function and from the cell, and keep the shell.
__kpool_unwind() {
    [[ ${BASH_SOURCE[1]-} == "$__kpool_cell" || ${#BASH_SOURCE[@]} -gt 2 ]] && return 2
    return 0
}
trap '{ eval "$__kpool_leave"; } 2>/dev/null
    __kpool_stopped=1; shopt -s extdebug; trap __kpool_unwind DEBUG' INT
__kpool_reset='if [[ ${__kpool_stopped-} ]]; then
    trap - DEBUG; shopt -u extdebug; __kpool_stopped=
fi'

# During a notebook's cell, these variables make Python programs note what they ask for in vain.
# shellcheck disable=SC2034,SC2154  # the kernel sets KPOOL_NOTES and __kpool_children
__kpool_tell_children() {
    builtin export KPOOL_NOTES PYTHONPATH="$__kpool_children${PYTHONPATH+:$PYTHONPATH}"
}
__kpool_hide_children() {
    builtin unset KPOOL_NOTES
    if [[ ${PYTHONPATH-} == "$__kpool_children" ]]; then
        builtin unset PYTHONPATH
    elif [[ -v PYTHONPATH ]]; then
        PYTHONPATH=${PYTHONPATH/"$__kpool_children:"/}
    fi
}
