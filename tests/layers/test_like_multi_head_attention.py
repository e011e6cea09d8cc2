"""The layers against Flax's own, from the same checkpoint, and what they add to it."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from flax import linen, nnx
from helpers import assert_close, assert_same_bits, normal, random_indices
from jax.sharding import PartitionSpec as P

import jaxknn

X = normal(0, (2, 7, 6))
CAUSAL = jaxknn.Window((7,), causal=True)
OPTIONS = {"normalize_qk": True, "precision": "highest"}


def shaken(parameters):
    return jax.tree.map(lambda p: p + normal(p.size, p.shape) / 4, parameters)


def in_nnx(name="NeighborhoodAttention", **options):
    module = getattr(jaxknn.nnx, name)(2, 6, **OPTIONS | options, rngs=nnx.Rngs(0))
    nnx.update(module, shaken(nnx.state(module, nnx.Param)))
    return module


def parameters(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def test_decoding_in_nnx(tmp_path):
    dense = nnx.MultiHeadAttention(2, 6, **OPTIONS, decode=True, rngs=nnx.Rngs(1))
    nnx.update(dense, shaken(nnx.state(dense, nnx.Param)))
    ours, step = in_nnx(window=CAUSAL, decode=True), nnx.jit(lambda module, x: module(x))
    dense.init_cache(X.shape), ours.init_cache(X.shape)
    first = [step(dense, X[:, i, None]) for i in range(2)]
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:  # the cache too
        checkpointer.save(tmp_path / "saved", nnx.state(dense))
        checkpointer.wait_until_finished()
        nnx.update(ours, checkpointer.restore(tmp_path / "saved", nnx.state(ours)))
    want = jnp.concatenate([step(dense, X[:, i, None]) for i in range(2, 7)], 1)
    assert_close(jnp.concatenate([step(ours, X[:, 2:3]), step(ours, X[:, 3:])], 1), want)
    assert_close(nnx.state(ours, nnx.Cache), nnx.state(dense, nnx.Cache))
    assert_close(ours(X, decode=False), jnp.concatenate([*first, want], 1))
    with pytest.raises(ValueError, match="holds 7 of 7 tokens; 1 more do not fit"):
        ours(X[:, :1])
    assert np.isnan(step(ours, X[:, :1])).all()
    fresh = nnx.view(ours, decode=True, batch_size=2, max_length=9)
    assert_close(fresh(X[:, :1]), first[0])


def test_decoding_in_linen():
    dense = linen.MultiHeadAttention(2, **OPTIONS, decode=True)
    ours = jaxknn.linen.NeighborhoodAttention(2, **OPTIONS, decode=True, window=CAUSAL)
    made = [jax.jit(module.init)(jax.random.key(0), X) for module in (dense, ours)]
    assert_same_bits(made[1]["cache"], made[0]["cache"])

    def decode(module):
        def step(cache, x):
            variables = {"params": shaken(made[0]["params"])} | cache
            return module.apply(variables, x[:, None], mutable="cache")[::-1]

        return jax.lax.scan(step, {"cache": made[0]["cache"]}, X.swapaxes(0, 1))

    assert_close(decode(ours), decode(dense))


def rotary(start):
    def transform(query, key):
        angles = (start + jnp.arange(query.shape[-3]))[None, :, None, None]
        return [x * jnp.cos(angles) + x[..., ::-1] * jnp.sin(angles) for x in (query, key)]

    return transform


def test_decoding_with_every_option_is_one_call():
    window = jaxknn.Window((3,), causal=True)
    module = in_nnx(window=window, soft_cap=1.0, use_sinks=True, use_position_bias=True)
    ids, mask = np.array([[0, 0, 0, 1, 1, 1, -1]] * 2), normal(1, (2, 7)) > -1
    options = {"segment_ids": ids, "key_mask": mask, "inputs_extra": X[0, :2]}

    @nnx.jit
    def step(module, x):
        return module(x, decode=True, qk_transform=rotary(module.cache_index[...]), **options)

    module.init_cache(X.shape)
    got = jnp.concatenate(
        [step(module, X[:, :3]), step(module, X[:, 3:5]), step(module, X[:, 5:])], 1
    )
    query, key = rotary(0)(module.query_ln(module.query(X)), module.key_ln(module.key(X)))
    want = jaxknn.neighborhood_attention(
        *(query, key, module.value(X), window),
        segment_ids=ids,
        key_mask=mask,
        extra_key=module.key_ln(module.key(X[0, :2])),
        extra_value=module.value(X[0, :2]),
        soft_cap=1.0,
        sinks=module.sinks[...],
        position_bias=module.position_bias[...],
    )
    assert_close([got, module(X, qk_transform=rotary(0), **options)], [module.out(want)] * 2)


def test_a_class_token_and_a_grid():
    module, mask = in_nnx(window=(2, 3)), np.array([[True] * 7, [True, False] + [True] * 5])
    variables = {"params": parameters(module)}
    want = linen.MultiHeadAttention(2, **OPTIONS).apply(variables, X, mask=mask[:, None, None])
    other = jaxknn.linen.NeighborhoodAttention(2, **OPTIONS, window=(2, 3))
    options = {"inputs_extra": X[:, :1], "key_mask": mask[:, 1:].reshape(2, 2, 3)}
    for call in module, functools.partial(other.apply, variables):
        grid, token = call(X[:, 1:].reshape(2, 2, 3, 6), **options, return_extra=True)
        assert_close(jnp.concatenate([token, grid.reshape(2, 6, 6)], 1), want)


def test_extra_queries_have_one_sink_and_the_cap():
    options = {"use_sinks": True, "soft_cap": 0.5}
    module, table = in_nnx(window=(3,), **options), in_nnx("KNNAttention", **options)
    nnx.update(table, parameters(module))
    _, tokens = module(X[:, 2:], inputs_extra=X[:, :2], lengths=[4], return_extra=True)
    assert_close(tokens, table(X[:, :2], np.tile(np.arange(6), (2, 1)), inputs_kv=X))


@pytest.mark.parametrize(
    "marks", [{"lengths": np.array([[7], [4]])}, {"segment_ids": np.array([0] * 4 + [-1] * 3)}]
)
def test_what_padding_holds_reaches_no_gradient(marks):
    @nnx.jit
    @nnx.grad
    def gradients(module, x):
        found = module(x, **marks, inputs_extra=X[0, :1], return_extra=True)
        return sum(jnp.square(y).sum() for y in found)

    module = in_nnx(window=jaxknn.Window((3,), border="clip"))
    assert_same_bits(*(gradients(module, jnp.array(X).at[1, 4:].set(x)) for x in (np.nan, 0)))


def test_pair_features():
    indices, pairs = random_indices((7, 3), 7), normal(1, (2, 7, 3, 4))
    module = in_nnx("KNNAttention", in_pair_features=4, num_kv_heads=1, normalize_qk=False)
    assert jax.tree.map(np.shape, parameters(module)["pair"]) == {"kernel": (4, 1, 3)}
    arrays, own = (module.query(X), module.key(X), module.value(X)), module.pair(pairs)
    want = module.out(jaxknn.knn_attention(*arrays, indices, pair_key=own, pair_value=own))
    edges = jaxknn.Edges(indices.ravel(), np.arange(7).repeat(3), 7)
    other = jaxknn.linen.EdgeAttention(2, num_kv_heads=1, precision="highest")
    got = other.apply({"params": parameters(module)}, X, edges, inputs_pair=pairs.reshape(2, 21, 4))
    assert_close([got, module(X, indices, inputs_pair=pairs)], [want] * 2)
    with pytest.raises(ValueError, match="inputs_pair is missing"):
        module(X, indices)
    with pytest.raises(ValueError, match="parameter pair, which it does not use"):
        other.apply({"params": parameters(module)}, X, edges)


def test_keys_and_values_of_their_own_and_the_last_initializers():
    ones = jax.nn.initializers.ones
    options = OPTIONS | {"out_kernel_init": ones, "out_bias_init": ones, "rngs": nnx.Rngs(0)}
    ours = jaxknn.nnx.NeighborhoodAttention(2, 6, window=(7,), **options)
    assert (ours.out.kernel[...] == 1).all() and (ours.out.bias[...] == 1).all()
    assert not ours.query.bias[...].any()
    dense = nnx.MultiHeadAttention(2, 6, decode=False, **options)
    nnx.update(ours, nnx.state(dense))
    assert_close(ours(X, inputs_k=-X, inputs_v=X * X), dense(X, -X, X * X))


def defaults(function, *left_out):
    given = inspect.signature(function).parameters.items()
    skipped = "attention_fn", "parent", *left_out
    return {k: x.default for k, x in given if x.default is not x.empty and k not in skipped}


def test_every_keyword_of_multi_head_attention_is_known():
    given = defaults(nnx.MultiHeadAttention.__init__)
    module = jaxknn.nnx.NeighborhoodAttention(2, 6, window=(3,), **given, rngs=nnx.Rngs(0))
    want = module(X, **defaults(nnx.MultiHeadAttention.__call__))
    other = jaxknn.linen.NeighborhoodAttention(2, window=(3,), **defaults(linen.MultiHeadAttention))
    call = defaults(linen.MultiHeadAttention.__call__)
    assert_close(other.apply({"params": parameters(module)}, X, **call), want)


@pytest.mark.parametrize(
    ("made", "called", "message"),
    [
        ({"attention_fn": print}, {}, "cannot honor attention_fn, because"),
        ({"broadcast_dropout": True, "dropout_rate": 0.1}, {}, "drop each pair and head"),
        ({}, {"mask": np.ones((7, 7))}, "Pass key_mask"),
        ({}, {"input_positions": np.arange(7)}, "Pass one as qk_transform"),
        ({}, {"sow_weights": True}, "stores no weights"),
        ({}, {"is_causal": True}, "Make the Window or the search causal"),
        ({}, {"inputs_v": X}, "expected inputs_kv alone"),
        ({}, {"qk_transform": jnp.add}, "expected a query and a key"),
        ({}, {"return_extra": True}, "no inputs_extra"),
        ({"window": CAUSAL}, {"return_extra": True, "inputs_extra": X}, "causal window"),
        ({"decode": True}, {}, "call init_cache first|needs a causal window"),
    ],
)
def test_refusals(made, called, message):
    made = {"window": (3,)} | made
    with pytest.raises(ValueError, match=message):
        in_nnx(**made)(X, **called)
    with pytest.raises(ValueError, match=message):
        jaxknn.linen.NeighborhoodAttention(2, **made).init(jax.random.key(0), X, **called)


def test_keywords_of_other_layers():
    with pytest.raises(ValueError, match="only a NeighborhoodAttention keeps a cache"):
        in_nnx("KNNAttention", decode=True)
    with pytest.raises(ValueError, match="neither soft_cap nor use_sinks"):
        in_nnx("MatchAttention", radius=1, use_sinks=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'windw'"):
        in_nnx("KNNAttention", windw=3)
    with pytest.raises(TypeError, match="unexpected keyword argument 'masc'"):
        in_nnx(window=(3,))(X, masc=None)


def test_heads_shard_on_an_explicit_mesh():
    def gradients(module, **options):
        def loss(module):
            found = module(X, lengths=[5], inputs_extra=X[:, :1], return_extra=True, **options)
            return sum(jnp.square(x).sum() for x in found)

        return nnx.to_pure_dict(nnx.jit(nnx.grad(loss))(module))

    metadata = {
        "kernel_metadata": {"out_sharding": (None, "heads", None)},
        "bias_metadata": {"out_sharding": ("heads", None)},
        "out_kernel_metadata": {"out_sharding": ("heads", None, None)},
        "out_bias_metadata": {"out_sharding": (None,)},
    }
    options = {"window": (3,), "use_sinks": True, "use_position_bias": True}
    want = gradients(in_nnx(**options))
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), devices=jax.devices("cpu")[:2])):
        got = gradients(
            in_nnx(**options, **metadata), qkv_sharding=P(None, None, "heads"), out_sharding=P()
        )
    assert got["key"]["kernel"].sharding.spec == P(None, "heads", None)
    assert_close(got, want)
