PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BENCH = $(BIN)/python -m benchmarks $(if $(JSON),--json '$(JSON)') $(if $(QUICK),--quick)

.PHONY: demo test test-slow lint bench bench-gpu install

demo: $(VENV)/.core
	$(BIN)/orchestra pretrain demo

test: install
	$(BIN)/pytest -m 'not slow' $(TESTS)

test-slow: install
	$(BIN)/pytest -m slow $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BENCH) $(ONLY)

bench-gpu: $(VENV)/.bench
	$(BENCH) gpu

install: $(VENV)/.test

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(PIP_INSTALL) '.[test]'
	touch $@

$(VENV)/.bench: $(VENV)/.core
	$(PIP_INSTALL) '.[bench]'
	@# litdata asks for torchvision, which it does not need here and which would replace torch.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps litdata
	touch $@
