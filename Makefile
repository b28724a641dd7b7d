PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint

run: $(VENV)/.has-base
ifdef FILE
	$(BIN)/rankfold fill "$(FILE)" $(if $(OUT),-o "$(OUT)") $(ARGS)
else
	$(BIN)/rankfold demo
endif

test: $(VENV)/.has-test
	$(BIN)/pytest -q

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs, once.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(filter-out base,$*),[$*])"
	@touch $@
