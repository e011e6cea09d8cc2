"""Checks for adapters whose arrays have no batch axes."""

from typing import Any

import jax

from jaxknn._base import checks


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
