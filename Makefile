PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve test lint container-test benchmark soak tools-test gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/kobento serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

container-test: install
	bash tests/manual/container.sh

benchmark: install
	PYTHONPATH=$(PEERS)/openvino $(BIN)/python -m benchmarks $(PEERS) $(ARGS)

soak: install
	$(BIN)/python -m tests.manual.soak

# Real evaluation and load tools, in a venv of their own.
tools-test: install .venv-tools/installed
	$(BIN)/python -m tests.manual.real_tools .venv-tools/bin

.venv-tools/installed:
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install torch==2.13.0 transformers==5.27.1 accelerate 'lm_eval[api]' guidellm
	touch $@

# With the host's own Python if there is no .venv: it installs nothing, and needs no network.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check
