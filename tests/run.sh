#!/usr/bin/env bash
# Runs every test, and then the guarantees again as the other kind of user.
set -euo pipefail
cd "$(dirname "$0")/.."
# One more than the cores, since many tests wait for a timeout.
workers=$(($(nproc) < 4 ? $(nproc) + 1 : 4))
options=(--quiet --numprocesses "$workers" --dist loadgroup)

.venv/bin/pytest "${options[@]}"

options+=(-p no:cacheprovider tests/guarantees)
if [[ $EUID != 0 ]]; then
    echo "The guarantees, as root:"
    exec sudo --preserve-env=CI,TEST_DOCKER_HOST .venv/bin/python -B -m pytest "${options[@]}"
fi

# Root's checkout and interpreter may be closed to others, so that user gets a copy, installed on
# the system's Python.
echo "The guarantees, as an ordinary user:"
home=$(mktemp --directory /var/tmp/user.XXXXXX)
trap 'rm -rf "$home"' EXIT
mkdir "$home/project"
cp -r pyproject.toml README.md kernel_pool analysis extensions docs tests "$home/project"
.venv/bin/uv --quiet venv --python /usr/bin/python3 "$home/env"
.venv/bin/uv --quiet pip install --python "$home/env" --link-mode copy \
    --constraint constraints.txt "$home/project" hypothesis pytest pytest-timeout pytest-xdist
"$home/env/bin/python" -m compileall -qq -j0 -x '/tests/|/_vendored/' "$home/env/lib" || :
chown -R 65534:65534 "$home"
cd "$home/project"
setpriv --reuid 65534 --regid 65534 --clear-groups \
    env -i HOME="$home" PATH=/usr/bin:/bin CI="${CI-}" TEST_DOCKER_HOST="${TEST_DOCKER_HOST-}" \
    "$home/env/bin/pytest" "${options[@]}"
