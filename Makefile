# `make demo` and `make test` install the package in $(VENV). On a GPU or TPU, add EXTRA=cuda13,
# EXTRA=cuda12 or EXTRA=tpu.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
EXTRA ?=

comma := ,
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRA)

.PHONY: install example demo test test-all faults lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev$(if $(EXTRA),$(comma)$(EXTRA))]"
	touch $@

example: install
	$(BIN)/modot predict indoor --output runs/example --fov 41 \
		"$$($(BIN)/python -c 'import skimage.data as d; print(d.data_dir)')/motorcycle_left.png"
	@echo "Open runs/example/previews/motorcycle_left.png.png"

demo: install
	$(BIN)/modot train --config demo

test: lint
	$(BIN)/pytest --numprocesses=2

test-all: test
	XLA_FLAGS= $(BIN)/pytest --numprocesses=2 -m "integration and not slow"

faults: install
	$(BIN)/python -m tests.training.kill_resume
	XLA_FLAGS= $(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m modot_jax.config.reference docs/configuration.md
