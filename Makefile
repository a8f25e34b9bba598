PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installed before all else, so that pip keeps this build and fetches no other.
TORCH ?= torch==2.13.0

.PHONY: demo test test-slow lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/lit --succinct --verbose test/filecheck
	$(BIN)/pytest --numprocesses auto

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/pyright --pythonpath $(BIN)/python

benchmark: $(VENV)/.peers
	$(BIN)/python -m tools.benchmark --quality

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)'
	touch $@

# Each of these files records that the extra of its name is installed.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --editable '.[$*]'
	touch $@
