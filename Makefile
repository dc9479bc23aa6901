PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BENCH = $(BIN)/python -m benchmarks $(if $(JSON),--json '$(JSON)') $(if $(QUICK),--quick)
ACCEPT_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
WHEELS ?= wheels
FOR_PYTHON ?= 3.12
# What Orchestra needs beyond torch and the usual scientific packages.
SMALL_WHEELS := backports.zstd cffi isal omegaconf plotly pycparser pyfaidx soundfile soxr xopen zlib-ng

.PHONY: demo test test-slow lint bench accept-gpu wheels install

demo: $(VENV)/.core
	$(BIN)/orchestra pretrain demo

test: install
	$(BIN)/pytest -m 'not slow' --numprocesses=2 --dist=loadfile $(TESTS)

test-slow: install
	$(BIN)/pytest -m slow --numprocesses=2 --dist=loadfile $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BENCH) $(ONLY)

# With the machine's own Python and torch, unless there is an environment here. It needs no
# network: what that Python lacks comes from `make wheels`, run where there is one.
accept-gpu:
	$(if $(wildcard $(WHEELS)/*.whl),$(ACCEPT_PYTHON) -m pip install --quiet --no-index --no-deps \
		--no-compile --upgrade --target $(WHEELS)/installed $(WHEELS)/*.whl)
	PYTHONPATH='$(CURDIR)'$${PYTHONPATH:+:$$PYTHONPATH}:'$(abspath $(WHEELS))/installed' \
		$(ACCEPT_PYTHON) -m benchmarks.accept $(if $(GENOME),--genome '$(GENOME)') $(ONLY)

wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --constraint constraints.txt \
		$(foreach glibc,2014 _2_27 _2_28,--platform manylinux$(glibc)_x86_64) \
		--python-version $(FOR_PYTHON) --dest $(WHEELS) $(SMALL_WHEELS)

install: $(VENV)/.test

$(VENV)/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	@# As an ordinary install does. Each of Ray's processes would otherwise compile it anew.
	$(BIN)/python -m compileall -q orchestra
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(PIP_INSTALL) '.[test]'
	touch $@

$(VENV)/.bench: $(VENV)/.core
	$(PIP_INSTALL) '.[bench]'
	@# litdata asks for torchvision, which it does not need here and which would replace torch.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps litdata
	touch $@
