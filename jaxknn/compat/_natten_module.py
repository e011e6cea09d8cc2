"""NATTEN's module of 2022, for Flax NNX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._base import checks
from jaxknn._layers import core, dropout, needs_flax
from jaxknn._neighborhoods.windows import Window

with needs_flax("jaxknn.compat.natten.NeighborhoodAttention"):
    from flax import nnx


class NeighborhoodAttention(nnx.Module):
    """Attention in a `kernel_size` square with a position bias, on `[B, H, W, dim]`.

    An input smaller than the kernel is padded with zeros, right and bottom. As in PyTorch, dropout
    is active until `eval()`. The parameters are `qkv`, `rpb` and `proj`.
    """

    def __init__(
        self,
        dim: int,
        kernel_size: int,
        num_heads: int,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.dim, self.num_heads = core.positive("dim", dim), core.positive("num_heads", num_heads)
        self.kernel_size = core.positive("kernel_size", kernel_size)
        if dim % num_heads != 0:
            raise ValueError(f"dim is {dim}; expected a multiple of num_heads, {num_heads}.")
        core.check_rate("attn_drop", attn_drop)
        core.check_rate("proj_drop", proj_drop)
        self.scale = qk_scale or (dim // num_heads) ** -0.5
        self.qkv = nnx.Linear(dim, 3 * dim, use_bias=qkv_bias, rngs=rngs)
        offsets = 2 * kernel_size - 1
        # PyTorch cuts its normal off at 2, which is 100 deviations here.
        init = jax.nn.initializers.truncated_normal(0.02, lower=-100, upper=100)
        self.rpb = nnx.Param(init(rngs.params(), (num_heads, offsets, offsets), jnp.float32))
        self.proj = nnx.Linear(dim, dim, rngs=rngs)
        self.attn_drop = nnx.Dropout(attn_drop, rngs=rngs if attn_drop else None)
        self.proj_drop = nnx.Dropout(proj_drop, rngs=rngs if proj_drop else None)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = checks.floats("x", x)
        if x.ndim != 4 or x.shape[-1] != self.dim:
            raise ValueError(f"x has shape {x.shape}; expected [B, H, W, {self.dim}].")
        grid = x.shape[1:3]
        x = jnp.pad(x, [(0, 0), *((0, max(self.kernel_size - n, 0)) for n in grid), (0, 0)])
        split = self.qkv(x).reshape(*x.shape[:3], 3, self.num_heads, self.dim // self.num_heads)
        query, key, value = jnp.unstack(split, axis=3)
        arguments = query, key, value, Window((self.kernel_size,) * 2)
        attend = functools.partial(
            neighborhood_attention, *arguments, position_bias=self.rpb[...], scale=self.scale
        )
        drop = self.attn_drop
        stream = drop.rngs if drop.rate > 0 and not drop.deterministic else None
        output = dropout.fused(attend, drop.rate, None if stream is None else stream())
        return self.proj_drop(self.proj(output.reshape(x.shape)[:, : grid[0], : grid[1]]))

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Takes the PyTorch module's parameters. Nothing changes if one is missing or misshapen.

        Args:
          state: NumPy arrays under PyTorch's names: `qkv.weight`, `qkv.bias`, `rpb`, `proj.weight`
            and `proj.bias`.
          prefix: the module's place in a larger model, such as `"levels.0.blocks.0.attn."`.
        """
        parameters: dict[str, Any] = {"rpb": self.rpb}
        for name, linear in {"qkv": self.qkv, "proj": self.proj}.items():
            parameters[f"{name}.weight"] = linear.kernel
            if linear.bias is not None:
                parameters[f"{name}.bias"] = linear.bias
        given = {
            k.removeprefix(prefix): np.asarray(x) for k, x in state.items() if k.startswith(prefix)
        }
        if given.keys() != parameters.keys():
            raise ValueError(
                f"Under the prefix {prefix!r}, state lacks {sorted(parameters.keys() - given)} and "
                f"has the unexpected {sorted(given.keys() - parameters)!s:.300}."
            )
        steps = {name: -1 if name.endswith(".weight") else 1 for name in given}
        for name, x in given.items():
            if x.shape != (expected := parameters[name].shape[:: steps[name]]):
                raise ValueError(f"{prefix}{name} has shape {x.shape}; expected {expected}.")
        for name, x in given.items():
            parameters[name][...] = jnp.asarray(
                x.T if steps[name] < 0 else x, parameters[name].dtype
            )
