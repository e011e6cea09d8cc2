import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, launches
from jax.test_util import check_grads


def loss(kind, structure, implementation):
    def function(inputs):
        output, logsumexp = kind.attend(inputs, structure, implementation)
        return jnp.sin(output).sum() + jnp.cos(logsumexp).sum()

    return function


@pytest.mark.parametrize(
    ("implementation", "modes"),
    [("kernel", ["rev"]), ("steps", ["fwd", "rev"]), ("reference", ["fwd", "rev"])],
)
def test_second_order_against_finite_differences(x64, kind, implementation, modes):
    inputs, structure = kind.problem("float64")
    function = jax.jit(lambda inputs: kind.attend(inputs, structure, implementation))
    check_grads(function, (inputs,), order=2, modes=modes, eps=1e-5)


@functools.cache
def differentiated(kind, implementation, derivative, batch=()):
    inputs, structure = kind.problem("float64")
    inputs["query"] = kind.problem("float64", batch=batch)[0]["query"]
    return jax.jit(derivative(loss(kind, structure, implementation)))(inputs)


def reverse_twice(function):
    return jax.jacrev(jax.jacrev(function))


@pytest.mark.parametrize("derivative", [jax.hessian, reverse_twice])
def test_hessians(x64, kind, implementation, derivative):
    want = differentiated(kind, "reference", jax.hessian)
    assert_close(differentiated(kind, implementation, derivative), want, "float64")


def third(function):
    def penalty(f):
        return lambda x: sum(jnp.tanh(g).sum() for g in jax.grad(f)(x).values())

    return jax.grad(penalty(penalty(function)))


def test_third_order_with_a_shared_batch(x64, kind, implementation):
    got, want = (differentiated(kind, x, third, (2,)) for x in (implementation, "reference"))
    assert_close(got, want, "float64")


def test_each_output_and_each_input_alone(kind):
    inputs, structure = kind.problem()

    def gradients(implementation):
        def total(x, name, output):
            return kind.attend(inputs | {name: x}, structure, implementation)[output].sum()

        return [jax.grad(total)(x, name, i) for name, x in inputs.items() for i in (0, 1)]

    assert_close(*(jax.jit(gradients, static_argnums=0)(x) for x in ("kernel", "reference")))


def test_second_order_of_each_input_alone(kind):
    inputs, structure = kind.problem()

    def gradients(implementation):
        def penalty(query, name):
            given = inputs | {"query": query}
            total = loss(kind, structure, implementation)
            return jnp.sin(jax.grad(lambda x: total(given | {name: x}))(given[name])).sum()

        return {name: jax.grad(penalty)(inputs["query"], name) for name in inputs}

    assert_close(*(jax.jit(gradients, static_argnums=0)(x) for x in ("kernel", "reference")))


def test_a_gradient_does_not_depend_on_those_taken_before_it(kind):
    inputs, structure = kind.problem(heads=3)

    def gradient(name, implementation, wrap=lambda f: f):
        total = loss(kind, structure, implementation)
        return jax.jit(jax.grad(wrap(lambda x: total(inputs | {name: x}))))(inputs[name])

    want = {name: gradient(name, "reference") for name in ("key", "scale")}
    for wrap in (lambda f: f, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None])[0]):
        assert_close({name: gradient(name, "kernel", wrap) for name in want}, want)


def test_one_launch_each_way(kind):
    inputs, structure = kind.problem()
    program = jax.jit(jax.grad(loss(kind, structure, "kernel"))).lower(inputs)
    assert [x for x in launches(program) if x != "transpose"] == [
        f"{kind.operation}_backward",
        f"{kind.operation}_forward",
    ]


def test_forward_mode_needs_another_implementation(kind):
    inputs, structure = kind.problem()
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss(kind, structure, "kernel"), (inputs,), (inputs,))
    got = jax.jit(jax.jacfwd(loss(kind, structure, kind.forward_mode)))(inputs)
    assert_close(got, jax.jit(jax.grad(loss(kind, structure, "reference")))(inputs))
