PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
AIMET ?= build/aimet
# Installed before all else, so that pip keeps this build and fetches no other.
TORCH ?= torch==2.13.0

.PHONY: demo test test-slow test-aimet lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/lit --succinct --verbose test/filecheck
	$(BIN)/pytest --numprocesses auto

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

test-aimet: $(VENV)/.dev $(AIMET)/.aimet
	AIMET_PYTHON=$(abspath $(AIMET))/bin/python $(BIN)/pytest -m slow test/end_to_end/test_aimet.py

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

# AIMET asks for onnx2torch, which the tests do not need and which brings a CUDA build of torch.
$(AIMET)/.aimet:
	$(PYTHON) -m venv $(AIMET)
	$(AIMET)/bin/pip install '$(TORCH)'
	$(AIMET)/bin/pip install bokeh hvplot jsonschema onnx onnxruntime onnxscript osqp pandas \
		psutil pyyaml scikit-learn tqdm
	$(AIMET)/bin/pip install --no-deps aimet-onnx==2.42.0
	touch $@
