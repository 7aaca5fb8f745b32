PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
RESULTS := build/default.json build/repaired.json
CASES := --suite all

# Without cached bytecode, each of the many processes that the tests start recompiles opparity.
unexport PYTHONDONTWRITEBYTECODE

# A strict editable install links each file, so it is repeated when the list of files changes.
FILES := $(shell find harness models export compare -type f ! -name '*.pyc' | sort | cksum | cut -d' ' -f1)
INSTALLED := build/.installed-$(FILES)

.PHONY: check test quick lint gate sample-gate baselines catalog support docs lower-bounds

## Check the documented suite under `dynamo` and `repaired`. The baseline lists known upstream failures.
check: $(INSTALLED)
	$(BIN)/opparity check --exporter dynamo --exporter repaired --baseline baselines

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

## Run the tests that are not slow and need neither a package index nor a browser.
quick: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not installs and not browser and not slow'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

## Check the whole catalog under every exporter against the baselines, and check that `repaired` is
## never worse than `dynamo` on OpenVINO and tract. Exit status 1 (failing cases) of `check` is
## ignored, because `report` compares the results with the baselines.
gate: $(INSTALLED)
	$(BIN)/opparity check $(CASES) --exporter dynamo --exporter torchscript --json build/default.json > /dev/null || test $$? -eq 1
	$(BIN)/python tests/export/repair/never_worse.py $(CASES) --json build/repaired.json
	$(BIN)/opparity report $(RESULTS) --baseline baselines --strict

## Run `gate` on every twelfth case of each op, starting with the first.
sample-gate: $(INSTALLED)
	$(BIN)/opparity list --suite all | awk -F/ 'count[$$1]++ % 12 == 0' > build/sample.txt
	$(MAKE) gate CASES='$$$$(cat build/sample.txt)'

## Accept the results of the last `make gate`. FLAGS may contain --allow-regressions and --remove-gone.
baselines: $(INSTALLED)
	$(BIN)/opparity accept $(RESULTS) --baseline baselines $(FLAGS)
	$(MAKE) docs

## Record which candidate cases are valid in eager mode. Run this after changing a family.
catalog: $(INSTALLED)
	$(BIN)/python -c 'from opparity.models.catalog.suites import *; print(generate_validity_text(), end="")' > build/validity.txt
	cp build/validity.txt models/catalog/validity.txt

## Check the float32 cases on four runtimes, for docs/support.md.
support: $(INSTALLED)
	npm install --prefix build --ignore-scripts onnxruntime-web
	NODE_PATH=build/node_modules $(BIN)/opparity check '*/dtype=f32' --exporter dynamo --exporter repaired \
		$(addprefix --runtime ,onnxruntime onnxruntime-web openvino tract) --json build/runtimes.json > /dev/null || test $$? -eq 1
	$(BIN)/python docs/runtime_counts.py build/runtimes.json > docs/runtime_counts.json
	$(MAKE) docs

## Run the documented suite and the quick tests with the minimum version of each dependency.
lower-bounds:
	mkdir -p build
	sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > build/lower-bounds.txt
	$(PYTHON) -m venv build/lower-bounds
	build/lower-bounds/bin/python -m pip install --quiet --constraint build/lower-bounds.txt '.[dev,openvino,tract]'
	build/lower-bounds/bin/opparity check --exporter dynamo --exporter repaired --baseline baselines
	build/lower-bounds/bin/pytest --numprocesses 2 --dist loadfile -m 'not (installs or browser or slow or pinned)'

docs: $(INSTALLED)
	$(BIN)/python docs/support_table.py > docs/support.md
	$(BIN)/python docs/api_reference.py > docs/api.md

$(VENV)/.ready: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(PIP) '.[dev,openvino,tract]'
	touch $@

$(INSTALLED): $(VENV)/.ready
	rm -rf build/.installed-* build/lib
	$(PIP) --no-deps --editable . --config-settings editable_mode=strict
	touch $@
