"""Sliding windows, as the user describes them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._neighborhoods import storing
from jaxknn.reference import window as definition


def _whole(name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if number < least or isinstance(value, bool):
        raise ValueError(
            f"{name} is {value!r}; expected an int, {least} or more, known while tracing."
        )
    return number


def _border(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value in ("shift", "clip")):
        raise ValueError(f'{name} is {value!r}; expected "shift" or "clip".')
    return value


def _before(name: str, value: Any) -> int | None:
    return None if value is None else _whole(name, value, 0)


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
      border: `"shift"`, or `"clip"` to keep the window in place, with empty slots past the ends. A
        clipped or causal axis may be shorter than `size * dilation`; no other may.
      before: how many keys precede the query, from 0 to `size - 1`; by default `size // 2`. It
        needs stride 1, and a clipped or periodic axis that is not causal.
      prefix: one int, for a causal window on one axis with no stride or dilation. A query also sees
        this many first keys once its window has left them behind, in further slots.
    """

    size: tuple[int, ...]
    dilation: tuple[int, ...]
    stride: tuple[int, ...]
    causal: tuple[bool, ...]
    periodic: tuple[bool, ...]
    border: tuple[str, ...]
    before: tuple[int | None, ...]
    prefix: int

    def __init__(
        self,
        size: Sequence[int],
        *,
        dilation: int | Sequence[int] = 1,
        stride: int | Sequence[int] = 1,
        causal: bool | Sequence[bool] = False,
        periodic: bool | Sequence[bool] = False,
        border: str | Sequence[str] = "shift",
        before: int | Sequence[int | None] | None = None,
        prefix: int = 0,
    ) -> None:
        if not isinstance(size, tuple | list) or not 1 <= len(size) <= 3:
            remedy = f" Write ({size},) or ({size}, {size})." if isinstance(size, int) else ""
            raise ValueError(
                f"The window's size is {size!r:.80}; expected a tuple or list of 1 to 3 ints, one "
                f"for each axis of the grid.{remedy}"
            )
        given: dict[str, tuple[Any, Callable[[str, Any], Any]]] = {
            "size": (size, _whole),
            "dilation": (dilation, _whole),
            "stride": (stride, _whole),
            "causal": (causal, _flag),
            "periodic": (periodic, _flag),
            "border": (border, _border),
            "before": (before, _before),
        }
        for name, (value, check) in given.items():
            values = value if isinstance(value, tuple | list) else [value] * len(size)
            if len(values) != len(size):
                raise ValueError(
                    f"{name} is {value!r}; expected one value, or one for each of the {len(size)} "
                    f"axes of size {size}."
                )
            checked = tuple(check(f"{name} on axis {axis}", x) for axis, x in enumerate(values))
            object.__setattr__(self, name, checked)
        object.__setattr__(self, "prefix", _whole("prefix", prefix, 0))
        for axis in range(len(size)):
            self._check_axis(axis)
        if self.prefix and (self.causal, self.stride, self.dilation) != ((True,), (1,), (1,)):
            raise ValueError(
                f"prefix is {prefix}, but needs a causal window on one axis, with no stride or "
                "dilation. For other tokens that every query sees, pass extra_key."
            )
        slots = math.prod(self.size) + self.prefix
        checks.within_limit(f"The number of slots in {self.size}", slots, checks.MAX_SLOTS)
        storing.tell_flax(Window)

    def _check_axis(self, axis: int) -> None:
        size, stride, before = self.size[axis], self.stride[axis], self.before[axis]
        causal, periodic, clips = (
            self.causal[axis],
            self.periodic[axis],
            self.border[axis] == "clip",
        )
        if stride > size:
            raise ValueError(f"stride on axis {axis} is {stride}; expected at most size, {size}.")
        if periodic and (causal or clips):
            other = "causal" if causal else "clipped"
            raise ValueError(f"Axis {axis} is both {other} and periodic; it can be only one.")
        if before is not None and before >= size:
            raise ValueError(f"before on axis {axis} is {before}; expected less than size, {size}.")
        if before is not None and (stride > 1 or causal or not (clips or periodic)):
            raise ValueError(
                f"before on axis {axis} is {before}, but needs stride 1, and an axis that is not "
                'causal and has border="clip" or is periodic.'
            )

    def _arguments(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Window, **self._arguments()), ()

    def indices(self, grid: Sequence[int]) -> jax.Array:
        """`[*grid, slots]`: each slot's key in the flattened grid, or -1 where it is empty."""
        return definition.key_indices(axes_on(self, grid), {}, self.prefix).reshape(*grid, -1)

    def bias_indices(self, grid: Sequence[int]) -> jax.Array:
        """`[*grid, slots]`: each slot's place in one head's flattened `position_bias`."""
        if self.prefix:
            raise ValueError("A window with a prefix has no position bias.")
        return definition.bias_indices(axes_on(self, grid)).reshape(*grid, -1)


storing.tell_export(Window, Window._arguments, lambda arguments: Window(**arguments))


def axes_on(window: Window, grid: Any, source: str = "") -> tuple[reference.Axis, ...]:
    """Checks that the window fits a grid. `source` says where the grid comes from."""
    if not isinstance(grid, tuple | list) or len(grid) != len(window.size):
        raise ValueError(f"grid is {grid!r}; expected one length for each axis of {window.size}.")
    axes = []
    each = zip(grid, *dataclasses.astuple(window)[:-1], strict=True)
    for number, (length, size, dilation, stride, causal, periodic, border, before) in enumerate(
        each
    ):
        where = f"Axis {number} of the grid {tuple(grid)}{source} has length {length}"
        if jax.export.is_symbolic_dim(length):
            raise ValueError(f"{where}; a grid's lengths must be known while tracing.")
        length = checks.count(f"The length of axis {number}{source}", length, checks.MAX_AXIS)
        clipped = border == "clip" and not causal
        axis = reference.Axis(
            length, length, size, dilation, stride, causal, periodic, clipped, before
        )
        if length == 0:
            raise ValueError(f"{where}; expected 1 or more.")
        check_length(axis, length, where)
        # Any larger dilation leaves each token alone in its group too.
        axes.append(axis._replace(dilation=min(dilation, length)))
    checks.within_limit(f"The number of tokens in the grid {tuple(grid)}", math.prod(grid))
    return tuple(axes)


def length_rule(axis: reference.Axis) -> tuple[int, int]:
    """The least length that the window takes, and what it must be a multiple of."""
    least = 1 if axis.causal or axis.clipped else axis.size * axis.dilation
    return least, axis.stride * axis.dilation if axis.periodic else 1


def check_length(axis: reference.Axis, length: int, where: str) -> None:
    least, unit = length_rule(axis)
    if length < least:
        raise ValueError(
            f"{where}, less than the window's size * dilation, {axis.size} * {axis.dilation} = "
            f"{least}. Use a smaller window"
            + ', border="clip",' * (not axis.periodic)
            + " or pad the grid."
        )
    if length % unit != 0:
        raise ValueError(
            f"{where}; being periodic, it must be a multiple of stride * dilation, "
            f"{axis.stride} * {axis.dilation} = {unit}."
        )
