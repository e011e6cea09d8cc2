import gc
import os
from importlib.metadata import version

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests spend their time tracing and compiling. Newer XLA refuses the last flag.
gc.set_threshold(200_000, 50, 100)
_FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
_FLAGS += ["--xla_gpu_autotune_level=0"]
_FLAGS += ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")  # a GPU would round to TF32

import backends

from jaxknn import _search_primitives

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    phases=[hypothesis.Phase.generate],  # each example compiles, so shrinking takes minutes
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not backends.ON_GPU:
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("gpu")])
        items[:] = [x for x in items if not x.get_closest_marker("gpu")]


def _choices(*options):
    return pytest.fixture(params=options, ids=lambda option: option.name)


@_choices(*backends.KERNELS)
def kernels(request):
    return request.param


@_choices(backends.REFERENCE, backends.CPU, backends.CUDA)
def backend(request):
    return request.param


@_choices(backends.REFERENCE, backends.STEPS, backends.CPU, backends.CUDA)
def fused_backend(request):
    return request.param


@pytest.fixture(params=["tree", "brute_force"])
def either_method(request, monkeypatch):
    for name in ("FEW_FOR_NEIGHBORS", "FEW_FOR_SAMPLING"):
        monkeypatch.setattr(_search_primitives, name, -1 if request.param == "tree" else 2**30)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
