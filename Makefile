PYTHON ?= python3
MIN_PYTHON := $(shell cat .python-version)
IS_PYTHON_SUPPORTED = $(shell $(PYTHON) -c "import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(MIN_PYTHON))))" 2> /dev/null && echo yes)
COMMA := ,
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
FAKE_CUDA := build/fake_cuda

.PHONY: demo test test-cuda docs lint gallery benchmark gpu FORCE

demo: .venv/.core
	$(BIN)/python tutorials/1_quick_start.py

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

# The CUDA tests without a GPU. A few files hold most of the work, so the workers share out tests rather than files.
test-cuda: $(FAKE_CUDA)/device_guard.so
	$(BIN)/pytest -q -n 2 --dist worksteal -p tests.fake_cuda -k "cuda and not triton"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site, in build/docs. It runs the tutorials, and any warning is an error.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/docs

gallery: .venv/.docs
	$(BIN)/python tutorials/gallery.py

# DATA, CLASSIC and EMBEDDINGS name data that are not included: see docs/benchmarks.md. A forced OpenBLAS kernel would slow the peers.
benchmark: .venv/.benchmarks
	unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE; \
	$(BIN)/python -m benchmarks.iteration && $(BIN)/python -m benchmarks.iteration --between && \
	$(BIN)/python -m benchmarks.fits $(DATA) && $(BIN)/python -m benchmarks.search && $(BIN)/python -m benchmarks.contamination && \
	$(BIN)/python -m benchmarks.interfaces && \
	$(BIN)/python -m benchmarks.codebooks $(EMBEDDINGS) && $(BIN)/python -m benchmarks.codebooks --scaling && \
	$(BIN)/python -m benchmarks.kmeans $(EMBEDDINGS) && \
	$(BIN)/python -m benchmarks.programs && $(BIN)/python -m benchmarks.posterior && $(BIN)/python -m benchmarks.coverage && \
	$(BIN)/python -m benchmarks.batches && \
	$(BIN)/python -m benchmarks.layer && $(BIN)/python -m benchmarks.medium && $(BIN)/python -m benchmarks.scale && $(BIN)/python -m benchmarks.real_data $(CLASSIC)

# To use an existing environment, with pyroem's dependencies, pytest and pytest-xdist: make gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_TESTS = $(GPU_PYTHON) -m pytest -v -n auto --maxprocesses 12 --dist worksteal -k cuda --ignore tests/fake_cuda --ignore tests/test_sklearn.py
gpu: export PYTHONUNBUFFERED = 1
gpu: $(if $(filter file,$(origin GPU_PYTHON)),.venv/.dev)
	$(GPU_PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	PYROEM_TRITON=0 $(GPU_TESTS)
	PYROEM_TRITON=1 $(GPU_TESTS)
	$(GPU_PYTHON) -m benchmarks.gpu

$(FAKE_CUDA)/device_guard.so: tests/fake_cuda/device_guard.cpp $(FAKE_CUDA)/torch.txt
	torch=$$(head -n 1 $(FAKE_CUDA)/torch.txt); \
	$(CXX) -std=c++20 -shared -fPIC $< -I"$$torch/include" -L"$$torch/lib" -lc10 -Wl,-rpath,"$$torch/lib" -o $@

# Torch's directory and version. The file is replaced only when they change, and the library is then rebuilt.
$(FAKE_CUDA)/torch.txt: .venv/.dev FORCE
	@mkdir -p $(@D)
	@$(BIN)/python -c "import torch; print(torch.__path__[0]); print(torch.__version__)" > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

# --clear replaces an environment that another Python version made.
.venv/.python: .python-version
	$(if $(IS_PYTHON_SUPPORTED),,$(error pyroem needs Python $(MIN_PYTHON) or later, and $(PYTHON) is not. Run make PYTHON=python$(MIN_PYTHON)))
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.core: .venv/.python pyproject.toml constraints.txt
	$(INSTALL) .
	touch $@

.venv/.%: .venv/.core
	$(INSTALL) ".[$*]"
	touch $@
