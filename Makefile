PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/smollm2.yaml
BIN := $(VENV)/bin

.PHONY: run test test-gpu lint

run: $(VENV)/.installed
	$(BIN)/rankguard serve --config $(CONFIG) $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e ".[dev,ray]"
	touch $@ $(VENV)/.installed
