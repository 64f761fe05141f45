# Read by the bash kernel's shell before its first cell. A cell is a sourced file.

# On an interrupt, return from each function and from the cell, and keep the shell.
__kpool_unwind() {
    [[ ${BASH_SOURCE[1]-} == "$__kpool_cell" || ${#BASH_SOURCE[@]} -gt 2 ]] && return 2
    return 0
}
__kpool_on_interrupt='__kpool_stopped=${__kpool_stopped:-$-}; set +e; shopt -s extdebug
    trap __kpool_unwind DEBUG'
trap "$__kpool_on_interrupt" INT
trap '{ [[ ${BASH_SOURCE[0]-} == "$__kpool_cell" ]] && __kpool_line=$LINENO; } 2>/dev/null' ERR
shopt -s expand_aliases

# Undo what an interrupt set up.
__kpool_resume='if [[ ${__kpool_stopped-} ]]; then
    trap - DEBUG; shopt -u extdebug; [[ $__kpool_stopped != *e* ]] || set -e; __kpool_stopped=
fi'
