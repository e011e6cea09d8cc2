import re

import jax
import numpy as np
import pytest
from helpers import assert_close, attend_match, match_problem

from jaxknn.compat.match_attention import fused_forward

INPUTS = match_problem(queries=(54,), batch=(2,))
ARGUMENTS = {
    "max_offset": INPUTS["centers"][..., ::-1],
    **{name[0]: INPUTS[name].reshape(2, 54, 32) for name in ("query", "key", "value")},
    **{"H": 6, "W": 9, "win_r": (2, 1), "attn_num": 24},
}


@pytest.mark.parametrize(
    ("attn_type", "metric"), [("l1_norm", "l1"), ("l2_norm", "l2"), ("dot_product", "dot")]
)
def test_positions_and_radii_are_in_x_y_order(attn_type, metric):
    output, weights = attend_match((1, 2), metric)(INPUTS | {"scale": 1})
    want = output.reshape(2, 54, 32), np.swapaxes(weights, 2, 3)

    def adapt(positions):
        return fused_forward(**ARGUMENTS | {"max_offset": positions}, attn_type=attn_type)

    assert_close(jax.jit(adapt)(ARGUMENTS["max_offset"]), want)
    assert_close(adapt(np.clip(ARGUMENTS["max_offset"], [2, 1], [6, 4])), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_num": 15}, "attn_num is 15; expected 24"),
        ({"attn_type": "l1"}, "attn_type is 'l1'"),
        ({"max_offset": np.full((2, 54, 2, 2), 1.5)}, "max_offset has x = 1.5; expected 2 to 6"),
        ({"max_offset": np.full((2, 54, 2, 2), 4.5)}, "max_offset has y = 4.5; expected 1 to 4"),
        ({"H": 5}, "expected N = H * W = 5 * 9 = 45"),
        ({"max_offset": np.zeros((2, 54, 3, 2))}, "C must be a multiple of the 3 heads"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fused_forward(**ARGUMENTS | changes)


def test_16_bit_positions_are_refused():
    with pytest.raises(TypeError, match="max_offset has dtype float16"):
        fused_forward(**ARGUMENTS | {"max_offset": np.full((2, 54, 2, 2), 3, np.float16)})
