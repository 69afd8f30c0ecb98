PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-all test-exhaustive test-floors test-gpu-programs gpu docs lint format bytecode

demo: .venv/core
	$(BIN)/snugrl train ppo CartPole-v1

test: bytecode
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-slow: bytecode
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "slow and not exhaustive"

test-all: test test-slow

# The slowest tests and the other cases of the slow ones, for which CI has no time. Run them before a release.
test-exhaustive: bytecode
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m exhaustive

# Trains in a scratch environment that has the oldest dependencies allowed.
test-floors: $(BIN)/python
	$(BIN)/python .ci/floors.py

# Compiles every algorithm for an H100, and needs no GPU. Recording writes one file, so it takes one process.
test-gpu-programs: bytecode .venv-cuda/installed
	PYTHONPATH=$(CURDIR)/.venv-cuda JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 JAX_ENABLE_COMPILATION_CACHE=false \
		$(BIN)/pytest -q -n $(if $(RECORD_KERNELS),0,auto) --maxprocesses 4 --dist worksteal tests/training/for_a_gpu.py

# All that needs a real GPU, in an environment that has the cuda extra.
gpu: bytecode
	$(BIN)/python benchmarks/on_a_gpu.py

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
bytecode: .venv/dev
	$(BIN)/python -m compileall -q src

docs: .venv/dev
	$(BIN)/mkdocs build --strict

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "snugrl needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

# JAX's CUDA compiler, apart, since with it the other tests' JAX would no longer be CPU-only.
.venv-cuda/installed: constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --upgrade --target .venv-cuda \
		jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	@# Without its pygame, which would overwrite pygame-ce.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps craftax
	@# Pgx installs its own tests as a package, which would hide ours from the processes that they start.
	rm -rf .venv/lib/python*/site-packages/tests
	@touch $@ .venv/core
