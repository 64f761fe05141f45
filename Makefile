PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv --quiet

.PHONY: setup demo check style types quick bubblewrap lint system prepare test bench pins clean

setup: .venv/.installed

# Compiled now, because a sandbox cannot write bytecode into the environment. JupyterLab brings
# rfc3987-syntax, which nothing here uses, and which adds seconds to each import of jsonschema.
.venv/.installed: pyproject.toml setup.py constraints.txt kernel_pool/inside/branching/threads.c
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(UV) pip install --python $(BIN)/python --constraint constraints.txt --editable '.[all]' --group dev
	$(UV) pip uninstall --python $(BIN)/python rfc3987-syntax
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/pydevd_attach_to_process/' kernel_pool .venv/lib || :
	touch $@

demo: setup
	$(BIN)/kpool run notebooks/ --python .venv

# What to run before a commit. It needs no root, Docker or browser.
check: bubblewrap setup
	$(MAKE) --no-print-directory --jobs 3 --output-sync style types quick

style: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo

types: setup
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright

quick: bubblewrap setup
	$(BIN)/pytest --quiet -m quick --numprocesses 2 --dist loadfile

bubblewrap:
	@command -v bwrap > /dev/null || { \
		echo "The tests need Linux and bubblewrap. Install it, as with: sudo apt install bubblewrap"; \
		echo "Without it, you can still run: make style types"; exit 1; }
	@bwrap --unshare-user --ro-bind / / true || { \
		echo "bubblewrap cannot start here. For the remedy, run: make setup && $(BIN)/kpool doctor"; \
		exit 1; }

# The review needs ShellCheck, so it is not part of `check`.
lint: style types
	$(BIN)/kpool review . --no-types

system:
	tests/system.sh

prepare: setup system
	tests/prepare.sh

# Everything, as CI runs it.
test:
	$(MAKE) --no-print-directory --jobs 3 lint prepare
	tests/engine.sh tests/run.sh

BENCHMARKS := sessions commands growth branches copies resuming undo tutorial cache \
	jupyter_starts gateway cluster checking repairs transformations generated_tests evolution faults soak

# One that misses its target does not keep the others from running.
bench: prepare
	status=0; for each in $(BENCHMARKS); do \
		tests/engine.sh $(BIN)/python benchmarks/$$each.py || status=1; \
	done; exit $$status

pins: setup
	$(UV) pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-annotate --no-header --output-file constraints.txt > /dev/null

clean:
	rm -rf .venv .tools
