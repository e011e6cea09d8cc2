# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
NEWEST_PYTHON ?= $(firstword $(shell python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null) \
  $(wildcard $(HOME)/.pyenv/versions/3.13*/bin/python) python3.13)
NEWEST := $(abspath build/newest)
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# pip compiles nothing, so each process that a test starts would compile JAX again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --no-compile -c constraints.txt
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal

# This machine's GPUs that the kernels support, such as "80;90", and the newest CUDA that their
# driver runs. Both are empty without an NVIDIA GPU.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | \
  awk '/^[0-9]+$$/ && $$1 >= 80' | sort -un | paste -sd ';' -)
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.*Version: *\([0-9]*\).*/\1/p' | head -1)
NVCC := $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
TOOLKIT := 'cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]'

ifeq ($(GPUS),)
  export JAXKNN_CUDA ?= 0
else
  export JAXKNN_CUDA_ARCHITECTURES ?= $(GPUS)
endif
ifeq ($(DRIVER),12)
  GPU_PACKAGES := 'jax[cuda12]'
else ifneq ($(DRIVER),)
  GPU_PACKAGES := 'jax[cuda13]'
  ifeq ($(NVCC),)
    export JAXKNN_CUDA ?= 1
  endif
endif
ifeq ($(JAXKNN_CUDA),1)
  GPU_PACKAGES += $(TOOLKIT)
endif

NATIVE := $(shell find csrc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
SOURCES := CMakeLists.txt $(wildcard cmake/*) $(shell find csrc)
SETTINGS := $(JAXKNN_CUDA) / $(JAXKNN_CUDA_ARCHITECTURES) / $(JAXKNN_KERNELS)

.PHONY: demo test test-cuda test-newest benchmark growth lint format docs figures lock install always
demo: install
	python -m examples.denoise

test: install
	python $(PYTEST) $(TESTS)

# Needs no GPU. It compiles every architecture in a folder of its own, and installs nothing of it.
test-cuda: install
	$(INSTALL) -q $(TOOLKIT)
	JAXKNN_CUDA=1 JAXKNN_CUDA_ARCHITECTURES= cmake -GNinja -S . -B build/cuda \
	  -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(BIN)/python \
	  -Dnanobind_DIR="$$(python -m nanobind --cmake_dir)"
	JAXKNN_CUDA=1 JAXKNN_CUDA_ARCHITECTURES= cmake --build build/cuda --target _cuda
	cd build/cuda && python -c 'import _cuda; print("CUDA architectures:", _cuda.architectures)'
	JAX_PLATFORMS=cpu python $(PYTEST) --emulator $(TESTS)

# Builds as a user would, with no constraints. Sharing the build folder leaves little to compile.
# Status 3 says that Flax itself fails on this JAX, which leaves its layers nothing to be tested on.
test-newest: install
	$(NEWEST_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q --upgrade jax flax flatbuffers hypothesis pytest pytest-xdist
	$(NEWEST)/bin/pip install -q --force-reinstall --no-deps -Cbuild-dir=build/native .
	cd $(NEWEST) && bin/python -m jaxknn; case $$? in \
	  0) layers=$(CURDIR)/tests/layers;; 3) layers=;; *) exit 1;; esac; \
	bin/python $(PYTEST) -o pythonpath=tests $(CURDIR)/tests/transformations $$layers

# The last line fails if the newest Flax and JAX do not import together: exclude one in constraints.in.
lock: $(VENV)/build-tools
	$(INSTALL) -q uv
	uv pip compile -q --upgrade --universal --python-version 3.11 --all-extras --no-annotate \
	  --custom-compile-command 'make lock' -o constraints.txt pyproject.toml constraints.in
	uv run -q --isolated --no-project --python $(NEWEST_PYTHON) \
	  $$(grep -E '^(jax|jaxlib|flax)==' constraints.txt | tr -d ' ' | sed 's/^/--with=/') \
	  python -c 'from flax import linen, nnx'

docs: install
	sphinx-build -q -E -W --keep-going -c docs . build/site

figures: install
	python -m docs.draw_windows
	python -m benchmarks --docs

benchmark: install
	python -m benchmarks $(CASES)

# malloc would reuse the memory of small arrays, and fault in fresh pages for each large one.
growth: install
	python -m benchmarks.growth --dispatch
	MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=100000000000 python -m benchmarks.growth

lint: install
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(NATIVE)
	mypy
	lint-imports --no-cache

format: install
	ruff format .
	ruff check --fix .
	clang-format -i $(NATIVE)

install: $(VENV)/build-tools
	@$(MAKE) -s -j2 $(VENV)/built $(VENV)/dependencies

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Rewritten only when they change.
$(VENV)/settings: always | $(BIN)/pip
	@echo '$(SETTINGS)' | cmp -s - $@ || echo '$(SETTINGS)' > $@

$(VENV)/build-tools: pyproject.toml constraints.txt $(VENV)/settings
	@echo "Installing JAX and the build tools."
	$(INSTALL) -q jax scikit-build-core nanobind cmake ninja $(GPU_PACKAGES)
	touch $@

# Without isolation, a rebuild compiles only what changed. Ninja would keep to make's two jobs.
$(VENV)/built: $(VENV)/build-tools $(SOURCES)
	MAKEFLAGS= $(INSTALL) -v --no-deps --no-build-isolation -Cbuild-dir=build/native -e .
	touch $@

# By name, so that they install while the kernels compile.
$(VENV)/dependencies: $(VENV)/build-tools
	@echo "Installing what the tests and examples need."
	python -c 'import tomllib; x = tomllib.load(open("pyproject.toml", "rb"))["project"]; x = x["optional-dependencies"]; print(*x["dev"], *x["examples"], sep="\n")' > $@.txt
	$(INSTALL) -q -r $@.txt
	touch $@
