PYTHON ?= python3
TORCH := torch==2.13.0
# Most installed files are never imported, so pip compiles none, and Python must keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint
.DEFAULT_GOAL := train

# Flags go in ARGS: make train ARGS="--steps 30"
train: .venv-train/installed
	.venv-train/bin/python examples/train_tiny.py $(ARGS)

# The compilers free and allocate large blocks all the time, and glibc would return each one to the kernel.
test: export GLIBC_TUNABLES := glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=33554432
test: .venv-test/installed
	.venv-test/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

.venv-train/installed: EXTRAS := [data]
.venv-test/installed: EXTRAS := [dev]

# The stamp comes last, so a failed or interrupted install starts afresh next time.
.venv-train/installed .venv-test/installed: pyproject.toml Makefile
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("nnkit needs Python 3.11 or newer: make PYTHON=python3.11")'
	rm -rf $(@D)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile $(TORCH) --editable ".$(EXTRAS)"
	touch $@
