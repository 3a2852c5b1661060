PYTHON ?= python3
BIN := .venv/bin
ETCD := $(if $(shell command -v etcd),,.tools/bin/etcd)

.PHONY: run test lint bench mutants clean

run: .venv/installed
	$(BIN)/python examples/lose_a_node.py

test: .venv/installed $(ETCD)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed $(ETCD)
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.commit
	$(BIN)/python -m benchmarks.endurance

mutants: .venv/installed $(ETCD)
	$(BIN)/python -m tests.fences.mutants

clean:
	rm -rf .venv .tools

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.tools/bin/etcd:
	scripts/fetch-etcd .tools
