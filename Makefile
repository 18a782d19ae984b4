PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
# How many processes run tests.
JOBS ?= auto
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-core test-integration test-oldest lint docs bench recipes gpu soak sweep

demo: $(VENV)/.has-examples
	$(BIN)/python examples/forecast.py
	$(BIN)/python examples/smoothing.py

test: $(VENV)/.has-dev
	$(PYTEST) -m "not integration"

test-core: $(VENV)/.has-dev
	$(PYTEST) -m "not integration and not slow"

test-integration: $(VENV)/.has-dev
	$(PYTEST) -m integration

# The oldest torch on the newest Python that the package declares.
test-oldest:
	$(MAKE) test test-integration PYTHON=$(or $(NEWEST_PYTHON),python3.13) VENV=.venv-oldest TORCH=2.11.0

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-dev
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

# The recipes that need heavy packages, in an environment of their own.
recipes:
	$(MAKE) .venv-recipes/.has-recipes VENV=.venv-recipes
	HF_HUB_OFFLINE=1 .venv-recipes/bin/python -m pytest tests/project/heavy_recipes.py

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.chart out/benchmarks.json out/benchmarks.png

# A GPU's machine often has the right torch and no network, so a Python with torch is used as it is.
gpu:
	if $(PYTHON) -c "import torch" 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) $(VENV)/.has-test && python=$(BIN)/python; fi && \
	export PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" && \
	$$python -m benchmarks.gpu_setup && \
	$$python -m pytest --accelerator=cuda && \
	$$python -m benchmarks.gpu

soak: $(VENV)/.has-examples
	$(BIN)/python -m benchmarks.soak

# Holds the vmap rules that vectorize=True uses against the plain loop. SWEEP=--write lists them anew.
sweep: $(VENV)/.has-dev
	PYTHONPATH=tests/support $(BIN)/python -m sweep $(SWEEP)

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
