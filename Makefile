# Every target sets up what it needs in .venv. To choose the interpreter: make demo PYTHON=/path/to/python3.14
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test lint peers

demo: .venv/base
	$(BIN)/seewhy demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# libMR, which one test and one benchmark compare against. It needs a C++ compiler and does not
# declare its build requirements, so it cannot be part of the dev extra.
peers: .venv/dev
	$(BIN)/pip install --quiet cython setuptools wheel
	$(BIN)/pip install --quiet --no-build-isolation libmr

# If the interpreter is not on the PATH, uv finds or downloads it. If uv is missing too, it is installed into .uv.
.venv/python: .python-version
	@if $(PYTHON) -c '' 2>/dev/null; then $(PYTHON) -m venv --clear .venv; \
	else { command -v uv >/dev/null || { python3 -m venv .uv && .uv/bin/pip install --quiet uv; }; } \
		&& PATH="$$PATH:.uv/bin" uv venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv \
		|| { echo "Install Python $(PYTHON_VERSION), then run: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }; fi
	touch $@

.venv/base: pyproject.toml .venv/python
	$(BIN)/pip install --editable .
	touch $@

.venv/dev: pyproject.toml .venv/python
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/base
