PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHECKPOINT ?= examples/cartpole

.PHONY: install demo test lint bench constraints

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "policyserve needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/policyserve demo

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python loadtests/bench.py $(CHECKPOINT) $(ARGS)

# Pins what is installed now. torch loses its local suffix, so that each machine gets its own build.
constraints:
	echo "# The versions that the tests ran with, on Python 3.11. Written by 'make constraints'." > constraints.txt
	$(BIN)/pip list --format freeze --exclude policyserve --exclude pip | sed 's/+.*//' >> constraints.txt
