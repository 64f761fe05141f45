#!/usr/bin/env bash
# Runs every test, and beside that the guarantees again as the other kind of user.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # or each pytest rewrites the tests and its plugins anew
# One more than the cores, since many tests wait for a timeout.
workers=$(($(nproc) < 4 ? $(nproc) + 1 : 4))

# In one process, which starts each template once and still ends first. What is left out cannot
# depend on the user.
left_out=(
    # How the host reads and prints bytes.
    'test_frames.py or test_inert_text.py'
    # What Docker's engine sets up and enforces. Whom a container runs as, and its files, stay in.
    'or docker and (test_limits.py or test_network.py or test_neighbours.py or out_of_memory)'
    # More cases of what stays in, for each sandbox.
    'or closed_until_granted and not bash'
    'or branch and (test_limits.py or test_network.py)'
    'or sigkill_of_the_host and (idle or forked)'
)
guarantees=(--quiet -p no:cacheprovider tests/guarantees -k "not (${left_out[*]})")

as_root() {
    echo "The guarantees, as root:"
    sudo --preserve-env=CI,TEST_DOCKER_HOST .venv/bin/python -B -m pytest "${guarantees[@]}"
}

# Root's checkout and interpreter may be closed to others, so that user gets a copy, installed on
# the system's Python.
as_ordinary_user() {
    echo "The guarantees, as an ordinary user:"
    home=$(mktemp --directory /var/tmp/user.XXXXXX)
    trap 'rm -rf "$home"' EXIT
    mkdir "$home/project"
    cp -r pyproject.toml setup.py README.md kernel_pool analysis extensions docs tests "$home/project"
    .venv/bin/uv --quiet venv --python /usr/bin/python3 "$home/env"
    .venv/bin/uv --quiet pip install --python "$home/env" --link-mode copy \
        --constraint constraints.txt "$home/project" hypothesis pytest pytest-timeout pytest-xdist
    "$home/env/bin/python" -m compileall -qq "$home"/env/lib/*/site-packages/kernel_pool/inside
    "$home/env/bin/python" -I tests/bytecode.py
    chown -R 65534:65534 "$home"
    cd "$home/project"
    setpriv --reuid 65534 --regid 65534 --clear-groups \
        env -i HOME="$home" PATH=/usr/bin:/bin CI="${CI-}" TEST_DOCKER_HOST="${TEST_DOCKER_HOST-}" \
        "$home/env/bin/pytest" "${guarantees[@]}"
}

# Unlike a job started with &, this one hears Ctrl-C. Its report waits in the pipe.
other=$([[ $EUID == 0 ]] && echo as_ordinary_user || echo as_root)
exec {report}< <("$other" 2>&1; exit) # without the exit, bash would skip the function's trap
second=$!

status=0
.venv/bin/pytest --quiet --numprocesses "$workers" --dist loadgroup {report}<&- || status=$?
cat <&"$report"
wait "$second" || status=$?
exit "$status"
