PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := $(CURDIR)/.venv/lowest

.PHONY: install demo test test-slow test-lowest test-services check format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "isosweep needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/sweep launch sweeps/hubert.yaml --agents 2

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not service and not slow and not lowest'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# A second environment, with the lowest version of each dependency that pyproject.toml allows.
test-lowest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct --editable '.[postgres,s3,slurm,dashboard]'
	$(BIN)/pytest -m lowest --lowest=$(LOWEST)/bin/sweep

test-services: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m service $(if $(CI),--require-services)

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
