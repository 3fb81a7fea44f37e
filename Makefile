PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-ops bench-api torture lock

demo: .venv/demo.installed
	$(BIN)/persistence demo $(ARGS)

# Many tests start a process, which would compile the package anew where Python writes no bytecode.
test: .venv/test.installed
	$(BIN)/python -m compileall -q persistence
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-ops: .venv/test.installed
	$(BIN)/python -m benchmarks.operations $(ARGS)

bench-api: .venv/test.installed
	$(BIN)/python -m benchmarks.survey $(ARGS)

torture: .venv/test.installed
	$(BIN)/python -m torture $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps -r $<
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

# Needs uv. The tests' versions hold for the others, since all three share one environment.
COMPILE := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate --group build
lock:
	$(COMPILE) -o requirements/test.txt --group test --all-extras
	$(COMPILE) -o requirements/demo.txt -c requirements/test.txt --extra postgres
	$(COMPILE) -o requirements/bench.txt -c requirements/test.txt --group bench --extra postgres --extra openai-agents
