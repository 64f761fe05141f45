#!/usr/bin/env bash
# Builds the other interpreters that the tests use, and a list of fonts, in .tools/.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
uv=$PWD/.venv/bin/uv
python=$("${TOOLS_PYTHON:-.venv/bin/python}" -c 'import sys; print(sys.executable)')

# environment NAME COMMAND...: run COMMAND unless NAME is newer than this script and the pins.
environment() {
    local name=$1 stamp=$tools/$1/.installed
    shift
    if [[ ! $stamp -nt $0 || ! $stamp -nt constraints.txt || ! $stamp -nt tests/libraries.txt ]]; then
        rm -rf "${tools:?}/$name"
        "$@" "$tools/$name"
        touch "$stamp"
    fi
}

install() {
    local prefix=$1
    shift
    "$uv" --quiet pip install --python "$prefix/bin/python" "$@"
    "$prefix/bin/python" -I tests/bytecode.py
    "$prefix/bin/python" -m compileall -qq kernel_pool/inside
}

# The oldest ipykernel that the forked kernel supports, in an environment made by venv.
old_ipykernel() {
    "$python" -m venv --without-pip "$1"
    install "$1" --constraint <(grep -v '^ipykernel=' constraints.txt) \
        'ipykernel==6.29.5' ipywidgets matplotlib
}

# One that it does not support, in an environment made by uv.
untested_ipykernel() {
    "$uv" --quiet venv --python "$python" "$1"
    install "$1" --constraint <(grep -v '^ipykernel=' constraints.txt) 'ipykernel==6.28.0'
}

# The oldest Python that the code inside a sandbox supports, from conda-forge.
conda_python() {
    "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
        python=3.9 > /dev/null
    install "$1" 'ipykernel==6.31.0'
}

# The newest one, whose threads a fork must carry too.
newest_python() {
    "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
        'python=3.14.*=*_cp314' > /dev/null
    install "$1" --constraint constraints.txt ipykernel
}

# Libraries with threads and workers of their own. Unlike uv, pip may be set up to find a build of
# PyTorch for the CPU, which saves gigabytes. The imports leave bytecode for the sandboxes.
libraries() {
    "$uv" --quiet venv --python "$python" "$1"
    .venv/bin/python -m pip --python "$1/bin/python" install --quiet --no-deps --no-compile \
        --constraint tests/libraries.txt torch
    install "$1" --constraint constraints.txt --requirement tests/libraries.txt \
        duckdb fsspec ipykernel joblib pyarrow requests scikit-learn torch tqdm
    "$1/bin/python" -I -c 'import fsspec.asyn, httpcore, httpx, jax, lightgbm, numba, polars, torch
import pyarrow.dataset, pyarrow.parquet, requests, sklearn.cluster, sklearn.ensemble, tqdm
numba.njit(lambda: 0)()'
}

# Without it, each sandbox that imports matplotlib would look through all the fonts.
font_list() {
    MPLCONFIGDIR=$1 .venv/bin/python -c 'import matplotlib.font_manager'
}

environment fonts font_list
environment venv old_ipykernel
environment uv untested_ipykernel
environment libraries libraries
if conda=$(command -v micromamba || command -v mamba || command -v conda); then
    environment conda conda_python
    environment newest newest_python
else
    echo "micromamba, mamba and conda are all missing, so the conda tests cannot run." >&2
fi
