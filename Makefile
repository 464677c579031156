# `make demo`, `make test` and `make install` each set up .venv first. PYTHON=python3.12 picks the interpreter.
PYTHON ?= $(firstword $(foreach p,python3 python3.12 python3.11,$(shell $(p) -c \
	'import sys; sys.version_info[:2] in ((3, 11), (3, 12)) and print("$(p)")' 2>/dev/null)) python3)
BIN := .venv/bin

.PHONY: demo test install lint

demo: install
	@$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile*

install: .venv/.installed

$(BIN)/pip:
	@$(PYTHON) scripts/check_python.py || { echo "Bulkhead needs Linux and Python 3.11 or 3.12: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	@touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@
