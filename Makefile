PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA driver present, `make run` also installs what CUDA needs.
RUN_EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])
# The tests compile the CUDA kernels wherever a toolkit or a driver is present.
WITH_CUDA := [test,cuda]
TEST_EXTRAS := $(if $(shell command -v nvcc || command -v nvidia-smi),$(WITH_CUDA),[test])

.PHONY: run test lint

run: .venv/run-installed
	$(BIN)/python scripts/run_llama_batched.py --temperature 0 --max_tokens 40

test: lint
	$(BIN)/pytest

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".$(RUN_EXTRAS)"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".$(TEST_EXTRAS)"
	touch $@
