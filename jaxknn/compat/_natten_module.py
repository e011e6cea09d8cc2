"""NATTEN's modules, for Flax NNX."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._base import checks
from jaxknn._layers import dropout, needs_flax, settings
from jaxknn._neighborhoods.windows import Window
from jaxknn.compat._arguments import natten_window, refuse_unless_tuning

with needs_flax("jaxknn.compat.natten.NeighborhoodAttention"):
    from flax import nnx


class _Module(nnx.Module):
    qkv: nnx.Linear
    proj: nnx.Linear

    def _check_sizes(self, name: str, dim: int, num_heads: int, proj_drop: float) -> None:
        if settings.positive(name, dim) % settings.positive("num_heads", num_heads) != 0:
            raise ValueError(f"{name} is {dim}; expected a multiple of num_heads, {num_heads}.")
        settings.check_rate("proj_drop", proj_drop)

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Takes the PyTorch module's parameters. Nothing changes if one is missing or misshapen.

        Args:
          state: NumPy arrays under PyTorch's names: `qkv.weight`, `qkv.bias`, `proj.weight`,
            `proj.bias` and, if the module has it, `rpb`.
          prefix: the module's place in a larger model, such as `"levels.0.blocks.0.attn."`.
        """
        parameters: dict[str, Any] = {k: x for k, x in vars(self).items() if k == "rpb"}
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


class NeighborhoodAttention(_Module):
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
        self._check_sizes("dim", dim, num_heads, proj_drop)
        self.dim, self.num_heads = dim, num_heads
        self.kernel_size = settings.positive("kernel_size", kernel_size)
        settings.check_rate("attn_drop", attn_drop)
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


class _OnGrid(_Module):
    rank: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        is_causal: bool | Sequence[bool] | None = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        *,
        rngs: nnx.Rngs,
        **tuning: Any,
    ) -> None:
        """The parameters are `qkv` and `proj`. As in PyTorch, dropout is active until `eval()`."""
        refuse_unless_tuning(tuning)
        self._check_sizes("embed_dim", embed_dim, num_heads, proj_drop)
        self.embed_dim, self.num_heads, self.scale = embed_dim, num_heads, qk_scale or None
        self.window = natten_window(self.rank, kernel_size, stride, dilation, is_causal)
        self.qkv = nnx.Linear(embed_dim, 3 * embed_dim, use_bias=qkv_bias, rngs=rngs)
        self.proj = nnx.Linear(embed_dim, embed_dim, rngs=rngs)
        self.proj_drop = nnx.Dropout(proj_drop, rngs=rngs if proj_drop else None)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = checks.floats("x", x)
        if x.ndim != self.rank + 2 or x.shape[-1] != self.embed_dim:
            expected = f"[B, {', '.join('XYZ'[: self.rank])}, {self.embed_dim}]"
            raise ValueError(f"x has shape {x.shape}; expected {expected}.")
        heads = self.num_heads, self.embed_dim // self.num_heads
        query, key, value = jnp.unstack(self.qkv(x).reshape(*x.shape[:-1], 3, *heads), axis=-3)
        output = neighborhood_attention(query, key, value, self.window, scale=self.scale)
        return self.proj_drop(self.proj(output.reshape(x.shape)))


class NeighborhoodAttention1D(_OnGrid):
    """`na1d` between projections, on `[B, X, embed_dim]`."""

    rank = 1


class NeighborhoodAttention2D(_OnGrid):
    """`na2d` between projections, on `[B, X, Y, embed_dim]`."""

    rank = 2


class NeighborhoodAttention3D(_OnGrid):
    """`na3d` between projections, on `[B, X, Y, Z, embed_dim]`."""

    rank = 3
