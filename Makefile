# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PEERS := .venv-peers
BENCH := PYTHONPATH=$(PEERS) $(BIN)/python -m

# pip compiles nothing ahead, so Python must keep the bytecode of the little that is imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo kernels test lint bench

demo: $(INSTALLED)
	$(BIN)/embedloom demo

kernels: $(INSTALLED)
	$(BIN)/python -m tests.compile_kernels

test: kernels
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED) $(PEERS)/.installed
	$(BENCH) benchmarks.lookup
	$(BENCH) benchmarks.lookup --tuned-allocator
	$(BENCH) benchmarks.growth
	$(BENCH) benchmarks.limits

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# Apart and without dependencies, since the peers would bring a torch of their own.
$(PEERS)/.installed: benchmarks/peers.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(PEERS) --requirement $<
	touch $@
