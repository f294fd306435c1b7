# Shortcuts only: CONTRIBUTING.md has the plain commands, for a machine without make.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: install demo test quality style bench docs

# Installs everything again, as is needed when setup.cfg has changed.
install:
	rm -f .venv/with-dev
	$(MAKE) .venv/with-dev

demo: | .venv/with-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: | .venv/with-dev
	$(BIN)/python -m pytest $(ARGS)

quality: | .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

style: | .venv/with-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: | .venv/with-dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

docs: | .venv/with-dev
	$(BIN)/python docs/generate_reference.py

$(BIN)/pip:
	@if $(PYTHON) --version >/dev/null 2>&1; then $(PYTHON) -m venv .venv; \
	elif command -v uv >/dev/null; then uv venv --seed --python $(PYTHON_VERSION) .venv; \
	else echo "$(PYTHON) is missing. Install it from https://www.python.org/downloads/, or install uv (pip install uv), which downloads it." >&2; exit 1; fi

# Marks an extra as installed. It is written last, so an interrupted install is repeated.
.venv/with-%: | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
