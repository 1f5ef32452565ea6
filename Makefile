PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint crds

demo: .venv/lab
	$(BIN)/gresgate demo

test: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

crds: .venv/dev
	$(BIN)/python -m gresgate.kube.crds deploy/chart/crds
	$(BIN)/python -m gresgate.lab.chart_schema > deploy/chart/values.schema.json

# Named for the extra that has been installed.
.venv/lab .venv/dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --editable '.[$(@F)]'
	touch $@
