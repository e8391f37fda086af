MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `baton serve` or pytest, as in: make serve ARGS="--port 8001"
ARGS ?=

MARKS = not thorough
BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/install

# Or every process would compile Baton anew, and in CI its libraries too: there pip compiles nothing.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all bench test-clients test-cluster test-ray dashboards chaos lint install redis chart-tools

serve: .venv/.serve
	@exec $(BIN)/baton serve $(MODEL) --prefer-split $(ARGS)

# Two files at a time: much of a test's time goes to waiting for its servers. In the folders' order,
# because xdist's own leaves the few long chaos tests for last.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

test-all: MARKS =
test-all: test

test-clients: install
	tests/clients/run

test-cluster: install
	@test -n "$(IMAGE)" || { echo "Set IMAGE to Baton's CPU image, as REPOSITORY:TAG."; exit 1; }
	CLUSTER_IMAGE=$(IMAGE) CLUSTER_RELEASE_IMAGE=$(RELEASE_IMAGE) \
		$(BIN)/pytest -v -rs --timeout 1800 tests/cluster $(ARGS)

test-ray: install
	scripts/install dev,ray
	$(BIN)/pytest -ra tests/launcher/test_ray.py $(ARGS)

dashboards: .venv/.dev
	$(BIN)/python -m dashboards.generate

chaos: install
	CHAOS_SCALE=10 $(BIN)/pytest -s --timeout 3600 tests/chaos

bench: install
	$(BIN)/python benchmarks/serving.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.dev redis chart-tools

redis:
	@scripts/install-redis

chart-tools:
	@scripts/install-chart-tools

.venv/.serve: $(SETUP)
	scripts/install
	@touch $@

.venv/.dev: $(SETUP)
	scripts/install dev
	@touch $@ .venv/.serve
