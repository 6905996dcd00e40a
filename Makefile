BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint requirements.lock

# With this set, each of pytest's workers would compile every library and every test afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dashboard test test-heavy test-all test-cluster heavy-tools chaos bench parity lint docs lock

DEMO := TRIALYARD_HOME=.demo TRIALYARD_URL= TRIALYARD_DATABASE_URL= TRIALYARD_BLOB_URL= deploy/dev/with-services

demo: .venv/runtime
	@$(DEMO) $(BIN)/trialyard run -p examples/starter -a oracle
	@echo "To see this run in the dashboard: make dashboard, and open the link that it prints."

dashboard: .venv/runtime
	@$(DEMO) $(BIN)/trialyard serve

HEAVY_TOOLS := seaweedfs helm podman promtool driver

test: SELECT = -m 'not heavy and not release_only and not cluster'
test-heavy: SELECT = -m 'heavy and not release_only and not cluster'
test-heavy: export MORE_TOOLS = $(HEAVY_TOOLS)
test-all: SELECT = -m 'not cluster'
test-all: export MORE_TOOLS = $(HEAVY_TOOLS) stand_ins wheels whole_harbor harbor_agents
test test-heavy test-all: .venv/dev
	@deploy/dev/with-services --engine-optional --with-tools $(BIN)/pytest --numprocesses 4 --dist worksteal \
		$(SELECT) $(ARGS)

heavy-tools: .venv/dev
	@deploy/dev/install-tools $(HEAVY_TOOLS)

test-cluster: .venv/dev
	@deploy/dev/install-tools agents driver stand_ins wheels
	@deploy/dev/cluster run $(BIN)/pytest --numprocesses 3 --dist worksteal -m cluster $(ARGS)

chaos: .venv/dev
	@deploy/dev/with-services $(BIN)/python -m tests.chaos.run $(ARGS)

bench: .venv/dev
	@deploy/dev/bench $(ARGS)

parity: .venv/dev
	@deploy/dev/parity $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	deploy/dev/lint-scripts

docs: .venv/dev
	$(BIN)/python docs/generate.py

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

$(BIN)/python:
	deploy/dev/make-venv

.venv/runtime: pyproject.toml requirements.lock | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/dev: pyproject.toml requirements.lock | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/runtime
