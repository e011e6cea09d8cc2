import re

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
    assert_close(fused_forward(**ARGUMENTS, attn_type=attn_type), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_num": 15}, "attn_num is 15; expected 24"),
        ({"attn_type": "l1"}, "attn_type is 'l1'"),
        ({"H": 5}, "expected N = H * W = 5 * 9 = 45"),
        ({"max_offset": np.zeros((2, 54, 3, 2))}, "C must be a multiple of the 3 heads"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fused_forward(**ARGUMENTS | changes)
