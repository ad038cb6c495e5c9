PYTHON ?= $(shell .ci/pythons | tail -n 1)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint benchmark docs notebooks check-notebooks

demo: $(VENV)/.plot
	$(BIN)/python experiments/demo.py

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxsvm

benchmark: $(VENV)/.bench
	$(BIN)/python experiments/first_answer.py $(if $(DATA),--data "$(DATA)")
	$(BIN)/python experiments/benchmark.py $(if $(DATA),--data "$(DATA)")

docs: $(VENV)/.docs
	PATH="$(BIN):$$PATH" mkdocs build --strict

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks $(ARGS)

# With ARGS=--inplace it stores their output too.
check-notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter execute --timeout 600 notebooks/*.ipynb $(ARGS)

$(BIN)/python:
	$(or $(PYTHON),$(error Python 3.11 or later is needed)) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
