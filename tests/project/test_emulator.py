"""The emulator finds the faults that it is there to find."""

import emulator
import numpy as np
import pytest
from helpers import normal

pytestmark = pytest.mark.emulator
NUMBERS = normal(0, (2, 64))


def reverse(fault):
    return emulator.run("planted", fault, 0, {"input": NUMBERS}, {"output": NUMBERS})["output"]


def test_a_sound_kernel_passes():
    np.testing.assert_array_equal(reverse("none"), NUMBERS[:, ::-1])


def test_a_missing_barrier_reads_nan():
    # Whichever warp runs first reads what the other has yet to write.
    missed = np.isnan(reverse("missing_barrier"))
    assert missed[0, :32].all()
    assert missed[1, 32:].all()


@pytest.mark.parametrize("fault", ["shared_overrun", "global_overrun"])
def test_an_overrun_by_one_element_is_caught(fault):
    with pytest.raises(emulator.Fault, match="heap-buffer-overflow"):
        reverse(fault)


def test_a_shuffle_in_divergent_code_is_caught():
    with pytest.raises(emulator.Fault, match="only some lanes"):
        reverse("divergent_shuffle")
