MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `baton serve` or pytest, as in: make serve ARGS="--port 8001"
ARGS ?=

BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/install

.PHONY: serve test test-clients chaos lint install redis

serve: .venv/.serve
	@exec $(BIN)/baton serve $(MODEL) --prefill 1 --decode 1 $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

test-clients: install
	tests/clients/run

chaos: install
	CHAOS_SCALE=10 $(BIN)/pytest -s --timeout 3600 tests/chaos

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.dev redis

redis:
	@scripts/install-redis

.venv/.serve: $(SETUP)
	scripts/install
	@touch $@

.venv/.dev: $(SETUP)
	scripts/install dev
	@touch $@ .venv/.serve
