import dataclasses
import functools
import re
import subprocess
import sys
from importlib.metadata import version

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_same_bits, launches, normal, random_indices
from jax.test_util import check_grads

import jaxknn

WINDOW = jaxknn.Window((2, 3), causal=(True, False))
SIZES = {"qkv_features": 8, "out_features": 5, "num_kv_heads": 2}


@dataclasses.dataclass
class Layer:
    """A module's name and options, and what it is called with. Queries are 6 wide, and keys 7."""

    name: str
    options: dict
    tokens: tuple
    further: dict

    def arguments(self, dtype="float32"):
        inputs = {"inputs_q": (2, *self.tokens, 6), "inputs_kv": (2, *self.tokens, 7)}
        arrays = {name: normal(len(name), shape, dtype) for name, shape in inputs.items()}
        return arrays | {name: x() if callable(x) else x for name, x in self.further.items()}

    def in_nnx(self, seed=0, **options):
        options = SIZES | self.options | options
        return getattr(jaxknn.nnx, self.name)(
            4, 6, in_kv_features=7, rngs=nnx.Rngs(seed), **options
        )

    def in_linen(self, **options):
        return getattr(jaxknn.linen, self.name)(4, **SIZES | self.options | options)


LAYERS = [
    Layer(
        "KNNAttention",
        {},
        (5,),
        {"indices": random_indices((5, 3), 5), "bias": normal(0, (5, 3, 1))},
    ),
    Layer(
        "EdgeAttention",
        {"scale": 0.3},
        (5,),
        {"edges": lambda: jaxknn.Edges(*random_indices((2, 17), 5), 5), "bias": normal(0, (17, 4))},
    ),
    Layer(
        "NeighborhoodAttention",
        {"window": WINDOW, "use_position_bias": True},
        (3, 4),
        {"key_mask": normal(0, (2, 3, 4)) > -0.5, "inputs_extra": normal(1, (2, 3, 7), "float16")},
    ),
    Layer(
        "MatchAttention",
        {"radius": (0, 1), "metric": "l2"},
        (3, 5),
        {"centers": 1.5 + normal(0, (2, 3, 5, 1, 2))},
    ),
    Layer(
        "MatchAttention",
        {"radius": (0, 1), "gated": True},
        (3, 5),
        {"centers": 1.5 + normal(0, (2, 3, 5, 4, 2))},
    ),
]


@pytest.fixture(params=LAYERS, ids=lambda layer: layer.name + "_gated" * ("gated" in layer.options))
def layer(request):
    return request.param


def parameters(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


@nnx.jit
def call(module, arguments):
    return module(**arguments)


def test_parameter_names_and_shapes_are_a_stored_format(layer):
    want = {
        "query": {"kernel": (6, 4, 2), "bias": (4, 2)},
        "key": {"kernel": (7, 2, 2), "bias": (2, 2)},
        "value": {"kernel": (7, 2, 2), "bias": (2, 2)},
        "out": {"kernel": (4, 2, 5), "bias": (5,)},
    }
    if "window" in layer.options:
        want["position_bias"] = (4, 3, 5)
    if "gated" in layer.options:
        want |= {"gate": want["query"], "weights_out": {"kernel": (8, 4, 5)}}
    made = jax.eval_shape(lambda: layer.in_linen().init(jax.random.key(0), **layer.arguments()))
    assert jax.tree.map(np.shape, made) == {"params": want}
    assert jax.tree.map(np.shape, parameters(layer.in_nnx())) == want


def test_both_train_alike_and_survive_a_checkpoint(layer, tmp_path):
    arguments, module, other = layer.arguments(), layer.in_nnx(), layer.in_linen()
    optimizer = nnx.Optimizer(module, optax.sgd(0.05), wrt=nnx.Param)

    @nnx.jit
    def nnx_step(module, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(**arguments) - 1).mean())(
            module
        )
        optimizer.update(module, gradients)
        return loss

    @jax.jit
    def linen_step(x):
        gradients = jax.grad(lambda x: jnp.square(other.apply(x, **arguments) - 1).mean())(x)
        return jax.tree.map(lambda a, b: a - 0.05 * b, x, gradients)

    variables, losses = {"params": parameters(module)}, []
    for _ in range(5):
        losses.append(float(nnx_step(module, optimizer)))
        variables = linen_step(variables)
    assert losses == sorted(set(losses), reverse=True)
    assert_close(variables["params"], parameters(module))

    fresh = layer.in_nnx(seed=1)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", parameters(module))
        checkpointer.wait_until_finished()
        nnx.update(fresh, checkpointer.restore(tmp_path / "saved", parameters(fresh)))
    assert_same_bits(call(fresh, arguments), call(module, arguments))


