PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv --quiet

.PHONY: setup demo system prepare test lint bench pins clean

setup: .venv/.installed

# Compiled now, because a sandbox cannot write bytecode into the environment. JupyterLab brings
# rfc3987-syntax, which nothing here uses, and which adds seconds to each import of jsonschema.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(UV) pip install --python $(BIN)/python --constraint constraints.txt --editable '.[all]' --group dev
	$(UV) pip uninstall --python $(BIN)/python rfc3987-syntax
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/pydevd_attach_to_process/' kernel_pool .venv/lib || :
	touch $@

demo: setup
	$(BIN)/kpool run notebooks/ --python .venv

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright
	$(BIN)/lint-imports --no-logo
	$(BIN)/kpool review . --no-types

system:
	tests/system.sh

prepare: setup system
	tests/prepare.sh

test:
	$(MAKE) --no-print-directory --jobs 3 lint prepare
	tests/engine.sh tests/run.sh

BENCHMARKS := sessions commands growth branches tutorial cache jupyter_starts gateway cluster \
	checking repairs transformations generated_tests evolution faults soak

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
