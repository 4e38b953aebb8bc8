PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The CuPy build that suits the driver, if there is a driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
GPU := $(if $(CUDA),$(if $(filter 9 10 11 12,$(CUDA)),cu12,cu13))
comma := ,

.PHONY: run lab test lint
run: $(VENV)/.ready-$(GPU)
	$(BIN)/gpumemlab run $(ARGS)

lab: $(VENV)/.ready-$(GPU)
	$(BIN)/gpumemlab lab $(ARGS)

test: $(VENV)/.ready-dev-$(GPU)
	$(BIN)/python -m pytest $(if $(GPU),,-n auto) $(ARGS)

lint: $(VENV)/.ready-dev-$(GPU)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready-$(GPU): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".$(if $(GPU),[$(GPU)])"
	touch $@

$(VENV)/.ready-dev-$(GPU): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev$(if $(GPU),$(comma)$(GPU))]"
	touch $@ $(VENV)/.ready-$(GPU)
