# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
NEWEST_PYTHON ?= $(firstword $(shell python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null) \
  $(wildcard $(HOME)/.pyenv/versions/3.13*/bin/python) python3.13)
NEWEST := $(abspath build/newest)
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# The newest CUDA that the driver runs; empty without an NVIDIA GPU.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.*Version: *\([0-9]*\).*/\1/p' | head -1)
NVCC := $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
ifeq ($(DRIVER),12)
  GPU_PACKAGES := 'jax[cuda12]'
else ifneq ($(DRIVER),)
  GPU_PACKAGES := 'jax[cuda13]'
  ifeq ($(NVCC),)
    export JAXKNN_CUDA ?= 1
  endif
endif
ifeq ($(JAXKNN_CUDA),1)
  GPU_PACKAGES += 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*'
endif

NATIVE := $(shell find csrc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
SOURCES := CMakeLists.txt $(wildcard cmake/*) $(shell find csrc)

.PHONY: demo test test-newest benchmark lint format docs install
demo: install
	python -m examples.denoise

test: install
	python -m pytest -n auto --maxprocesses 8 $(TESTS)

# Builds as a user would. Sharing the build folder leaves only the bindings to compile.
test-newest: install
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q --upgrade jax flatbuffers hypothesis pytest pytest-xdist
	$(NEWEST)/bin/pip install -q --force-reinstall --no-deps -Cbuild-dir=build/native .
	cd $(NEWEST) && bin/python -m jaxknn
	$(NEWEST)/bin/pytest -n auto --maxprocesses 8 -o pythonpath=tests tests/transformations

docs: install
	python -m docs.make_api
	python -m docs.draw_windows
	python -m benchmarks --docs

benchmark: install
	python -m benchmarks $(CASES)

lint: install
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(NATIVE)
	mypy

format: install
	ruff format .
	ruff check --fix .
	clang-format -i $(NATIVE)

install: $(VENV)/installed

$(VENV)/build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q jax scikit-build-core nanobind cmake ninja $(GPU_PACKAGES)
	touch $@

# Without isolation, a rebuild compiles only what changed.
$(VENV)/installed: $(VENV)/build-tools $(SOURCES)
	@echo "Compiling jaxknn. With CUDA, the first time takes several minutes."
	$(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build/native -e '.[dev,examples]'
	touch $@
