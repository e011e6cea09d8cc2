"""A window and keys that every query sees, as one operation: in one pass on sm_90, else in two."""

import dataclasses
import math
from typing import cast

import jax
import jax.numpy as jnp

from jaxknn import _fused, _native
from jaxknn._fused import Outputs, Saved
from jaxknn._geometry import Pattern
from jaxknn._grid import GridGeometry
from jaxknn._merge import merge_attention
from jaxknn._operands import Arrays, batch_shape, with_aligned_rows
from jaxknn._primitive import Operation, Results
from jaxknn._second_pass import Runs

_EXTRAS = "extra_key", "extra_value"


@dataclasses.dataclass(frozen=True)
class _Geometry(GridGeometry):
    runs: Runs

    def describe(self) -> str:
        return f"{super().describe()} {self.runs.keys}"


def _runs(pattern: Pattern) -> Runs:
    return cast(_Geometry, pattern.geometry).runs


def _suit_one_pass(platform: str, pattern: Pattern, x: Arrays) -> bool:
    """Whether the sm_90 kernels take these, within the limits of their `can_tile`."""
    grid, runs = cast(_Geometry, pattern.geometry).axes, _runs(pattern)
    return (
        _native.has_hopper_kernels(platform)
        and x.keys().isdisjoint({"position_bias", "key_mask"})
        and x["query"].dtype.itemsize == 2
        and all(dim % 8 == 0 and dim <= 256 for dim in (x["query"].shape[-1], x["value"].shape[-1]))
        and all(not axis.periodic and axis.dilation <= 8 for axis in grid)
        and runs.queries % runs.count == 0
        and math.prod((*batch_shape(x), *x["query"].shape[-3:-1])) < 2**30
    )


def _window_alone(pattern: Pattern, x: Arrays) -> tuple[Pattern, Arrays]:
    geometry = GridGeometry(cast(_Geometry, pattern.geometry).axes)
    operands = {name: array for name, array in x.items() if name not in _EXTRAS}
    return dataclasses.replace(pattern, geometry=geometry), operands


def _forward_in_two_passes(pattern: Pattern, x: Arrays) -> Arrays:
    runs = _runs(pattern)
    own = _fused.FORWARD(*_window_alone(pattern, x))
    extra = runs.joined(_fused.FORWARD(runs.pattern(pattern.strict), runs.inputs(x)))
    output, logsumexp = merge_attention(*([own[k], extra[k]] for k in ("output", "logsumexp")))
    results = {"output": output, "logsumexp": logsumexp}
    if "residue" in own:
        own, extra, logsumexp = jax.lax.stop_gradient((own, extra, logsumexp))
        shares = own["logsumexp"] - logsumexp + own["residue"], extra["logsumexp"] - logsumexp
        results["residue"] = jnp.where(logsumexp == -jnp.inf, 0, jnp.logaddexp(*shares))
    return results


def _backward_in_two_passes(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    """Both get the whole softmax's output and log-sum-exp, so that no cotangent is rounded."""
    runs = _runs(pattern)
    gradients = _fused.BACKWARD(*_window_alone(pattern, x), wanted=wanted)
    inputs = runs.inputs(x, *sorted(x.keys() & {"output", "d_output", "logsumexp", "d_logsumexp"}))
    extra = _fused.BACKWARD(runs.pattern(pattern.strict), inputs, wanted=wanted & {"scale"})
    extra = runs.joined(extra)
    gradients |= {f"d_extra_{name}": extra[f"d_{name}"] for name in ("key", "value")}
    gradients |= {k: gradients[k] + extra[k] for k in ("d_query", "d_scale") if k in extra}
    if "d_scale" in gradients and "d_logsumexp" in x:
        # Each pass took it from its excess.
        gradients["d_scale"] += _fused.scale_sums(excess=x["d_logsumexp"])
    return gradients


def _backward_results(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Results:
    extras: Results = {f"d_{name}": (x[name].shape[-3:], x[name].dtype) for name in _EXTRAS}
    return _fused.backward_results(pattern, x, wanted) | extras


def _backward_definition(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    """Its shares of the scale's gradient differ from the kernels', but have the same sum."""
    batch, rows = batch_shape(x), x["query"].shape[-3:-1]
    varied = {
        name: jnp.broadcast_to(x[name], batch + x[name].shape[len(batch) :])
        for name in sorted({"query", "key", "value", "scale", *_EXTRAS, *wanted})
    }
    fixed = {name: x[name] for name in x.keys() & {"position_bias"}}

    def forward(varied: Arrays) -> Outputs:
        results = _forward_in_two_passes(pattern, fixed | varied)
        return results["output"], results["logsumexp"]

    gradients = _fused.pull_back(forward, varied, x)
    share = gradients["d_scale"][..., None, None] / math.prod(rows)
    return gradients | {"d_scale": _fused.scale_sums(share)}


_FORWARD = Operation(
    "attention_forward",
    _fused.forward_results,
    _forward_in_two_passes,
    has_kernel=_suit_one_pass,
    substitute=_forward_in_two_passes,
)
_BACKWARD = Operation(
    "attention_backward",
    _backward_results,
    _backward_definition,
    _fused.backward_workspace,
    has_kernel=_suit_one_pass,
    substitute=_backward_in_two_passes,
)
_FORWARD.derive_jvp_from_definition()
_BACKWARD.derive_jvp_from_definition()


def _gradients(saved: Saved, operands: Arrays) -> Arrays:
    """Each run of queries gets a copy of the extra keys."""
    copies = _runs(saved.pattern).count
    for name in _EXTRAS:
        *batch, keys, heads, dim = operands[name].shape
        copied = jnp.broadcast_to(
            jnp.expand_dims(operands[name], -4), (*batch, copies, keys, heads, dim)
        )
        operands[name] = copied.reshape(*batch, copies * keys, heads, dim)
    wanted = saved.perturbed & {"scale", "position_bias"}
    gradients = _BACKWARD(saved.pattern, operands, wanted=wanted)
    for name in _EXTRAS:
        parts = gradients[f"d_{name}"]
        gradients[f"d_{name}"] = parts.reshape(
            *parts.shape[:-3], copies, keys, *parts.shape[-2:]
        ).sum(-4)
    return gradients


_with_vjp = _fused.with_vjp(_FORWARD, _gradients)


@jax.jit
def attention(pattern: Pattern, inputs: Arrays) -> Outputs:
    """`_fused.attention` on the kernels, with `extra_key` and `extra_value` among the inputs."""
    geometry = _Geometry(cast(GridGeometry, pattern.geometry).axes, Runs.of(inputs))
    pattern, inputs = _fused.made_alike(dataclasses.replace(pattern, geometry=geometry), inputs)
    output, logsumexp = _with_vjp(pattern, with_aligned_rows(inputs, for_patches=True))
    return output[..., : inputs["value"].shape[-1]], logsumexp
