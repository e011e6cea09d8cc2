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


# Its value is part of the key of JAX's caches, so each explanation is lowered anew.
explanation = jax.make_user_context()
# Calls that no handler sees.
records: list[tuple[str, str, str]] = []
_lock = threading.RLock()


def _take_records() -> list[KernelCall]:
    found = records + [x for m in (native.cpu, native.cuda) if m for x in m.take_records()]
    records.clear()
    return [KernelCall(*x) for x in found]


def explain(fn: Callable[..., Any], *args: Any) -> list[KernelCall]:
    """Runs `fn(*args)` and says which kernels it ran.

    The function is compiled anew, so call this outside `jit`, and not on a function that is already
    compiled or exported. Each device's share of a sharded call is a call of its own.

    Returns:
      A named tuple `(operation, kernel, reason)` for each kernel call: the family that ran, and why
      a faster one did not. The strings may change between versions.
    """
    with _lock, explanation(object()):
        _take_records()  # of an explanation that failed
        results = jax.block_until_ready(fn(*args))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(results)):
            raise ValueError("explain must run its function; call it outside jit, vmap and grad.")
        return _take_records()
