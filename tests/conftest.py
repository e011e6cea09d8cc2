import gc
import os
from importlib.metadata import version

# A pool would keep what the largest tests took from a GPU, in parts too small for the next.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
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
jax.config.update("jax_traceback_in_locations_limit", 0)  # lowering pytest's deep stacks is slow

import backends
import emulator

from jaxknn._ops import searches
from jaxknn._runtime import schema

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


def pytest_addoption(parser):
    add = parser.addoption
    add("--emulator", action="store_true", help="run the tests of the CUDA source, in the emulator")
    add("--exhaustive", action="store_true", help="run every mix of a transformation's parameters")
    add("--cases", type=int, default=8, help="how many random cases each family gets")
    add("--first-case", type=int, default=0, help="the seed of the first of those")


def _runs_cuda(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    takes_cuda = any(x is backends.CUDA or x is backends.HOPPER for x in given)
    return takes_cuda or item.get_closest_marker("cuda") is not None


def pytest_collection_modifyitems(config, items):
    """With a GPU everything runs. Without one, the emulator's tests do, or all the others."""
    emulates = emulator.allowed = config.getoption("--emulator")

    def is_wanted(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if given.get("either_method") == "tree" and given.get("backend") is backends.REFERENCE:
            return False  # the reference has one method, and would run the same code twice
        if backends.ON_GPU:
            return not item.get_closest_marker("emulator")
        needs_emulator = _runs_cuda(item) or bool(item.get_closest_marker("emulator"))
        return not item.get_closest_marker("gpu") and needs_emulator == emulates

    config.hook.pytest_deselected(items=[x for x in items if not is_wanted(x)])
    items[:] = filter(is_wanted, items)


def pytest_sessionfinish():
    gc.freeze()  # or Python spends seconds at exit on collecting JAX's caches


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
def either_method(request):
    with searches.forced_method(request.param):
        yield


@pytest.fixture(autouse=True)
def one_oracle_for_all_backends(request):
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    others = {k: x for k, x in given.items() if not isinstance(x, backends.Backend)}
    # Hypothesis draws other examples for each backend.
    is_repeated = len(others) < len(given) and not hasattr(request.function, "hypothesis")
    backends.MEMO.begin(request.function, repr(others) if is_repeated else None)


@pytest.fixture(autouse=True)
def workspaces_are_within_their_bounds(monkeypatch):
    """Only exports with symbolic shapes rely on the bounds, so every other test checks them."""
    exact = schema.workspace

    def checked(operation, geometry, buffers, on_gpu):
        found = exact(operation, geometry, buffers, on_gpu)
        if isinstance(found["workspace"].shape[0], int):  # it raises if the bound is too little
            exact(operation, geometry, buffers, on_gpu, schema.workspace_bound(operation, buffers))
        return found

    monkeypatch.setattr(schema, "workspace", checked)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
