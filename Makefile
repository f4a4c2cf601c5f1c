PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# A folder's tests stay in one process, because they share its servers and trained policies.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
CHECKPOINT ?= examples/cartpole
# Tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-cluster test-environments test-gpu lint bench constraints

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "policyserve needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(INSTALL) --editable '.[$*]'
	@touch $@

demo: install
	$(BIN)/policyserve demo

test: $(VENV)/.extra-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.extra-dev
	$(PYTEST) $(ARGS)

# Builds the images, runs them as a cluster and breaks it. docs/operations.md says what it needs.
test-cluster: $(VENV)/.extra-dev
	tests/cluster/run.sh $(BIN)/pytest $(ARGS)

# Old releases of Ray, as owners have them. Building them takes several GB, and micromamba.
test-environments: $(VENV)/.extra-dev
	PYTHON=$(BIN)/python tests/verification/owners/make_environments.sh .tools/environments
	POLICYSERVE_TEST_ENVIRONMENTS=.tools/environments $(BIN)/pytest tests/verification/owners $(ARGS)

# In an environment of its own, since onnxruntime-gpu must take the place of onnxruntime.
GPU_VENV ?= .tools/gpu
DEVICE := cuda
test-gpu:
	@[ $(DEVICE) = cpu ] || nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' \
		|| { echo "make test-gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/.onnxruntime-gpu
	$(GPU_VENV)/bin/pytest tests/gpu --device $(DEVICE) $(ARGS)
	$(GPU_VENV)/bin/python loadtests/batch_sizes.py --device $(DEVICE)

$(VENV)/.onnxruntime-gpu: $(VENV)/.extra-dev
	$(BIN)/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(INSTALL) onnxruntime-gpu==$$(sed -n 's/^onnxruntime==//p' constraints.txt)
	@touch $@

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# NVIDIA's wheel holds the Triton server itself. Its Python backend needs NumPy 1.
.tools/triton/.installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps nvidia-pytriton==0.7.0 'numpy<2' \
		$$(grep '^onnxruntime==' constraints.txt) || echo "Triton has no build for this machine."
	@touch $@

bench: $(VENV)/.extra-bench .tools/triton/.installed
	$(BIN)/python loadtests/bench.py $(CHECKPOINT) $(ARGS)

# Pins what is installed now. torch loses its local suffix, so that each machine gets its own build.
constraints:
	echo "# The versions that the tests ran with, on Python 3.11. Written by 'make constraints'." > constraints.txt
	$(BIN)/pip list --format freeze --exclude policyserve --exclude pip | sed 's/+.*//' >> constraints.txt
