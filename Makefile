# make run                     serve a small model on whatever device is there
# make run MODEL=... ARGS=...  serve another, with further flags for `snugllm serve`
# make test                    lint, type-check and test; ARGS go to pytest

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
# The release that snugllm is tested with. On Linux it is a CUDA build, which also runs on a CPU.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint format

run: $(VENV)/.installed
	$(BIN)/snugllm serve $(MODEL) $(ARGS)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

# The tests import a small part of what they install, so compiling it all would waste a minute.
# That part is compiled on first use, and must be kept.
lint: PIP_FLAGS := --no-compile
unexport PYTHONDONTWRITEBYTECODE
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(PIP_FLAGS) '$(TORCH)'
	$(BIN)/python -m pip install $(PIP_FLAGS) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install $(PIP_FLAGS) --editable '.[dev]'
	touch $@
