"""Reports which kernels a function runs."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxknn._runtime import native


class KernelCall(NamedTuple):
    """One call of a kernel: the family that ran, and why a faster one did not, if there is one."""

    operation: str
    kernel: str
    reason: str


_lock = threading.RLock()


def explain(fn: Callable[..., Any], *args: Any) -> list[KernelCall]:
    """Runs `fn(*args)` and says which kernels it ran.

    The function is compiled anew, so call this outside `jit`, and not on a function that is already
    compiled or exported. Each device's share of a sharded call is a call of its own.

    Returns:
      A named tuple `(operation, kernel, reason)` for each kernel call: the family that ran, and why
      a faster one did not. The strings may change between versions.
    """
    with _lock, native.explanation(object()):
        native.take_records()  # of an explanation that failed
        results = jax.block_until_ready(fn(*args))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(results)):
            raise ValueError("explain must run its function; call it outside jit, vmap and grad.")
        return [KernelCall(*x) for x in native.take_records()]
