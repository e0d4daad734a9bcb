# This needs a POSIX shell. docs/machines.md says how to install on Windows.
PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= overhead options sharding cache startup world_step traffic rollout distillation simulator ranking pictures minutes play video_vae memory_lm facts ppo ppo_pixels forgetting world_ablation full_memory
DEMO_OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: setup demo test test-all gpu-check samples bench docs lint format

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

# ARGS=--tiny runs the same on a CPU.
gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

samples:
	$(PYTHON) benchmarks/samples.py

# One that fails does not stop the others.
bench: setup
	$(BIN)/pip install --constraint constraints.txt --editable '.[benchmarks]'
	@status=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

docs: setup
	$(BIN)/mkdocs build --strict

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