def test_gradients_against_finite_differences(x64, layer):
    arguments, module = layer.arguments("float64"), layer.in_linen(param_dtype="float64")
    variables = jax.jit(module.init)(jax.random.key(0), **arguments)
    varied = {
        k: np.float64(x)
        for k, x in arguments.items()
        if k.startswith(("inputs", "bias", "centers"))
    }
    function = jax.jit(lambda variables, varied: module.apply(variables, **arguments | varied))
    check_grads(function, (variables, varied), order=1, modes=["rev"], eps=1e-7)


def test_mixed_precision(layer):
    module = layer.in_nnx(dtype=jnp.bfloat16)
    assert {x.dtype.name for x in jax.tree.leaves(parameters(module))} == {"float32"}
    got = call(module, layer.arguments())
    assert got.dtype == jnp.bfloat16
    assert_close(got, call(layer.in_nnx(), layer.arguments()), "bfloat16")
    half = nnx.eval_shape(
        lambda: layer.in_nnx(param_dtype=jnp.float16)(**layer.arguments("float16"))
    )
    assert half.dtype == jnp.float16


def test_dropout_keeps_the_mean_and_only_a_match_uses_the_steps(layer):
    arguments, variables = layer.arguments(), {"params": parameters(layer.in_nnx())}

    def apply(rate, deterministic, key):
        module = layer.in_linen(dropout_rate=rate)
        return module.apply(
            variables, **arguments, deterministic=deterministic, rngs={"dropout": key}
        )

    keys = jax.random.split(jax.random.key(0), 2000)
    plain = jax.jit(functools.partial(apply, 0.3, True))
    dropped = jax.jit(jax.vmap(functools.partial(apply, 0.3, False)))
    assert "aggregate" not in launches(plain.lower(keys[0]))
    assert ("aggregate" in launches(dropped.lower(keys))) == (layer.name == "MatchAttention")
    want, draws = plain(keys[0]), np.asarray(dropped(keys))
    assert draws.std(0).mean() > 0.05
    assert (np.abs(draws.mean(0) - want) <= 5 * draws.std(0) / len(keys) ** 0.5 + 1e-4).all()
    assert_close(jax.jit(functools.partial(apply, 1e-12, False))(keys[0]), want)


def test_a_dropout_rate_of_1_leaves_the_last_bias(layer):
    module = layer.in_nnx(dropout_rate=1, deterministic=False, bias_init=jax.nn.initializers.ones)
    assert (call(module, layer.arguments()) == 1).all()


def test_dropout_in_nnx_follows_train_eval_and_rngs():
    layer = LAYERS[0]
    arguments, module = layer.arguments(), layer.in_nnx(dropout_rate=0.5)
    with pytest.raises(ValueError, match="deterministic is None"):
        module(**arguments)
    want = layer.in_nnx()(**arguments)
    assert_close(nnx.view(module, deterministic=True)(**arguments), want)
    module.eval()
    assert_close(module(**arguments), want)
    module.train()
    assert not np.allclose(call(module, arguments), call(module, arguments))
    assert_same_bits(*(module(**arguments, rngs=nnx.Rngs(dropout=3)) for _ in range(2)))


def test_a_multi_head_attention_checkpoint_loads():
    x = normal(0, (2, 5, 6))
    dense = linen.MultiHeadAttention(
        2, bias_init=jax.nn.initializers.normal(1), precision="highest"
    )
    variables = dense.init(jax.random.key(0), x)
    module = jaxknn.nnx.NeighborhoodAttention(2, 6, window=(5,), rngs=nnx.Rngs(0))
    nnx.update(module, variables["params"])
    everyone = np.tile(np.arange(5), (5, 1))
    got = module(x), jaxknn.linen.KNNAttention(2).apply(variables, x, everyone)
    assert_close(got, (dense.apply(variables, x),) * 2)


