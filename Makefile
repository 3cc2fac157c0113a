PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA driver present, `make run` also installs what CUDA needs.
RUN_EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])
# The tests compile the CUDA kernels wherever a toolkit or a driver is present.
WITH_CUDA := [test,cuda]
TEST_EXTRAS := $(if $(shell command -v nvcc || command -v nvidia-smi),$(WITH_CUDA),[test])

CXXFLAGS ?= -O2
OPENCL ?= opencl
# The tests' packages come without bytecode, which is quicker if each module is then compiled once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run native test test-all test-real test-opencl test-arm lint

run: .venv/run-installed
	$(BIN)/python scripts/run_llama_batched.py --temperature 0 --max_tokens 40

# Always compiled, since the program records where TVM's and NVIDIA's libraries are now.
native: .venv/run-installed
	mkdir -p dist
	$(BIN)/python -m mlc_paged cxxflags > dist/cxxflags
	$(CXX) -std=c++17 $(CXXFLAGS) scripts/run_llama_batched.cc @dist/cxxflags -o dist/run_llama_batched

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Also the CPU's costly cases, of which `make test` runs a sample.
test-all: lint
	$(BIN)/pytest --all --numprocesses 2 --dist loadfile

test-real: .venv/test-installed
	$(BIN)/pip install --quiet --no-compile -e ".[test-real]"
	$(BIN)/pytest tests/real --capture=no

test-opencl: .venv/test-installed
	$(BIN)/pytest --opencl $(OPENCL) --numprocesses 2 --dist loadfile

# Needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-arm: .venv/test-installed
	$(BIN)/pytest tests/arm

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
	$(BIN)/pip install --no-compile -e ".$(TEST_EXTRAS)"
	touch $@
