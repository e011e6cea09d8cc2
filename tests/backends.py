"""Each way of running an operation that this machine has."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable

import emulator
import jax
import numpy as np

import jaxknn
from jaxknn._runtime import native

ON_GPU = jax.default_backend() == "gpu"


@contextlib.contextmanager
def narrow_vectors(size=16):
    widest = native.cpu.vector_bytes()
    native.cpu.limit_vector_bytes(size)
    try:
        yield
    finally:
        native.cpu.limit_vector_bytes(widest)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    implementation: str
    platform: str = jax.default_backend()
    context: Callable = contextlib.nullcontext

    def run(self, function, *arguments):
        """`function(*arguments, implementation=...)` under `jit`, as NumPy arrays."""
        with jax.default_device(jax.devices(self.platform)[0]), self.context():
            # A new function each time: what was compiled in another context must not be reused.
            bound = functools.partial(function, implementation=self.implementation)
            return jax.tree.map(np.asarray, jax.jit(lambda *x: bound(*x))(*arguments))

    def run_on(self, kernels, function, *arguments):
        """Like `run`, and asserts that just these families attend or search."""
        results = []
        calls = jaxknn.explain(lambda: results.append(self.run(function, *arguments)))
        assert {x.kernel for x in calls if x.operation != "transpose"} == set(kernels), calls
        return results[0]


REFERENCE = Backend("reference", "reference")
STEPS = Backend("steps", "steps")
CPU = Backend("cpu", "kernel", "cpu")
NARROW_CPU = Backend("narrow_cpu", "kernel", "cpu", narrow_vectors)
# The patch kernels alone have code for wider vectors than these.
MIDDLE_CPU = Backend("middle_cpu", "kernel", "cpu", functools.partial(narrow_vectors, 32))
# The CUDA source runs on the GPU if there is one, and in the emulator if not.
CUDA = (
    Backend("cuda", "kernel") if ON_GPU else Backend("emulator", "kernel", "cpu", emulator.active)
)
# The emulator is an Ampere device unless it is told otherwise.
HOPPER = CUDA if ON_GPU else dataclasses.replace(CUDA, context=emulator.as_hopper)
# What that backend runs on a large window in 16 bits.
_HAS_SM90 = not ON_GPU or (
    jax.devices()[0].compute_capability == "9.0" and os.environ.get("CUDA_FORCE_PTX_JIT") != "1"
)
LARGE_WINDOW_KERNEL = "window_sm90" if _HAS_SM90 else "window_sm80"
LARGE_BLOCK_KERNEL = "window_sm90" if _HAS_SM90 else "table_sm80"
KERNELS = [CPU, NARROW_CPU, CUDA]


class Memo:
    """Lets tests that differ only in their backend share the oracle's results, call by call."""

    function, case, calls = None, None, 0

    def begin(self, function, case):
        if function is not self.function:
            self.function, self.known = function, {}
        self.case, self.calls = case, 0

    def recall(self, arguments, compute):
        if self.case is None:
            return compute()
        self.calls += 1
        digest = hash(tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(arguments)))
        key = self.case, self.calls, digest
        if key not in self.known:
            self.known[key] = compute()
        return jax.tree.map(lambda x: x, self.known[key])


MEMO = Memo()


def oracle(function, *arguments):
    """The reference in float64, on the same numbers."""

    def widen(x):
        is_float = jax.dtypes.issubdtype(np.asarray(x).dtype, np.floating)
        return np.asarray(x, np.float64) if is_float else x

    def compute():
        with jax.enable_x64():
            wide = jax.tree.map(widen, arguments)
            return Backend("oracle", "reference", "cpu").run(function, *wide)

    return MEMO.recall(arguments, compute)
