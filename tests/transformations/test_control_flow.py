import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, with_gradients


def layers(kind, structure, implementation, wrap=lambda f: f):
    def function(inputs):
        @wrap
        def layer(query, _):
            output, logsumexp = kind.attend(inputs | {"query": query}, structure, implementation)
            return query + output[..., : query.shape[-1]], logsumexp

        query, logsumexps = jax.lax.scan(layer, inputs["query"], length=2)
        return jnp.sin(query).sum() + logsumexps.sum()

    return function


@functools.cache
def expected(kind, derivative):
    inputs, structure = kind.problem("float64")
    return jax.jit(derivative(layers(kind, structure, "reference")))(inputs)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("derivative", [jax.value_and_grad, jax.hessian])
def test_scan(x64, kind, implementation, wrap, derivative):
    inputs, structure = kind.problem("float64")
    got = jax.jit(derivative(layers(kind, structure, implementation, wrap)))(inputs)
    assert_close(got, expected(kind, derivative), "float64")


def test_cond(kind, implementation):
    inputs, structure = kind.problem()

    def branch(inputs, take):
        def attend(x):
            return kind.attend(x, structure, implementation)[1]

        return jax.lax.cond(take, attend, lambda x: x["query"][..., 0], inputs)

    want = with_gradients(lambda x: kind.attend(x, structure, "reference")[1])(inputs)
    assert_close(jax.jit(with_gradients(branch))(inputs, True), want)


def test_eager_jitted_and_with_jit_disabled(kind, implementation):
    arguments = (*kind.problem(), implementation)
    both = with_gradients(kind.attend)
    want = jax.jit(both, static_argnums=2)(*arguments)
    assert_close(both(*arguments), want)
    with jax.disable_jit():
        assert_close(both(*arguments), want)