def test_the_gated_match():
    layer = LAYERS[-1]
    module, x = layer.in_nnx(), layer.arguments()
    arrays = module.query(x["inputs_q"]), module.key(x["inputs_kv"]), module.value(x["inputs_kv"])
    output, weights = jaxknn.match_attention(*arrays, x["centers"], (0, 1), return_weights=True)
    want = module.out(output * jax.nn.silu(module.gate(x["inputs_q"])))
    assert_close(module(**x), want + jnp.tensordot(weights, module.weights_out.kernel[...], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qkv_features": 6}, "qkv_features is 6; expected a multiple of num_heads, 4"),
        ({"num_kv_heads": 3}, "expected a multiple of num_kv_heads, 3"),
        ({"out_features": 0}, "out_features is 0"),
        ({"dropout_rate": 1.5}, "dropout_rate is 1.5"),
        ({"implementation": "steps"}, "implementation is 'steps'"),
        ({"metric": "l3"}, "metric is 'l3'"),
    ],
)
def test_bad_options(options, message):
    layer = LAYERS[-1]
    with pytest.raises(ValueError, match=re.escape(message)):
        layer.in_nnx(**options)
    with pytest.raises(ValueError, match=re.escape(message)):
        layer.in_linen(**options).init(jax.random.key(0), **layer.arguments())


def test_inputs_of_the_wrong_width():
    arguments = LAYERS[0].arguments() | {"inputs_kv": None}
    with pytest.raises(ValueError, match=re.escape("has shape (2, 5, 6); expected [..., 7]")):
        LAYERS[0].in_nnx()(**arguments)


def test_inside_an_equinox_module():
    class Model(equinox.Module):
        weight: jax.Array
        table: jaxknn.Table
        window: jaxknn.Window

        def __call__(self, x, implementation):
            x = x * self.weight
            x = jaxknn.knn_attention(x, x, x, self.table, implementation=implementation)
            return jaxknn.neighborhood_attention(
                x, x, x, self.window, implementation=implementation
            ).sum()

    model = Model(
        jnp.ones((5, 2, 3)), jaxknn.Table(random_indices((5, 3), 5), 5), jaxknn.Window((3,))
    )
    gradient = equinox.filter_jit(equinox.filter_grad(Model.__call__))
    assert_close(*(gradient(model, normal(0, (5, 2, 3)), x).weight for x in (None, "reference")))


def test_without_flax():
    program = """
import sys
sys.modules["flax"] = None
import jaxknn
for name in "nnx", "linen", "compat.natten.NeighborhoodAttention":
    try:
        eval(f"jaxknn.{name}")
    except ImportError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.count("needs Flax, which is not installed. Run `pip install flax`") == 3


def test_a_flax_that_fails_on_this_jax():
    program = """
import runpy, sys
sys.modules["flax.nnx.graphlib"] = type(sys)("lacks what flax.nnx asks of it")
runpy.run_module("jaxknn", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert f"flax {version('flax')} fails to import with jax {version('jax')}" in done.stdout


@pytest.mark.parametrize(
    ("number", "saved", "loaded", "message"),
    [
        (0, {"normalize_qk": True}, {}, "key_ln, which it does not use. Set normalize_qk=True"),
        (1, {}, {"use_bias": False}, "key/bias, which it does not use. Set use_bias=True"),
        (2, {}, {"use_position_bias": False}, "position_bias, .* Set use_position_bias=True"),
        (4, {}, {"gated": False}, "gate, which it does not use. Set gated=True"),
    ],
)
def test_a_parameter_that_the_layer_would_ignore(number, saved, loaded, message):
    layer = LAYERS[number]
    variables = jax.jit(layer.in_linen(**saved).init)(jax.random.key(0), **layer.arguments())
    with pytest.raises(ValueError, match=message):
        layer.in_linen(**loaded).apply(variables, **layer.arguments())
    module = layer.in_nnx(**loaded)
    with pytest.raises(ValueError):
        nnx.update(module, variables["params"])
        module(**layer.arguments())


def test_normalize_qk_as_in_multi_head_attention():
    x, everyone = normal(0, (2, 5, 6)), np.tile(np.arange(5), (5, 1))
    dense = linen.MultiHeadAttention(2, normalize_qk=True)
    variables = jax.tree.map(
        lambda p: p + normal(p.size, p.shape) / 4, dense.init(jax.random.key(0), x)
    )
    module = jaxknn.nnx.KNNAttention(2, 6, normalize_qk=True, rngs=nnx.Rngs(0))
    nnx.update(module, variables["params"])
    ours = jaxknn.linen.KNNAttention(2, normalize_qk=True).apply(variables, x, everyone)
    assert_close([ours, module(x, everyone)], [dense.apply(variables, x)] * 2)


def test_dropout_raises_no_false_alarm():
    layer = LAYERS[2]
    with jax.debug_nans(), jax.debug_infs():
        output = layer.in_nnx(dropout_rate=0.5, deterministic=False)(**layer.arguments())
    assert np.isfinite(output).all()
