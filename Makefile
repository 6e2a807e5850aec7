PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
FLOORS := .venv/floors
PACKAGES := import sysconfig; packages = sysconfig.get_path("purelib")
PYTEST := pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
export DAGSTER_DISABLE_TELEMETRY := 1

.PHONY: demo test quick floors lint ui bench extras docs

demo: .venv/.runtime  ## Build the synthetic sample into data/tables with Dagster, and show the tables
	TILE_ASSETS_SOURCE=data/sample $(BIN)/dagster asset materialize -m tile_assets.definitions \
		--select kind:parquet --partition-range train...test \
		--config-json '{"loggers": {"console": {"config": {"log_level": "WARNING"}}}}'
	$(BIN)/tile-assets status
	$(BIN)/tile-assets peek training --rows 5

ui: .venv/.runtime  ## Start Dagster's UI and daemon
	$(BIN)/tile-assets ui

test: .venv/.dev  ## Run the tests. Those that lack an extra or a program skip
	$(BIN)/$(PYTEST) $(ARGS)

quick: .venv/.dev  ## Run all but the slow tests
	$(BIN)/$(PYTEST) -m "not slow" $(ARGS)

# The second environment has only the dependencies. It borrows the test tools and the frameworks.
floors: .venv/.dev  ## Run the quick tests with the lowest version of each dependency
	$(BIN)/python -m venv --without-pip $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS) --resolution lowest-direct --extra model -r pyproject.toml
	$(BIN)/python -c '$(PACKAGES); print(f"import site; site.addsitedir({packages!r})")' \
		> "$$($(FLOORS)/bin/python -c '$(PACKAGES); print(packages)')/borrowed.pth"
	$(FLOORS)/bin/python -m $(PYTEST) -m "not slow" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

extras: .venv/.extras  ## Install every optional package that a test needs

bench: .venv/.bench  ## Measure. ARGS="--help" lists the choices
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.extras  ## Write the references, from the schema and the docstrings
	$(BIN)/python docs/write_api.py > docs/api.md
	$(BIN)/python -m tile_assets._src.tables.reference > docs/tables.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "tile-assets needs Python 3.11 to 3.14. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

TARGET_runtime := .
TARGET_dev := .[dev]
TARGET_extras := .[dev,frameworks,hlo,jax,model,pyg,spark,torch]
TARGET_bench := .[bench,frameworks,model,torch]

.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --quiet --constraint constraints.txt --editable '$(TARGET_$*)'
	@touch $@ .venv/.runtime $(if $(filter extras,$*),.venv/.dev)
