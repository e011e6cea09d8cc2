"""Checks that every public function's time and memory grow with its input, and no faster.

`--dispatch` compares an eager call on 256 tokens with a jitted one instead.
"""

import argparse
import timeit
from fnmatch import fnmatch
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import measure
from benchmarks.calls import CALLS, Call

MOST_GROWTH, MOST_DISPATCH = 13, 5


def _cost(call: Call, size: int) -> tuple[float, int]:
    """Milliseconds and bytes, with the backward pass if there is one."""
    function, arrays = call.make(size)

    def loss(*arrays: Any) -> jax.Array:
        return jnp.square(jax.tree.leaves(function(*arrays))[0]).sum()

    program = jax.jit(jax.grad(loss) if call.has_gradient else function).lower(*arrays).compile()
    used: Any = program.memory_analysis()
    return measure.milliseconds(
        program, *arrays
    ), used.temp_size_in_bytes + used.output_size_in_bytes


def _growth(name: str, call: Call) -> bool:
    size = call.size * (5 if measure.on_gpu() else 1)
    (ms, memory), (more_ms, more_memory) = _cost(call, size), _cost(call, 10 * size)
    ratios = more_ms / ms, more_memory / memory
    print(f"| {name} | {size:,} | {ms:.3g} | {ratios[0]:.1f} | {ratios[1]:.1f} |", flush=True)
    return max(ratios) <= MOST_GROWTH


def _dispatch(name: str, call: Call) -> bool:
    function, arrays = call.make(256)

    def microseconds(function: Any) -> float:
        times = timeit.repeat(lambda: jax.block_until_ready(function(*arrays)), number=20)
        return 1e6 * min(times) / 20

    eager, jitted = microseconds(function), microseconds(jax.jit(function))
    print(f"| {name} | {eager:.0f} | {jitted:.0f} | {eager / jitted:.1f} |", flush=True)
    return eager <= MOST_DISPATCH * jitted


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as 'knn*'")
    parser.add_argument("--dispatch", action="store_true")
    options = parser.parse_args()
    chosen = {k: x for k, x in CALLS.items() if any(fnmatch(k, p) for p in options.patterns)}
    if not chosen:
        parser.error(f"no call matches; there are {'; '.join(CALLS)}")
    if options.dispatch:
        print("| call | eager, us | jitted, us | ratio |")
        missed = [k for k, x in chosen.items() if x.is_one_call and not _dispatch(k, x)]
    else:
        print("| call | size | ms | time at ten times the size | memory |")
        missed = [k for k, x in chosen.items() if not _growth(k, x)]
    if missed:
        raise SystemExit(f"Past the bound: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
