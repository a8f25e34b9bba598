PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
AIMET ?= build/aimet
SERVING ?= build/serving
# Installed before all else, so that pip keeps this build and fetches no other.
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers

# The ends of the supported range, each in an environment of its own.
OLDEST := VENV=.venv-oldest TORCH='torch==2.13.0' TRANSFORMERS='transformers==5.27.0'
NEWEST := VENV=.venv-newest TORCH='torch>=2.14'

# Where a new torch is likeliest to break ITC, in under three minutes on two cores.
TORCH_TESTS := \
	test/importers/torch/test_converters.py \
	test/importers/torch/test_program.py \
	test/pytorch/accelerating/test_forward.py \
	test/pytorch/llm/test_generation.py \
	test/pytorch/llm/test_settings.py \
	test/pytorch/test_backend.py \
	test/pytorch/test_cache.py \
	test/pytorch/test_dynamic.py

# Slow tests hold full-size models, so each worker gets 8 GB of the free memory.
SLOW_WORKERS ?= $(shell awk '/^MemAvailable/ { print ($$2 < 8e6 ? 1 : int($$2 / 8e6)) }' /proc/meminfo)

.PHONY: demo test test-slow test-torch test-torch-newest test-versions test-oldest test-newest
.PHONY: test-aimet lint benchmark install install-newest upgrade

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev $(SERVING)/.serve
	flock pyproject.toml $(SERVING)/bin/pip install --quiet --no-deps ./runtime
	$(BIN)/lit --succinct --verbose test/filecheck
	ITC_SERVING_ENV=$(abspath $(SERVING)) $(BIN)/pytest --numprocesses auto

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow --numprocesses auto --maxprocesses $(SLOW_WORKERS) --dist loadgroup

test-torch: $(VENV)/.dev
	$(BIN)/pip list | grep -E '^(torch|transformers) '
	$(BIN)/pytest --numprocesses auto $(TORCH_TESTS)

test-torch-newest:
	$(MAKE) $(NEWEST) test-torch

test-versions: test-oldest test-newest

test-oldest:
	$(MAKE) $(OLDEST) test test-slow

test-newest:
	$(MAKE) $(NEWEST) upgrade
	$(MAKE) $(NEWEST) test test-slow

test-aimet: $(VENV)/.dev $(AIMET)/.aimet
	AIMET_PYTHON=$(abspath $(AIMET))/bin/python $(BIN)/pytest -m slow test/end_to_end/test_aimet.py

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/pyright --pythonpath $(BIN)/python

benchmark: $(VENV)/.peers
	$(BIN)/python -m tools.benchmark --quality

install: $(VENV)/.dev

install-newest:
	$(MAKE) $(NEWEST) install

upgrade: $(VENV)/.dev
	$(BIN)/pip install --upgrade --editable '.[dev]' '$(TORCH)' '$(TRANSFORMERS)'

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)'
	touch $@

# Each of these files records that the extra of its name is installed.
# pip writes into the checkout, so two environments take turns.
$(VENV)/.demo $(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: pyproject.toml $(VENV)/.torch
	flock pyproject.toml $(BIN)/pip install --editable '.[$*]' '$(TRANSFORMERS)'
	touch $@

# The tests start their server in the small environment, which has no compiler.
$(SERVING)/.serve: runtime/pyproject.toml
	$(PYTHON) -m venv $(SERVING)
	flock pyproject.toml $(SERVING)/bin/pip install './runtime[serve]'
	touch $@

# AIMET asks for onnx2torch, which the tests do not need and which brings a CUDA build of torch.
$(AIMET)/.aimet:
	$(PYTHON) -m venv $(AIMET)
	$(AIMET)/bin/pip install '$(TORCH)'
	$(AIMET)/bin/pip install bokeh hvplot jsonschema onnx onnxruntime onnxscript osqp pandas \
		psutil pyyaml scikit-learn tqdm
	$(AIMET)/bin/pip install --no-deps aimet-onnx==2.42.0
	touch $@
