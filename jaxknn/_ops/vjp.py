"""The `custom_vjp` that every fused operation has: a forward kernel, and a backward one."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxknn._base.types import Arrays
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.primitive import with_batch_axis
from jaxknn._runtime.schema import with_equal_rank


def _with_logsumexp_as(kind: str, results: Arrays) -> Arrays:
    """Saved as bits, or `jax_debug_infs` would stop at an empty row's in a `jit`'s results."""
    cast = jax.lax.bitcast_convert_type
    return {
        name: cast(x, f"{kind}{8 * x.dtype.itemsize}") if name == "logsumexp" else x
        for name, x in results.items()
    }


@dataclasses.dataclass(frozen=True)
class Fused:
    """A differentiable function of a pattern and of inputs that `made_alike` has prepared.

    `vmap` of a `custom_vjp` would form a shared operand's gradient for each entry, and then sum.
    So the rule waits in a primitive, which `vmap` merely gives another batch axis.
    """

    forward: Callable[[Pattern, Arrays], Arrays]
    # From the inputs, results and cotangents, the cotangents of the inputs that are named.
    backward: Callable[[Pattern, Arrays, frozenset[str]], Arrays]
    saves_results: bool = True

    def __call__(self, pattern: Pattern, inputs: Arrays) -> Arrays:
        results = self.forward(pattern, jax.lax.stop_gradient(inputs))
        leaves, tree = jax.tree.flatten((pattern, inputs))
        names = tuple(results)
        found = _differentiable.bind(*results.values(), *leaves, rule=self, names=names, tree=tree)
        return dict(zip(names, found, strict=True))

    def with_vjp(self, perturbed: frozenset[str]) -> Callable[[Pattern, Arrays], Arrays]:
        def save(*arguments: Any) -> tuple[Arrays, Any]:
            pattern, inputs = custom_vjp_primal_tree_values(arguments)
            results = self.forward(pattern, inputs)
            kept = _with_logsumexp_as("int", results) if self.saves_results else {}
            return results, (pattern, inputs, kept)

        def pull(saved: Any, cotangents: Any) -> tuple[None, dict[str, Any]]:
            pattern, inputs, kept = saved
            given = {f"d_{k}": x for k, x in cotangents.items() if not isinstance(x, SymbolicZero)}
            given.pop("d_lse_lo", None)
            if "d_output" not in given:
                given["d_output"] = jnp.zeros(
                    cotangents["output"].shape, cotangents["output"].dtype
                )
            operands = inputs | _with_logsumexp_as("float", kept) | given
            return None, dict.fromkeys(inputs) | self.backward(pattern, operands, perturbed)

        function = jax.custom_vjp(self.forward)
        function.defvjp(save, pull, symbolic_zeros=True)
        return function


def _results(*values: Any, names: tuple[str, ...], **_: Any) -> Sequence[Any]:
    return values[: len(names)]


def _jvp(primals: Any, tangents: Any, *, rule: Fused, names: tuple[str, ...], tree: Any) -> Any:
    """Runs the forward pass again, which leaves the first one dead."""
    pattern, inputs = tree.unflatten(primals[len(names) :])
    given = tree.unflatten(tangents[len(names) :])[1]
    given = {name: x for name, x in given.items() if not isinstance(x, ad.Zero)}
    function, varied = rule.with_vjp(frozenset(given)), {name: inputs[name] for name in given}
    both = jax.jvp(lambda x: function(pattern, inputs | x), (varied,), (given,))
    return [[found[name] for name in names] for found in both]


def _batch(values: Any, dims: Any, **parameters: Any) -> tuple[Any, list[int]]:
    found = _differentiable.bind(*with_batch_axis(values, dims), **parameters)
    return found, [0] * len(found)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # what comes before it varies with JAX's version
    wanted = used + [any(used)] * (len(equation.invars) - len(used))
    names = tuple(itertools.compress(equation.params["names"], used))
    kept = equation.replace(
        invars=list(itertools.compress(equation.invars, wanted)),
        outvars=list(itertools.compress(equation.outvars, used)),
        params=equation.params | {"names": names},
    )
    return wanted, kept if names else None


# It takes a function's results and then its arguments, and gives the results.
_differentiable = Primitive("jaxknn_differentiable")
_differentiable.multiple_results = True
_differentiable.def_impl(_results)
_differentiable.def_abstract_eval(_results)
mlir.register_lowering(_differentiable, lambda _, *values, **given: _results(*values, **given))
ad.primitive_jvps[_differentiable] = _jvp
batching.primitive_batchers[_differentiable] = _batch
partial_eval.dce_rules[_differentiable] = _drop_unused


def made_alike(pattern: Pattern, inputs: Arrays) -> tuple[Pattern, Arrays]:
    """Gives all their arrays equally many batch axes, and the same axes to vary over."""
    arrays = sharding.vary_alike(with_equal_rank(inputs | pattern.arrays))
    pattern = dataclasses.replace(pattern, arrays={name: arrays[name] for name in pattern.arrays})
    return pattern, {name: arrays[name] for name in inputs}


def wanted_gradients(perturbed: frozenset[str], *optional: str) -> frozenset[str]:
    """A backward kernel's optional results. One pass gives both the key's and the value's."""
    by_key = {"key", "value"}
    names = perturbed & {*optional} | (by_key if perturbed & by_key else set())
    return frozenset(f"d_{name}" for name in names)


def input_cotangents(gradients: Arrays, x: Arrays, names: frozenset[str]) -> Arrays:
    """From a backward kernel's results, which may have more of the batch's axes."""
    if "d_scale" in gradients:
        gradients = gradients | {"d_scale": gradients["d_scale"].sum((-2, -1))}
    if "d_vector" in gradients:
        gradients = gradients | {
            "d_vector": gradients["d_vector"].astype(x["vector"].dtype).sum(-3)
        }
    return {k: sharding.sum_to(gradients[f"d_{k}"], jax.typeof(x[k])) for k in sorted(names)}


def pull_back(forward: Callable[[Arrays], Arrays], varied: Arrays, x: Arrays) -> Arrays:
    """The gradients of `varied`, from the cotangents among a backward pass's operands `x`."""
    results, pullback = jax.vjp(forward, varied)
    cotangents = {name: jnp.zeros_like(y) + x.get(f"d_{name}", 0) for name, y in results.items()}
    return {f"d_{name}": gradient for name, gradient in pullback(cotangents)[0].items()}
