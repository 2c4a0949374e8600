ifeq ($(OS),Windows_NT)
$(error Kobento runs on Linux and macOS. On Windows, use WSL: run `wsl --install`, and install it there)
endif

PYTHON ?= python3
BIN := .venv/bin
# Where torch comes from, as for an image: a .whl file, or an index's URL. Only torch's own page of an index is read.
TORCH ?=
TORCH_SOURCE := $(if $(findstring ://,$(TORCH)),--find-links '$(TORCH:%/=%)/torch/',$(if $(TORCH),'$(TORCH)'))

.PHONY: install install-dev serve test test-slow test-all lint container-test ranges-test benchmark soak tools-test gpu-check arm-test

INSTALL := $(BIN)/pip install --constraint constraints.txt $(TORCH_SOURCE) --editable

# What serving needs.
install: .venv/installed

# That, and the tools for tests, linting and benchmarks.
install-dev: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch .venv/installed $@

serve: install
	$(BIN)/kobento serve $(ARGS)

# Each of two processes takes a file of tests at a time, so that a file's tests share their servers.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: install-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install-dev
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

container-test: install
	bash tests/manual/container.sh

ranges-test: install
	bash tests/manual/ranges.sh lowest-direct $(ARGS)
	bash tests/manual/ranges.sh highest $(ARGS)

benchmark: install-dev
	PYTHONPATH=$(PEERS)/openvino $(BIN)/python -m benchmarks $(PEERS) $(ARGS)

soak: install-dev
	$(BIN)/python -m tests.manual.soak $(ARGS)

# The real Codex CLI, real agent frameworks, and real evaluation and load tools, in a venv of their own. It needs npm.
tools-test: install-dev .venv-tools/installed
	$(BIN)/python -m tests.manual.real_codex .venv-tools/node_modules/.bin/codex
	$(BIN)/python -m tests.manual.real_tools .venv-tools/bin

.venv-tools/installed: Makefile
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install torch==2.13.0 transformers==5.27.1 accelerate 'lm_eval[api]' guidellm \
		openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai
	npm install --prefix .venv-tools --no-audit --no-fund @openai/codex@0.177.4
	touch $@

# The kernels on three emulated Arm CPUs, and the wheels for Arm. It needs Debian's or Ubuntu's apt, but not root.
arm-test: install-dev .venv-arm/python
	$(BIN)/pytest tests/arm/emulated.py $(ARGS)
	bash tests/arm/wheels.sh $(BIN)/python

.venv-arm/python: tests/arm/make_python.sh constraints.txt
	bash $< .venv-arm $(BIN)/python

# With the host's own Python if there is no .venv: it installs nothing, and needs no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check
