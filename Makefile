VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: demo test test-all test-quick lint hooks constraints venv

demo: .venv/installed
	$(BIN)/nbl run demo

test: .venv/installed
	$(BIN)/pytest -m 'not extended'

test-all: .venv/installed
	$(BIN)/pytest

test-quick: .venv/installed
	$(BIN)/pytest -m 'not slow' --numprocesses=2 --dist=loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: .venv/installed
	$(BIN)/pre-commit install

# Upgrades every package, and records the versions. Run the tests before committing them.
constraints: .venv/installed
	$(BIN)/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

venv: .venv/lib/python$(VERSION)

# An environment of another version of Python cannot be upgraded, so it is made afresh.
.venv/lib/python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' || \
		{ echo "libnbl needs Python $(VERSION); install it, or name it with: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt .python-version | .venv/lib/python$(VERSION)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
