PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long test-systems test-simulation image lint crds

demo: .venv/lab
	$(BIN)/gresgate demo

TIER := not long
test-long: TIER := long

# The simulation only computes, so it runs in the time that the other tests spend waiting.
test test-long: .venv/dev
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-systems test-simulation TIER='$(TIER)'

test-systems: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/simulation -m '$(TIER)'

test-simulation: .venv/dev
	nice -n 19 $(BIN)/pytest --quiet tests/simulation -m '$(TIER)'

image: .venv/lab
	$(BIN)/gresgate lab image dist/gresgate-image.tar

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
