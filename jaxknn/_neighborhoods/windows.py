"""Sliding windows, as the user describes them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._neighborhoods import storing
from jaxknn.reference import window as definition


def _positive(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = 0
    if number < 1 or isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; expected an int, 1 or more, known while tracing.")
    return number


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} is {value!r}; expected True or False.")
    return bool(value)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Window:
    """A sliding window on a grid of 1 to 3 axes. It is static and hashable.

    Every query sees `size` keys along each axis: the window is centered on it (for an even size,
    with one key more before it than after), and shifts inwards at the borders.

    Args:
      size: a tuple or list with one int for each axis.
      dilation: the distance between a window's keys. Like the rest, one value or one for each axis.
      stride: how many consecutive queries share a window; at most `size`.
      causal: whether the window ends at the query. Near the start it then has empty slots.
      periodic: whether the axis wraps around. Such an axis is not causal, and its length is a
        multiple of `stride * dilation`.
    """

    size: tuple[int, ...]
    dilation: tuple[int, ...]
    stride: tuple[int, ...]
    causal: tuple[bool, ...]
    periodic: tuple[bool, ...]

    def __init__(
        self,
        size: Sequence[int],
        *,
        dilation: int | Sequence[int] = 1,
        stride: int | Sequence[int] = 1,
        causal: bool | Sequence[bool] = False,
        periodic: bool | Sequence[bool] = False,
    ) -> None:
        if not isinstance(size, tuple | list) or not 1 <= len(size) <= 3:
            remedy = f" Write ({size},) or ({size}, {size})." if isinstance(size, int) else ""
            raise ValueError(
                f"The window's size is {size!r:.80}; expected a tuple or list of 1 to 3 ints, one "
                f"for each axis of the grid.{remedy}"
            )
        given = dict(size=size, dilation=dilation, stride=stride, causal=causal, periodic=periodic)  # noqa: C408
        for name, value in given.items():
            values = value if isinstance(value, tuple | list) else [value] * len(size)
            if len(values) != len(size):
                raise ValueError(
                    f"{name} is {value!r}; expected one value, or one for each of the {len(size)} "
                    f"axes of size {size}."
                )
            check = _flag if name in ("causal", "periodic") else _positive
            checked = tuple(check(f"{name} on axis {axis}", x) for axis, x in enumerate(values))
            object.__setattr__(self, name, checked)
        for axis, (extent, step) in enumerate(zip(self.size, self.stride, strict=True)):
            if step > extent:
                raise ValueError(
                    f"stride on axis {axis} is {step}; expected at most size, {extent}."
                )
            if self.causal[axis] and self.periodic[axis]:
                raise ValueError(f"Axis {axis} is both causal and periodic; it can be only one.")
        checks.within_limit(
            f"The number of slots in {self.size}", math.prod(self.size), checks.MAX_SLOTS
        )
        storing.tell_flax(Window)

    def _arguments(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Window, **self._arguments()), ()

    def indices(self, grid: Sequence[int]) -> jax.Array:
        """`[*grid, slots]`: each slot's key in the flattened grid, or -1 where it is empty."""
        return definition.key_indices(axes_on(self, grid)).reshape(*grid, -1)

    def bias_indices(self, grid: Sequence[int]) -> jax.Array:
        """`[*grid, slots]`: each slot's place in one head's flattened `position_bias`."""
        return definition.bias_indices(axes_on(self, grid)).reshape(*grid, -1)


storing.tell_export(Window, Window._arguments, lambda arguments: Window(**arguments))


def axes_on(window: Window, grid: Any, source: str = "") -> tuple[reference.Axis, ...]:
    """Checks that the window fits a grid. `source` says where the grid comes from."""
    if not isinstance(grid, tuple | list) or len(grid) != len(window.size):
        raise ValueError(f"grid is {grid!r}; expected one length for each axis of {window.size}.")
    axes = []
    for number, (length, *rest) in enumerate(zip(grid, *dataclasses.astuple(window), strict=True)):
        where = f"Axis {number} of the grid {tuple(grid)}{source} has length {length}"
        if jax.export.is_symbolic_dim(length):
            raise ValueError(f"{where}; a grid's lengths must be known while tracing.")
        length = checks.count(f"The length of axis {number}{source}", length, checks.MAX_AXIS)
        axis = reference.Axis(length, length, *rest)
        if axis.size * axis.dilation > length:
            raise ValueError(
                f"{where}, less than the window's size * dilation, {axis.size} * {axis.dilation} = "
                f"{axis.size * axis.dilation}. Use a smaller window, or pad the grid."
            )
        if axis.periodic and length % (axis.stride * axis.dilation) != 0:
            raise ValueError(
                f"{where}; being periodic, it must be a multiple of stride * dilation, "
                f"{axis.stride} * {axis.dilation} = {axis.stride * axis.dilation}."
            )
        axes.append(axis)
    checks.within_limit(f"The number of tokens in the grid {tuple(grid)}", math.prod(grid))
    return tuple(axes)
