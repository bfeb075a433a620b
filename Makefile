# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WHEELS := .venv/wheels
MINIO := .venv/servers/bin/minio
KSERVE := .venv/kserve
PEERS := .venv-peers
TEST_PEERS := .venv/test-peers
EARLIER := build/earlier
BENCH := PYTHONPATH=$(PEERS) $(BIN)/python -m
KEEP := $(if $(JSON),--json $(JSON))

# A GPU machine often has its torch and Triton, and no network. Then they are used as they are.
HAS_TRITON := $(shell $(PYTHON) -c 'import importlib.util as u; print(u.find_spec("triton") or "")')
GPU_SETUP := $(if $(HAS_TRITON),,$(INSTALLED))
ON_GPU := PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(if $(HAS_TRITON),$(PYTHON),$(BIN)/python)

# Nothing is compiled at install, so Python must keep the bytecode of the little that is imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo kernels servers test test-cpu test-simulated test-gpu test-peers test-release lint wheel reference bench bench-gpu

demo: $(INSTALLED)
	$(BIN)/embedloom demo

kernels: $(INSTALLED)
	$(BIN)/python -m tests.compile_kernels

# What the tests of serving need beyond the packages. Without it they are skipped.
servers: $(MINIO) $(KSERVE)

test: test-cpu test-simulated

test-cpu: kernels
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
		--no-loadscope-reorder --durations=10

# Apart, since the simulated GPU changes torch for the whole process.
test-simulated: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest tests/gpu --durations=5

test-gpu: $(GPU_SETUP)
	$(ON_GPU) -c 'import torch; exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	$(ON_GPU) -m pytest tests/gpu --numprocesses=auto --maxprocesses=4 --durations=5

test-peers: kernels $(TEST_PEERS)/.installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/$(TEST_PEERS) $(BIN)/pytest tests/peers

# Against the git revision REV: its docs and examples still work, and training gives its bits.
test-release: kernels
	$(if $(REV),,$(error Name a revision, as in `make test-release REV=HEAD~3`))
	rm -rf $(EARLIER) && mkdir -p $(EARLIER)
	git archive $(REV) | tar --extract --directory $(EARLIER)
	EMBEDLOOM_TEST_DOCS=$(EARLIER) $(BIN)/pytest tests/docs tests/test_examples.py
	$(BIN)/python -m tests.release.same_bits $(EARLIER)

crashes: kernels
	$(BIN)/python -m tests.crashes

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(INSTALLED)
	$(BIN)/uv build --quiet --clear
	.ci/try-wheel dist/*.whl

reference: $(INSTALLED)
	$(BIN)/python -m tests.reference

bench: $(INSTALLED) $(PEERS)/.installed
	$(BENCH) benchmarks.lookup $(KEEP)
	$(BENCH) benchmarks.lookup $(KEEP) --tuned-allocator
	$(BENCH) benchmarks.dlrm $(KEEP)
	$(BENCH) benchmarks.dlrm $(KEEP) --tuned-allocator
	$(BENCH) benchmarks.dlrm $(KEEP) --tuned-allocator --torch-products
	$(BENCH) benchmarks.dlrm $(KEEP) --set train.precision=bf16
	$(BENCH) benchmarks.dlrm $(KEEP) --set train.precision=bf16 --tuned-allocator
	$(BENCH) benchmarks.dlrm --precisions --tuned-allocator
	$(BENCH) benchmarks.scale $(KEEP)
	$(BENCH) benchmarks.prefetching $(KEEP)
	$(BENCH) benchmarks.growth
	$(BENCH) benchmarks.limits
	$(BENCH) benchmarks.live deltas
	$(BENCH) benchmarks.live versions
ifdef EMBEDLOOM_TEST_DATA
	$(BENCH) benchmarks.training $(KEEP)
	$(BENCH) benchmarks.startup $(KEEP)
endif

bench-gpu: $(GPU_SETUP)
	$(ON_GPU) -m benchmarks.gpu

# uv installs in a fifth of pip's time. pip fetches torch, so that its settings choose the build.
# A CUDA build of torch pins its own Triton, and a CPU build gets the oldest that we support.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --dest $(WHEELS) torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
		--find-links $(WHEELS) --editable '.[dev]' \
		$$(ls $(WHEELS) | grep -q '+cpu.*linux' && echo triton==3.6.0)
	touch $@

$(MINIO): | $(INSTALLED)
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/servers --channel conda-forge minio-server

# Apart, since it pins older versions of our dependencies.
$(KSERVE): | $(INSTALLED)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ kserve==0.21.0

# Apart and without dependencies, since the peers would bring a torch of their own.
$(PEERS)/.installed: benchmarks/peers.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(PEERS) --requirement $<
	touch $@

$(TEST_PEERS)/.installed: tests/peers/requirements.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(TEST_PEERS) --requirement $<
	touch $@
