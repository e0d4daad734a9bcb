PYTHON ?= python3
BIN := .venv/bin
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: setup demo test test-all lint format

setup: .venv/.installed

# The link lets mypy and editors see the root under its import name.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	mkdir -p .venv/src
	ln -sfn ../.. .venv/src/litloom
	touch $@

demo: setup
	$(BIN)/litloom demo --out $(DEMO_OUT)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

test-all: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
