import re

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal

from jaxknn.compat import natten

SHAPES = {
    "qkv.weight": (18, 6),
    "qkv.bias": (18,),
    "rpb": (2, 5, 5),
    "proj.weight": (6, 6),
    "proj.bias": (6,),
}
STATE = {name: normal(i, shape) / 2 for i, (name, shape) in enumerate(SHAPES.items())}


def loaded(**options):
    module = natten.NeighborhoodAttention(6, 3, 2, rngs=nnx.Rngs(0), **options)
    module.load_state_dict({f"attn.{k}": x for k, x in STATE.items()} | {"other": 0}, "attn.")
    return module


def by_steps(x, scale):
    rows, columns = x.shape[1:3]
    x = np.pad(x, [(0, 0), (0, max(3 - rows, 0)), (0, max(3 - columns, 0)), (0, 0)])
    split = (x @ STATE["qkv.weight"].T + STATE["qkv.bias"]).reshape(*x.shape[:3], 3, 2, 3)
    query, key, value = split.transpose(3, 0, 4, 1, 2, 5)
    weights = jax.nn.softmax(natten.natten_qkrpb(query * scale, key, STATE["rpb"]))
    output = np.asarray(natten.natten_av(weights, value)).transpose(0, 2, 3, 1, 4).reshape(x.shape)
    return output[:, :rows, :columns] @ STATE["proj.weight"].T + STATE["proj.bias"]


@pytest.mark.parametrize(("grid", "scale"), [((4, 5), None), ((2, 5), 0.2), ((1, 2), None)])
def test_a_state_dict_gives_the_two_steps_result(grid, scale):
    x = normal(0, (2, *grid, 6))
    assert_close(loaded(qk_scale=scale)(x), by_steps(x, scale or 3**-0.5))


def test_parameter_names_and_shapes_are_a_stored_format():
    assert jax.tree.map(np.shape, nnx.to_pure_dict(nnx.state(loaded()))) == {
        "qkv": {"kernel": (6, 18), "bias": (18,)},
        "rpb": (2, 5, 5),
        "proj": {"kernel": (6, 6), "bias": (6,)},
    }


@pytest.mark.parametrize("name", ["attn_drop", "proj_drop"])
def test_dropout_is_active_until_eval(name):
    x, module = normal(0, (1, 3, 3, 6)), loaded(**{name: 0.5})
    assert not np.allclose(module(x), module(x))
    module.eval()
    assert_close(module(x), loaded()(x))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (STATE | {"rpb": np.zeros((2, 7, 7))}, "rpb has shape (2, 7, 7); expected (2, 5, 5)"),
        ({"rpb": 0, "gamma": 0}, "'qkv.weight'] and has the unexpected ['gamma']"),
    ],
)
def test_a_wrong_state_dict(state, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        loaded().load_state_dict(state)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_todays_modules(rank):
    window = {"kernel_size": 3, "stride": 2, "is_causal": rank == 1}
    kind = getattr(natten, f"NeighborhoodAttention{rank}D")
    module = kind(6, 2, **window, qk_scale=0.3, proj_drop=0.5, rngs=nnx.Rngs(0))
    module.load_state_dict({name: x for name, x in STATE.items() if name != "rpb"})
    module.eval()
    x = normal(0, (2, *[4] * rank, 6))
    split = (x @ STATE["qkv.weight"].T + STATE["qkv.bias"]).reshape(*x.shape[:-1], 3, 2, 3)
    seen = getattr(natten, f"na{rank}d")(*np.moveaxis(split, -3, 0), **window, scale=0.3)
    assert_close(module(x), seen.reshape(x.shape) @ STATE["proj.weight"].T + STATE["proj.bias"])
    with pytest.raises(ValueError, match=re.escape("expected [B, X")):
        module(x[0])
