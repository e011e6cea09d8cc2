"""Checks one workload against the reference, and measures its time and memory."""

import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Case, Function, Workload, normal

# As a share of the largest expected value.
TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 2e-2}


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def milliseconds(function: Callable[..., Any], *arguments: Any, gpu_runs: int = 5) -> float:
    """The median of several warm runs: on a GPU the sum of all its kernels, else wall time.

    The GPU's profiler holds the results of all its runs at once.
    """
    if on_gpu():
        from jax.experimental.mosaic.gpu import profiler

        timer = profiler.Cupti(finalize=False).measure(function, iterations=gpu_runs)
        found = timer(*arguments)[1]
        # Heavy work lowers the GPU's clock for a while, which would slow whatever is timed next.
        time.sleep(min(2 * np.sum(found) / 1e3, 0.2))
        return float(np.median(found))
    times: list[float] = []
    while len(times) < 3 or (len(times) < 12 and sum(times) < 1000):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


@functools.cache
def bytes_per_millisecond() -> float:
    """The device's memory bandwidth, counting reads and writes."""
    array = normal(0, (2**28 if on_gpu() else 2**24,), "float32")
    if on_gpu():
        return 2 * array.nbytes / milliseconds(jax.jit(jnp.negative), array)
    # In place, or the time would be that of faulting in the result's pages.
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal array
        return (array := negate(array))

    return 2 * array.nbytes / milliseconds(step)


@functools.cache
def products_per_millisecond() -> float:
    """Multiplications with an addition, in a large bfloat16 matrix product on the GPU."""
    matrix = normal(0, (8192, 8192), "bfloat16")
    product = (
        jax.jit(jnp.matmul).lower(matrix, matrix).compile({"xla_gpu_enable_triton_gemm": False})
    )
    return 8192**3 / milliseconds(product, matrix, matrix)


def _floor(work: Workload) -> list[float]:
    forward = work.inputs, work.fixed
    results = jax.eval_shape(work.ours, *forward)
    moved = _nbytes((forward, results)) - work.unread_bytes
    # The backward pass reads all of that again and the cotangents, and writes the gradients.
    sizes = [moved, 2 * moved + _nbytes((results, work.inputs))][: 1 + work.differentiable]
    floor = [size / bytes_per_millisecond() for size in sizes]
    if on_gpu() and {"query", "value"} <= work.inputs.keys() and work.differentiable:
        one_product = work.pairs * work.inputs["query"].shape[-1] / products_per_millisecond()
        floor = [max(ms, count * one_product) for ms, count in zip(floor, (2, 7), strict=True)]
    return floor


def _nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def with_backward(function: Function) -> Callable[..., Any]:
    def both(inputs: Any, fixed: Any, cotangents: Any) -> Any:
        results, pullback = jax.vjp(lambda inputs: function(inputs, fixed), inputs)
        return results, pullback(cotangents)

    return both


def _cotangents(function: Function, work: Workload) -> Any:
    results = jax.eval_shape(function, work.inputs, work.fixed)
    return jax.tree.map(lambda x: normal(9, x.shape, x.dtype), results)


def _error(
    work: Workload, checked: tuple[Function, Function], inputs: Any, fixed: Any
) -> jax.Array:
    def run(function: Function) -> Any:
        if not work.differentiable:
            return function(inputs, fixed)
        return with_backward(function)(inputs, fixed, _cotangents(function, work))

    def relative(got: jax.Array, want: jax.Array) -> jax.Array:
        error = jnp.abs(got.astype("f") - want.astype("f")).max()
        return jnp.where(error == 0, 0, error / jnp.abs(want).max())

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, *map(run, checked)))).max()


def _start_flex(problem: dict[str, Any]) -> Callable[[], list[float]]:
    """Returns once FlexAttention has compiled, with the function that times it."""
    command, pipe = [sys.executable, "-m", "benchmarks.flex"], subprocess.PIPE
    process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
    print(json.dumps(problem), file=process.stdin, flush=True)
    if not process.stdout.readline():
        raise RuntimeError("FlexAttention failed, as its process has said above.")
    return lambda: json.loads(process.communicate("time\n")[0])


def prepare(work: Workload, with_plain: bool = True) -> Callable[[], dict[str, Any]]:
    """Compiles a workload's programs, and gives the function that measures them."""
    forward = work.inputs, work.fixed
    passes: list[tuple[Callable[[Function], Any], tuple[Any, ...]]] = [(lambda f: f, forward)]
    if work.differentiable:
        passes.append((with_backward, (*forward, _cotangents(work.ours, work))))

    def build(function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any) -> Any:
        """Gives a function that returns the program."""
        make = functools.partial(jax.jit(function).lower(*arguments).compile, options)
        early = pool.submit(make)
        # Autotuners that run at once can fill the GPU's memory, so a failure is retried alone.
        return functools.cache(lambda: make() if early.exception() else early.result())

    with ThreadPoolExecutor() as pool:
        check = work.checked and build(
            functools.partial(_error, work, work.checked), forward, xla_gpu_autotune_level=0
        )
        others = {**work.plain, **({"cuDNN": work.cudnn} if work.cudnn else {})}
        programs = {
            name: [(build(wrap(function), given), given) for wrap, given in passes]
            for name, function in {"ours": work.ours, **(others if with_plain else {})}.items()
        }
        has_torch = with_plain and importlib.util.find_spec("torch")
        flex = _start_flex(work.flex) if work.flex and has_torch else None
    return functools.partial(_measure, work, check, programs, flex, with_plain)


def _measure(
    work: Workload, check: Any, programs: dict[str, Any], flex: Any, with_plain: bool
) -> dict[str, Any]:
    """Each time is a list: forward, and then forward and backward together."""
    forward = work.inputs, work.fixed
    dtype = next(
        (work.inputs[k].dtype.name for k in ("query", "value") if k in work.inputs), "float32"
    )
    error = check and float(check()(*forward))
    if check and not error <= TOLERANCE[dtype]:
        raise AssertionError(f"The kernels differ from the reference by {error:.1e}.")

    times = {
        name: [milliseconds(x(), *given) for x, given in own] for name, own in programs.items()
    }
    temporary = {k: x[-1][0]().memory_analysis().temp_size_in_bytes for k, x in programs.items()}
    found = {
        "error": error,
        "pairs": work.pairs,
        "ms": times.pop("ours"),
        "floor_ms": _floor(work),
        "temporary_bytes": temporary["ours"],
    }
    rivals = {"cuDNN": times.pop("cuDNN", None), "FlexAttention": flex and flex()}
    if any(rivals.values()):
        found["rival_ms"] = {name: ms for name, ms in rivals.items() if ms}
    if work.fused:
        found["temporary_bound"] = (
            3 * work.inputs["query"].nbytes + 24 * work.stored_slots + work.further_bytes
        )
    if times:
        found["plain_ms"] = [min(column) for column in zip(*times.values(), strict=True)]
        found["plain_temporary_bytes"] = temporary[min(times, key=lambda name: times[name][-1])]
    elif with_plain and work.host and not on_gpu():
        found["plain_ms"] = [milliseconds(work.host)]
    return found


def results(cases: list[Case], with_plain: bool) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Several cases compile at once, but never while one is timed."""
    small = not on_gpu()
    at_once = 1 if small else 8
    for first in range(0, len(cases), at_once):
        group = cases[first : first + at_once]
        with ThreadPoolExecutor(at_once) as pool:
            ready = pool.map(lambda case: prepare(case.build(small), with_plain), group)
        yield from ((case, run()) for case, run in zip(group, ready, strict=True))
