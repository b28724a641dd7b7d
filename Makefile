PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-gpu test-oldest signatures lint docs

run: $(VENV)/.has-base
ifdef FILE
	$(BIN)/rankfold fill "$(FILE)" $(if $(OUT),-o "$(OUT)") $(ARGS)
else
	$(BIN)/rankfold demo
endif

test: $(VENV)/.has-test
	$(BIN)/pytest -q

test-gpu: $(VENV)/.has-test $(VENV)/.has-gpu
	$(BIN)/pytest -q tests/gpu

test-oldest: $(VENV)/.has-base
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(VENV)-oldest
	$(BIN)/uv pip install -q --python $(VENV)-oldest --resolution lowest-direct -e ".[test,cluster,video]"
	NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES= $(VENV)-oldest/bin/pytest -q

# What the tests compile from an empty cache becomes the list for `rankfold compile`.
signatures: export NUMBA_CACHE_DIR := $(abspath $(VENV))/kernels
signatures: $(VENV)/.has-test
	rm -rf "$$NUMBA_CACHE_DIR"
	$(BIN)/pytest -q --ignore tests/kernels
	$(BIN)/python tests/support/signatures.py

# With no GPU the kernels run under Triton's interpreter, and one known PyTorch will do.
$(VENV)/.has-gpu: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[gpu]" $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),,torch==2.13.0)
	@touch $@

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs, once.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(filter-out base,$*),[$*])"
	@touch $@
