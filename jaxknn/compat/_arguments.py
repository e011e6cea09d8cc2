"""Checks of the arguments that several adapters take."""

from typing import Any

import jax

from jaxknn._base import checks
from jaxknn._neighborhoods.windows import Window

# NATTEN's keywords that choose among its kernels, and change no result.
_TUNING = {
    *(
        f"{a}{b}_tile_{c}"
        for a in ("", "backward_")
        for b in ("q", "kv")
        for c in ("shape", "size")
    ),
    *("backend", "backward_kv_splits", "backward_use_pt_reduction", "run_persistent_kernel"),
    *("kernel_schedule", "torch_compile", "try_fuse_additional_kv", "attention_kwargs"),
    "use_autograd_fix",
}


def refuse_unless_tuning(keywords: dict[str, Any]) -> None:
    for name in sorted(keywords.keys() - _TUNING):
        raise TypeError(
            f"The keyword {name!r} is unexpected, and is not one that only tunes NATTEN."
        )


def natten_window(rank: int, size: Any, stride: Any, dilation: Any, is_causal: Any) -> Window:
    sizes = size if isinstance(size, tuple | list) else (size,) * rank
    if len(sizes) != rank:
        raise ValueError(f"kernel_size is {size}; na{rank}d takes one int or {rank}.")
    causal = False if is_causal is None else is_causal
    return Window(sizes, dilation=dilation, stride=stride, causal=causal)


def shaped(**given: tuple[Any, str]) -> list[jax.Array]:
    """Takes each array with its layout, such as `"n, c"`, which starts with `int ` for indices.

    Axes of one name must be equally long, and a number stands for itself.
    """
    arrays: list[jax.Array] = []
    seen: dict[str, tuple[str, jax.Array, int]] = {}
    for name, (value, layout) in given.items():
        array = (checks.indices if layout.startswith("int ") else checks.floats)(name, value)
        layout = layout.removeprefix("int ")
        axes = layout.split(", ")
        if array.ndim != len(axes) or any(
            a.isdigit() and int(a) != n for a, n in zip(axes, array.shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {array.shape}; expected [{layout}].")
        for axis, length in zip(axes, array.shape, strict=True):
            other, first, expected = seen.setdefault(axis, (name, array, length))
            if length != expected:
                rule = f"in the layout [{layout}] of {name}, {axis} must be {expected}."
                raise checks.mismatch((other, first.shape), (name, array.shape), rule)
        arrays.append(array)
    return arrays
